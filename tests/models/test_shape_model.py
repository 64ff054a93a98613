import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.marks import in_every_space, in_spaces, mark_slow
from tests.helpers.oracle import (
    apply_random_poses,
    measure_relative_gap,
    twist_vertices,
)
from tests.helpers.rounding import (
    assert_congruent,
    assert_scores_close,
    assert_within_rounding,
)


def test_atlas_makes_reference_and_mean_agree_from_any_start(space_type, femurs):
    model, other = (gj.fit_model(space_type(femurs[i]), femurs) for i in (0, 7))
    mean = gj.frechet_mean(model.space.manifold, model.space.encode(femurs)).value
    assert_allclose(model.mean_shape, model.space.reference.vertices)
    assert_within_rounding(
        model.mean_shape.mean(axis=0),
        femurs.vertices[0].mean(axis=0),
        np.abs(femurs.vertices[0]).max(),
        multiple=4,
    )
    assert measure_relative_gap(model.space.decode(mean), np.asarray(model.mean_shape)) < 1e-4
    assert measure_relative_gap(other.mean_shape, np.asarray(model.mean_shape)) < 1e-4
    assert_allclose(other.variances, model.variances, rtol=1e-3)


@pytest.mark.slow
def test_weights_count_as_copies(femurs, diseased):
    weights, space = (
        np.array([2, 1, 0, 1, 1, 3, 1, 0, 1, 0, 2, 0]),
        gj.DifferentialCoordinates(femurs[0]),
    )

    def run_study(rows, weights):
        model = gj.fit_model(space, femurs[rows], 3, weights=weights)
        bscore = gj.fit_bscore(model.space, femurs[rows], diseased[rows], weights=weights)
        return model.variances, model.mean_shape, model.scores(femurs), bscore.score(femurs)

    copied = run_study(np.repeat(range(12), weights), None)
    for actual, expected in zip(run_study(slice(None), weights), copied, strict=True):
        assert_within_rounding(actual, expected, multiple=64)


@pytest.mark.parametrize("space_type", [gj.DifferentialCoordinates, gj.FundamentalCoordinates])
def test_balanced_omega_gives_rotations_half_of_the_variance(space_type, femurs):
    space = space_type(femurs[0], omega=7)
    space = space.with_metric(omega=gj.balanced_omega(space, femurs))
    pca = gj.fit_model(space, femurs, atlas=False).pca
    rotations = pca.modes[:, : space.manifold.factors[0].dim]
    assert_allclose(pca.variances @ (rotations**2).sum(axis=1) / pca.total_variance, 0.5, 1e-4)
    with pytest.raises(gj.InputError, match="rotations do not vary"):
        gj.balanced_omega(space, femurs.vertices[0] * np.linspace(1, 2, 12)[:, None, None])


def test_atlas_reports_non_convergence(femurs):
    solution = gj.fit_atlas(gj.PointDistribution(femurs[0]), femurs, max_rounds=1)
    assert not solution.converged
    assert solution.residual > 1e-4


@in_every_space
def test_scores_are_centred_uncorrelated_and_invertible(space_type, femurs):
    model = gj.fit_model(space_type(femurs[0]), femurs, atlas=False)
    scores = np.asarray(model.scores(femurs))
    assert_within_rounding(model.space.reference.vertices, femurs.vertices[0], multiple=4)
    assert_scores_close(scores.mean(axis=0), 0, model)
    assert_within_rounding(scores.T @ scores / 12, np.diag(model.variances), model.total_variance)
    assert_within_rounding(model.variances.sum(), model.total_variance, multiple=32)
    assert_scores_close(jax.jit(model.scores)(femurs.vertices[3]), scores[3], model)
    assert_congruent(model.shape(scores[3]), femurs.vertices[3])
    assert_within_rounding(model.shape([]), model.mean_shape)
    with pytest.raises(gj.InputError, match="at most 11"):
        model.shape(np.zeros(12))


def test_sampled_shapes_have_the_models_spread(femurs):
    model = gj.fit_model(gj.PointDistribution(femurs[0]), femurs, 3)
    assert_allclose(
        model.scores(model.sample(jax.random.key(0), 2000)).var(0), model.variances, 0.1
    )


@pytest.mark.slow
@in_spaces("pdm", "dcm", "fcm")  # test_spaces.py checks both for GLM's distances
def test_results_depend_on_neither_poses_nor_unit(space_type, femurs, diseased):
    def run_study(shapes):
        model = gj.fit_model(space_type(gj.Mesh(shapes[0], femurs.faces)), shapes)
        bscores = gj.fit_bscore(model.space, shapes, diseased).score(shapes)
        fractions = model.variances / model.total_variance
        return bscores, fractions, model.scores(shapes) / np.sqrt(model.total_variance)

    changed = run_study(1e-3 * apply_random_poses(femurs.vertices, shift=1e5))
    for actual, expected in zip(changed, run_study(femurs.vertices), strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=2e-4)


def test_one_shape_is_its_own_mean(space_type, femurs):
    model = gj.fit_model(space_type(femurs[0]), femurs[3:4])
    assert_congruent(model.mean_shape, femurs.vertices[3])
    assert model.variances.shape == (0,)
    assert model.total_variance < 1e-6
    assert model.scores(femurs).shape == (12, 0)
    assert_congruent(model.sample(jax.random.key(0)), femurs.vertices[3])


@pytest.mark.parametrize("posed", [False, True])
def test_identical_shapes_have_no_variance_and_no_bscore(space_type, femurs, diseased, posed):
    copies = np.repeat(femurs.vertices[3:4], 12, axis=0)
    copies = apply_random_poses(copies) if posed else copies
    model = gj.fit_model(space_type(femurs[0]), copies)
    assert_congruent(model.mean_shape, copies[0])
    assert model.total_variance == 0
    assert not model.variances.any()
    assert not model.scores(femurs).any()
    with pytest.raises(gj.InputError, match="same mean"):
        gj.fit_bscore(model.space, copies, diseased)
    copies[diseased] = femurs.vertices[diseased]
    with pytest.raises(gj.InputError, match="do not vary"):
        gj.fit_bscore(model.space, copies, diseased)


def test_fit_reports_invalid_training_shapes(femurs, diseased):
    shapes = femurs.vertices.copy()
    shapes[2, 40] = np.inf
    shapes[4, femurs.faces[0, 0]] = shapes[4, femurs.faces[0, 1]]
    cohort, space = (
        gj.Cohort(shapes, femurs.faces, femurs.names),
        gj.FundamentalCoordinates(femurs[0]),
    )
    with pytest.raises(gj.InputError, match=r"femur_03: vertex 40 .*\n.*femur_05: triangle 0 "):
        gj.fit_model(space, cohort)
    with pytest.raises(gj.InputError, match="shape 2: vertex 40"):
        gj.fit_bscore(space, shapes, diseased)
    traced = jax.jit(lambda shapes: gj.fit_model(space, shapes, 3, atlas=False).variances)
    assert np.isnan(traced(shapes)).all()


def test_weights_alone_can_be_traced(femurs, diseased):
    space, weights = gj.PointDistribution(femurs[0]), np.arange(1.0, 13)

    def run_study(weights):
        model = gj.fit_model(space, femurs, 2, atlas=False, weights=weights)
        return *model.variances, *gj.fit_bscore(space, femurs, diseased, weights=weights).spreads

    assert_allclose(jax.jit(run_study)(weights), run_study(weights), rtol=1e-4)
    with pytest.raises(gj.InputError, match="Too few healthy shapes have a weight"):
        run_study(1.0 * diseased)


def test_an_atlas_cannot_be_traced(femurs):
    space, shapes = gj.FundamentalCoordinates(femurs[0]), femurs.vertices
    with pytest.raises(gj.InputError, match="atlas=False"):
        jax.jit(lambda shapes: gj.fit_model(space, shapes))(shapes)


@pytest.mark.parametrize("space_type", ["dcm", mark_slow("glm")], indirect=True)
def test_a_half_turn_is_reported_by_subject(space_type, femurs):
    shapes = femurs.vertices.copy()
    shapes[0], shapes[5] = twist_vertices(shapes[0]), twist_vertices(shapes[5], revolutions=0.2)
    with pytest.raises(gj.BadSubjects, match=r"shape 0: .* half turn .* FCM") as error:
        gj.fit_model(space_type(femurs[1]), shapes)
    assert [*error.value.faults] == [0]


def test_shape_outside_the_domain_has_nan_scores(femurs, diseased):
    space, shapes = gj.DifferentialCoordinates(femurs[0]), femurs.vertices.copy()
    model, bscore = gj.fit_model(space, femurs, atlas=False), gj.fit_bscore(space, femurs, diseased)
    shapes[3] = twist_vertices(shapes[3])
    for scores in model.scores(shapes)[:, 0], bscore.score(shapes):
        assert np.flatnonzero(np.isnan(scores)).tolist() == [3]
