"""Correspondence of training shapes, against ellipses and ellipsoids."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.images import Image
from geomjax.segmentation.training_shapes import find_training_shapes

RADII = np.array([20, 9])


def rotate(points, angle):
    return points @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def draw_ellipse(centre, angle=0.0):
    points = np.indices((130, 80)).T
    return np.linalg.norm(rotate(points - centre, -angle) / RADII, axis=-1) < 1


def test_outlines_have_equal_steps_positive_area_and_one_start():
    angles, centres = np.linspace(-0.6, 0.6, 5), [40, 40] + 3 * np.arange(5)[:, None]
    masks = [Image(draw_ellipse(*x).astype(np.uint8)) for x in zip(centres, angles, strict=True)]
    masks[1] = Image(masks[1].voxels.T, np.eye(3))  # the other handedness of the array's axes
    shapes = find_training_shapes(masks)
    assert shapes.is_outline
    assert not shapes.faults
    local = np.array(
        [rotate(x - c, -a) for x, c, a in zip(shapes.cohort.vertices, centres, angles, strict=True)]
    )
    assert_allclose(np.linalg.norm(local / RADII, axis=-1), 1, atol=0.07)
    assert np.linalg.norm(local - local.mean(axis=0), axis=-1).max() < 1.5
    following = np.roll(local, -1, axis=1)
    steps = np.linalg.norm(following - local, axis=-1)
    assert_allclose(steps, steps.mean(), rtol=0.05)
    areas = np.sum(local[..., 0] * following[..., 1] - local[..., 1] * following[..., 0], 1) / 2
    assert_allclose(areas, [mask.voxels.sum() for mask in masks], rtol=0.01)


def test_components_are_matched_and_invalid_masks_are_named():
    masks = [draw_ellipse([30, 40 + y]) | draw_ellipse([95, 40 - y]) for y in (-9, 9, 0)]
    masks += [
        draw_ellipse([30, 40]),
        np.zeros((80, 130), bool),
        np.random.default_rng(0).random((9, 9)),
    ]
    masks[0][0, 0] = True  # a stray pixel
    shapes = find_training_shapes([Image(mask * 255) for mask in masks], [*"abcdef"])
    assert shapes.cohort.names == ("a", "b", "c")
    centres = [x.vertices.mean(axis=1)[:, 0] for x in gj.split_structures(shapes.cohort).values()]
    assert_allclose(sorted(map(list, centres)), [[30] * 3, [95] * 3], atol=0.2)
    assert [np.unique(image.voxels).tolist() for image in shapes.label_images] == [[0, 255]] * 3
    assert "d has 1 component of label_255, but most subjects have 2" in shapes.faults[3]
    assert "empty" in shapes.faults[4]
    assert "intensities" in shapes.faults[5]


def test_labels_form_one_structure_only_if_they_usually_touch():
    body = draw_ellipse([30, 40]) * (1 + (np.arange(130) > 30))
    masks = [np.maximum(body, 3 * draw_ellipse([x, 40])) for x in (95, 90, 68)]
    shapes = find_training_shapes([*map(Image, masks)])
    assert [name for name, _ in shapes.cohort.structures] == ["label_1_2", "label_3"]
    assert not shapes.faults


def test_corresponding_meshes_pass_through(femurs):
    shapes = find_training_shapes([*femurs])
    assert_allclose(shapes.cohort.vertices, femurs.vertices, rtol=0)
    assert shapes.label_images is None


def test_landmarks_are_ordered_by_label(rng):
    points, labels = rng.normal(size=(4, 2)), ["nose", "chin", "ear", "eye"]
    meshes = [gj.Mesh(points, landmark_labels=labels)] * 2
    meshes += [gj.Mesh(points[::-1], landmark_labels=labels[::-1]), gj.Mesh(points[:3])]
    shapes = find_training_shapes(meshes)
    assert_allclose(shapes.cohort.vertices, [points] * 3)
    assert [*shapes.faults] == [3]
    assert not shapes.is_outline


def test_mixed_targets_are_rejected():
    with pytest.raises(gj.InputError, match="either label images or meshes"):
        find_training_shapes([Image(draw_ellipse([40, 40])), gj.Mesh(np.eye(2))])


@pytest.mark.slow
@pytest.mark.optimised
def test_two_bodies_are_registered_onto_their_surfaces(rng):
    grid = Image(np.zeros((50, 26, 14)), np.diag([-1, 1, 1.5, 1]))
    radii, centres = rng.normal([10, 7, 5], 0.4, (5, 2, 3)), np.array([[-12, 12, 9], [-37, 13, 10]])
    offsets = grid.compute_grid_points()[..., None, :] - centres
    masks = [(np.linalg.norm(offsets / x, axis=-1) < 1) @ [1, 2] for x in radii]
    shapes = find_training_shapes([*map(grid.with_voxels, masks)])
    assert not shapes.faults
    for index, cohort in enumerate(gj.split_structures(shapes.cohort).values()):
        local = (cohort.vertices - centres[index]) / radii[:, index, None]
        assert np.abs(np.linalg.norm(local, axis=-1) - 1).mean() < 0.03
        # An ellipsoid fits equally well after a half turn, but the images' pose must be kept.
        assert np.linalg.norm(local - local.mean(axis=0), axis=-1).mean() < 0.15
