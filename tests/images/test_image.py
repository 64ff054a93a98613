import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.images import Image
from geomjax.images.pyramid import build_pyramid, build_pyramids, compute_levels


def create_oblique_image(rng, shape, spacing):
    dimension = len(shape)
    affine = np.eye(dimension + 1)
    rotation = Rotation.from_rotvec([0, 0, 0.4] if dimension == 2 else [0.2, -0.5, 0.4])
    affine[:-1] = np.c_[rotation.as_matrix()[:dimension, :dimension] * spacing, [7] * dimension]
    return Image(rng.random(shape).astype(np.float32), affine)


@pytest.mark.parametrize("shape", [(7, 5), (6, 4, 5), (6, 1, 5)])
def test_sample_matches_scipy_inside_and_outside(shape, rng):
    image = create_oblique_image(rng, shape, [0.5, 2.0, 1.0][: len(shape)])
    indices = rng.uniform(-2, 8, (4, 30, len(shape)))
    points = indices @ image.affine[:-1, :-1].T + image.affine[:-1, -1]
    expected = ndimage.map_coordinates(image.voxels, indices.T, order=1, mode="nearest").T
    np.testing.assert_allclose(image.sample(points), expected, atol=1e-5)


def test_picture_coordinates_are_column_and_row(rng):
    voxels = rng.integers(0, 256, (4, 6, 3), np.uint8)
    image = Image(voxels[..., 0]).with_voxels(voxels)
    np.testing.assert_array_equal(image.sample([[5, 1], [0, 3]]), voxels[[1, 3], [5, 0]])


def test_sample_has_exact_derivatives_on_a_linear_ramp(rng):
    image, slope = create_oblique_image(rng, (6, 6, 6), [1, 2, 3]), np.array([0.5, -2, 3])
    image = image.with_voxels(image.compute_grid_points() @ slope)
    point = image.to_world([2.3, 1.6, 3.1])
    gradient = jax.jit(jax.grad(Image.sample, argnums=1))(image, point)
    np.testing.assert_allclose(gradient, slope, rtol=1e-4)
    weights = jax.grad(lambda voxels: image.with_voxels(voxels).sample(point))(image.voxels)
    assert weights[2, 1, 3] == pytest.approx(0.7 * 0.4 * 0.9, rel=1e-4)
    profile = image.sample_profiles(point, np.array([0.0, 1, 0]), [-1, 0, 1])
    np.testing.assert_allclose(profile, point @ slope + np.array([2, 0, -2]), atol=1e-4)


def test_sample_maps_over_stacked_images(rng):
    images = [create_oblique_image(rng, (5, 6), [1, size]) for size in (1, 2)]
    batch, point = jax.tree.map(lambda *x: jnp.stack(x), *images), np.array([7.5, 10.0])
    actual = jax.vmap(lambda image: image.normalise().sample(point))(batch)
    np.testing.assert_allclose(actual, [x.normalise().sample(point) for x in images], atol=1e-5)


def test_normalise_ignores_gain_offset_and_invalid_voxels(rng):
    voxels = rng.random((60, 70))
    damaged = 6e5 * voxels - 1000
    damaged[0, :3] = 1e12, np.nan, -np.inf
    actual = Image(damaged).normalise().voxels
    np.testing.assert_allclose(actual[1:], (voxels[1:] - 0.005) / 0.99, atol=0.01)
    assert actual[0, 0] == 2
    assert np.isfinite(actual).all()
    assert not Image(np.full((3, 3), 5)).normalise().voxels.any()


def test_downsample_keeps_a_ramp_in_position_and_spares_thick_slices(rng):
    image, slope = create_oblique_image(rng, (13, 12, 5), [1, 1, 3]), np.array([0.5, -2, 3])
    coarse = image.with_voxels(image.compute_grid_points() @ slope).downsample()
    assert coarse.grid_shape == (7, 6, 5)
    expected = coarse.compute_grid_points() @ slope
    np.testing.assert_allclose(coarse.voxels[1:-1, 1:-1], expected[1:-1, 1:-1], atol=1e-9)


def test_pyramids_of_different_sizes_share_one_program(rng):
    trace_count = 0

    @jax.jit
    def sample(pyramid, points, resolution):
        nonlocal trace_count
        trace_count += 1
        return pyramid.sample(points, resolution)[:, 0]

    for shape in (40, 50), (130, 61):
        image = create_oblique_image(rng, shape, [1, 1])
        points, level = image.to_world(rng.uniform(0, 39, (20, 2))), image.normalise()
        for resolution in 1.0, 2.0, 4.0:
            actual = sample(build_pyramid(image), points, resolution)
            np.testing.assert_allclose(actual, level.sample(points), atol=1e-4)
            level = level.downsample()
    assert trace_count == 1


def test_stacked_pyramids_keep_images_apart():
    images = [Image(np.full((20 + 9 * i, 30), float(i))) for i in range(3)]
    pyramids = build_pyramids([compute_levels(image) for image in images])
    corners = np.array([[-50.0, -50], [500, 500]])
    for index in range(3):
        assert (pyramids.select(index).sample(corners, 100.0) == index).all()
    assert pyramids.select(0).contains(np.array([[29.0, 19], [29, 21]])).tolist() == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.zeros(4)], "voxels must be"),
        ([np.zeros((2, 2, 2, 3))], "voxels must be"),
        ([np.zeros((2, 2)), np.eye(2)], "affine must have shape"),
        ([np.zeros((2, 2)), np.zeros((3, 3))], "invertible"),
    ],
)
def test_invalid_image_is_rejected(arguments, message):
    with pytest.raises(gj.InputError, match=message):
        Image(*arguments)
