"""Unit and side checks of the shapes that a model is fitted to, or scores.

A few probe vertices screen every shape. Only a suspect shape is read in full.
"""

from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from geomjax._core.options import COHORT_ALLOWANCES
from geomjax._core.validation import is_traced, validate_allowances
from geomjax.batching import LazyArray
from geomjax.batching.lazy_array import map_rows_lazily
from geomjax.errors import BadSubjects
from geomjax.mesh import Cohort
from geomjax.mesh.handedness import (
    AffineFit,
    describe_mirror_error,
    discard_unreliable_handedness,
    resolve_handedness,
    select_majority_handedness,
)
from geomjax.mesh.probes import gather_vertices, list_structure_indices, select_probe_indices
from geomjax.mesh.units import (
    compute_size_bounds,
    confirm_rescaling,
    describe_unit_error,
    find_unit_outliers,
)
from geomjax.spaces import Representation, ShapeSpace
from geomjax.spaces.gradient_based import GradientSpace
from geomjax.stats.samples import validate_weights

_PROBE_COUNT = 24  # per structure. Model files store sizes that were measured on these vertices.


class TrainingRange(NamedTuple):
    """The sizes and the handedness that a fitted model accepts, with one row per structure.

    Attributes:
        size_bounds: (S, 2) lower and upper bounds of the radius of the probe vertices.
        handedness: (S,) of the training shapes relative to the reference: 1, -1, or 0 for both.
    """

    size_bounds: Any
    handedness: Any


def check_training_shapes(
    space: Representation, cohort: Cohort, weights: Any = None, allow: Collection[str] = ()
) -> None:
    """Raise `BadSubjects` for shapes whose unit or handedness differs from the majority's."""
    if not isinstance(space := space.shape_space, ShapeSpace):
        return
    allow, rows = _merge_allowances(space, cohort, allow), _select_rows(space, cohort, weights)
    if allow == set(COHORT_ALLOWANCES) or not len(rows):
        return
    shapes = LazyArray.from_array(cohort.stored)[rows]
    # Any finite shape serves as the reference, because the majority decides.
    finite = (x for i in range(len(rows)) if np.isfinite(x := shapes[i]).all())
    if (reference_shape := next(finite, None)) is None:
        return
    errors: dict[int, str] = {}
    for structure in _measure_structures(space, reference_shape, shapes):
        if "mirrored" not in allow:
            handedness = discard_unreliable_handedness(structure.compute_handedness())
            errors |= structure.describe_mirrored(
                handedness * select_majority_handedness(handedness), "the others"
            )
        if "size" not in allow and len(valid := np.flatnonzero(structure.radii > 0)):
            is_outlier = find_unit_outliers(structure.radii[valid])
            accepted = valid[~is_outlier]
            typical = accepted[np.argsort(structure.radii[accepted])[len(accepted) // 2]]
            errors |= structure.describe_rescaled(valid[is_outlier], typical, "the others")
    if errors:
        raise BadSubjects({int(rows[i]): f"{cohort.names[rows[i]]} {errors[i]}" for i in errors})


def measure_training_range(
    space: Representation, mean: Any, cohort: Cohort, weights: Any = None
) -> TrainingRange | None:
    """Return the range of the training shapes, or None if they are traced or not vertices."""
    if not isinstance(space := space.shape_space, ShapeSpace) or is_traced(mean):
        return None
    if not len(rows := _select_rows(space, cohort, weights)):
        return None
    bounds, handedness = [], []
    shapes = LazyArray.from_array(cohort.stored)[rows]
    for structure in _measure_structures(space, _get_reference(space, mean), shapes):
        radii = structure.radii[structure.radii > 0]
        bounds.append(compute_size_bounds(radii) if len(radii) else (0, np.inf))
        observed = set(discard_unreliable_handedness(structure.compute_handedness()).tolist()) - {0}
        handedness.append(observed.pop() if len(observed) == 1 else 0)
    return TrainingRange(np.array(bounds, np.float32), np.array(handedness, np.float32))


def check_inputs(
    space: Representation,
    mean: Any,
    training_range: TrainingRange | None,
    shapes: Any,
    vertices: Any,
    allow: Collection[str] = (),
) -> None:
    """Raise `BadSubjects` for shapes in another unit or of the other handedness than a model's.

    Args:
        space: The model's representation.
        mean: The model's mean point.
        training_range: The model's range, or None to derive one from the reference.
        shapes: The caller's input, which supplies the names.
        vertices: `space.prepare(shapes)`. Traced vertices are not checked.
        allow: The checks to disable.
    """
    if not isinstance(space := space.shape_space, ShapeSpace):
        return
    if vertices.shape[-1] > (dimension := space.input_shape[1]):  # further columns are features
        vertices = map_rows_lazily(lambda x: x[..., :dimension], [vertices])
    allow = _merge_allowances(space, shapes, allow)
    is_disabled = allow == set(COHORT_ALLOWANCES)
    if is_disabled or is_traced((vertices, space.centred, space.used, mean, training_range)):
        return
    errors: dict[int, str] = {}
    for index, structure in enumerate(
        _measure_structures(space, _get_reference(space, mean), vertices)
    ):
        if training_range:
            (low, high), expected_handedness = (
                np.asarray(field)[index].tolist() for field in training_range
            )
        else:
            low, high = compute_size_bounds(np.array(structure.fit.radius or 1))
            expected_handedness = 1
        if structure.fit.are_similar(structure.samples, low, high, expected_handedness):
            continue
        if expected_handedness and "mirrored" not in allow:
            errors |= structure.describe_mirrored(
                expected_handedness * structure.compute_handedness(), "the model"
            )
        if "size" not in allow:
            radii = structure.radii
            suspects = np.flatnonzero((radii > 0) & ((radii < low) | (radii > high)))
            errors |= structure.describe_rescaled(suspects, None, "the model")
    if errors:
        names = shapes.names if isinstance(shapes, Cohort) else {i: f"shape {i}" for i in errors}
        raise BadSubjects({i: f"{names[i]} {error}" for i, error in errors.items()})


class _Structure:
    """The probe measurements of one structure in a batch of shapes, relative to a reference."""

    def __init__(
        self,
        space: ShapeSpace,
        name: str,
        indices: np.ndarray,
        reference_shape: np.ndarray,
        shapes: Any,
    ):
        self._space, self._indices = space, indices
        self._reference_shape, self._shapes = reference_shape, shapes
        self._prefix = f"(structure {name}) " if name else ""
        probes = indices[select_probe_indices(len(indices), _PROBE_COUNT)]
        self.fit = _prepare_fit(
            reference_shape[probes].astype(float).tobytes(), reference_shape.shape[1]
        )
        self.samples = gather_vertices(shapes, probes).reshape(
            -1, len(probes), reference_shape.shape[1]
        )

    @cached_property
    def _measurements(self) -> tuple[np.ndarray, np.ndarray]:
        return self.fit.measure(self.samples)

    @cached_property
    def radii(self) -> np.ndarray:
        """The radius of each shape's probes, or 0 if it is not finite."""
        return np.nan_to_num(self._measurements[1], posinf=0)

    def compute_handedness(self) -> np.ndarray:
        """Return each shape's handedness: 1, -1, or 0 if it is unclear."""
        handedness = self._measurements[0].copy()
        if self.fit.is_flat or (handedness == 1).all():
            return handedness
        reference_shape = self._reference_shape[self._indices]
        mirrored = np.flatnonzero(handedness < 0)
        fit = AffineFit(reference_shape)
        handedness[mirrored] = self._rows[mirrored].map_blocks(lambda block: fit.measure(block)[0])
        return resolve_handedness(handedness, self._rows, reference_shape, self._faces)

    def describe_mirrored(self, handedness: np.ndarray, baseline: str) -> dict[int, str]:
        """Return a message for each negative handedness."""
        message = self._prefix + describe_mirror_error(baseline)
        return dict.fromkeys(np.flatnonzero(handedness < 0).tolist(), message)

    def describe_rescaled(
        self, suspects: np.ndarray, typical: int | None, baseline: str
    ) -> dict[int, str]:
        """Return a message for each of the `suspects` that is rescaled as a whole.

        `typical` is the index of the shape to compare with, or None for the reference.
        """
        if not len(suspects):
            return {}
        shape = self._reference_shape[self._indices] if typical is None else self._rows[typical]
        radius = self.fit.radius if typical is None else self.radii[typical]
        ratios = self.radii / (radius or np.nan)
        is_rescaled = confirm_rescaling(self._rows[suspects], ratios[suspects], shape, self._faces)
        return {
            i: self._prefix + describe_unit_error(baseline, ratios[i])
            for i in suspects[is_rescaled].tolist()
        }

    @cached_property
    def _rows(self) -> LazyArray:
        shapes = self._shapes if self._shapes.ndim == 3 else np.asarray(self._shapes)[None]
        return map_rows_lazily(
            lambda block: block[:, self._indices], [LazyArray.from_array(shapes)]
        )

    @cached_property
    def _faces(self) -> np.ndarray:
        faces = np.asarray(self._space.faces)
        return np.searchsorted(self._indices, faces[np.isin(faces[:, 0], self._indices)])


@lru_cache(maxsize=64)
def _prepare_fit(coordinates: bytes, dimension: int) -> AffineFit:
    return AffineFit(np.frombuffer(coordinates).reshape(-1, dimension))


def _measure_structures(
    space: ShapeSpace, reference_shape: np.ndarray, shapes: Any
) -> Iterator[_Structure]:
    for name, indices in list_structure_indices(len(reference_shape), space.used, space.structures):
        yield _Structure(space, name, indices, reference_shape, shapes)


def _get_reference(space: ShapeSpace, mean: Any) -> np.ndarray:
    """Return the reference. A landmark space can lack one; its `mean` is then a configuration."""
    reference = np.asarray(space.centred)
    if reference[0].any() or reference.any():
        return reference
    return np.asarray(mean).reshape(-1, *reference.T.shape)[0].T


def _select_rows(space: ShapeSpace, cohort: Cohort, weights: Any) -> np.ndarray:
    """Return the indices of the shapes with positive weight, or none under a transformation."""
    if is_traced((space, cohort.stored, weights)):
        return np.empty(0, int)
    return np.flatnonzero(validate_weights(weights, len(cohort)))


def _merge_allowances(space: ShapeSpace, shapes: Any, allow: Collection[str]) -> set[str]:
    merged = {*validate_allowances(allow, COHORT_ALLOWANCES), *getattr(shapes, "allow", ())}
    if isinstance(space, GradientSpace) and space.faces.shape[1] == 4:
        merged.add("mirrored")  # the space itself rejects inverted tetrahedra, whatever is allowed
    return merged if space.keeps_size else merged | {"size"}
