"""First and second derivatives of the matrix functions, against finite differences."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import geomjax as gj
from tests.helpers.oracle import assert_derivatives

HALF_TURN = Rotation.from_rotvec([1, 2, 2] * np.array(3.1 / 3)).as_matrix()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "points"),
    [
        (gj.polar, [np.eye(3), [[1, 2, 0], [-1, 0.5, 0], [0, 3, 0]]]),
        (gj.polar, [np.eye(3)[:, :2], [[1, 2], [-1, 0.5], [0, 3]]]),
        (gj.so3_exp, [[0, 0, 0], [1, 2, 2]]),
        (gj.so3_log, [np.eye(3), HALF_TURN]),
        (gj.spd_exp, [np.zeros((3, 3)), np.diag([1, 1, -1])]),
        (gj.spd_log, [np.eye(3), np.diag([2, 2, 1])]),
        (gj.spd_log, [np.eye(2), np.diag([3, 1])]),
        (gj.gl_exp, [np.zeros((3, 3)), np.eye(3, k=1), np.diag([1, 1, -1]), 3 * HALF_TURN]),
        (
            gj.gl_log,
            [np.eye(3), np.eye(3) + np.eye(3, k=1), np.diag([2, 2, 1]), np.diag([9, 1, 1])]
            + [Rotation.from_rotvec([0, 0, angle]).as_matrix() for angle in (1, 2.95)],
        ),
    ],
    ids=["polar", "polar32", "so3 exp", "so3 log", "exp3", "log3", "log2", "gl exp", "gl log"],
)
def test_matrix_function_derivatives_at_repeated_eigenvalues(x64, function, points):
    assert_derivatives(function, np.array(points, float))
