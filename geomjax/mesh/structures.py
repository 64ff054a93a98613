"""Several structures of one subject, such as femur and tibia, as one mesh."""

import re
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, cast

import numpy as np

from geomjax._core.validation import is_traced
from geomjax.batching.lazy_array import LazyArray, map_rows_lazily
from geomjax.batching.modes import get_array_module
from geomjax.errors import InputError
from geomjax.mesh.cohort import Cohort, get_stored_vertices
from geomjax.mesh.landmark_labels import LandmarkLabels
from geomjax.mesh.mesh import Mesh, Structures
from geomjax.mesh.topology import get_cell_name


def join_structures[Shape: Mesh | Cohort](parts: Mapping[str, Shape]) -> Shape:
    """Concatenate named meshes, or named cohorts of the same subjects, into one.

    Args:
        parts: A `Mesh` for each name, or a `Cohort` for each name with the subjects in one order.

    Returns:
        A `Mesh` or `Cohort` whose `structures` lists the names and vertex counts. Its `values` are
        NaN on the parts that lack them. A cohort has the `names` and `columns` of the first part.

    Raises:
        InputError: If the parts differ in type, subject count, cell type or dimension, or values
            of one name differ in their number of components.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> gj.join_structures({"left": cohort[0], "right": cohort[1]}).structures
        (('left', 150), ('right', 150))
    """
    shapes = list(parts.values())
    if {type(shape) for shape in shapes} not in ({Mesh}, {Cohort}):
        raise InputError("parts must map every name to a Mesh, or every name to a Cohort.")
    arrays = [*map(get_stored_vertices, shapes)]
    if len({array.shape[:-2] for array in arrays}) > 1:
        sizes = ", ".join(f"{len(a)} for {name}" for name, a in zip(parts, arrays, strict=True))
        raise InputError(f"Each structure needs the same subjects, but there are {sizes}.")
    cell_names = {get_cell_name(shape.faces) for shape in shapes}
    if len(cell_names) > 1 or len({array.shape[-1] for array in arrays}) > 1:
        raise InputError(
            "parts must all be triangle meshes, tetrahedral meshes, or landmarks of one dimension."
        )

    counts = [array.shape[-2] for array in arrays]
    starts = np.cumsum([0, *counts[:-1]])
    faces = np.concatenate([s.faces.astype(int) + n for s, n in zip(shapes, starts, strict=True)])
    vertices = map_rows_lazily(lambda *x: get_array_module(x).concatenate(x, axis=-2), arrays)
    value_names = dict.fromkeys(name for shape in shapes for name in shape.values)
    values = {name: _join_values(name, shapes, counts) for name in value_names}
    structures = tuple(zip(parts, counts, strict=True))
    labels = tuple(
        label
        for shape, count in zip(shapes, counts, strict=True)
        for label in shape.landmark_labels or ("",) * count
    )
    joined: Any = _rebuild_shape(shapes[0], vertices, faces, values, structures, labels)
    if isinstance(joined, Cohort):
        joined.allow = tuple({name: None for s in shapes for name in getattr(s, "allow", ())})
    return cast("Shape", joined)


def split_structures[Shape: Mesh | Cohort](shape: Shape) -> dict[str, Shape]:
    """Separate the structures that `join_structures` concatenated.

    Args:
        shape: A `Mesh` or `Cohort` with `structures`.

    Returns:
        A `Mesh` or `Cohort` for each structure name, without the loaded `values` that are NaN on
        the whole structure.

    Raises:
        InputError: If `shape` has no named structures.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> joined = gj.join_structures({"left": cohort[0], "right": cohort[1]})
        >>> gj.split_structures(joined)["right"].vertices.shape
        (150, 3)
    """
    if not shape.structures:
        raise InputError("shape has no named structures. Create them with `join_structures`.")
    parts, start = {}, 0
    for name, count in shape.structures:
        faces = shape.faces[(start <= shape.faces[:, 0]) & (shape.faces[:, 0] < start + count)]
        rows = slice(start, start + count)
        select = itemgetter(rows if isinstance(shape, Mesh) else (slice(None), rows))
        values = {key: map_rows_lazily(select, [array]) for key, array in shape.values.items()}
        values = {key: array for key, array in values.items() if not _is_absent(array)}
        vertices = map_rows_lazily(
            itemgetter((..., rows, slice(None))), [get_stored_vertices(shape)]
        )
        parts[name] = _rebuild_shape(
            shape, vertices, faces - start, values, (), shape.landmark_labels[rows]
        )
        start += count
    return parts


def reorder_structures[Shape: Mesh | Cohort](expected: Structures, shape: Shape) -> Shape:
    """Return `shape` with its structures in the `expected` order, if both have names."""
    names, given = (
        [normalise_structure_name(name) for name, _ in s] for s in (expected, shape.structures)
    )
    if names == given or not names or not given:
        return shape
    if sorted(names) != sorted(given):
        raise InputError(f"Expected the structures {', '.join(names)}; got {', '.join(given)}.")
    parts = dict(zip(given, split_structures(shape).values(), strict=True))
    return join_structures({name: parts[normalise_structure_name(name)] for name, _ in expected})


def normalise_structure_name(name: str) -> str:
    """Return the canonical form of a structure's name, which is also valid in a file name."""
    return re.sub(r"[^\w.-]+", "_", name.casefold())


def _join_values(name: str, shapes: Sequence[Mesh | Cohort], counts: Sequence[int]) -> Any:
    axis = 0 if isinstance(shapes[0], Mesh) else 1
    given = [shape.values[name] for shape in shapes if name in shape.values]
    if len({array.shape[axis + 1 :] for array in given}) > 1:
        sizes = " and ".join(str(array.shape) for array in given)
        raise InputError(f"values['{name}'] must have one number of components, got {sizes}.")

    def concatenate(*arrays: Any) -> Any:
        remaining, (*leading, _) = iter(arrays), arrays[0].shape[: axis + 1]
        blocks = [
            next(remaining)
            if name in shape.values
            else np.full((*leading, count, *arrays[0].shape[axis + 1 :]), np.nan, np.float32)
            for shape, count in zip(shapes, counts, strict=True)
        ]
        return get_array_module(arrays).concatenate(blocks, axis)

    return map_rows_lazily(concatenate, given)


def _is_absent(values: Any) -> bool:
    is_loaded = not isinstance(values, LazyArray) and not is_traced(values)
    return is_loaded and bool(np.isnan(values).all())


def _rebuild_shape[Shape: Mesh | Cohort](
    shape: Shape,
    vertices: Any,
    faces: np.ndarray,
    values: dict[str, Any],
    structures: Structures,
    labels: LandmarkLabels,
) -> Any:
    labels = labels if any(labels) else ()
    if isinstance(shape, Mesh):
        return Mesh(vertices, faces, values, structures, labels)
    return Cohort(
        vertices, faces, shape.names, shape.columns, structures, labels, shape.allow, values
    )
