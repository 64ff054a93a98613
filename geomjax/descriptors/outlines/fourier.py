"""Elliptic Fourier descriptors (Kuhl and Giardina, 1982), their normalisation and their inverse."""

from typing import Any

import numpy as np
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax.batching.modes import get_array_module
from geomjax.descriptors.outlines.polygons import (
    Outlines,
    list_sample_positions,
    stack_outlines,
    to_points,
)
from geomjax.descriptors.outlines.series import (
    compute_spectra,
    evaluate_spectra,
    list_frequencies,
    orient_spectra,
    shift_spectra,
    to_coefficients,
    to_spectra,
)

# Of the bend c₂ against the taper d₂, in the sum whose sign selects the end of the major axis. The
# sum vanishes for no outline that has only one of the two, or similar amounts of both.
_BEND_WEIGHT = 3
_MIN_ECCENTRICITY = 1e-4  # |c₋₁| / |c₁|, below which the first ellipse is a circle without axes


def compute_elliptic_fourier(
    points: Outlines, n_harmonics: int, normalise: bool = True
) -> Float[Any, "*N n_harmonics 4"]:
    """Compute the elliptic Fourier descriptors of a closed outline (Kuhl and Giardina, 1982).

    They are the exact coefficients of x(t) = x₀ + Σₙ aₙ cos nt + bₙ sin nt and y(t) = y₀ + Σₙ cₙ
    cos nt + dₙ sin nt, where t is 0 at `points[0]` and grows with the polygon's arc length to 2π.

    The normalised outline runs anticlockwise from one end of its first ellipse's major axis, so
    that a₁ = 1, b₁ = c₁ = 0 and d₁ > 0. The second harmonic selects that end. The result does not
    depend on position, size, rotation, direction or starting point. If the first ellipses are
    nearly circular, use `align_elliptic_fourier` instead.

    Args:
        points: One (P, 2) outline, an (N, P, 2) batch, or a sequence of outlines of any lengths.
            The last point may repeat the first. They can be traced by `jit`, `vmap` and `grad`.
        n_harmonics: The number of harmonics.
        normalise: Whether to normalise the coefficients.

    Returns:
        The (n_harmonics, 4) coefficients a, b, c, d, with a leading axis for several outlines.
        They are a NumPy float64 array unless `points` is traced.

    Raises:
        InputError: If an outline is not finite or has no length, or `n_harmonics` is less than 1.

    Examples:
        >>> rectangle = [[0, 0], [3, 0], [3, 1], [0, 1]]
        >>> coefficients = gj.descriptors.compute_elliptic_fourier(rectangle, 8)
        >>> abs(coefficients[0]).round(3).tolist()
        [1.0, 0.0, 0.0, 0.414]
    """
    curves, is_batch = stack_outlines(points)
    spectra = compute_spectra(curves, n_harmonics)
    coefficients = to_coefficients(normalise_spectra(spectra) if normalise else spectra)
    return coefficients if is_batch else coefficients[0]


def compute_open_fourier(
    points: Outlines, n_harmonics: int, normalise: bool = True
) -> Float[Any, "*N n_harmonics 4"]:
    """Compute the Fourier descriptors of an open outline, which is traced forwards and back.

    This is a cosine series, so b and d are 0. The normalised outline has a₁ = 1 and c₁ = 0. It
    keeps its direction, so all outlines must start at the same end.

    Args:
        points: One outline or several, as for `compute_elliptic_fourier`.
        n_harmonics: The number of harmonics.
        normalise: Whether to remove size and rotation.

    Returns:
        The (n_harmonics, 4) coefficients a, b, c, d, with a leading axis for several outlines.

    Raises:
        InputError: If an outline is not finite or has no length, or `n_harmonics` is less than 1.

    Examples:
        >>> gj.descriptors.compute_open_fourier([[0, 0], [1, 1], [2, 0]], 6).shape
        (6, 4)
    """
    curves, is_batch = stack_outlines(points)
    spectra = compute_spectra(curves, n_harmonics, closed=False)[..., :1]
    spectra = spectra / (2 * spectra[:, :1]) if normalise else spectra
    coefficients = to_coefficients(spectra * np.ones(2))
    return coefficients if is_batch else coefficients[0]


def invert_elliptic_fourier(
    coefficients: Float[ArrayLike, "*N H 4"], n_points: int = 128, *, closed: bool = True
) -> Float[Any, "*N n_points 2"]:
    """Evaluate Fourier descriptors as an outline about the origin. This can be traced.

    Args:
        coefficients: (H, 4) coefficients a, b, c, d, or a batch of them.
        n_points: The number of points, at equal steps of the parameter from 0.
        closed: False for the coefficients of `compute_open_fourier`.

    Returns:
        The (n_points, 2) points, with the leading axes of `coefficients`.

    Raises:
        InputError: If `coefficients` has the wrong shape, or `n_points` is less than 3.

    Examples:
        >>> gj.descriptors.invert_elliptic_fourier([[2, 0, 0, 1]], 4).round(6)[0].tolist()
        [2.0, 0.0]
    """
    positions = list_sample_positions(n_points, closed)
    return to_points(evaluate_spectra(to_spectra(coefficients), positions, closed))


def normalise_spectra(spectra: Any) -> Any:
    """Normalise the (N, H, 2) spectra of closed outlines by their first ellipses."""
    xp, spectra = get_array_module(spectra), orient_spectra(spectra)
    frequencies, flat = list_frequencies(spectra).ravel(), spectra.reshape(len(spectra), -1)
    # The start makes c₋₁ / c₁ positive. With a symmetry of order 3 or more, c₋₁ vanishes, and the
    # largest other cₖ replaces it.
    first, magnitudes = flat[:, 0], abs(flat)
    is_circular = magnitudes[:, 1] < _MIN_ECCENTRICITY * magnitudes[:, 0]
    index = xp.where(is_circular, 1 + magnitudes[:, 1:].argmax(axis=1), 1)
    other = xp.take_along_axis(flat, index[:, None], axis=1)[:, 0]
    angles = xp.angle(other / first) / (1 - xp.asarray(frequencies)[index])
    leading = shift_spectra(spectra[:, :2], angles)
    if spectra.shape[1] > 1:
        # Starting at the other end of the major axis negates the even harmonics.
        _, _, bend, taper = to_coefficients(leading[:, 1:] / leading[:, :1, :1])[:, 0].T
        angles = angles + np.pi * ((taper + _BEND_WEIGHT * bend < 0) & ~is_circular)
    semi_major = 1 + (leading[:, 0, 1] / leading[:, 0, 0]).real  # relative to c₁
    factors = xp.exp(-1j * angles) / (first * semi_major)
    return shift_spectra(spectra, angles) * factors[:, None, None]
