"""Deformation grids of thin-plate splines."""

import numpy as np
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.mesh import Mesh
from geomjax.morphometrics import compute_deformation_grid
from geomjax.morphometrics.grids import DEFAULT_CELL_COUNT
from geomjax.morphometrics.splines import require_finite, validate_source, validate_target
from geomjax.viz.scenes import LandmarkScene
from geomjax.viz.style import Figure, create_figure, get_colour

_SUBDIVISIONS = 4  # line segments per cell


@host_only()
def deformation_grid(
    source: Float[ArrayLike, "L d"],
    target: Float[ArrayLike, "L d"],
    magnification: float = 1.0,
    *,
    n_cells: int = DEFAULT_CELL_COUNT,
    normal_axis: int | None = None,
) -> Figure:
    """Plot the thin-plate spline from `source` to `target` as a deformed square grid.

    Args:
        source: (L, d) landmarks, such as a mean shape.
        target: (L, d) landmarks that are aligned to `source`.
        magnification: The factor on the displacements.
        n_cells: The number of cells along the longest side.
        normal_axis: In 3D, the grid is the middle plane across this axis: 0, 1 or 2. The default
            is the axis along which `source` is thinnest.

    Returns:
        A Plotly figure of the grid and the displaced landmarks.

    Raises:
        InputError: If the landmarks are incomplete or degenerate, or an option is invalid.

    Examples:
        >>> square = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        >>> kite = np.array([[0.0, 0], [1, 0], [1.2, 1.2], [0, 1]])
        >>> gj.viz.deformation_grid(square, kite).data[0].mode
        'lines'
    """
    start = validate_source(source)
    end = Mesh(start + magnification * (validate_target(target, start.shape) - start))
    require_finite("target", np.asarray(end.vertices))
    if normal_axis not in (None, *range(3 if start.shape[1] == 3 else 0)):
        raise InputError(f"normal_axis must be None, or in 3D 0, 1 or 2, got {normal_axis!r}.")
    nodes = compute_deformation_grid(
        start, end.vertices, n_cells, subdivisions=_SUBDIVISIONS
    ).warped
    if start.shape[1] == 3:
        axis = int(np.ptp(start, axis=0).argmin()) if normal_axis is None else normal_axis
        nodes = nodes.take(nodes.shape[axis] // 2, axis)
    lines = [*nodes[::_SUBDIVISIONS], *nodes.swapaxes(0, 1)[::_SUBDIVISIONS]]
    gap = np.full((1, start.shape[1]), np.nan)
    scene = LandmarkScene(end, lines)
    path = scene.create_markers(np.vstack([part for line in lines for part in (line, gap)]))
    path |= {"mode": "lines", "line": {"color": get_colour(0), "width": 1}}
    return create_figure([path, scene.create_traces(end.vertices)[-1]], **scene.layout)
