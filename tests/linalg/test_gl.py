"""The general matrix exponential and logarithm, against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm, expm_cond, expm_frechet, logm, polar
from scipy.spatial.transform import Rotation

import geomjax as gj
from tests.helpers.rounding import assert_within_rounding

pytestmark = pytest.mark.filterwarnings("ignore:logm result may be inaccurate")


MATRIX_COUNT = 60


def generate_matrices(kind):
    rng = np.random.default_rng(0)
    noise, axes = (
        rng.normal(size=(MATRIX_COUNT, 3, 3)),
        Rotation.random(MATRIX_COUNT, rng).as_matrix(),
    )
    a, b = np.exp(rng.normal(size=(2, MATRIX_COUNT, 1, 1)))

    def build_rotations(angles):
        return Rotation.from_rotvec(axes[:, 0] * angles[:, None]).as_matrix()

    def conjugate(m):
        return axes @ m @ axes.mT

    skewed = np.eye(3) + 0.3 * noise
    return {
        "identity": 0 * noise + np.eye(3),
        "near identity": np.eye(3) + noise * np.logspace(-8, -0.8, MATRIX_COUNT)[:, None, None],
        "generic": expm(0.7 * noise),
        "huge": 1e12 * expm(0.7 * noise),
        "defective triple": conjugate(a * np.eye(3) + np.eye(3, k=1)),
        "defective pair": conjugate(
            a * np.diag([1, 1, 0]) + b * np.diag([0, 0, 1]) + np.diag([1, 0], 1)
        ),
        "ill-conditioned": conjugate(np.eye(3) * 10 ** rng.uniform(-4, 0, (MATRIX_COUNT, 1, 3))),
        "rotations": build_rotations(np.linspace(0, 3, MATRIX_COUNT)),
        "near half turn": build_rotations(np.pi - np.logspace(-5, 0, MATRIX_COUNT)),
        "sheared near half turn": skewed
        @ build_rotations(np.pi - np.logspace(-3, 0, MATRIX_COUNT))
        @ np.linalg.inv(skewed),
    }[kind]


def compute_norm(m):
    return np.linalg.norm(m, axis=(-2, -1))


def compute_log_sensitivity(log):
    derivative = [expm_frechet(log, e.reshape(3, 3))[1].ravel() for e in np.eye(9)]
    return np.linalg.norm(np.linalg.inv(derivative), 2)


def compute_series_exp(m):
    """In extended precision: SciPy's has errors of up to 500 ε."""
    m, total = m.astype(np.longdouble) / 256, np.eye(3)
    for k in range(20, 0, -1):
        total = np.eye(3) + m @ total / k
    return np.linalg.matrix_power(total, 256).astype(float)


@pytest.mark.parametrize(
    "kind",
    [
        "identity", "near identity", "generic", "huge", "defective triple", "defective pair",
        "ill-conditioned", "rotations", "near half turn", "sheared near half turn",
    ],
)  # fmt: skip
def test_log_and_exp_errors_are_bounded_by_condition_number(dtype, kind):
    m, limit = generate_matrices(kind).astype(dtype), 50 * np.finfo(dtype).eps
    logs = np.array([logm(x).real for x in m.astype(float)])
    condition = np.array([*map(compute_log_sensitivity, logs)]) * compute_norm(
        m.astype(float)
    ) + compute_norm(logs)
    assert gj.gl_log(m).dtype == dtype
    assert np.max(compute_norm(gj.gl_log(m) - logs) / condition) < limit

    logs = logs.astype(dtype)
    expected, condition = compute_series_exp(logs), [max(expm_cond(x), 1) for x in logs]
    assert (
        np.max(compute_norm(gj.gl_exp(logs) - expected) / compute_norm(expected) / condition)
        < limit
    )


def test_exp_inverts_log_near_rotation_by_pi(dtype):
    axes = Rotation.random(MATRIX_COUNT, np.random.default_rng(0)).as_matrix()[:, 0]
    gaps = np.append(0, np.logspace(-17, -1, MATRIX_COUNT - 1))
    m = Rotation.from_rotvec(axes * (np.pi - gaps)[:, None]).as_matrix().astype(dtype)
    assert_within_rounding(expm(np.asarray(gj.gl_log(m), float)), m, multiple=50)


def test_negative_eigenvalues_get_the_pseudo_logarithm(dtype):
    rng = np.random.default_rng(0)
    skewed = np.eye(3) + 0.2 * rng.normal(size=(MATRIX_COUNT, 3, 3))
    values = rng.uniform([-3, -1, 0.2], [-1.5, -0.2, 4], (MATRIX_COUNT, 1, 3))
    m = np.vstack([skewed * values @ np.linalg.inv(skewed), expm(0.3 * skewed)])
    expected = [sum(logm(factor).real for factor in polar(x)) for x in m[:MATRIX_COUNT]] + [
        *0.3 * skewed
    ]
    assert_allclose(gj.gl_log(m.astype(dtype)), expected, atol=2e4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("values", [(1, 2, -1), (-1, -1, -1), (1, 1, 0), (0, 0, 0), (9, 1, np.nan)])
def test_log_without_a_positive_determinant_is_nan(values):
    assert np.isnan(gj.gl_log(np.diag(values))).all()
