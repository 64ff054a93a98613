"""Kernel signatures: descriptors of each vertex that do not change when a shape bends."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from geomjax._core.dtypes import matmul
from geomjax._core.validation import is_traced
from geomjax.batching.modes import as_array, get_array_module
from geomjax.descriptors.spectra.laplace_spectrum import LaplaceSpectrum
from geomjax.errors import InputError

_HEAT_DECAY = 4 * np.log(10)  # λ t at which a term has decayed to 1e-4
_BAND_WIDTH = 0.07  # the default width of a band, as a fraction of the range of log λ

type Signature = Float[Array, "*N V T"] | Float[np.ndarray, "*N V T"]


def compute_heat_kernel_signature(
    spectrum: LaplaceSpectrum, times: ArrayLike | int = 16
) -> Signature:
    """Return Σ exp(-λ t) φ(x)², the heat that remains at x (Sun, Ovsjanikov and Guibas, 2009).

    Args:
        spectrum: The eigenpairs of a shape or a cohort. Short times need many.
        times: The diffusion times, in length², or their number. A number spaces them
            logarithmically from 4 ln 10 over the last eigenvalue to that over the first non-zero
            one, for each shape. Give the times to compare shapes of different spectra.

    Returns:
        (V, T) values, or (N, V, T) for a cohort.

    Raises:
        InputError: If `times` is invalid, or the spectrum has under two non-zero eigenvalues.

    Examples:
        >>> mesh = gj.datasets.femur_cohort(12, 150)[0]
        >>> spectrum = gj.descriptors.compute_laplace_spectrum(mesh, 10)
        >>> gj.descriptors.compute_heat_kernel_signature(spectrum, [10.0, 100.0]).shape[1]
        2
    """
    values = as_array(spectrum.eigenvalues)[..., None]
    xp = get_array_module(values, times)
    if isinstance(times, int | np.integer):
        lowest, highest = _find_log_range(values)
        times = _HEAT_DECAY * xp.exp(-_space_evenly(highest, lowest, times, "times"))
    else:
        times = _validate_samples(times, "times", values.dtype)
    weights = xp.exp(-values * times)
    return _sum_squares(spectrum, weights, -times * weights)


def compute_wave_kernel_signature(
    spectrum: LaplaceSpectrum, energies: ArrayLike | int = 16, width: float | None = None
) -> Signature:
    """Return the mean of φ(x)² in Gaussian bands of log λ (Aubry, Schlickewei and Cremers, 2011).

    Each column integrates to 1 over the shape. Zero eigenvalues are omitted.

    Args:
        spectrum: The eigenpairs of a shape or a cohort.
        energies: The centres of the bands, as eigenvalues, or their number. A number spaces them
            logarithmically over each shape's spectrum, two default widths inside its ends.
        width: The standard deviation of a band in log λ. By default, it is 7% of the range.

    Returns:
        (V, T) values, or (N, V, T) for a cohort.

    Raises:
        InputError: If an argument is invalid, or the spectrum has under two non-zero eigenvalues.

    Examples:
        >>> mesh = gj.datasets.femur_cohort(12, 150)[0]
        >>> spectrum = gj.descriptors.compute_laplace_spectrum(mesh, 10)
        >>> gj.descriptors.compute_wave_kernel_signature(spectrum, 5).shape[1]
        5
    """
    values = as_array(spectrum.eigenvalues)[..., None]
    xp, (lowest, highest) = get_array_module(values, energies), _find_log_range(values)
    default_width = _BAND_WIDTH * (highest - lowest)
    deviation = (
        default_width if width is None else _validate_samples([width], "width", values.dtype)
    )
    if isinstance(energies, int | np.integer):
        margin = 2 * default_width
        centres = _space_evenly(lowest + margin, highest - margin, energies, "energies")
    else:
        centres = xp.log(_validate_samples(energies, "energies", values.dtype))
    positive = xp.where(values > 0, values, 1)
    offsets = (xp.log(positive) - centres) / deviation
    exponents = xp.where(values > 0, -(offsets**2) / 2, -np.inf)
    weights = xp.exp(exponents - exponents.max(axis=-2, keepdims=True))
    weights = weights / weights.sum(axis=-2, keepdims=True)
    return _sum_squares(spectrum, weights, -weights * offsets / (deviation * positive))


def _sum_squares(spectrum: LaplaceSpectrum, weights: Any, slopes: Any) -> Any:
    """Return the diagonal of X f(Λ) Xᵀ, given f(λ) as `weights` and f'(λ) as `slopes`."""
    vectors = spectrum.eigenvectors
    if not is_traced((spectrum, weights)):
        return np.square(vectors) @ weights
    mixed = vectors * matmul(vectors, spectrum.couplings)
    return matmul(vectors**2, weights) + matmul(mixed, slopes)


def _find_log_range(values: Any) -> tuple[Any, Any]:
    """Return the logarithms of the lowest and the highest of (..., k, 1) non-zero eigenvalues."""
    xp = get_array_module(values)
    lowest = xp.where(values > 0, values, np.inf).min(axis=-2, keepdims=True)
    if not is_traced(values) and not (lowest < values[..., -1:, :]).all():
        raise InputError("The spectrum needs two different non-zero eigenvalues. Compute more.")
    return xp.log(lowest), xp.log(values[..., -1:, :])


def _space_evenly(start: Any, stop: Any, count: Any, name: str) -> Any:
    if count < 1:
        raise InputError(f"{name} must be a positive count or an array, got {count}.")
    return start + (stop - start) * np.linspace(0, 1, count, dtype=start.dtype)


def _validate_samples(samples: Any, name: str, dtype: Any) -> Any:
    samples = as_array(samples, dtype)
    if samples.ndim != 1 or not (is_traced(samples) or ((samples > 0) & (samples < np.inf)).all()):
        raise InputError(f"{name} must be positive numbers in one dimension, got {samples}.")
    return samples
