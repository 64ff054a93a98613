"""Mesh spaces without size, and allometry."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.cli import main
from tests.helpers.rounding import assert_scores_close


def rescale(vertices, sizes):
    centred = vertices - vertices.mean(axis=-2, keepdims=True)
    return centred * np.asarray(sizes)[..., None, None] / measure_size(vertices)[..., None, None]


def measure_size(vertices):
    vertices = np.asarray(vertices, float)
    return np.linalg.norm(vertices - vertices.mean(axis=-2, keepdims=True), axis=(-2, -1))


def test_removing_scale_equals_rescaling_the_input(space_type, femurs, tmp_path):
    vertices = rescale(femurs.vertices, np.geomspace(1, 1e4, 12)[np.arange(12) * 5 % 12])
    model = gj.fit_model(space_type(femurs[0], scale="remove"), vertices, 4, atlas=False)
    equal_size = rescale(vertices, measure_size(femurs.vertices[0]))
    expected = gj.fit_model(space_type(femurs[0]), equal_size, 4, atlas=False)
    assert_allclose(model.variances, expected.variances, rtol=1e-3)
    assert_allclose(measure_size(model.mean_shape), measure_size(femurs.vertices[0]), rtol=1e-5)

    gj.save(tmp_path / "model.npz", model)
    scores = expected.scores(equal_size)
    assert_scores_close(
        gj.load(tmp_path / "model.npz").scores(vertices), scores, expected, multiple=16
    )


@pytest.mark.slow
def test_atlas_without_scale_has_the_mean_size(femurs):
    model = gj.fit_model(gj.FundamentalCoordinates(femurs[0], scale="remove"), femurs)
    assert_allclose(measure_size(model.mean_shape), measure_size(femurs.vertices).mean(), rtol=1e-2)
    assert_allclose(model.shape([0.0]), model.mean_shape, atol=0.05)


@pytest.mark.slow
def test_size_in_fcm_ignores_the_distance_between_structures(femurs):
    def join_with_offset(offset):
        moved = femurs[2].with_vertices(femurs.vertices[2] + offset)
        return gj.join_structures({"femur": femurs[1], "tibia": moved})

    space = gj.FundamentalCoordinates(join_with_offset(0), scale="remove")
    assert (
        space.manifold.dist(
            space.encode(join_with_offset(0)), space.encode(3 * join_with_offset(300).vertices)
        )
        < 1e-3
    )


def test_gradient_is_orthogonal_to_growth(femurs, diseased):
    bscore = gj.fit_bscore(gj.PointDistribution(femurs[0], scale="remove"), femurs, diseased)
    shape = femurs.vertices[1] - femurs.vertices[1].mean(axis=0)
    gradient = jax.grad(bscore.score)(shape)
    assert abs(np.vdot(gradient, shape)) < 1e-4 * np.linalg.norm(gradient) * np.linalg.norm(shape)


def test_space_rejects_invalid_scale(femurs):
    with pytest.raises(gj.InputError, match="scale must be 'keep' or 'remove', got True"):
        gj.PointDistribution(femurs[0], scale=True)


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_regress_on_size_finds_only_planted_allometry(exponent, tmp_path, capsys):
    cohort, sizes = gj.datasets.femur_cohort(30, 150), np.random.default_rng(1).uniform(4, 6, 30)
    aligned = np.array(gj.PointDistribution(cohort[0]).superimposed(cohort))
    aligned[:, :, 0] *= sizes[:, None] ** exponent
    np.savez(tmp_path / "s.npz", vertices=rescale(aligned, sizes), faces=cohort.faces)
    command = ["regress", str(tmp_path / "s.npz"), "--space=pdm", "--on=log(size)"]
    command += ["--permutations=199", "--out", str(tmp_path / "out")]
    assert main(command) == 0
    table = np.genfromtxt(tmp_path / "out/regression.csv", delimiter=",", names=True)
    assert (table["p_value"] < 0.05) == bool(exponent)
    assert main([*command, "--scale=keep"]) == 1
    assert "size on itself" in capsys.readouterr().err
