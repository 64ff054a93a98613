"""Deformation grids: a square lattice around landmarks, and its image under their spline."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.validation import host_only, validate_integer
from geomjax.morphometrics.splines import validate_source, validate_target, warp_points

DEFAULT_CELL_COUNT = 16

_MARGIN = 0.1  # on each side, as a fraction of the landmarks' longest extent


class DeformationGrid(NamedTuple):
    """A lattice with d axes. The slices of `warped` along them are the deformed grid lines.

    Attributes:
        nodes: The (X, Y, 2) or (X, Y, Z, 3) positions around the source.
        warped: Their images, with the leading axes of a batch of targets.

    Examples:
        >>> square = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        >>> grid = gj.morphometrics.compute_deformation_grid(square, square * [2, 3])
        >>> round(float(grid.compute_expansion().mean()), 6)
        6.0
    """

    nodes: Float[np.ndarray, "*lattice d"]
    warped: Float[np.ndarray, "... d"]

    def compute_expansion(self) -> np.ndarray:
        """Return the ratio of areas or volumes at each node, by finite differences.

        It is the determinant of the Jacobian, and is negative where the deformation folds.
        """
        dimension = self.nodes.shape[-1]
        spacing = np.ptp(self.nodes[..., 0]) / (len(self.nodes) - 1)
        columns = np.gradient(self.warped, spacing, axis=tuple(range(-dimension - 1, -1)))
        return np.linalg.det(np.moveaxis(np.array(columns), 0, -1))


@host_only("warp_points can be traced.")
def compute_deformation_grid(
    source: Float[ArrayLike, "L d"],
    target: Float[ArrayLike, "*batch L d"],
    n_cells: int = DEFAULT_CELL_COUNT,
    *,
    subdivisions: int = 1,
) -> DeformationGrid:
    """Warp a square lattice around `source` by the thin-plate spline to `target`.

    Args:
        source: (L, d) landmarks, as in `warp_points`.
        target: (..., L, d) corresponding landmarks. Align them first to show only shape.
        n_cells: The number of cells along the longest side.
        subdivisions: The number of node intervals per cell, for smooth lines.

    Returns:
        The `DeformationGrid`, which extends a tenth of the longest side beyond the landmarks.

    Raises:
        InputError: If a count is not a positive integer, or the landmarks are invalid.

    Examples:
        >>> square = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        >>> gj.morphometrics.compute_deformation_grid(square, 2 * square, 4).warped.shape
        (5, 5, 2)
    """
    validate_integer("n_cells", n_cells, 1)
    validate_integer("subdivisions", subdivisions, 1)
    landmarks = validate_source(source)
    target = validate_target(target, landmarks.shape)
    lower, extents = landmarks.min(axis=0), np.ptp(landmarks, axis=0)
    sides = extents + 2 * _MARGIN * extents.max()
    counts = np.ceil(n_cells * (sides / sides.max())).astype(int)
    indices = np.moveaxis(np.indices(counts * subdivisions + 1), 0, -1)
    nodes = lower + extents / 2 + (indices / subdivisions - counts / 2) * sides.max() / n_cells
    warped = np.asarray(warp_points(nodes.reshape(-1, len(sides)), landmarks, target))
    return DeformationGrid(nodes, warped.reshape(*warped.shape[:-2], *nodes.shape))
