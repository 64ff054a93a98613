"""Per-vertex values in a shape model, in B-scores and in per-vertex tests."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import geomjax as gj
from geomjax.analysis.vertex_maps import compute_value_maps

SUPPORT = np.arange(150) < 100


def with_values(cohort, **values):
    return gj.Cohort(cohort.vertices, cohort.faces, cohort.names, cohort.columns, values=values)


@pytest.fixture(scope="module")
def cohort(femurs):
    """A thickness with two smooth modes on two thirds of the surface, and a vector."""
    rng, heights = np.random.default_rng(0), femurs.vertices[0, :, 2] / femurs.vertices[0].std()
    thickness = 3 + rng.normal(0, 0.3, (12, 2)) @ [np.cos(heights), np.sin(heights)]
    fibres = rng.normal(size=(12, 1, 2)) * np.ones((150, 1))
    return with_values(femurs, thickness=np.where(SUPPORT, thickness, np.nan), fibres=fibres)


@pytest.fixture(scope="module")
def model(cohort):
    features = {"thickness": 2.0, "fibres": 0.5}
    return gj.fit_model(gj.PointDistribution(cohort[0]), cohort, features=features)


def test_model_is_the_pca_of_weighted_shapes_and_values(model, cohort):
    aligned = np.asarray(model.shape_space.encode(cohort), float).reshape(12, -1)
    a, b, c = np.asarray(model.mean_shape, float)[cohort.faces].swapaxes(0, 1)
    areas = np.bincount(
        cohort.faces.ravel(), np.linalg.norm(np.cross(b - a, c - a), axis=1).repeat(3)
    )
    blocks = [aligned]
    for name, weight in ("thickness", 2.0), ("fibres", 0.5):
        values = np.nan_to_num(cohort.values[name]).reshape(12, 150, -1)
        block = (values * np.sqrt(areas)[:, None]).reshape(12, -1)
        blocks.append(block * np.sqrt(weight * aligned.var(axis=0).sum() / block.var(axis=0).sum()))
    data = np.hstack(blocks)
    left, singular, _ = np.linalg.svd(data - data.mean(axis=0), full_matrices=False)
    assert_allclose(model.variances, singular[:11] ** 2 / 12, rtol=1e-3)
    expected = np.abs(left * singular)[:, :3]
    assert_allclose(np.abs(model.scores(cohort))[:, :3], expected, atol=1e-4 * singular[0])


def test_scores_do_not_depend_on_the_unit_of_a_feature(model, cohort):
    other = with_values(cohort, **{k: 1000 * x + 500 for k, x in cohort.values.items()})
    refitted = gj.fit_model(model.space, other)
    scale = float(model.pca.deviations[0])
    assert_allclose(refitted.scores(other), model.scores(cohort), atol=1e-3 * scale)


def test_scores_reproduce_a_subject_after_saving(model, cohort, tmp_path):
    gj.save(tmp_path / "model.npz", model)
    loaded, scores = gj.load(tmp_path / "model.npz"), model.scores(cohort[3])
    assert_array_equal(loaded.scores(cohort[3]), scores)
    mesh = loaded.to_mesh(scores)
    assert model.mean_shape.shape == loaded.shape(scores).shape == (150, 3)
    for name, values in cohort[3].values.items():
        assert_allclose(mesh.values[name], values, atol=1e-4)
        assert_allclose(jax.jit(loaded.feature_values)(scores)[name], values, atol=1e-4)
    assert_allclose(loaded.scores(mesh), scores, atol=1e-4 * np.abs(scores).max())
    with pytest.raises(gj.InputError, match="has the features 'thickness', 'fibres'"):
        model.scores(cohort.vertices)


def test_bscore_separates_groups_that_differ_only_in_a_feature(model, cohort):
    is_thin = np.arange(12) % 3 == 0
    thickness = cohort.values["thickness"] - 3 * np.outer(is_thin, np.arange(150) < 60)
    planted = with_values(cohort, **cohort.values | {"thickness": thickness})
    scores = gj.heldout_bscores(gj.fit_model(model.space, planted).space, planted, is_thin)
    assert scores[is_thin].min() > scores[~is_thin].max()


def test_missing_values(model, cohort):
    thickness = cohort.values["thickness"].copy()
    mean = thickness.mean(axis=0)
    thickness[0, :10], thickness[1], thickness[1, :10] = np.nan, thickness[0], mean[:10]
    thickness[2, :40], thickness[3] = np.nan, np.nan
    gapped = with_values(cohort, **cohort.values | {"thickness": thickness})
    features = model.space.encode(gapped)[-1][..., 0]
    assert_allclose(features[0], features[1], atol=1e-4 * np.abs(features[1]).max())
    assert np.isnan(model.scores(gapped)).any(axis=1).nonzero()[0].tolist() == [2, 3]
    with pytest.raises(gj.BadSubjects, match="missing at 40% of the vertices") as error:
        gj.fit_model(model.space, gapped)
    assert list(error.value.faults) == [2, 3]
    assert "has no per-vertex values named 'thickness'" in error.value.faults[3]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (["depth"], "no per-vertex values named 'depth'; they have 'constant'"),
        (["constant"], "equal in all subjects"),
        ({"constant": 0}, r"features\['constant'\] must be one positive number"),
    ],
)
def test_invalid_features_are_rejected(femurs, features, message):
    cohort = with_values(femurs, constant=np.full((12, 150), 0.1))
    with pytest.raises(gj.InputError, match=message):
        gj.fit_model(gj.PointDistribution(cohort[0]), cohort, features=features)


def test_analyses_of_shape_alone_reject_features(model, cohort):
    with pytest.raises(gj.InputError, match="does not accept a space with features"):
        gj.evaluate(model.space, cohort)
    with pytest.raises(gj.InputError, match="must have no features"):
        gj.damp_covariance(model)


def test_value_maps_match_t_tests_and_find_a_planted_effect(femurs, diseased):
    values = np.random.default_rng(0).normal(size=(12, 150)) + 9 * np.outer(
        diseased, np.arange(150) < 5
    )
    cohort = with_values(femurs, t=np.where(SUPPORT, values, np.nan))
    [result] = compute_value_maps(cohort, ["t"], diseased, permutations=499).values()
    t = stats.ttest_ind(values[diseased], values[~diseased]).statistic
    assert_allclose(result.statistics, np.where(SUPPORT, t**2 / (t**2 + 10), np.nan), atol=1e-5)
    difference = values[diseased].mean(axis=0) - values[~diseased].mean(axis=0)
    assert_allclose(result.effects[0, SUPPORT, 0], difference[SUPPORT], atol=1e-5)
    assert np.flatnonzero(result.p_values <= 0.05).tolist() == [0, 1, 2, 3, 4]


def test_value_maps_control_the_error_over_all_features(femurs):
    """Three features that were corrected separately would reject in 49% of the trials."""
    rng, rejections = np.random.default_rng(0), 0
    for _ in range(100):
        values = {name: np.where(SUPPORT, rng.normal(size=(12, 150)), np.nan) for name in "abc"}
        maps = compute_value_maps(
            with_values(femurs, **values), [*values], rng.normal(size=12), permutations=499
        )
        rejections += min(np.nanmin(result.p_values) for result in maps.values()) <= 0.2
    assert 10 <= rejections <= 31  # the central 99% of the binomial distribution
