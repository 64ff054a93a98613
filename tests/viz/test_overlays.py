"""Shapes over images."""

import base64
import io

import numpy as np
import trimesh
from PIL import Image as Picture

import geomjax as gj
from tests.helpers.commands import INJECTION_STRING


def decode_picture(trace):
    content = base64.b64decode(trace.source.partition(",")[2])
    return gj.images.Image(np.array(Picture.open(io.BytesIO(content)).convert("L")))


def test_contours_follow_level_of_ball_in_each_slice():
    grid, centre = gj.images.Image(np.zeros((30, 40, 20)), np.diag([-1, 1, 2, 1])), [-15, 18, 20]
    image = grid.with_voxels(np.linalg.norm(grid.compute_grid_points() - centre, axis=-1))
    ball = trimesh.creation.icosphere(3, radius=8)
    traces = gj.viz.overlay(image, gj.Mesh(ball.vertices + centre, ball.faces)).data
    assert len(traces) == 6
    for picture, contour in zip(traces[::2], traces[1::2], strict=True):
        points = np.column_stack([contour.x - picture.x0, contour.y - picture.y0])
        values = decode_picture(picture).sample(points[np.isfinite(points[:, 0])])
        assert np.ptp(values) < 12  # of 255, which span about 14 mm


def test_landmark_lies_on_its_pixel_and_its_label_is_escaped():
    voxels = np.zeros((30, 50))
    voxels[5:8, 39:42] = 1
    mesh = gj.Mesh([[40, 6], [10, 20]], landmark_labels=[INJECTION_STRING, "b"])
    picture, markers = gj.viz.overlay(gj.images.Image(voxels), mesh).data
    values = decode_picture(picture).sample(np.column_stack([markers.x, markers.y]))
    np.testing.assert_allclose(values, [255, 0], atol=10)
    assert "<" not in markers.text[0]
