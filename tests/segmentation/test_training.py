import numpy as np
import pytest

import geomjax as gj
from geomjax.segmentation import train_segmenter
from geomjax.segmentation.training_set import build_training_set


@pytest.fixture(scope="module")
def phantoms():
    return gj.datasets.generate_phantoms(6)


def test_phantom_landmarks_lie_on_the_boundary_of_the_labels(phantoms):
    for labels, landmarks in zip(phantoms.label_images, phantoms.landmarks, strict=True):
        coverage = labels.with_voxels(labels.voxels > 0).downsample().sample(landmarks)
        assert ((coverage > 0.15) & (coverage < 0.7)).all()


def test_model_frame_has_unit_radius_and_poses_restore_the_shapes(phantoms):
    data = build_training_set(phantoms.images, gj.Cohort(phantoms.landmarks))
    assert np.sum(data.template.vertices**2, axis=1).mean() == pytest.approx(1, rel=1e-5)
    np.testing.assert_allclose(data.poses.apply(data.aligned), phantoms.landmarks, atol=1e-4)
    actual = data.pyramids.select(4).sample(data.vertices[4], 1.0)[:, 0]
    expected = phantoms.images[4].normalise().sample(phantoms.landmarks[4])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "unet"}, "method must be one of"),
        ({"space": "flat"}, "No representation named 'flat'"),
        ({"names": ["a"]}, "names must have an entry for each of 6"),
        ({"effort": 0}, "effort must be"),
    ],
)
def test_invalid_option_is_rejected(options, message, phantoms):
    with pytest.raises(gj.InputError, match=message):
        train_segmenter(phantoms.images, phantoms.landmarks, **options)


@pytest.mark.parametrize(("offset", "message"), [(np.nan, "missing"), (500, "outside its image")])
def test_invalid_shape_is_reported_by_row(offset, message, phantoms):
    landmarks = phantoms.landmarks.copy()
    landmarks[3] += offset
    with pytest.raises(gj.BadSubjects, match=message) as error:
        train_segmenter(phantoms.images, landmarks)
    assert [*error.value.faults] == [3]


def test_too_few_images_are_rejected(phantoms):
    with pytest.raises(gj.InputError, match="at least 5 images"):
        train_segmenter(phantoms.images[:3], phantoms.landmarks[:3])
