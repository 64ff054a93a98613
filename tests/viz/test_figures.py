"""The public figures, on small inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj


def test_shape_colours_vertices_by_value(femurs):
    heights = femurs.vertices[0, :, 2]
    figure = gj.viz.shape(femurs[0], heights, "<b>height</b>")
    assert_allclose(figure.data[0].intensity, heights, rtol=1e-6)
    assert figure.layout.coloraxis.colorbar.title.text == "&lt;b&gt;height&lt;/b&gt;"
    with pytest.raises(gj.InputError, match=r"values must have shape \(150,\), got \(149,\)"):
        gj.viz.shape(femurs[0], heights[1:])


def test_scatter_groups_points_by_label():
    scores = np.arange(8).reshape(4, 2)
    figure = gj.viz.scatter(scores, [*"abcd"], ["KL10", "KL2", "KL10", "KL2"])
    assert [(trace.name, trace.text) for trace in figure.data] == [
        ("KL2", ("b", "d")),
        ("KL10", ("a", "c")),
    ]
    assert_array_equal(figure.data[0].y, scores[1::2, 1])
    with pytest.raises(gj.InputError, match="labels must have shape"):
        gj.viz.scatter(scores, labels=["KL2"])
