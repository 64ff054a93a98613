import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

import geomjax as gj
from geomjax.images import Image
from geomjax.segmentation import fit_eigenimages


def test_eigenimages_match_pillow_and_scikit_learn(rng):
    arrays = [rng.random(rng.integers(8, 40, 2), np.float32) for _ in range(12)]
    resized = [PIL.Image.fromarray(x).resize((10, 14), PIL.Image.BICUBIC) for x in arrays]
    rows, images = np.reshape(resized, (12, -1)), [Image(x) for x in arrays]
    expected, model = PCA(4).fit(rows[1:]), fit_eigenimages(images[1:], 4, (14, 10))
    assert_allclose(model.variance_ratios, expected.explained_variance_ratio_, rtol=1e-4)
    assert_allclose(abs(model.modes[0].voxels.ravel() @ expected.components_[0]), 1, rtol=1e-4)
    reconstruction = model.reconstruct(model.scores(images[0])).voxels.ravel()
    assert_allclose(
        reconstruction, expected.inverse_transform(expected.transform(rows[:1]))[0], atol=1e-4
    )


def test_scores_do_not_depend_on_the_storage_order_of_a_colour_volume(rng):
    images = [Image(rng.random((4, 5, 6, 3)), np.eye(4)) for _ in range(3)]
    model = fit_eigenimages(images)
    affine = np.eye(4)[:, [2, 0, 1, 3]] * [-1, 1, 1, 1]
    reordered = Image(images[0].voxels.transpose(2, 0, 1, 3)[::-1], affine)
    assert_allclose(model.reconstruct(model.scores(reordered)).voxels, images[0].voxels, atol=1e-5)


def test_invalid_images_are_reported_by_index():
    images = [Image(np.eye(4)), Image(np.full((4, 4), np.nan)), Image(np.ones((3, 3, 3)))]
    with pytest.raises(gj.BadSubjects, match=r"(?s)1: .*finite.*2: .*2D"):
        fit_eigenimages(images)
    with pytest.raises(gj.InputError, match="grid_shape"):
        fit_eigenimages(images, grid_shape=(4,))
