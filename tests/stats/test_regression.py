"""Geodesic regression, against direct minimisation and least squares."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.stats import samples
from tests.helpers.marks import in_spaces
from tests.helpers.rounding import assert_within_rounding
from tests.helpers.samples import (
    KENDALL,
    SPHERE,
    compute_angles,
    follow_great_circle,
    generate_points_around,
    minimise_with_scipy,
    normalise,
    sample_spherical_cap,
)


def test_regression_minimises_the_squared_distances(x64):
    points, t = sample_spherical_cap()
    solution = gj.geodesic_regression(SPHERE, points, 2000 + 10 * t)

    def evaluate_trend(x):
        p = normalise(x[:3])
        return follow_great_circle(p, np.outer(t, x[3:] - (x[3:] @ p) * p))

    optimum = minimise_with_scipy(
        lambda x: np.mean(compute_angles(evaluate_trend(x), points) ** 2), [0.0, 0, 1, 1, 0, 0]
    )
    total = minimise_with_scipy(
        lambda x: np.mean(compute_angles(normalise(x), points) ** 2), [0.0, 0, 1]
    ).fun
    assert solution.converged
    assert_allclose(solution.value.predict(2000 + 10 * t), evaluate_trend(optimum.x), atol=1e-6)
    assert_allclose(solution.value.r_squared, 1 - optimum.fun / total, atol=1e-10)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_regression_on_flat_data_is_least_squares(rng, monkeypatch, is_streamed):
    monkeypatch.setattr(samples, "_MAX_SMALL_ITEM_BYTES", 0 if is_streamed else 100)
    x, y = rng.normal(size=(30, 3)) * [1, 1e4, 1e-3] + [2e5, 0, 0], rng.normal(size=(30, 4))
    weights = rng.integers(0, 3, 30)
    fit = gj.geodesic_regression(gj.Euclidean(4), y, x, weights).value
    design = np.column_stack([np.ones(30), x - x.mean(axis=0)])
    betas = np.linalg.lstsq(design.repeat(weights, 0), y.repeat(weights, 0))[0]
    assert_allclose(fit.velocities, betas[1:], rtol=1e-3)
    assert_within_rounding(fit.residuals(y, x), y - design @ betas)
    assert_within_rounding(fit.adjust(y, x, to=x[0]), y - (design - design[0]) @ betas)


def test_planted_trends_are_recovered_and_removed(base, rng):
    columns = {"age": rng.uniform(20, 80, 40).astype(str), "sex": rng.choice(["F", "M"], 40)}
    x, names = gj.design_matrix(columns)
    assert names == ("age", "sex=M")
    planted = np.array([KENDALL.to_tangent(base, v) for v in rng.normal(size=(2, 24))])
    planted *= [[0.003], [0.05]]
    points = generate_points_around(base, (x - x.mean(axis=0)) @ planted)
    fit = gj.geodesic_regression(KENDALL, points, x).value
    assert_within_rounding(KENDALL.dist(fit.point, base), 0, 1)
    for velocity, expected in zip(fit.velocities, planted, strict=True):
        assert_within_rounding(KENDALL.transport(fit.point, base, velocity), expected, 1)
    assert_within_rounding(fit.r_squared, 1, multiple=8)
    distances = gj.pairwise_distances(KENDALL, fit.adjust(points, x), base[None])
    assert_within_rounding(distances, 0, 1)


@pytest.mark.slow
@in_spaces("pdm", "dcm", "fcm")  # the test with a flipped cell uses GLM's manifold
def test_median_and_regression_on_each_mesh_space(space_type, femurs):
    """Shapes on a geodesic, spaced so that the median is not the mean."""
    space = space_type(femurs[0])
    manifold, (p, q) = space.manifold, (space.encode(x) for x in femurs.vertices[:2])
    t = np.array([0, 0.1, 0.2, 0.9, 1], np.float32)
    points, length = jax.vmap(lambda t: manifold.geodesic(p, q, t))(t), manifold.dist(p, q)
    median, trend = (
        gj.geometric_median(manifold, points),
        gj.geodesic_regression(manifold, points, t),
    )
    assert median.converged
    assert trend.converged
    assert manifold.dist(median.value, manifold.geodesic(p, q, 0.2)) < 0.01 * length
    assert manifold.dist(trend.value.predict(1.5), manifold.geodesic(p, q, 1.5)) < 0.01 * length
    assert_allclose(
        gj.regression_test(manifold, points, t, permutations=99).explained, 1, atol=1e-4
    )


def test_rat_skull_regression_matches_linear_model(data):
    with np.load(data / "landmarks/rat_growth.npz") as rats:
        shapes, rat, age = rats["landmarks"], rats["rat"], np.log(rats["age_days"])
    space = gj.Kendall(8, 2)
    manifold, points = space.manifold, space.encode(shapes)
    fit = gj.geodesic_regression(manifold, points, age).value
    # The shapes are close together, so a linear model of their coordinates explains as much.
    mean, aligned, _ = map(np.ravel, gj.generalised_procrustes(shapes).value)
    flat = aligned.reshape(len(age), -1) @ (np.eye(16) - np.outer(mean, mean))
    residuals = np.polyfit(age, flat, 1, full=True)[1]
    assert_allclose(fit.r_squared, 1 - residuals.sum() / len(age) / flat.var(0).sum(), atol=0.003)
    assert gj.regression_test(manifold, points, age, persons=rat, permutations=999).p_value == 0.001
    trajectories = gj.fit_trajectories(manifold, points, age, rat).value
    common = manifold.transport(fit.point, trajectories.mean, fit.velocities[0])
    assert np.linalg.norm(trajectories.rates.mean(axis=0) - common) < 0.01 * np.linalg.norm(common)


@pytest.mark.slow
def test_periodic_regression_explains_cardiac_cycle(data):
    with np.load(data / "heart/left_ventricle.npz") as heart:
        frames = gj.Cohort(heart["vertices"], heart["faces"])
    space, phase = gj.FundamentalCoordinates(frames[0]), 2 * np.pi * np.arange(25) / 25
    waves = np.column_stack([function(k * phase) for k in (1, 2) for function in (np.cos, np.sin)])
    solution = gj.geodesic_regression(space.manifold, space.encode(frames), waves)
    assert solution.converged
    errors = gj.procrustes_distance(
        space.decode(solution.value.predict(waves)), frames.vertices, "size-and-shape"
    )
    motion = gj.procrustes_distance(frames.vertices.mean(axis=0), frames.vertices, "size-and-shape")
    assert np.sum(errors**2) < 0.1 * np.sum(motion**2)


@pytest.mark.parametrize(
    ("covariates", "cause"),
    [
        (np.ones(40), "same for all subjects"),
        (np.outer(np.arange(40), [1, 2]), "collinear"),
        (np.arange(39), "shape"),
        (np.r_[np.nan, :39], "Subject 0 lacks"),
        (["F", "M"] * 20, "design_matrix"),
    ],
)
def test_regression_rejects_invalid_covariates(covariates, cause):
    with pytest.raises(gj.InputError, match=cause):
        gj.geodesic_regression(SPHERE, sample_spherical_cap()[0], covariates)


@pytest.mark.slow
def test_regression_converges_with_a_flipped_cell(rng):
    manifold, t = gj.Power(gj.GL3(), np.ones(200)), np.linspace(-1, 1, 12)
    rotation_vectors = np.tile(np.outer(0.3 * t, [0, 0, 1])[:, None], (1, 200, 1))
    rotation_vectors[::2, 0] = 3.1 * normalise(rng.normal(size=(6, 3)))
    matrices = (
        Rotation.from_rotvec(rotation_vectors.reshape(-1, 3)).as_matrix().reshape(12, 200, 3, 3)
    )
    matrices[:, 0] *= rng.uniform(0.2, 5, (12, 1, 3))
    points = jax.vmap(jax.vmap(manifold.atom.from_matrix))(matrices)
    solution = gj.geodesic_regression(manifold, points, t)
    assert solution.converged
    expected = np.eye(9)[7, :, None] * 0.3 * np.sqrt(2) + np.zeros(199)
    assert_within_rounding(solution.value.velocities.reshape(9, 200)[:, 1:], expected, 1)
