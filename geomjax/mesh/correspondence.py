"""Validation of shapes against a reference, and their conversion to the device's precision."""

from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from geomjax._core.dtypes import centre_and_downcast
from geomjax._core.validation import is_traced
from geomjax.batching.lazy_array import LazyArray, map_rows_lazily
from geomjax.batching.modes import as_array
from geomjax.errors import InputError
from geomjax.mesh.cohort import Cohort, get_stored_vertices
from geomjax.mesh.landmark_labels import LandmarkLabels, match_landmarks
from geomjax.mesh.mesh import Mesh, Structures, Vertices, as_coordinates
from geomjax.mesh.structures import reorder_structures
from geomjax.mesh.topology import get_cell_name, have_same_cells

type Shapes = ArrayLike | Mesh | Cohort | LazyArray


def prepare_vertices(
    shapes: Shapes,
    layout: tuple[int, ...],
    faces: Vertices,
    structures: Structures,
    landmark_labels: LandmarkLabels = (),
    reference: Vertices | None = None,
) -> Any:
    """Return vertices of shape `layout` or (N, *layout). Float64 is centred before a downcast.

    Labelled landmarks are put in the order of `landmark_labels`. The `reference` vertices resolve
    default labels whose numbers have gaps.
    """
    given_faces, (n, d) = None, layout
    if isinstance(shapes, Cohort | Mesh):
        ordered = reorder_structures(structures, shapes)
        given_faces = ordered.faces
        shapes = order_landmarks(ordered, landmark_labels, structures, reference)
    vertices = shapes if isinstance(shapes, LazyArray) else as_coordinates(shapes)
    if vertices.ndim > 3 or vertices.shape[-2:] != layout:
        raise InputError(
            f"Expected vertices of shape ({n}, {d}) or (N, {n}, {d}), got {vertices.shape}. "
            "Shapes must be in correspondence with the reference."
        )
    are_concrete = given_faces is not None and not is_traced((given_faces, faces))
    if (
        are_concrete
        and len(faces)
        and not have_same_cells(np.asarray(given_faces), np.asarray(faces))
    ):
        raise InputError(
            f"The shapes have other {get_cell_name(np.asarray(faces))} than the reference. "
            "They must be in correspondence with it."
        )
    dtype = jax.dtypes.canonicalize_dtype(vertices.dtype)
    if dtype == vertices.dtype:
        return vertices
    # Prefer a vertex of a cell as the origin: an unused one may be anywhere.
    origin_index = 0 if is_traced(faces) or not len(faces) else np.asarray(faces)[0, 0]
    return map_rows_lazily(
        partial(centre_and_downcast, origin_index=origin_index, dtype=dtype), [vertices]
    )


def order_landmarks(
    shapes: Mesh | Cohort,
    expected: LandmarkLabels,
    structures: Structures = (),
    reference: Vertices | None = None,
) -> Any:
    """Return the stored vertices in the order of the `expected` labels, within each structure."""
    vertices = get_stored_vertices(shapes)
    if (order := _find_landmark_order(shapes, expected, structures, reference)) is None:
        return vertices
    return map_rows_lazily(lambda array: array[..., order, :], [vertices])


def order_values(
    shapes: Mesh | Cohort,
    structures: Structures,
    landmark_labels: LandmarkLabels,
    reference: Vertices | None,
) -> dict[str, Any]:
    """Return the per-vertex values in the order in which `prepare_vertices` returns vertices."""
    if not shapes.values:
        return {}
    ordered = reorder_structures(structures, shapes)
    if (order := _find_landmark_order(ordered, landmark_labels, structures, reference)) is None:
        return ordered.values
    select = itemgetter(order if isinstance(shapes, Mesh) else (slice(None), order))
    return {name: map_rows_lazily(select, [array]) for name, array in ordered.values.items()}


def _find_landmark_order(
    shapes: Mesh | Cohort,
    expected: LandmarkLabels,
    structures: Structures,
    reference: Vertices | None,
) -> np.ndarray | None:
    labels = shapes.landmark_labels
    if labels == expected or len(labels) != len(expected) or len(shapes.faces):
        return None
    example = shapes if isinstance(shapes, Mesh) else shapes[0]
    is_concrete = reference is not None and not is_traced((example.vertices, reference))
    arrays = [np.asarray(example.vertices), np.asarray(reference)] if is_concrete else []
    counts = [count for _, count in structures or shapes.structures] or [len(labels)]
    order = np.arange(len(labels))
    for start, stop in pairwise(accumulate(counts, initial=0)):
        rows = slice(start, stop)
        try:
            indices = match_landmarks(labels[rows], expected[rows], *(x[rows] for x in arrays))
        except InputError as error:
            raise InputError(
                f"The shape is not in correspondence with the reference: {error}."
            ) from error
        if indices is not None:
            order[rows] = start + indices
    return order


def split_origin(points: Vertices) -> tuple[Array, Array]:
    """Return the centred (n, d) `points` and their centroid, on the device."""
    points = as_array(points, float)
    origin = points.mean(axis=0)
    return jax.device_put((points - origin, origin))
