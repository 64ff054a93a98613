"""A cohort of meshes in correspondence."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self, overload

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from geomjax._core.options import COHORT_ALLOWANCES
from geomjax._core.validation import validate_allowances
from geomjax.batching import LazyArray
from geomjax.batching.modes import as_array
from geomjax.errors import InputError
from geomjax.mesh.landmark_labels import LandmarkLabels
from geomjax.mesh.mesh import Mesh, Structures, Vertices, as_coordinates
from geomjax.mesh.topology import describe_size

_FIELDS = "stored", "faces", "names", "columns", "structures", "landmark_labels", "allow", "values"


class Cohort:
    """Meshes in correspondence: vertex i is the same anatomical point in each.

    `cohort[i]` is a `Mesh`; a slice, a mask or a list of indices gives a smaller cohort. The
    arguments are also attributes. Assigning to one, or to an entry of `columns`, repeats the
    constructor's checks, and leaves the cohort unchanged if they fail.

    Args:
        vertices: (N, V, 3) coordinates, or (N, V, 2) for planar landmarks.
        faces: (F, 3) triangles or (F, 4) tetrahedra, shared by all subjects. None for landmarks.
        names: The N subject names that messages use. By default "shape 0", "shape 1" and so on.
        columns: Further data, as one array of N values per column name.
        structures: As in `Mesh`.
        landmark_labels: As in `Mesh`.
        allow: The checks that fits and scores skip for these shapes: "mirrored", "size".
        values: Named per-vertex values, such as a thickness, each of shape (N, V) or (N, V, C).

    Attributes:
        stored: The vertices without loading them: an array, or a `LazyArray`.

    Raises:
        InputError: If an array has the wrong shape or dtype, a face index is out of range, or
            `names` or a column does not have length N.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> len(cohort[cohort.columns["sex"] == "F"])
        6
        >>> cohort.names = ["a", "b"]
        Traceback (most recent call last):
        geomjax.errors.InputError: 'names' has 2 entries for 12 subjects.
    """

    stored: Vertices | LazyArray
    faces: Int[np.ndarray, "F corners"]
    names: tuple[str, ...]
    columns: dict[str, np.ndarray]
    structures: Structures
    landmark_labels: LandmarkLabels = ()
    allow: tuple[str, ...] = ()
    values: dict[str, Any]

    def __init__(
        self,
        vertices: ArrayLike | LazyArray,
        faces: ArrayLike | None = None,
        names: Sequence[str] | None = None,
        columns: Mapping[str, ArrayLike] | None = None,
        structures: Structures = (),
        landmark_labels: Sequence[str] = (),
        allow: Collection[str] = (),
        values: Mapping[str, ArrayLike | LazyArray] | None = None,
    ):
        allow = tuple(validate_allowances(allow, COHORT_ALLOWANCES))
        stored = vertices if isinstance(vertices, LazyArray) else as_coordinates(vertices)
        if stored.ndim != 3 or not len(stored):
            raise InputError(
                f"A cohort has vertices of shape (N, V, 3) with N ≥ 1, got {stored.shape}."
            )
        count = len(stored)
        layout = Mesh(np.empty(stored.shape[1:]), faces, None, structures, landmark_labels)
        columns = _Columns(count, columns or {})
        names = tuple(f"shape {i}" for i in range(count)) if names is None else tuple(names)
        _check_length("names", len(names), count)
        vars(self).update(
            stored=stored,
            faces=layout.faces,
            names=names,
            columns=columns,
            structures=layout.structures,
            landmark_labels=layout.landmark_labels,
            allow=allow,
            values={
                name: _validate_values(name, array, stored.shape[:2])
                for name, array in (values or {}).items()
            },
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _FIELDS:
            return super().__setattr__(name, value)
        fields = {field: getattr(self, field) for field in _FIELDS} | {name: value}
        vars(self)[name] = getattr(Cohort(*fields.values()), name)

    @property
    def vertices(self) -> Float[Array, "N V d"] | Float[np.ndarray, "N V d"]:
        """The coordinates. A cohort that was read from files loads them on first access.

        Fits and scores stream such a cohort without loading it.
        """
        if not isinstance(self.stored, LazyArray):
            return self.stored
        vars(self)["stored"] = loaded = np.asarray(self.stored)
        return loaded

    @vertices.setter
    def vertices(self, vertices: Any) -> None:
        self.stored = vertices

    def __len__(self) -> int:
        return len(self.stored)

    def __iter__(self) -> Iterator[Mesh]:
        return (self[i] for i in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Mesh: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Cohort: ...
    def __getitem__(self, index: Any) -> Mesh | Cohort:
        rows = np.arange(len(self))[index]
        values = {name: array[rows] for name, array in self.values.items()}
        if rows.ndim == 0:
            return Mesh(
                self.stored[rows], self.faces, values, self.structures, self.landmark_labels
            )
        columns = {name: column[rows] for name, column in self.columns.items()}
        names = [self.names[i] for i in rows]
        return Cohort(
            self.stored[rows],
            self.faces,
            names,
            columns,
            self.structures,
            self.landmark_labels,
            self.allow,
            values,
        )

    def __repr__(self) -> str:
        return f"Cohort({len(self)} subjects, {describe_size(self.stored.shape[1], self.faces)})"


def get_stored_vertices(shape: Mesh | Cohort) -> Any:
    """Return the vertices, without loading those of a lazy cohort."""
    return shape.stored if isinstance(shape, Cohort) else shape.vertices


class _Columns(dict[str, np.ndarray]):
    """A dictionary that converts each value to an array, and checks its length."""

    def __init__(self, row_count: int, columns: Mapping[str, ArrayLike]):
        self._row_count = row_count
        self.update(columns)

    def update(self, *args: Any, **kwargs: Any) -> None:
        arrays = {name: np.asarray(values) for name, values in dict(*args, **kwargs).items()}
        for name, array in arrays.items():
            if not array.ndim:
                raise InputError(
                    f"'{name}' must have one entry for each of {self._row_count} subjects, got "
                    f"the scalar {array}."
                )
            _check_length(name, len(array), self._row_count)
        super().update(arrays)

    def setdefault(self, name: str, default: Any = None, /) -> np.ndarray:
        if name not in self:
            self[name] = default
        return self[name]

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        self.update({name: values})

    def __ior__(self, columns: Any) -> Self:
        self.update(columns)
        return self

    def __reduce__(self) -> Any:
        return _Columns, (self._row_count, dict(self))


# JAX treats a subclass of dict as a leaf unless it is registered.
jax.tree_util.register_pytree_node(
    _Columns,
    lambda columns: ([dict(columns)], None),
    lambda _, children: next(iter(children)),
)


def _validate_values(name: str, values: Any, leading_shape: tuple[int, ...]) -> Any:
    array = values if isinstance(values, LazyArray) else as_array(values)
    if array.dtype.kind not in "fiub" or array.ndim > 3 or array.shape[:2] != leading_shape:
        raise InputError(
            f"values['{name}'] must be numbers of shape (N, V) or (N, V, C), with (N, V) = "
            f"{leading_shape}; got {array.dtype} {array.shape}."
        )
    return array


def _check_length(name: str, length: int, subject_count: int) -> None:
    if length != subject_count:
        raise InputError(f"'{name}' has {length} entries for {subject_count} subjects.")
