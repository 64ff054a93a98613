"""The symmetric and asymmetric components of shape (Klingenberg, Barluenga and Meyer, 2002)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from geomjax._core.annotations import ArrayLike
from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.linalg.procrustes import fit_rotation_on_host
from geomjax.mesh import Cohort
from geomjax.morphometrics.configurations import validate_configurations, validate_indices
from geomjax.registration.template.groupwise import superimpose_shapes
from geomjax.stats import generalised_procrustes


class SymmetryComponents(NamedTuple):
    """Procrustes tangent coordinates, split into two parts. The unit is the centroid size.

    `symmetric + asymmetric` is each configuration, or its right side. `symmetric - asymmetric` is
    its mirror image, or its mirrored left side.

    Attributes:
        mean: The (L, d) consensus. With object symmetry, x = 0 is its plane of symmetry.
        symmetric: The (N, L, d) means of each configuration and its counterpart.
        asymmetric: The (N, L, d) halves of their differences.
        dimensions: The dimensions of the symmetric and of the asymmetric subspace.
        is_matching: Whether the sides are separate structures.

    Examples:
        >>> triangle = [[[-1.0, 0], [1, 0], [0.1, 2]]]
        >>> gj.morphometrics.decompose_object_symmetry(triangle, [[0, 1]]).dimensions
        (1, 1)
    """

    mean: Float[np.ndarray, "L d"]
    symmetric: Float[np.ndarray, "N L d"]
    asymmetric: Float[np.ndarray, "N L d"]
    dimensions: tuple[int, int]
    is_matching: bool

    @property
    def directional(self) -> Float[np.ndarray, "L d"]:
        """The mean of the asymmetric components."""
        return self.asymmetric.mean(axis=0)

    @property
    def fluctuating(self) -> Float[np.ndarray, "N L d"]:
        """The deviations of the asymmetric components from their mean, with measurement error."""
        return self.asymmetric - self.directional


@host_only()
def decompose_object_symmetry(
    shapes: Cohort | Float[ArrayLike, "N L d"], pairs: Int[ArrayLike, "P 2"]
) -> SymmetryComponents:
    """Split the shapes of a structure that is itself symmetric, such as a skull.

    Each configuration is superimposed with its mirror image, whose paired landmarks are exchanged.

    Args:
        shapes: (N, L, d) landmarks in any poses. Replicate measurements are separate rows.
        pairs: The (P, 2) indices of each left landmark and its right counterpart. All other
            landmarks are on the midline.

    Returns:
        The `SymmetryComponents`.

    Raises:
        InputError: If a landmark is missing, or `pairs` is invalid or repeats an index.
        ConvergenceError: If the Procrustes mean does not converge.

    Examples:
        >>> triangle = [[[-1.0, 0], [1, 0], [0, 2]]]
        >>> components = gj.morphometrics.decompose_object_symmetry(triangle, [[0, 1]])
        >>> bool(np.abs(components.asymmetric).max() < 1e-6)
        True
    """
    landmarks = validate_configurations("shapes", shapes)
    _, count, dimension = landmarks.shape
    indices = validate_indices("pairs", pairs, count)
    if indices.shape[1:] != (2,) or not 0 < indices.size == len(np.unique(indices)):
        raise InputError(f"pairs must be (P, 2) distinct indices, got {indices.tolist()}.")
    counterparts = np.arange(count)
    counterparts[indices] = indices[:, ::-1]

    def mirror_shapes(x: np.ndarray) -> np.ndarray:
        return _reflect_x(x[..., counterparts, :])

    mean = _compute_mean(landmarks, mirror_shapes(landmarks))
    # In a symmetric shape, all pairs differ along the normal of the plane, which becomes x.
    differences = mean[indices[:, 1]] - mean[indices[:, 0]]
    normal = np.linalg.svd(differences, full_matrices=False)[2][0]
    normal *= np.sign(np.sum(differences @ normal)) or 1
    mean = mean @ fit_rotation_on_host(normal[None], np.eye(1, dimension)).T
    mean = (mean + mirror_shapes(mean)) / 2
    tangents = _project_to_tangent_space(landmarks, mean)
    # Of the similarities, the scale and the motions within the plane preserve the symmetry.
    midline_count = count - indices.size
    symmetric_count = indices.size // 2 * dimension + midline_count * (dimension - 1)
    symmetric_count -= 1 + dimension * (dimension - 1) // 2
    dimensions = symmetric_count, _count_shape_dimensions(mean) - symmetric_count
    return _split_components(mean, tangents, mirror_shapes(tangents), dimensions, False)


@host_only()
def decompose_matching_symmetry(
    left: Cohort | Float[ArrayLike, "N L d"], right: Cohort | Float[ArrayLike, "N L d"]
) -> SymmetryComponents:
    """Split the shapes of a structure that occurs once on each side, such as a wing.

    Args:
        left: (N, L, d) landmarks of the left sides, in any poses. They are mirrored, unless their
            mean already has the handedness of the right sides' mean.
        right: (N, L, d) landmarks of the right sides, in the same order. Replicate measurements
            are separate rows of both.

    Returns:
        The `SymmetryComponents`, with the handedness of the right sides.

    Raises:
        InputError: If a landmark is missing, or the arguments differ in shape.
        ConvergenceError: If the Procrustes mean does not converge.

    Examples:
        >>> right = np.array([[[0.0, 0], [2, 0], [0, 1]]])
        >>> components = gj.morphometrics.decompose_matching_symmetry(right * [-1, 1], right)
        >>> bool(np.abs(components.asymmetric).max() < 1e-6)
        True
    """
    lefts, rights = validate_configurations("left", left), validate_configurations("right", right)
    if lefts.shape != rights.shape:
        raise InputError(f"left and right must have one shape, got {lefts.shape}, {rights.shape}.")
    left_mean, right_mean = (superimpose_shapes(x)[0].mean(axis=0) for x in (lefts, rights))
    if np.linalg.det(left_mean.T @ right_mean) < 0:
        lefts = _reflect_x(lefts)
    mean = _compute_mean(rights, lefts)
    first, second = (_project_to_tangent_space(x, mean) for x in (rights, lefts))
    count = _count_shape_dimensions(mean)
    return _split_components(mean, first, second, (count, count), True)


def _reflect_x(shapes: np.ndarray) -> np.ndarray:
    return shapes * np.array([-1, 1, 1])[: shapes.shape[-1]]


def _count_shape_dimensions(shape: np.ndarray) -> int:
    dimension = shape.shape[1]
    return shape.size - 1 - dimension * (dimension + 1) // 2


def _compute_mean(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    solution = generalised_procrustes(np.concatenate([first, second]))
    mean = np.asarray(solution.value_or_raise("The Procrustes mean").mean, float)
    return mean - mean.mean(axis=0)


def _project_to_tangent_space(shapes: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return the shapes at unit size, rotated to `mean` and projected onto its tangent plane."""
    aligned, mean = superimpose_shapes(shapes, mean)[0], mean / np.linalg.norm(mean)
    return aligned + (1 - np.tensordot(aligned, mean))[:, None, None] * mean


def _split_components(
    mean: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    dimensions: tuple[int, int],
    is_matching: bool,
) -> SymmetryComponents:
    parts = (first + second) / 2, (first - second) / 2
    return SymmetryComponents(mean / np.linalg.norm(mean), *parts, dimensions, is_matching)
