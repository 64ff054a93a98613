"""The starting points, directions and rotations at which outlines best match a reference."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.validation import is_traced
from geomjax.batching.modes import get_array_module
from geomjax.descriptors.outlines.series import (
    contract,
    is_clockwise,
    list_frequencies,
    orient_spectra,
    shift_spectra,
    to_coefficients,
    to_spectra,
)
from geomjax.errors import ConvergenceError, InputError

_START_COUNT = 256  # candidate starting points, of which Newton's method refines the best
_DETAIL_EXPONENT = 1.25  # of the frequency, by which detail is weighted; 1 would match tangents
_SEARCH_RADIUS = np.pi / 4  # of the parameter, around the start that matches the detail
_NEWTON_STEP_COUNT = 3
_REVERSAL_FACTOR = 4  # by which reversing an open outline must reduce its squared distance
_MAX_ROUND_COUNT = 500
_TOLERANCE = 1e-5  # on the relative decrease of the misfit in one round
_MAX_CANDIDATE_COUNT = 9  # outlines that are tried as the first reference


class Alignment(NamedTuple):
    """How outlines match a reference.

    Attributes:
        spectra: The spectra after reversal, shift and rotation, in their original sizes.
        starts: The shift of the parameter after reversal, of which a full cycle has 2π.
        rotations: The complex factors of unit modulus.
        is_reversed: Whether each outline was reversed.
        distances: The full Procrustes distances to the reference, from 0 to 1.
    """

    spectra: Any
    starts: Any
    rotations: Any
    is_reversed: Any
    distances: Any


def align_elliptic_fourier(
    coefficients: Float[ArrayLike, "*N H 4"],
    reference: Float[ArrayLike, "H 4"] | None = None,
    *,
    closed: bool = True,
) -> Float[Any, "*N H 4"]:
    """Give each outline the start, direction and rotation that fit a reference by least squares.

    Corners select among the local optima. All harmonics count, so this also aligns outlines whose
    first ellipse is nearly a circle.

    Args:
        coefficients: (N, H, 4) coefficients, normalised or not. With a `reference`, they may also
            be those of one outline, and can be traced.
        reference: (H, 4) coefficients. The default is the mean of the aligned `coefficients`.
        closed: False for the coefficients of `compute_open_fourier`.

    Returns:
        The aligned coefficients. Each outline keeps its size.

    Raises:
        InputError: If the arrays have the wrong shapes.
        ConvergenceError: If the mean does not converge.

    Examples:
        >>> triangle = np.array([[0, 0], [4, 0], [1, 2]])
        >>> raw = gj.descriptors.compute_elliptic_fourier([triangle, -triangle[::-1]], 8, False)
        >>> np.allclose(*gj.descriptors.align_elliptic_fourier(raw))
        True
    """
    spectra = to_spectra(coefficients)
    if reference is None and (spectra.ndim != 3 or is_traced(spectra)):
        raise InputError("Without a reference, coefficients must be a concrete (N, H, 4) array.")
    target = find_mean_spectrum(spectra, closed) if reference is None else to_spectra(reference)
    if target.shape != spectra.shape[-2:]:
        raise InputError(
            f"reference must have shape ({spectra.shape[-2]}, 4), got {(*target.shape[:-1], 4)}."
        )
    return to_coefficients(align_spectra(spectra, target, closed).spectra)


def align_spectra(
    spectra: Any, reference: Any, closed: bool, rotation_penalty: float = 0
) -> Alignment:
    """Maximise |g(θ)| + `rotation_penalty` Re g(θ), for g(θ) = Σₖ conj(rₖ) cₖ exp(ikθ).

    The modulus of g is the fit after a shift by θ, and its phase the rotation.
    """
    xp = get_array_module(spectra, reference)
    is_reversed = (is_clockwise(spectra) != is_clockwise(reference)) & closed
    spectra = xp.where(is_reversed[..., None, None], spectra[..., ::-1], spectra)
    products = _normalise(reference).conj() * _normalise(spectra)
    # A shift by π reverses an open outline.
    candidates = np.linspace(0, 2 * np.pi, _START_COUNT if closed else 2, endpoint=False)
    frequencies = list_frequencies(spectra)
    waves = np.exp(1j * frequencies[..., None] * candidates)

    def score_starts(weights: Any) -> Any:
        terms = _normalise(weights * reference).conj() * _normalise(weights * spectra)
        correlations = contract("...hs,hsm->...m", terms, waves)
        misfits = (1 - abs(correlations)) * (1 if closed else np.array([1, _REVERSAL_FACTOR]))
        return rotation_penalty * correlations.real - misfits

    scores = score_starts(1)
    if closed:
        # The positions alone can match a heart's tip to a lobe. Corners tell them apart.
        detail_scores = score_starts(abs(frequencies) ** _DETAIL_EXPONENT)
        coarse = xp.asarray(candidates)[detail_scores.argmax(axis=-1)]
        is_near = xp.cos(candidates - coarse[..., None]) > np.cos(_SEARCH_RADIUS)
        scores = xp.where(is_near, scores, -np.inf)
    starts = xp.asarray(candidates)[scores.argmax(axis=-1)]
    for _ in range(_NEWTON_STEP_COUNT if closed else 0):
        terms = shift_spectra(products, starts)
        g, dg, ddg = ((terms * (1j * frequencies) ** n).sum(axis=(-2, -1)) for n in range(3))
        slope, curvature = (g.conj() * dg).real, abs(dg) ** 2 + (g.conj() * ddg).real  # of |g|² / 2
        step = slope / xp.where(curvature < 0, curvature, np.inf)
        starts = starts - xp.clip(step, -candidates[1], candidates[1])
    g = shift_spectra(products, starts).sum(axis=(-2, -1))
    rotations = xp.exp(-1j * xp.angle(g))
    aligned = shift_spectra(spectra, starts) * rotations[..., None, None]
    distances = xp.sqrt(xp.maximum(1 - abs(g) ** 2, 0))
    return Alignment(aligned, starts, rotations, is_reversed, distances)


def find_mean_spectrum(spectra: np.ndarray, closed: bool, rotation_penalty: float = 0) -> Any:
    """Return the mean of the aligned (N, H, 2) `spectra`, at unit norm and anticlockwise.

    It keeps the pose and the start of a typical outline.
    """
    spectra = _normalise(orient_spectra(spectra) if closed else spectra)
    candidates = spectra[:: -(-len(spectra) // _MAX_CANDIDATE_COUNT)]
    costs = [align_spectra(candidates, x, closed).distances.sum() for x in candidates]
    mean = candidates[np.flatnonzero(costs <= min(costs) + _TOLERANCE)[0]]
    misfit = 1.0
    for _ in range(_MAX_ROUND_COUNT):
        average = align_spectra(spectra, mean, closed, rotation_penalty).spectra.mean(axis=0)
        # The mean of nearly circular outlines can keep drifting without fitting them any better.
        mean, previous, misfit = _normalise(average), misfit, 1 - np.linalg.norm(average)
        if previous - misfit <= _TOLERANCE * abs(previous):
            return mean
    raise ConvergenceError(
        f"The mean outline did not converge (residual {1 - misfit / previous:.2g} after "
        f"{_MAX_ROUND_COUNT} steps). Check that the outlines are of one structure."
    )


def _normalise(spectra: Any) -> Any:
    squares = spectra.real**2 + spectra.imag**2
    return spectra / squares.sum(axis=(-2, -1), keepdims=True) ** 0.5
