"""The complex Fourier series z(t) = Σₖ cₖ exp(ikt) of outlines, over their arc length.

A spectrum is an (..., H, 2) array of cₙ and c₋ₙ for n = 1, ..., H. A rotation by ψ multiplies it by
exp(iψ), a shift of the start by θ multiplies cₖ by exp(ikθ), and a reversal swaps cₙ and c₋ₙ. An
open outline is traced forwards and then backwards, so that cₙ = c₋ₙ.
"""

from typing import Any

import numpy as np

from geomjax._core.validation import validate_integer
from geomjax.batching.modes import as_array, get_array_module
from geomjax.errors import InputError

_CHUNK_ELEMENTS = 2**17  # complex exponentials that are computed at once, to stay in the cache


def compute_spectra(curves: Any, harmonic_count: int, closed: bool = True) -> Any:
    """Return the exact (N, H, 2) spectra of (N, P) polygons."""
    validate_integer("n_harmonics", harmonic_count, 1)
    xp = get_array_module(curves)
    if not closed:
        curves = xp.concatenate([curves, curves[:, -2:0:-1]], axis=1)
    if xp is not np:
        return _integrate_polygons(curves, harmonic_count)
    size = max(_CHUNK_ELEMENTS // (harmonic_count * curves.shape[1]), 1)
    chunks = (curves[start : start + size] for start in range(0, len(curves), size))
    return np.concatenate([_integrate_polygons(chunk, harmonic_count) for chunk in chunks])


def interpolate_spectrum(samples: np.ndarray, harmonic_count: int, closed: bool) -> np.ndarray:
    """Return the (H, 2) spectrum of (P,) points at equal steps of the parameter."""
    samples = samples if closed else np.concatenate([samples, samples[-2:0:-1]])
    frequencies = list_frequencies(np.empty((harmonic_count, 2)))
    is_resolved = 2 * abs(frequencies) < len(samples)
    return np.fft.fft(samples, norm="forward")[frequencies % len(samples)] * is_resolved


def evaluate_spectra(spectra: Any, positions: np.ndarray, closed: bool) -> Any:
    """Return the (..., M) points of the series at (M,) fractions of the outline's parameter."""
    angles = (2 if closed else 1) * np.pi * positions
    waves = np.exp(1j * list_frequencies(spectra)[..., None] * angles)
    return contract("...hs,hsm->...m", spectra, waves)


def list_frequencies(spectra: Any) -> np.ndarray:
    """Return the (H, 2) frequencies k of the entries of a spectrum."""
    return np.arange(1, spectra.shape[-2] + 1)[:, None] * np.array([1, -1])


def shift_spectra(spectra: Any, angles: Any) -> Any:
    """Move the start of each outline forwards by (...,) `angles`, of which a full cycle has 2π."""
    xp = get_array_module(spectra, angles)
    factors = xp.exp(1j * list_frequencies(spectra)[:, 0] * angles[..., None])
    return spectra * xp.stack([factors, factors.conj()], axis=-1)


def is_clockwise(spectra: Any) -> Any:
    """Return whether the signed area, π Σₖ k |cₖ|², is negative."""
    return (list_frequencies(spectra) * abs(spectra) ** 2).sum(axis=(-2, -1)) < 0


def orient_spectra(spectra: Any) -> Any:
    """Reverse the clockwise outlines."""
    xp = get_array_module(spectra)
    return xp.where(is_clockwise(spectra)[..., None, None], spectra[..., ::-1], spectra)


def to_coefficients(spectra: Any) -> Any:
    """Convert spectra to the (..., H, 4) coefficients a, b, c, d of Kuhl and Giardina."""
    cosines, sines = spectra[..., 0] + spectra[..., 1], 1j * (spectra[..., 0] - spectra[..., 1])
    columns = [cosines.real, sines.real, cosines.imag, sines.imag]
    return get_array_module(spectra).stack(columns, axis=-1)


def to_spectra(coefficients: Any) -> Any:
    """Invert `to_coefficients`."""
    array = as_array(coefficients, float)
    if array.ndim < 2 or array.shape[-1] != 4 or not array.size:
        raise InputError(f"coefficients must have shape (..., n_harmonics, 4), got {array.shape}.")
    a, b, c, d = (array[..., index] for index in range(4))
    columns = [a + d + 1j * (c - b), a - d + 1j * (c + b)]
    return get_array_module(array).stack(columns, axis=-1) / 2


def contract(subscripts: str, *operands: Any) -> Any:
    """`einsum` on the host, or in full precision if an operand is traced."""
    xp = get_array_module(operands)
    options = {"optimize": True} if xp is np else {"precision": "highest"}
    return xp.einsum(subscripts, *operands, **options)


def _integrate_polygons(curves: Any, harmonic_count: int) -> Any:
    """cₖ = L / (2πk)² Σₚ (uₚ₋₁ - uₚ) exp(-iktₚ), with uₚ the unit tangent after the vertex p."""
    xp = get_array_module(curves)
    edges = xp.roll(curves, -1, axis=1) - curves
    lengths = abs(edges)
    tangents = edges * (1 / xp.where(lengths, lengths, 1))
    ends = lengths.cumsum(axis=1)
    angles = (ends - lengths) * (2 * np.pi / ends[:, -1:])
    kinks = xp.roll(tangents, 1, axis=1) - tangents
    weights = xp.stack([kinks, kinks.conj()], axis=-1)
    orders = np.arange(1, harmonic_count + 1)[:, None]
    if xp is np:
        sums = _compute_waves(angles, harmonic_count) @ weights
    else:
        sums = contract("nhp,nps->nhs", xp.exp(-1j * orders * angles[:, None]), weights)
    spectra = xp.stack([sums[..., 0], sums[..., 1].conj()], axis=-1)
    return spectra * (ends[:, -1:, None] / (2 * np.pi * orders) ** 2)


def _compute_waves(angles: np.ndarray, count: int) -> np.ndarray:
    """Return exp(-int) for n = 1, ..., `count` and (N, P) angles t, as (N, count, P) powers.

    Products, and the one tangent of the half-angle formulas, are far cheaper than `exp`.
    """
    powers, done = np.empty((count, *angles.shape), complex), 1
    slopes = np.tan(angles * -0.5)
    factors = 2 / (1 + slopes * slopes)
    powers[0].real, powers[0].imag = factors - 1, factors * slopes
    while size := min(done, count - done):
        np.multiply(powers[:size], powers[done - 1], out=powers[done : done + size])
        done += size
    return powers.swapaxes(0, 1)
