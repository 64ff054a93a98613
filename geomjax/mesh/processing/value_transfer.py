"""Transfer of per-vertex values between meshes of one surface."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.surface import Surface, build_kd_tree

_NORMAL_NAMES = "nx", "ny", "nz", "normals"

type Values = dict[str, np.ndarray]


def copy_values(values: Mapping[str, Any], vertices: Any, repaired: Surface) -> Values:
    """Return the `values` of `vertices` for a repaired surface, which has mostly the same ones.

    Normals are omitted: viewers would shade by them, although they do not follow the vertices.
    """
    values = {name: x for name, x in values.items() if name.casefold() not in _NORMAL_NAMES}
    if not values:
        return {}
    indices = build_kd_tree(np.asarray(vertices, float)).query(repaired.vertices)[1]
    arrays = {name: np.asarray(array)[indices] for name, array in values.items()}
    return {name: x.astype(x.dtype.newbyteorder("="), copy=False) for name, x in arrays.items()}


def interpolate_values(values: Values, surface: Surface, points: np.ndarray) -> Values:
    """Return the `values` of the vertices of `surface` at its closest points to (P, 3) `points`."""
    if not values:
        return {}
    closest = ClosestPointQuery(surface)(points)
    return {name: closest.interpolate(array, surface.faces) for name, array in values.items()}
