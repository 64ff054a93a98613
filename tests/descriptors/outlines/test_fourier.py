import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.descriptors.outlines import (
    align_elliptic_fourier,
    compute_elliptic_fourier,
    compute_open_fourier,
    invert_elliptic_fourier,
    resample_outline,
)
from tests.helpers.outlines import (
    create_blob,
    load_outlines,
    measure_gap,
    randomise_outline,
    to_xy,
)


def test_coefficients_equal_fft_of_dense_samples():
    outline, count = create_blob(), 2**14
    closed = np.vstack([outline, outline[:1]])
    lengths = np.append(0, np.linalg.norm(np.diff(closed, axis=0), axis=1).cumsum())
    samples = [np.interp(np.arange(count) / count * lengths[-1], lengths, x) for x in closed.T]
    x, y = 2 * np.fft.rfft(samples)[:, 1:10] / count
    expected = np.column_stack([x.real, -x.imag, y.real, -y.imag])
    for points in outline, closed, np.repeat(outline, 2, axis=0), gj.Mesh(outline):
        assert_allclose(compute_elliptic_fourier(points, 9, False), expected, atol=1e-7)


def test_ragged_batch_equals_single_outlines():
    outlines = [create_blob(count) for count in (20, 75, 41)]
    expected = [compute_elliptic_fourier(x, 7) for x in outlines]
    assert_allclose(compute_elliptic_fourier(outlines, 7), expected, atol=1e-13)


@pytest.mark.parametrize("corner_count", [None, 3, 4])
def test_normalisation_removes_start_direction_and_pose(corner_count, rng):
    outline = create_blob()
    if corner_count:
        corners = np.exp(2j * np.pi * np.arange(corner_count) / corner_count)
        outline = resample_outline(to_xy(corners), 60)
    expected = compute_elliptic_fourier(outline, 12)
    assert_allclose(expected[0, :3], [1, 0, 0], atol=1e-12)
    assert 0 < expected[0, 3] < 1 + 1e-12
    actual = compute_elliptic_fourier([randomise_outline(outline, rng) for _ in range(20)], 12)
    assert_allclose(actual, np.broadcast_to(expected, actual.shape), atol=1e-10)


def test_traced_values_and_gradients_match_host(x64, rng):
    outlines = np.array([create_blob(20, lobe) for lobe in (0.1, 0.3)])
    outlines = np.concatenate([outlines, outlines[:, :1]], axis=1)  # an edge of length zero
    weights, direction = rng.normal(size=(4, 4)), rng.normal(size=(20, 2))[np.arange(21) % 20]

    def compute_loss(points):
        return (compute_elliptic_fourier(points, 4) * weights).sum()

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_loss)))(outlines)
    for points, value, gradient in zip(outlines, values, gradients, strict=True):
        ahead, behind = (compute_loss(points + h * direction) for h in (1e-6, -1e-6))
        assert_allclose(value, compute_loss(points), rtol=1e-10)
        assert_allclose(np.vdot(gradient, direction), (ahead - behind) / 2e-6, rtol=1e-6)


def test_inverse_approaches_outline():
    outline = create_blob()
    samples = resample_outline(outline, 400)
    restored = invert_elliptic_fourier(compute_elliptic_fourier(outline, 100, False), 400)
    assert_allclose(restored + samples.mean(axis=0), samples, atol=3e-3)
    assert measure_gap(outline, samples) < 3e-3


def test_open_outline_has_cosine_series():
    coefficients = compute_open_fourier([[0, 0], [1, 0], [3, 0]], 5, False)
    orders = np.arange(1, 6)
    expected = np.outer(-12 / (np.pi * orders) ** 2 * (orders % 2), [1, 0, 0, 0])
    assert_allclose(coefficients, expected, atol=1e-14)
    arc = create_blob()[:35]
    rotated = to_xy(arc @ [1, 1j] * (2 - 3j) + 5)
    assert_allclose(compute_open_fourier(rotated, 6), compute_open_fourier(arc, 6), atol=1e-12)
    restored = invert_elliptic_fourier(compute_open_fourier(arc, 300, False), 50, closed=False)
    assert np.ptp(restored - resample_outline(arc, 50, closed=False), axis=0).max() < 0.01


def test_alignment_recovers_coefficients_of_noisy_outlines(rng):
    outline = create_blob(200)
    copies = [randomise_outline(outline + rng.normal(0, 0.003, (200, 2)), rng) for _ in range(10)]
    reference = compute_elliptic_fourier(outline, 32, False)
    aligned = align_elliptic_fourier(compute_elliptic_fourier(copies, 32, False), reference)
    aligned *= np.linalg.norm(reference) / np.linalg.norm(aligned, axis=(1, 2), keepdims=True)
    assert abs(aligned - reference).max() < 0.01


@pytest.mark.parametrize(
    ("points", "harmonic_count", "message"),
    [
        (np.eye(3), 4, r"shape \(P, 2\), got \(3, 3\)"),
        (np.ones((5, 2)), 4, "no length"),
        ([np.eye(3, 2), np.full((4, 2), np.nan)], 4, "Outline 1 has a coordinate"),
        (np.eye(3, 2), 0, "n_harmonics must be an integer >= 1, got 0"),
        ([], 4, "shape"),
    ],
)
def test_invalid_input_is_rejected(points, harmonic_count, message):
    with pytest.raises(gj.InputError, match=message):
        compute_elliptic_fourier(points, harmonic_count)


def test_first_bottle_matches_momocs(data):
    bottle = np.roll(load_outlines(data / "outlines/bottles.npz")[0], 1, axis=0)
    actual = compute_elliptic_fourier(bottle, 3, normalise=False)[:, 0]
    assert_allclose(actual, [-143.1142910, 5.2925309, 22.9922936], atol=1e-7)


@pytest.mark.parametrize("name", ["bottles", "mosquito_wings"])
@pytest.mark.parametrize("y_sign", [1, -1])
def test_no_specimen_is_flipped(data, name, y_sign, rng):
    outlines = load_outlines(data / f"outlines/{name}.npz")
    outlines = [randomise_outline(x * [1, y_sign], rng) for x in outlines]
    even = compute_elliptic_fourier(outlines, 20)[:, 1::2].reshape(len(outlines), -1)
    assert (even @ even.mean(axis=0) > 0).all()
