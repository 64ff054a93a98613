import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.segmentation import fit_probability_atlas
from tests.helpers.regions import build_grid, build_planar_rotation, draw_ellipsoid, move_image

GRID = build_grid((70, 40))


def draw_pair(rng):
    """An ellipse, and a disc whose radius follows the ellipse's width."""
    width = rng.uniform(5, 11)
    labels = draw_ellipsoid(GRID, [16, width], [-15, 0]).voxels.astype(np.uint8)
    labels[draw_ellipsoid(GRID, width + rng.normal(0, 0.3), [18, 0]).voxels] = 2
    rotation = build_planar_rotation(rng.normal(0, 0.1))
    return move_image(GRID.with_voxels(labels), rotation, rng.normal(0, 50, 2))


def test_probabilities_are_the_frequencies_in_the_aligned_images(rng):
    radii = np.array([6, 10, 14, 18])
    discs = [draw_ellipsoid(GRID, radius) for radius in radii]
    atlas = fit_probability_atlas([move_image(x, np.eye(2), rng.normal(0, 9, 2)) for x in discs])
    distances = np.array([0, 8, 12, 16, 20])
    probabilities = atlas.predict(discs[1]).sample(np.outer(distances, [1, 0]))[:, 0]
    assert_allclose(probabilities, np.mean(distances[:, None] < radii, axis=1), atol=0.02)


def test_conditioning_on_a_neighbour_improves_heldout_predictions(rng):
    images = [draw_pair(rng) for _ in range(20)]
    atlas, errors = fit_probability_atlas(images[:14], given=[1]), {True: 0, False: 0}
    for image in images[14:]:
        neighbour = image.with_voxels(image.voxels == 1)
        for conditional in errors:
            prediction = atlas.predict(neighbour, conditional=conditional).voxels[..., 0]
            errors[conditional] += np.sum((prediction - (image.voxels == 2)) ** 2)
    assert errors[True] < 0.5 * errors[False]
    assert_allclose(atlas.predict(images[-1]).voxels, atlas.predict(neighbour).voxels)
    with pytest.raises(gj.InputError, match=r"no voxel with a label in \[1\]"):
        atlas.predict(GRID)


def test_atlas_rejects_unknown_and_missing_labels(rng):
    images = [draw_pair(rng) for _ in range(5)]
    with pytest.raises(gj.InputError, match=r"from \[2\], got \[1\]"):
        fit_probability_atlas(images, [1], given=[1])
    images[3] = images[3].with_voxels(images[3].voxels == 1)
    with pytest.raises(gj.BadSubjects, match=r"shape 3: .*\[2\]"):
        fit_probability_atlas(images, given=[1])
