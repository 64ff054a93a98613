"""Detection of shapes that are valid individually, but inconsistent with a cohort or a model."""

from collections.abc import Collection, Iterator

import numpy as np

from geomjax.batching import LazyArray
from geomjax.mesh.geometry import compute_radius, measure_cells
from geomjax.mesh.handedness import (
    compute_handedness,
    describe_mirror_error,
    select_majority_handedness,
)
from geomjax.mesh.units import confirm_rescaling, describe_unit_error, find_unit_outliers
from geomjax.mesh.validation import describe_inversion

# Edge length over the reference's, at equal radius, above which the vertices count as permuted.
_MAX_EDGE_LENGTH_RATIO = 2.5
# If a larger fraction of a landmark cohort appears permuted, that counts as true variation.
_MAX_PERMUTED_FRACTION = 0.25
_ORIENTATION_SAMPLE_SIZE = 31  # shapes whose majority defines each tetrahedron's orientation

type _Errors = Iterator[tuple[int, str]]
type _Reference = tuple[np.ndarray, float]  # vertices and size


def find_inconsistent_shapes(
    shapes: LazyArray,
    sizes: np.ndarray,
    faces: np.ndarray,
    model: _Reference | None,
    allow: Collection[str],
) -> _Errors:
    """Yield the index of each shape that differs from the majority or a model, with the cause.

    Args:
        shapes: (N, V, d) vertices in correspondence, without unreferenced ones.
        sizes: (N,) lengths that bending does not change, such as that of a typical edge.
        faces: Their cells, if any.
        model: The vertices and the size of a model's reference, or None to use the majority.
        allow: The checks to disable.
    """
    reference, reference_size = model or _select_median_shape(shapes, sizes)
    others = "the model" if model else "the others"
    if len(faces):
        lengths, ratios = "edges", _find_permuted_meshes(shapes, reference, sizes / reference_size)
    else:
        lengths = "distances between neighbours"
        ratios = _find_permuted_landmarks(shapes, reference)
        if not model and np.mean(ratios > 0) > _MAX_PERMUTED_FRACTION:
            ratios[:] = 0
    for index in np.flatnonzero(ratios).tolist():
        cause = (
            f"is not in correspondence with {others}: its {lengths} are {ratios[index]:.2g} times "
            "as long, as if its vertices were in another order. Export it with the same numbering."
        )
        yield index, cause
    rows = np.flatnonzero(ratios == 0)
    if not len(rows):
        return
    if "size" not in allow:
        for index, ratio in _find_rescaled_shapes(shapes, sizes, faces, rows, model):
            yield index, describe_unit_error(others, ratio)

    handedness = compute_handedness(shapes[rows], reference, faces)
    if not model:
        handedness *= select_majority_handedness(handedness)
    is_solid = faces.shape[1] == 4
    if is_solid or "mirrored" not in allow:  # no space accepts mirrored tetrahedra
        for index in rows[handedness < 0].tolist():
            yield index, describe_mirror_error(others, can_allow=not is_solid)
    if is_solid:
        rows = rows[handedness >= 0]
        sample = [reference] if model else [shapes[i] for i in rows[:_ORIENTATION_SAMPLE_SIZE]]
        yield from _find_inverted_tetrahedra(shapes, faces, rows, sample)


def _find_rescaled_shapes(
    shapes: LazyArray,
    sizes: np.ndarray,
    faces: np.ndarray,
    rows: np.ndarray,
    model: _Reference | None,
) -> Iterator[tuple[int, float]]:
    """Yield those of `rows` that seem to be in another unit, with their size ratio."""
    is_outlier = find_unit_outliers(sizes[rows], model[1] if model else None)
    outliers, inliers = rows[is_outlier], rows[~is_outlier]
    if len(outliers):
        reference, reference_size = model or _select_median_shape(shapes[inliers], sizes[inliers])
        ratios = sizes / reference_size
        is_rescaled = confirm_rescaling(shapes[outliers], ratios[outliers], reference, faces)
        for index in outliers[is_rescaled].tolist():
            yield index, ratios[index]


def _find_inverted_tetrahedra(
    shapes: LazyArray, faces: np.ndarray, rows: np.ndarray, sample: list[np.ndarray]
) -> _Errors:
    signs = [np.sign(measure_cells(shape, faces)[0]) for shape in sample]
    tie_breaker = [0.5 * first for first in signs[:1]]
    expected_signs = np.sum([*signs, *tie_breaker], axis=0)

    def find_inverted(shape: np.ndarray) -> np.ndarray:
        return measure_cells(shape, faces)[0] * expected_signs < 0

    for index in rows[
        shapes[rows].apply_to_rows(lambda shape: find_inverted(shape).any(), bool)
    ].tolist():
        defect = describe_inversion(find_inverted(shapes[index]))
        yield index, f"cannot be used: {defect}. Repair it."


def _find_permuted_meshes(
    shapes: LazyArray, reference: np.ndarray, edge_ratios: np.ndarray
) -> np.ndarray:
    """Return `edge_ratios` where a shape's radius cannot explain them, and 0 elsewhere."""
    rows = np.flatnonzero(edge_ratios > _MAX_EDGE_LENGTH_RATIO)
    radius_ratios = shapes[rows].apply_to_rows(compute_radius) / compute_radius(reference)
    rows = rows[edge_ratios[rows] > _MAX_EDGE_LENGTH_RATIO * radius_ratios]
    result = np.zeros(len(edge_ratios))
    result[rows] = edge_ratios[rows]
    return result


def _find_permuted_landmarks(shapes: LazyArray, reference: np.ndarray) -> np.ndarray:
    """`_find_permuted_meshes`, with an edge from each landmark to its nearest in `reference`."""
    from scipy.spatial import KDTree

    nearest = KDTree(reference).query(reference, [2])[1][:, 0]

    def measure_spacing(shape: np.ndarray) -> float:
        """Return the root mean square edge length over the radius: about √2 in a random order."""
        return np.linalg.norm(shape - shape[nearest]) / np.sqrt(len(shape)) / compute_radius(shape)

    spacings, expected = shapes.apply_to_rows(measure_spacing), measure_spacing(reference)
    is_permuted = spacings > max(_MAX_EDGE_LENGTH_RATIO * expected, 1)
    return np.where(is_permuted, spacings / max(expected, 1e-9), 0)


def _select_median_shape(shapes: LazyArray, sizes: np.ndarray) -> _Reference:
    """Return the shape of median size. Of two, take the one nearer in size to the first shape."""
    medians = np.argsort(sizes, kind="stable")[[(len(sizes) - 1) // 2, len(sizes) // 2]].tolist()
    index = min(medians, key=lambda index: abs(np.log(sizes[index] / sizes[0])))
    return shapes[index], sizes[index]
