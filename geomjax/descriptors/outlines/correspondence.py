"""Points in correspondence on outlines that have any numbers of points and any starts."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.options import DEFAULT_HARMONIC_COUNT, DEFAULT_OUTLINE_POINT_COUNT
from geomjax._core.validation import host_only
from geomjax.descriptors.outlines.alignment import align_spectra, find_mean_spectrum
from geomjax.descriptors.outlines.description_length import minimise_description_length
from geomjax.descriptors.outlines.polygons import (
    Outlines,
    compute_mean_curve,
    list_sample_positions,
    sample_curves,
    stack_outlines,
    to_points,
)
from geomjax.descriptors.outlines.series import (
    compute_spectra,
    evaluate_spectra,
    interpolate_spectrum,
)
from geomjax.errors import InputError

_METHODS = "fourier", "arc-length", "description-length"


class _ArcLengthMatch(NamedTuple):
    """The outlines' positions that match a reference, as fractions of their arc lengths."""

    starts: np.ndarray
    directions: np.ndarray

    def sample(self, curves: np.ndarray, positions: np.ndarray, closed: bool) -> np.ndarray:
        shifted = self.starts[:, None] + self.directions[:, None] * positions
        return sample_curves(curves, shifted, closed)


@host_only()
def match_outlines(
    outlines: Outlines,
    n_points: int | None = None,
    *,
    method: str = "fourier",
    closed: bool = True,
    n_harmonics: int = DEFAULT_HARMONIC_COUNT,
    template: Float[ArrayLike, "*M P 2"] | None = None,
    rotation_penalty: float = 0,
) -> Float[np.ndarray, "N P 2"]:
    """Place corresponding points on outlines, for use as landmarks in any shape space.

    Each outline first gets the start and the direction at which it best fits the mean outline.

    Args:
        outlines: An (N, P, 2) batch, or a sequence of outlines of any lengths and in any poses.
        n_points: The number of points on each. The default is that of `template`, or 128.
        method: "fourier" samples the Fourier series, which smooths the outline. "arc-length"
            samples the polygon at equal arc lengths. "description-length" then slides the points
            along the polygons to give the most compact model (Davies et al., 2002).
        closed: Whether an edge joins each outline's last point to its first.
        n_harmonics: The number of harmonics of the method "fourier".
        template: An earlier (M, P, 2) result, or one (P, 2) outline, for new outlines to match.
            Each outline is then matched independently of the others.
        rotation_penalty: A weight, such as 0.04, that favours starts which need little rotation.
            Use it for nearly symmetric outlines that share a pose.

    Returns:
        The (N, n_points, 2) points, in the coordinates of each outline.

    Raises:
        InputError: If an outline is not finite or has no length, or an option is invalid.
        ConvergenceError: If the mean or the description length does not converge.

    Examples:
        >>> triangle = np.array([[0, 0], [4, 0], [1, 2]])
        >>> np.allclose(*gj.descriptors.match_outlines([triangle, triangle[::-1]], 32))
        True
    """
    if method not in _METHODS:
        raise InputError(f"method must be one of {', '.join(_METHODS)}; got {method!r}.")
    curves = stack_outlines(outlines)[0]
    known = None if template is None else stack_outlines(template)[0]
    if known is not None and n_points not in (None, known.shape[1]):
        raise InputError(f"n_points must be that of template, {known.shape[1]}; got {n_points}.")
    if n_points is None:
        n_points = DEFAULT_OUTLINE_POINT_COUNT if known is None else known.shape[1]
    positions = list_sample_positions(n_points, closed)

    harmonic_count = n_harmonics if method == "fourier" else DEFAULT_HARMONIC_COUNT
    spectra = compute_spectra(curves, harmonic_count, closed)
    if known is None:
        reference = find_mean_spectrum(spectra, closed, rotation_penalty)
    else:
        reference = interpolate_spectrum(compute_mean_curve(known), harmonic_count, closed)
    alignment = align_spectra(spectra, reference, closed, rotation_penalty)
    if method == "fourier":
        unrotated = alignment.spectra / alignment.rotations[:, None, None]
        centroids = _compute_centroids(curves, closed)
        return to_points(evaluate_spectra(unrotated, positions, closed) + centroids[:, None])

    if closed:
        directions = np.where(alignment.is_reversed, -1, 1)
        match = _ArcLengthMatch(directions * alignment.starts / (2 * np.pi), directions)
    else:
        match = _ArcLengthMatch(alignment.starts / np.pi, np.where(alignment.starts, -1, 1))
    if method == "description-length":
        positions = minimise_description_length(
            lambda fractions: match.sample(curves, fractions, closed), n_points, closed, known
        )
    return to_points(match.sample(curves, positions, closed))


def _compute_centroids(curves: np.ndarray, closed: bool) -> np.ndarray:
    """Return the mean positions over arc length, which are the series' constant terms."""
    curves = np.hstack([curves, curves[:, :1]]) if closed else curves
    return np.average((curves[:, 1:] + curves[:, :-1]) / 2, 1, abs(np.diff(curves)))
