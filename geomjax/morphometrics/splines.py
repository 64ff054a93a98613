"""Thin-plate splines between landmark configurations, and their bending energy."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.validation import host_only, is_traced
from geomjax.batching.modes import as_array, multiply_matrices
from geomjax.errors import InputError
from geomjax.mesh.mesh import as_coordinates
from geomjax.mesh.processing.surface import build_kd_tree
from geomjax.registration.thin_plate_spline import SplineBasis

_MIN_RELATIVE_LENGTH = 1e-5  # in radii; closer landmarks coincide, and a thinner set is flat


class PrincipalWarps(NamedTuple):
    """The eigenvectors of the bending energy matrix, from the most global to the most local.

    Attributes:
        energies: The (W,) nonzero eigenvalues in ascending order, where W = L − d − 1.
        vectors: The (W, L) orthonormal eigenvectors. Each has a positive largest entry.

    Examples:
        >>> square = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        >>> np.abs(gj.morphometrics.compute_principal_warps(square).vectors).round(3).tolist()
        [[0.5, 0.5, 0.5, 0.5]]
    """

    energies: Float[np.ndarray, " W"]
    vectors: Float[np.ndarray, "W L"]

    def compute_scores(self, shapes: Float[ArrayLike, "*batch L d"]) -> Any:
        """Compute partial warp scores, which are zero for an affine image of the source.

        Args:
            shapes: (..., L, d) landmarks, aligned to the source. They can be traced.

        Returns:
            The (..., W, d) scores. Their squares, weighted by `energies`, sum to the energy.

        Raises:
            InputError: If `shapes` does not have the source's landmark count and dimension.
        """
        warp_count, count = self.vectors.shape
        centred = _centre(validate_target(shapes, (count, count - warp_count - 1)))
        return multiply_matrices(self.vectors, centred)


def warp_points(
    points: Float[ArrayLike, "P d"],
    source: Float[ArrayLike, "L d"],
    target: Float[ArrayLike, "*batch L d"],
    smoothing: float = 0.0,
) -> Float[ArrayLike, "*batch P d"]:
    """Apply the thin-plate spline that maps `source` to `target` (Bookstein, 1989).

    All arguments can be traced by `jit`, `vmap` and `grad`. Concrete ones are processed in float64.

    Args:
        points: (P, d) points in the coordinates of `source`, with d 2 or 3.
        source: (L, d) distinct landmarks that are not on one line, or in 3D one plane.
        target: (..., L, d) corresponding landmarks.
        smoothing: The weight of the bending energy against the squared residuals, for a source of
            unit root mean square radius. 0 interpolates, and a large value gives an affine map.

    Returns:
        The (..., P, d) images of `points`.

    Raises:
        InputError: If a shape or `smoothing` is invalid, or a concrete `source` is incomplete or
            degenerate.

    Examples:
        >>> square = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        >>> gj.morphometrics.warp_points([[0.5, 2]], square, 2 * square).round(6).tolist()
        [[1.0, 4.0]]
    """
    if not is_traced(smoothing) and not 0 <= smoothing < np.inf:
        raise InputError(f"smoothing must be a finite number >= 0, got {smoothing}.")
    source = validate_source(source, may_coincide=is_traced(smoothing) or smoothing > 0)
    target, array = validate_target(target, source.shape), as_array(points, float)
    if array.shape[1:] != source.shape[1:]:
        raise InputError(f"points must have shape (P, {source.shape[1]}), got {array.shape}.")
    offsets = SplineBasis(source, smoothing).interpolate(_centre(target), array)
    return offsets + target.mean(axis=-2, keepdims=True)


def compute_bending_energy_matrix(source: Float[ArrayLike, "L d"]) -> Float[ArrayLike, "L L"]:
    """Compute the matrix B for which the bending energy of a target Y is tr(Yᵀ B Y).

    It follows Bookstein's (1989) convention, with the kernels r² log r² in 2D and −r in 3D. The
    integral of the squared second derivatives is 16π times that energy in 2D, and 8π times in 3D.

    Args:
        source: (L, d) landmarks, as in `warp_points`. They can be traced.

    Returns:
        The (L, L) positive semidefinite matrix, of rank L − d − 1.

    Raises:
        InputError: If `source` has another shape, or is concrete and incomplete or degenerate.

    Examples:
        >>> square = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        >>> gj.morphometrics.compute_bending_energy_matrix(square)[0].round(4).tolist()
        [0.1803, -0.1803, 0.1803, -0.1803]
    """
    return SplineBasis(validate_source(source)).compute_bending_matrix()


def compute_bending_energy(
    source: Float[ArrayLike, "L d"], target: Float[ArrayLike, "*batch L d"]
) -> Float[ArrayLike, "*batch"]:
    """Compute the bending energy of the spline from `source` to `target`. Both can be traced.

    Args:
        source: (L, d) landmarks, as in `warp_points`.
        target: (..., L, d) corresponding landmarks, in any pose.

    Returns:
        The (...) energies, in the convention of `compute_bending_energy_matrix`. They grow with
        the square of the target's size. In 3D, they have the unit of a length.

    Raises:
        InputError: If a shape is invalid, or a concrete `source` is incomplete or degenerate.

    Examples:
        >>> square = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        >>> kite = np.array([[0.0, 0], [1, 0], [2, 2], [0, 1]])
        >>> round(float(gj.morphometrics.compute_bending_energy(square, kite)), 4)
        0.3607
    """
    source = validate_source(source)
    centred = _centre(validate_target(target, source.shape))
    forces = multiply_matrices(SplineBasis(source).compute_bending_matrix(), centred)
    return (centred * forces).sum(axis=(-2, -1))


@host_only("compute_bending_energy_matrix can be traced.")
def compute_principal_warps(source: Float[ArrayLike, "L d"]) -> PrincipalWarps:
    """Decompose the deformations of `source` by their bending energy (Bookstein, 1989).

    Args:
        source: (L, d) landmarks, as in `warp_points`. Usually they are a mean shape.

    Returns:
        The `PrincipalWarps`.

    Raises:
        InputError: If `source` has another shape, or is incomplete or degenerate.

    Examples:
        >>> square = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        >>> gj.morphometrics.compute_principal_warps(square).energies.round(4).tolist()
        [0.7213]
    """
    source = validate_source(source)
    affine_count = source.shape[1] + 1
    energies, vectors = np.linalg.eigh(SplineBasis(source).compute_bending_matrix())
    vectors = vectors.T[affine_count:]
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(axis=1, keepdims=True), axis=1)
    return PrincipalWarps(energies[affine_count:], vectors * np.sign(largest))


def validate_source(source: Any, may_coincide: bool = False) -> Any:
    """Return (L, d) landmarks as floats. Concrete ones must determine a spline."""
    source = as_array(as_coordinates(source), float)
    if source.ndim != 2 or len(source) <= source.shape[1]:
        raise InputError(f"source must have shape (L, d) with L > d, got {source.shape}.")
    if is_traced(source):
        return source
    require_finite("source", source)
    spreads = np.linalg.svdvals(_centre(source)) / np.sqrt(len(source))
    min_length = _MIN_RELATIVE_LENGTH * np.linalg.norm(spreads)
    if spreads[-1] <= min_length:
        subspace = "line" if source.shape[1] == 2 else "plane"
        raise InputError(
            f"The source landmarks lie in one {subspace}, so they determine no spline off it."
        )
    if not may_coincide and (pairs := build_kd_tree(source).query_pairs(min_length)):
        raise InputError(f"The source landmarks with indices {min(pairs)} coincide. Remove one.")
    return source


def validate_target(target: Any, source_shape: tuple[int, ...]) -> Any:
    """Return (..., L, d) landmarks as floats. NaN is not an error, and spreads to its result."""
    target = as_array(as_coordinates(target), float)
    if target.shape[-2:] != source_shape:
        count, dimension = source_shape
        raise InputError(
            f"target must have shape (..., {count}, {dimension}), as the source has, "
            f"got {target.shape}."
        )
    return target


def require_finite(name: str, landmarks: np.ndarray) -> None:
    if len(missing := np.argwhere(~np.isfinite(landmarks).all(axis=-1))):
        raise InputError(f"{name}{missing[0].tolist()} is not finite. Complete missing landmarks.")


def _centre(landmarks: Any) -> Any:
    return landmarks - landmarks.mean(axis=-2, keepdims=True)
