"""Appearance models of images whose deformations are known."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RBFInterpolator

import geomjax as gj
from geomjax.segmentation import fit_appearance_model, learn_appearance_model
from geomjax.segmentation.warp import Warp
from tests.helpers.marks import mark_slow
from tests.helpers.regions import build_grid

SIDES = {2: 64, 3: 28}


def generate_images(count, dimension=2, channel_count=1):
    """Return deformed copies of a pattern, their landmarks, and each map to the pattern."""
    rng, side = np.random.default_rng(0), SIDES[dimension]
    grid = build_grid((side,) * dimension)
    centres = side * rng.uniform(-0.5, 0.5, (30 * dimension**2 // 2, dimension))
    colours = rng.normal(size=(len(centres), channel_count))
    corners = side * 0.5 * (np.indices([2] * dimension).reshape(dimension, -1).T - 0.5)
    images, landmarks, maps = [], [], []
    for _ in range(count):
        scores = rng.normal(size=(dimension + 2, dimension))

        def to_pattern(x, scores=scores):
            u = 2 * x / side
            fields = np.concatenate([u, u[..., :1] ** 2, np.ones_like(u[..., :1])], axis=-1)
            return x + 0.012 * side * fields @ scores

        offsets = to_pattern(grid.compute_grid_points())[..., None, :] - centres
        voxels = np.exp(-np.sum(offsets**2, axis=-1) / (0.08 * side) ** 2) @ colours
        voxels = rng.uniform(1, 9) * (voxels + rng.normal(1, 0.02, voxels.shape))
        points = corners
        for _ in range(20):
            points = points + corners - to_pattern(points)
        images.append(grid.with_voxels(voxels))
        landmarks.append(points)
        maps.append(to_pattern)
    return images, np.array(landmarks), maps


def correlate(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


def test_warp_matches_the_thin_plate_spline(rng):
    template, displacements = rng.normal(size=(2, 7, 2))
    grid = build_grid((90, 70), 0.02)
    expected = RBFInterpolator(template, displacements)(grid.compute_grid_points().reshape(-1, 2))
    field = jax.jit(Warp.interpolate)(Warp.from_grid(grid, template), displacements)
    assert np.abs(field.reshape(-1, 2) - expected).mean() < 2e-3 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("dimension", "channel_count", "x64"),
    [(2, 1, False), mark_slow(2, 3, True), mark_slow(3, 1, False)],
)
def test_model_synthesises_and_finds_an_unseen_image(dimension, channel_count, x64):
    (image, *images), (shape, *shapes), _ = generate_images(16, dimension, channel_count)
    with jax.enable_x64(x64):
        model = fit_appearance_model(images, np.array(shapes))
        synthesis = np.asarray(model.synthesise(model.scores(image, shape), image, shape).voxels)
        vertices = np.asarray(model.search(image, shape + 1.5).value_or_raise())
    is_drawn = synthesis != 0
    assert is_drawn.mean() > 0.5**dimension
    assert correlate(synthesis[is_drawn], image.voxels.reshape(synthesis.shape)[is_drawn]) > 0.9
    assert np.linalg.norm(vertices - shape, axis=1).mean() < 0.4


@pytest.mark.slow
def test_combined_modes_couple_shape_and_texture():
    """The disc's brightness follows the rectangle's width, so one mode predicts both."""
    grid, widths = build_grid((60, 60)), np.linspace(12, 20, 9)
    x, y = np.moveaxis(grid.compute_grid_points(), -1, 0)
    images = [
        grid.with_voxels(
            np.clip(w - abs(x), 0, 1) * np.clip(14 - abs(y), 0, 1)
            + (w - 16) / 8 * np.exp(-((x / w) ** 2 + (y / 14) ** 2) * 5)
        )
        for w in widths
    ]
    shapes = np.array([[[-w, -14], [w, -14], [w, 14], [-w, 14]] for w in widths])
    model = fit_appearance_model(images, shapes)
    assert model.pca.variances[0] > 0.9 * model.pca.total_variance
    scores = [model.scores(*pair)[:1] for pair in zip(images, shapes, strict=True)]
    extents = np.array([np.ptp(model.shape(x), axis=0) for x in scores])
    assert_allclose(extents[:, 0] / extents[:, 1], widths / 14, rtol=0.04)
    assert correlate([model.texture(x).sample(np.zeros(2)) for x in scores], widths) > 0.99


@pytest.mark.slow
def test_landmarks_constrain_the_search_where_the_image_is_hidden():
    (image, *images), (shape, *shapes), _ = generate_images(16)
    model, known = fit_appearance_model(images, np.array(shapes)), shape.copy()
    hidden = image.with_voxels(np.random.default_rng(0).normal(size=image.voxels.shape))
    known[0] = np.nan
    free, constrained = (model.search(hidden, shape + 3, x).value for x in (None, known))
    assert_array_equal(constrained[1:], np.float32(shape[1:]))
    assert np.linalg.norm(constrained[0] - shape[0]) < 0.3 * np.linalg.norm(free[0] - shape[0])
    with pytest.raises(gj.InputError, match="landmarks must have shape"):
        model.search(image, shape, shape[1:])


@pytest.mark.slow
@pytest.mark.parametrize("dimension", [2, 3])
def test_learning_recovers_known_deformations_without_landmarks(dimension):
    images, _, maps = generate_images(16, dimension)
    _, vertices, correlations = learn_appearance_model(images).value_or_raise()

    def measure_spread(shapes):
        points = np.array([to_pattern(x) for to_pattern, x in zip(maps, shapes, strict=True)])
        return np.linalg.norm(points - points.mean(axis=0), axis=-1).mean()

    assert measure_spread(vertices) < 0.25 * measure_spread([vertices.mean(axis=0)] * 16)
    assert correlations.min() > 0.95


@pytest.mark.slow
def test_learning_reports_non_convergence_and_an_unrelated_image():
    images = generate_images(16)[0]
    images[5] = images[5].with_voxels(images[5].voxels[::-1])
    solution = learn_appearance_model(images, max_rounds=0)
    assert not solution.converged
    correlations = learn_appearance_model(images).value.correlations
    assert correlations[5] < 0.6 < np.delete(correlations, 5).min()
