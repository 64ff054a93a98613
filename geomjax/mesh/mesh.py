"""Meshes of triangles or tetrahedra, and landmark sets."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from geomjax._core.module import Module
from geomjax._core.validation import is_traced
from geomjax.batching.modes import as_array
from geomjax.errors import InputError
from geomjax.mesh.landmark_labels import LandmarkLabels

type Vertices = Array | np.ndarray
type Structures = tuple[tuple[str, int], ...]


def as_coordinates(vertices: ArrayLike) -> Vertices:
    """Convert to a float array. NumPy input remains on the host, in its full precision."""
    array: Vertices
    try:
        array = vertices if isinstance(vertices, Array) else as_array(vertices)
    except ValueError as error:
        raise InputError(
            "The shapes differ in vertex count. They must be in correspondence."
        ) from error
    if array.dtype == object:
        raise InputError("Expected an array of vertices. From a Mesh, take its `.vertices`.")
    if array.dtype.kind not in "fiuV" or array.ndim < 2 or array.shape[-1] not in (2, 3):
        raise InputError(
            f"Vertices must be (V, 3) or (N, V, 3) numbers, got {array.dtype} {array.shape}."
        )
    needs_float64 = array.dtype.kind in "iu" or array.dtype.itemsize > 4
    dtype = np.dtype(np.float64 if needs_float64 else np.float32)
    if isinstance(array, Array):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    return array if array.dtype == dtype else array.astype(dtype)


def check_layout(vertices: Vertices, faces: np.ndarray) -> None:
    """Raise unless `vertices` is one shape and `faces` is empty or holds valid cells of it."""
    if faces.dtype.kind not in "iu" or faces.shape[1:] not in ((3,), (4,)):
        raise InputError(
            "Faces must be triangles or tetrahedra, as integers of shape (F, 3) or (F, 4); "
            f"got {faces.dtype} {faces.shape}."
        )
    vertex_shapes = [(3,)] if len(faces) else [(2,), (3,)]
    if (
        vertices.dtype.kind not in "fiu"
        or vertices.shape[1:] not in vertex_shapes
        or not len(vertices)
    ):
        raise InputError(
            "A mesh has vertices of shape (V, 3), and landmarks (V, 2) or (V, 3); "
            f"got {vertices.dtype} {vertices.shape}."
        )
    if len(faces) and not is_traced(faces):
        min_index, max_index, n = faces.min(), faces.max(), len(vertices)
        if min_index < 0 or max_index >= n:
            raise InputError(
                f"Faces refer to vertices {min_index} to {max_index}, "
                f"but the mesh has 0 to {n - 1}."
            )


class Mesh(Module):
    """A mesh of triangles or tetrahedra, or a set of landmarks, which has no faces.

    The arguments are also its attributes.

    Args:
        vertices: (V, 3) coordinates, or (V, 2) for planar landmarks.
        faces: (F, 3) triangles or (F, 4) tetrahedra, as zero-based indices. None for landmarks.
        values: Named arrays with one row per vertex, such as a thickness.
        structures: The name and vertex count of each structure, as `join_structures` sets them.
        landmark_labels: One label per landmark, by which shapes are matched, or no labels.

    Raises:
        InputError: If an array has the wrong shape or dtype, or a face index is out of range.

    Examples:
        >>> gj.Mesh(np.eye(3), [[0, 1, 2]]).faces.shape
        (1, 3)
    """

    vertices: Float[Array, "V d"] | Float[np.ndarray, "V d"]
    faces: Int[np.ndarray, "F corners"]
    values: dict[str, Any]
    structures: Structures = eqx.field(static=True)
    landmark_labels: LandmarkLabels = eqx.field(static=True, default=())

    def __init__(
        self,
        vertices: ArrayLike,
        faces: ArrayLike | None = None,
        values: Mapping[str, ArrayLike] | None = None,
        structures: Structures = (),
        landmark_labels: Sequence[str] = (),
    ):
        self.vertices = as_coordinates(vertices)
        faces = np.empty((0, 3), int) if faces is None else faces
        self.faces = as_array(faces)
        check_layout(self.vertices, self.faces)
        self.values = {name: as_array(array) for name, array in (values or {}).items()}
        for name, array in self.values.items():
            is_numeric = array.dtype.kind in "fiub" and array.ndim in (1, 2)
            if not is_numeric or len(array) != len(self.vertices):
                raise InputError(
                    f"values['{name}'] must have one number or one row of numbers for each of "
                    f"{len(self.vertices)} vertices; got {array.dtype} {array.shape}."
                )
        self.structures = tuple((str(name), int(count)) for name, count in structures)
        total = sum(count for _, count in self.structures)
        if structures and total != len(self.vertices):
            raise InputError(
                f"The vertex counts in structures must add up to {len(self.vertices)}, got {total}."
            )
        self.landmark_labels = tuple(map(str, landmark_labels))
        if len(self.landmark_labels) not in (0, len(self.vertices)):
            raise InputError(
                f"landmark_labels must have one label for each of {len(self.vertices)} vertices, "
                f"got {len(self.landmark_labels)}."
            )

    def with_vertices(self, vertices: ArrayLike) -> Mesh:
        """Return a copy with other vertex coordinates.

        Args:
            vertices: The new (V, d) coordinates.

        Returns:
            A mesh with the same faces, values, structures and labels.

        Raises:
            InputError: If `vertices` is inconsistent with those.
        """
        return Mesh(vertices, self.faces, self.values, self.structures, self.landmark_labels)
