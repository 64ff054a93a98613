"""SPHARM-PDM's .coef files: `{ K,{x, y, z},{x, y, z},...}`.

Degree l starts at the index l², with order 0, and then a cosine and a sine term for each order m.
Their functions are the real and imaginary parts of the complex orthonormal harmonic, with the
Condon-Shortley phase.
"""

import re
from math import isqrt
from pathlib import Path

import numpy as np

from geomjax._core.spherical_harmonics import (
    MAX_DEGREE,
    evaluate_basis,
    get_default_vertex_count,
    list_degrees_and_orders,
    triangulate_sphere,
)
from geomjax.io.formats.raw_mesh import TRUNCATED, RawMesh
from geomjax.io.formats.sheets import read_text


def read_coefficients(path: Path) -> np.ndarray:
    """Return the (K, 3) coefficients in the order and the basis of `evaluate_basis`."""
    if not (header := re.match(r"\s*\{\s*(\d{1,9})\s*,", text := read_text(path))):
        raise ValueError("it does not start with '{' and a count, as SPHARM-PDM's files do")
    count, rows = int(header[1]), re.findall(r"\{([^{},]+),([^{},]+),([^{},]+)\}", text)
    degree = isqrt(count) - 1
    if (degree + 1) ** 2 != count or not 1 <= degree <= MAX_DEGREE:
        raise ValueError(
            f"it declares {count} coefficients, which is not (degree + 1)² for a degree from 1 to "
            f"{MAX_DEGREE}"
        )
    if len(rows) != count:
        raise ValueError(TRUNCATED if len(rows) < count else f"it has more than {count} rows")
    if not np.isfinite(stored := np.array(rows, float)).all():
        raise ValueError("it has a non-finite coefficient")
    degrees, orders = list_degrees_and_orders(degree)
    indices = degrees**2 + 2 * np.abs(orders) - (orders > 0)
    factors = np.where(orders == 0, 1, (-1.0) ** orders / np.sqrt(2))
    return factors[:, None] * stored[indices]


def read(path: Path) -> RawMesh:
    """Return the surface, sampled as by `Spharm.to_mesh`."""
    coefficients = read_coefficients(path)
    degree = isqrt(len(coefficients)) - 1
    directions, faces = triangulate_sphere(get_default_vertex_count(degree))
    return RawMesh(evaluate_basis(directions, degree).T @ coefficients, faces.astype(np.int32))
