import jax
import numpy as np
import pytest
from scipy import ndimage

import geomjax as gj
from geomjax.images import Image
from geomjax.segmentation import train_segmenter

pytestmark = [pytest.mark.slow, pytest.mark.optimised]
TRAINING, TEST = slice(6, None), slice(6)


def compute_dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


def measure_error(result, expected):
    return np.linalg.norm(result.vertices - expected, axis=1).mean()


@pytest.fixture(scope="module")
def phantoms():
    return gj.datasets.generate_phantoms(100)


@pytest.fixture(scope="module")
def segmenter(phantoms):
    return train_segmenter(phantoms.images[TRAINING], phantoms.landmarks[TRAINING], effort=0.3)


def test_landmarks_are_found_in_unseen_images(segmenter, phantoms):
    results = [*segmenter.segment_all(iter(phantoms.images[TEST]))]
    assert [(result.cause, result.mask) for result in results] == [(None, None)] * 6
    assert max(map(measure_error, results, phantoms.landmarks[TEST], strict=True)) < 1.2
    assert np.array_equal(results[2].vertices, segmenter.segment(phantoms.images[2]).vertices)


def test_result_does_not_depend_on_storage(segmenter, phantoms):
    image = phantoms.images[0]
    flip = np.array([[0, -1, image.grid_shape[0] - 1], [1, 0, 0], [0, 0, 1]])
    variants = [
        image.with_voxels(1e4 * image.voxels.astype(float) - 7e5),
        image.with_channel_count(3),
        Image(image.voxels[::-1].T, image.affine @ flip),
    ]
    expected = segmenter.segment(image).vertices
    assert max(measure_error(segmenter.segment(x), expected) for x in variants) < 0.2


@pytest.mark.parametrize(
    "matrix", [np.eye(2) * 1e-3, np.eye(2) * 5, [[0, -1], [1, 0]]], ids=["m", "enlarged", "rotated"]
)
def test_pose_search_covers_other_sizes_and_angles(matrix, segmenter, phantoms):
    image, transform = phantoms.images[1], np.eye(3)
    transform[:2, :2] = matrix
    result = segmenter.segment(Image(image.voxels, transform @ image.affine))
    assert result.cause is None
    restored = result._replace(vertices=result.vertices @ np.linalg.inv(matrix).T)
    assert measure_error(restored, phantoms.landmarks[1]) < 1.2


def test_given_landmarks_select_one_of_two_structures(segmenter, phantoms):
    first, second = (image.normalise().voxels[:80, :80] for image in phantoms.images[2:4])
    image = Image(np.hstack([first, second]))
    for expected in phantoms.landmarks[2], phantoms.landmarks[3] + [80, 0]:
        known = np.where(np.arange(8)[:, None] == 2, expected, np.nan)
        result = segmenter.segment(image, known)
        np.testing.assert_allclose(result.vertices[2], expected[2], rtol=1e-6)
        assert measure_error(result, expected) < 1.2


def test_images_of_something_else_are_flagged(segmenter, phantoms, rng):
    voxels = phantoms.images[0].voxels
    noise = rng.normal(size=voxels.shape)
    others = [noise, ndimage.gaussian_filter(noise, 4), -voxels, voxels[:, :42]]
    assert all(result.cause for result in segmenter.segment_all(map(Image, others)))


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (Image(np.ones((80, 80))), "constant"),
        (Image(np.full((80, 80), np.nan)), "constant"),
        (Image(np.eye(9)[None]), "is 3D"),
        (Image(np.eye(80), np.diag([1e3, 1e3, 1]), "mm"), "voxel size"),
        (Image(np.eye(80), np.diag([1e-3, 1e-3, 1]), "mm"), "voxel size"),
    ],
)
def test_unusable_image_gives_a_cause_and_no_shape(image, cause, segmenter):
    result = segmenter.segment(image)
    assert cause in result.cause
    assert np.isnan(result.vertices).all()


def test_loaded_segmenter_gives_the_same_result_in_float64_mode(segmenter, phantoms, tmp_path):
    expected = segmenter.segment(phantoms.images[0]).vertices
    gj.save(tmp_path / "segmenter.npz", segmenter)
    with jax.enable_x64(True):
        [result] = gj.load(tmp_path / "segmenter.npz").segment_all(phantoms.images[:1])
    np.testing.assert_allclose(result.vertices, expected, atol=1e-3)


def test_masks_of_volumes_keep_labels_apart():
    """The tests of the command check this for planar images."""
    phantoms = gj.datasets.generate_phantoms(15, dimension=3)
    images, labels = phantoms.images, phantoms.label_images
    segmenter = train_segmenter(images[:12], labels[:12], space="fcm", effort=0.15)
    assert segmenter.labels == (1, 2)
    assert segmenter.search.model.space.name == "fcm"
    for result, expected in zip(segmenter.segment_all(images[12:]), labels[12:], strict=True):
        assert result.cause is None
        np.testing.assert_array_equal(result.mask.affine, expected.affine)
        for label in 1, 2:
            assert compute_dice(result.mask.voxels == label, expected.voxels == label) > 0.85


def test_real_hips_meet_the_accuracy_target(data):
    table = np.genfromtxt(data / "hip_xrays/images.csv", None, delimiter=",", names=True)
    landmarks = np.array([[table[f"{axis}{i}"] for axis in "xy"] for i in range(8)])
    landmarks, is_training = landmarks.transpose(2, 0, 1), table["split"] == "train"
    training, test = (
        [gj.read_image(data / "hip_xrays" / name) for name in table["image"][rows]]
        for rows in (is_training, ~is_training)
    )
    results = [*train_segmenter(training, landmarks[is_training], effort=0.3).segment_all(test)]
    errors = np.array([*map(measure_error, results, landmarks[~is_training], strict=True)])
    assert np.median(errors) < 2.5
    assert np.mean((errors < 5) & [result.cause is None for result in results]) >= 0.9
