"""Deformation gradients of triangles and tetrahedra, relative to a reference shape.

Fields over vertices are (3, V) arrays, and `corners` is the transpose of a mesh's faces.
"""

from abc import abstractmethod
from functools import reduce
from itertools import combinations
from typing import Any

import jax.numpy as jnp
from jax import Array

from geomjax._core.fusion import unstack
from geomjax._core.module import Module
from geomjax.linalg.algebra import Mat3, Vec3
from geomjax.linalg.rotations import Rotation
from geomjax.sparse.segment_sum import take


class Cells(Module):
    """The reference's cells. A gradient has one column for each of a cell's local axes.

    Matrices and polar factors are NaN for a cell that is collapsed or inverted.
    """

    corners: Array
    measure: Array  # the area or the volume

    @abstractmethod
    def compute_gradient(self, x: Array) -> Any:
        """Return the deformation gradient of each cell."""

    @abstractmethod
    def compute_matrices(self, x: Array) -> Mat3:
        """Return the gradients as 3x3 matrices. A triangle's third column is its unit normal."""

    @abstractmethod
    def restrict(self, matrices: Mat3) -> Any:
        """Return the columns of 3x3 matrices that belong to a gradient."""

    @abstractmethod
    def decompose_polar(self, x: Array) -> tuple[Rotation, Any]:
        """Return each gradient's rotation and the logarithm of its stretch."""

    @abstractmethod
    def compute_corner_forces(self, stress: Any) -> Vec3:
        """Return the derivative of stress · gradient with respect to each corner's position."""

    @abstractmethod
    def compute_edge_weights(self) -> Array:
        """Return each cell's contribution to the cotangent weights, in `EDGE_CORNERS` order."""


def compute_edge_vectors(x: Array, corners: Array) -> list[Vec3]:
    """Return the edges from each cell's first corner to its other corners."""
    first, *others = unstack(take(Vec3.from_array(x), corners))
    return [other - first for other in others]


def compute_max_squared_length(edge_vectors: list[Vec3]) -> Array:
    """Return the squared length of each cell's longest edge, from `compute_edge_vectors`."""
    edges = [*edge_vectors, *(b - a for a, b in combinations(edge_vectors, 2))]
    return reduce(jnp.maximum, (edge.dot(edge) for edge in edges))
