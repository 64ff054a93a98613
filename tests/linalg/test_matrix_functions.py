import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm_frechet
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.linalg.algebra import Sym2, Vec3
from geomjax.linalg.procrustes import fit_rotation
from tests.helpers.rounding import assert_within_rounding

pytestmark = pytest.mark.optimised

MATRIX_COUNT = 500


def generate_spectra(kind, n):
    """Positive values, largest first, that are hard for closed forms in different ways."""
    rng = np.random.default_rng(0)
    perturbation = rng.normal(size=(MATRIX_COUNT, n)) * 10 ** rng.uniform(
        -10, -0.7, (MATRIX_COUNT, 1)
    )
    generic = np.exp(rng.normal(size=(MATRIX_COUNT, n)))
    values = {
        "identity": np.ones((MATRIX_COUNT, n)),
        "near identity": np.exp(perturbation),
        "repeated": generic[:, [0, 0, 1][:n]],
        "nearly repeated": generic[:, [0, 0, 1][:n]] * np.exp(perturbation),
        "generic": generic,
        "ill-conditioned": 10 ** rng.uniform(-4, 0, (MATRIX_COUNT, n)),
    }[kind]
    return -np.sort(-values)


def generate_rotations(n, seed):
    q = np.linalg.qr(np.random.default_rng(seed).normal(size=(MATRIX_COUNT, n, n))).Q
    q[..., 0] *= np.linalg.det(q)[:, None]
    return q


def compose_svd(u, values, v):
    return (u * values[:, None]) @ v.mT


def assert_accurate(actual, expected, dtype, condition=1.0):
    """Within 50 rounding errors, times the problem's condition number."""
    assert actual.dtype == dtype
    assert_within_rounding(actual.T, expected.T, condition, multiple=50)  # one condition per item


parametrize_spectra = pytest.mark.parametrize(
    "kind",
    ["identity", "near identity", "repeated", "nearly repeated", "generic", "ill-conditioned"],
)


@parametrize_spectra
@pytest.mark.parametrize("n", [2, 3])
def test_polar(dtype, kind, n):
    s, u, v = generate_spectra(kind, n), generate_rotations(3, 1)[..., :n], generate_rotations(n, 2)
    rotation, stretch = gj.polar(compose_svd(u, s, v).astype(dtype))
    condition = s[:, 0] / s[:, 1]
    assert_accurate(rotation, u @ v.mT, dtype, condition)
    assert_accurate(stretch, compose_svd(v, s, v), dtype, s[:, 0] * condition)


@pytest.mark.parametrize("third", [0, -1e-3, -0.5])
def test_polar_gives_the_nearest_proper_rotation(dtype, third):
    s = generate_spectra("generic", 3)
    s[:, 2] = third * s[:, 1]
    u, v = generate_rotations(3, 1), generate_rotations(3, 2)
    rotation, _ = gj.polar(compose_svd(u, s, v).astype(dtype))
    assert_accurate(rotation, u @ v.mT, dtype, s[:, 0] / (s[:, 1] + s[:, 2]))


@pytest.mark.parametrize(
    "values", [(1, 1, -1), (3, 1, -1), (3, 1, -1 + 1e-6), (1, 1, -0.999), (2, 0, 0), (0, 0, 0)]
)
def test_polar_reconstructs_matrices_without_a_unique_rotation(dtype, values):
    left, right = generate_rotations(3, 1), generate_rotations(3, 2)
    matrices = np.concatenate([left * values @ right.mT, np.diag(values)[None]])
    rotation, stretch = (np.asarray(x, float) for x in gj.polar(matrices.astype(dtype)))
    magnitude = max(*values, 1)
    assert_within_rounding(rotation @ stretch, matrices, magnitude, multiple=100)
    assert_within_rounding(rotation.mT @ rotation - np.eye(3), 0, 1, multiple=100)
    assert_within_rounding(np.linalg.det(rotation), 1, multiple=100)
    assert_within_rounding(
        np.trace(stretch, axis1=1, axis2=2), sum(values), magnitude, multiple=100
    )


@pytest.mark.parametrize(
    ("count", "multiple"), [(64, 0.4), (MATRIX_COUNT, 1.5)], ids=["svd", "closed form"]
)
def test_alignment_preserves_size(dtype, count, multiple):
    """An error in size is common to all coordinates, so it does not average out in a score."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(count, 3, 20)).astype(dtype)
    targets = (generate_rotations(3, 1)[:count] @ points + rng.normal(0, 0.1, points.shape)).astype(
        dtype
    )
    rotations = np.asarray(jax.jit(jax.vmap(fit_rotation))(points, targets), np.longdouble)
    size_errors = np.sqrt(np.sum(rotations**2, axis=(1, 2)) / 3) - 1
    assert_within_rounding(np.sqrt(np.mean(size_errors**2)), 0, 1, multiple=multiple)


@parametrize_spectra
@pytest.mark.parametrize("n", [2, 3])
def test_spd_exp_and_log(dtype, kind, n):
    s, u = generate_spectra(kind, n), generate_rotations(n, 1)
    matrices, logs = compose_svd(u, s, u), compose_svd(u, np.log(s), u)
    log_norm = np.abs(np.log(s)).max(axis=1)
    # The input's rounding is amplified by its condition number; the output's scales with its norm.
    assert_accurate(gj.spd_log(matrices.astype(dtype)), logs, dtype, s[:, 0] / s[:, -1] + log_norm)
    sensitivity = s[:, 0] * log_norm.clip(1)  # |exp A| |A|
    assert_accurate(gj.spd_exp(logs.astype(dtype)), matrices, dtype, sensitivity)


@pytest.mark.parametrize("values", [(1, -1), (-1, -2), (1, 2, -1), (9, -1, -1), (-1, -1, -1)])
def test_spd_log_of_an_indefinite_matrix_is_nan(values):
    assert np.isnan(gj.spd_log(np.diag(values))).any()


@pytest.mark.parametrize(
    "angles",
    [
        np.zeros(MATRIX_COUNT),
        np.logspace(-12, 0, MATRIX_COUNT),
        np.linspace(0, 3, MATRIX_COUNT),
        np.pi - np.logspace(-6, 0, MATRIX_COUNT),
        np.full(MATRIX_COUNT, np.pi),
        np.linspace(3, 20, MATRIX_COUNT),
    ],
    ids=["identity", "small", "generic", "near half turn", "half turn", "beyond"],
)
def test_so3_exp_and_log(dtype, angles):
    vectors = generate_rotations(3, 0)[:, 0] * angles[:, None]
    expected_rotation = Rotation.from_rotvec(vectors)
    assert_accurate(
        gj.so3_exp(vectors.astype(dtype)), expected_rotation.as_matrix(), dtype, 1 + angles
    )

    logs = gj.so3_log(expected_rotation.as_matrix().astype(dtype))
    expected = expected_rotation.as_rotvec()
    if angles[0] == np.pi:  # v and -v are the same rotation
        expected *= np.sign(np.sum(expected * logs, axis=1, keepdims=True))
    assert_accurate(logs, expected, dtype, np.clip(angles, 1e-30, 1))  # relative, where small


@pytest.mark.parametrize(
    "values", [(0, 0, 0), (1, 1, -1), (0.12, -0.06, -0.06), (0.13, -0.07, -0.06), (0, 0), (1, -2)]
)
def test_spd_derivatives_match_scipy(x64, values):
    n = len(values)
    u = generate_rotations(n, 0)[0]
    log, tangent = (u * values) @ u.T, np.random.default_rng(0).normal(size=(n, n))
    tangent += tangent.T
    matrix, expected = expm_frechet(log, tangent)
    assert_within_rounding(jax.jvp(gj.spd_exp, [log], [tangent])[1], expected, multiple=32)
    assert_within_rounding(jax.jvp(gj.spd_log, [matrix], [expected])[1], tangent)


def test_small_types_have_distinct_tree_structures():
    assert jax.tree.structure(Vec3(1, 2, 3)) != jax.tree.structure(Sym2(1, 2, 3))


def test_matrix_functions_accept_any_batch_axes():
    vectors = np.random.default_rng(0).normal(size=(200, 201, 3)).astype(np.float32)  # 2 chunks
    expected = Rotation.from_rotvec(vectors.reshape(-1, 3)).as_matrix().reshape(200, 201, 3, 3)
    assert_within_rounding(gj.so3_exp(vectors), expected, np.abs(vectors).max())
    assert_within_rounding(gj.so3_exp(vectors[0, 0]), expected[0, 0])
    assert gj.so3_exp(vectors[0, :0]).shape == (0, 3, 3)
    with pytest.raises(gj.InputError, match="trailing axes"):
        gj.polar(np.eye(4))


@pytest.mark.parametrize("function", [gj.polar, gj.so3_exp, gj.so3_log, gj.spd_exp, gj.spd_log])
def test_matrix_functions_lower_without_custom_calls(function):
    assert "custom_call" not in jax.jit(function).lower(jnp.ones((8, 3, 3))).as_text()
