"""The appearance and level-set methods, from an approximate pose."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import geomjax as gj
from geomjax.images.pyramid import build_pyramid
from geomjax.registration.transforms import fit_similarity
from geomjax.segmentation.active_appearance import ActiveAppearanceSearch, fit_grouped_ridge
from geomjax.segmentation.level_set import LevelSetSearch
from geomjax.segmentation.training_set import build_training_set
from tests.helpers.regions import build_grid, compute_dice, draw_ellipsoid


def test_grouped_ridge_matches_refitting_without_each_group(rng):
    design, targets = rng.normal(size=(12, 20)), rng.normal(size=(12, 2))
    coefficients, predictions = fit_grouped_ridge(design, targets, 3)
    ridge = Ridge(1.0, fit_intercept=False)
    assert_allclose(coefficients, ridge.fit(design, targets).coef_.T)
    assert_allclose(predictions[:3], ridge.fit(design[3:], targets[3:]).predict(design[:3]))


@pytest.mark.slow
def test_level_set_rejects_landmarks():
    images, _, landmarks, _ = gj.datasets.generate_phantoms(5)
    with pytest.raises(gj.InputError, match="enclose a region"):
        LevelSetSearch.train(build_training_set(images, gj.Cohort(landmarks)), jax.random.key(0))


def search_heldout(search_type, images, shapes, label_images=None, is_outline=False):
    """Train without the last four images. Yield the search of each, and its true shape."""
    training_set = build_training_set(images[:-4], gj.Cohort(shapes[:-4]), label_images, is_outline)
    search = search_type.train(training_set._replace(effort=0.2), jax.random.key(0))
    template, run_search = training_set.template.vertices, jax.jit(search_type.search)
    for image, shape in zip(images[-4:], np.float32(shapes[-4:]), strict=True):
        pose = fit_similarity(template, shape + 1, np.ones(len(shape), "f"), with_scale=True)
        yield partial(run_search, search, build_pyramid(image), pose), shape


@pytest.mark.slow
def test_appearance_search_finds_landmarks_and_uses_given_ones():
    images, _, landmarks, _ = gj.datasets.generate_phantoms(28)
    errors = []
    for search, expected in search_heldout(ActiveAppearanceSearch, images, landmarks):
        known = np.where(np.arange(8)[:, None] % 2, np.nan, expected)
        free, constrained = (search(x).vertices for x in (np.nan * known, known))
        assert_allclose(constrained[::2], expected[::2])
        errors.append([np.linalg.norm(x - expected, axis=1)[1::2] for x in (free, constrained)])
    free_error, constrained_error = np.mean(errors, axis=(0, 2))
    assert constrained_error < free_error < 1


@pytest.mark.slow
def test_level_set_keeps_a_hole_and_puts_vertices_on_its_zero_level(rng):
    """The outlines do not describe the hole, which only the label images have."""
    grid, angles = build_grid((56, 56)), np.linspace(0, 2 * np.pi, 32, endpoint=False)
    semi_axes = rng.normal([20, 14], 1.5, (20, 2))
    outlines = semi_axes[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    holes = [draw_ellipsoid(grid, radius).voxels for radius in rng.uniform(4, 7, 20)]
    masks = [draw_ellipsoid(grid, x).voxels & ~y for x, y in zip(semi_axes, holes, strict=True)]
    images = [grid.with_voxels(mask + rng.normal(0, 0.3, mask.shape)) for mask in masks]
    searches = search_heldout(
        LevelSetSearch, images, outlines, [*map(grid.with_voxels, masks)], True
    )
    for (search, outline), mask, hole in zip(searches, masks[-4:], holes[-4:], strict=True):
        vertices, field = search(np.nan * outline)
        is_inside = np.asarray(field.sample(grid.compute_grid_points()) < 0)
        assert compute_dice(is_inside, mask) > 0.96
        assert is_inside[hole].mean() < 0.2
        assert np.abs(field.sample(vertices)).max() < 0.1
        assert np.linalg.norm(vertices - outline, axis=1).mean() < 1
