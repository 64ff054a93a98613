"""Shapes in correspondence for training, from label images, raw meshes or landmarks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from geomjax._core.isosurface import extract_mask_surface
from geomjax.batching import map_in_threads
from geomjax.descriptors.outlines import extract_outlines, match_outlines
from geomjax.descriptors.outlines.polygons import measure_polygon_area
from geomjax.errors import BadSubjects, InputError
from geomjax.images import Image
from geomjax.mesh import Cohort, Mesh, join_structures, split_structures
from geomjax.mesh.landmark_labels import match_landmarks, select_common_labels
from geomjax.mesh.processing.edge_operations import remove_unreferenced
from geomjax.mesh.processing.repair import label_components, repair_surface
from geomjax.mesh.processing.surface import Surface
from geomjax.mesh.topology import get_cell_name
from geomjax.registration.correspondence import register
from geomjax.sparse.graph import find_components

_MAX_LABEL_COUNT = 32  # distinct values; an image with more holds intensities
_CROP_MARGIN = 0.5  # around the labels, as a fraction of their longest extent
_INPUT_VERTICES_PER_VERTEX = 2.5  # gives edges of about 1.5 voxels
_OUTLINE_POINT_COUNT = 64
_ROTATION_PENALTY = 0.04  # breaks the ties of symmetric outlines, towards the smaller rotation
_MIN_VERTEX_COUNT, _MAX_VERTEX_COUNT = 200, 3000  # of one structure, and of all together


class TrainingShapes(NamedTuple):
    """The shapes of the targets that have no entry in `faults`, in their order.

    Attributes:
        cohort: The shapes in correspondence, in world coordinates.
        label_images: Their label images, cropped with a margin, or None if they came from meshes.
        is_outline: Whether each structure is a closed polygon in the plane, with positive area.
        faults: The message about each omitted target, by its index.
    """

    cohort: Cohort
    label_images: Sequence[Image] | None
    is_outline: bool
    faults: dict[int, str]


class _Component(NamedTuple):
    """A surface or an outline. `radius` is the square root of its area."""

    mesh: Mesh
    centre: np.ndarray
    radius: float


type _Structures = dict[str, list[_Component]]


def find_training_shapes(
    targets: Sequence[Image | Mesh], names: Sequence[str] | None = None
) -> TrainingShapes:
    """Bring label images or meshes into correspondence. Each target is accessed once.

    Labels that touch in most images form one structure, and so does each separate component.
    Landmarks, and meshes that all have the same cells, keep their vertices.

    Raises:
        InputError: If `targets` is empty, or mixes images and meshes.
        BadSubjects: If no target is valid.
    """
    names = [f"image {i}" for i in range(len(targets))] if names is None else names
    loaded, faults = {}, dict[int, str]()
    for row, target in enumerate(targets):
        try:
            loaded[row] = _crop_labels(target) if isinstance(target, Image) else target
        except InputError as error:
            faults[row] = f"{names[row]} {error}."
    images = {row: x for row, x in loaded.items() if isinstance(x, Image)}
    meshes = {row: x for row, x in loaded.items() if isinstance(x, Mesh)}
    if not loaded and faults:
        raise BadSubjects(faults)
    if not loaded or len(loaded) not in (len(images), len(meshes)):
        raise InputError("shapes must hold either label images or meshes, and must not be empty.")

    if images:
        shapes = _register_structures(_contour_images(images, names, faults), names, faults)
    elif not any(len(mesh.faces) for mesh in meshes.values()):
        shapes = _order_landmarks(meshes, names, faults)
    elif _have_same_cells([*meshes.values()]):
        shapes = meshes
    else:
        shapes = _register_structures(_split_meshes(meshes, names, faults), names, faults)
    if not (rows := [row for row in shapes if row not in faults]):
        raise BadSubjects(faults)
    first, vertices = shapes[rows[0]], np.array([shapes[row].vertices for row in rows])
    cohort = Cohort(
        vertices,
        first.faces,
        [names[row] for row in rows],
        structures=first.structures,
        landmark_labels=first.landmark_labels,
    )
    label_images = [images[row] for row in rows] if images else None
    is_outline = bool(images) and vertices.shape[-1] == 2
    return TrainingShapes(cohort, label_images, is_outline, dict(sorted(faults.items())))


def _crop_labels(image: Image) -> Image:
    """Return the integer labels near the structure. An error's message is a predicate."""
    if image.channel_count > 1:
        raise InputError("has a label image with several channels; give one label per voxel")
    voxels = np.asarray(image.voxels).reshape(image.grid_shape)
    values = np.unique(voxels[is_labelled := voxels > 0]).astype(float)
    if not len(values):
        raise InputError("has an empty label image")
    if len(values) > _MAX_LABEL_COUNT or (values != values.round()).any() or is_labelled.all():
        raise InputError("has a label image that holds intensities or probabilities, not labels")
    indices = np.argwhere(is_labelled)
    lower, upper = indices.min(axis=0), indices.max(axis=0)
    margin = 1 + _CROP_MARGIN * np.max((upper - lower) * image.spacing) / image.spacing
    crop = image.with_voxels(voxels).crop(image.to_world([lower - margin, upper + margin]))
    dtype = np.min_scalar_type(int(values.max()))
    return crop.with_voxels(np.where(crop.voxels > 0, crop.voxels, 0).astype(dtype))


def _group_labels(images: Sequence[Image]) -> list[list[int]]:
    """Partition the labels, so that those that touch in most images are in one group."""
    contacts, labels = Counter[tuple[int, int]](), set[int]()
    for image in images:
        present = np.unique(image.voxels)[1:].tolist()
        labels.update(present)
        for pair in combinations(present, 2):
            contacts[pair] += _are_adjacent(*(image.voxels == label for label in pair))
    ordered = np.array(sorted(labels))
    pairs = [pair for pair, count in contacts.items() if 2 * count > len(images)]
    edges = np.searchsorted(ordered, np.reshape(pairs, (-1, 2))).T
    groups = find_components(edges, len(ordered))[0]
    return [ordered[groups == group].tolist() for group in dict.fromkeys(groups)]


def _are_adjacent(first: np.ndarray, second: np.ndarray) -> bool:
    signs = first.astype(np.int8) - second
    return any((np.abs(np.diff(signs, axis=axis)) == 2).any() for axis in range(signs.ndim))


def _contour_images(
    images: Mapping[int, Image], names: Sequence[str], faults: dict[int, str]
) -> dict[int, _Structures]:
    [(dimension, _)] = Counter(image.dimension for image in images.values()).most_common(1)
    groups = _group_labels([*images.values()])

    def contour_image(image: Image) -> _Structures | str:
        if image.dimension != dimension:
            return f"it is {image.dimension}D, and the others are {dimension}D"
        masks = {"_".join(map(str, ["label", *x])): np.isin(image.voxels, x) for x in groups}
        try:
            return {k: _contour_mask(image.with_voxels(x)) for k, x in masks.items() if x.any()}
        except ValueError as error:
            return str(error).rstrip(".")

    results = dict(zip(images, map_in_threads(contour_image, images.values()), strict=True))
    for row, result in results.items():
        if isinstance(result, str):
            faults[row] = f"{names[row]} has an invalid label image: {result}."
    return {row: result for row, result in results.items() if row not in faults}


def _contour_mask(mask: Image) -> list[_Component]:
    if mask.dimension == 2:
        return [
            _Component(Mesh(x), x.mean(axis=0), measure_polygon_area(x) ** 0.5)
            for x in extract_outlines(mask)
        ]
    indices, faces = extract_mask_surface(mask.voxels)
    return _split_surface(repair_surface(Mesh(mask.to_world(indices), faces), "it"))


def _split_meshes(
    meshes: Mapping[int, Mesh], names: Sequence[str], faults: dict[int, str]
) -> dict[int, _Structures]:
    results = {}
    for row, mesh in meshes.items():
        parts = split_structures(mesh) if mesh.structures else {"component": mesh}
        try:
            results[row] = {
                name: _split_surface(repair_surface(part, names[row]))
                for name, part in parts.items()
            }
        except InputError as error:
            faults[row] = str(error)
    return results


def _split_surface(surface: Surface) -> list[_Component]:
    labels = label_components(surface)
    faces = (surface.faces[labels == label] for label in np.unique(labels))
    parts = (remove_unreferenced(surface.vertices, x) for x in faces)
    return [_Component(Mesh(x.vertices, x.faces), x.centroid, x.area**0.5) for x in parts]


def _register_structures(
    subjects: Mapping[int, _Structures], names: Sequence[str], faults: dict[int, str]
) -> dict[int, Mesh]:
    """Register each component separately, among the subjects with the most common layout."""
    if not subjects:
        return {}
    layouts = {row: tuple((k, len(x)) for k, x in s.items()) for row, s in subjects.items()}
    [(expected, _)] = Counter(layouts.values()).most_common(1)
    for row, layout in layouts.items():
        if layout != expected:
            faults[row] = (
                f"{names[row]} has {_describe_layout(layout)}, but most subjects have "
                f"{_describe_layout(expected)}."
            )
    rows = [row for row in subjects if row not in faults]
    structures = {}
    for name, count in expected:
        ordered = _match_components([subjects[row][name] for row in rows])
        for number, meshes in enumerate(zip(*ordered, strict=True), 1):
            structures[f"{name}_{number}" if count > 1 else name] = meshes

    sizes = {k: np.median([len(x.vertices) for x in meshes]) for k, meshes in structures.items()}
    ratio = min(1 / _INPUT_VERTICES_PER_VERTEX, _MAX_VERTEX_COUNT / sum(sizes.values()))
    cohorts = {}
    for name, meshes in structures.items():
        if not len(meshes[0].faces):
            outlines = match_outlines(
                meshes,
                _OUTLINE_POINT_COUNT,
                method="arc-length",
                rotation_penalty=_ROTATION_PENALTY,
            )
            cohorts[name] = Cohort(outlines)
            continue
        vertex_count = max(int(round(ratio * sizes[name], -2)), _MIN_VERTEX_COUNT)
        result = register(
            meshes,
            n_vertices=vertex_count,
            is_oriented=True,
            region="whole",
            names=[names[row] for row in rows],
        )
        faults |= {rows[index]: message for index, message in result.faults.items()}
        cohorts[name] = Cohort(result.vertices, result.template.faces)
    cohort = join_structures(cohorts) if len(cohorts) > 1 else cohorts[name]
    return dict(zip(rows, cohort, strict=True))


def _describe_layout(layout: Sequence[tuple[str, int]]) -> str:
    return " and ".join(
        f"{count} {'component' if count == 1 else 'separate components'} of {name}"
        for name, count in layout
    ).replace(" of component", "")


def _match_components(subjects: Sequence[list[_Component]]) -> list[list[Mesh]]:
    """Order each subject's components like the first subject's, by relative position and size."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    def describe_components(components: list[_Component]) -> np.ndarray:
        centres, radii = (np.array(x) for x in [*zip(*components, strict=True)][1:])
        offsets = centres - centres.mean(axis=0)
        spread = np.sqrt(np.sum(offsets**2) + np.sum(radii**2))
        return np.column_stack([offsets / spread, np.log(radii / radii.mean())])

    expected = describe_components(subjects[0])
    orders = (
        linear_sum_assignment(cdist(expected, describe_components(x), "sqeuclidean"))[1]
        for x in subjects
    )
    return [[x[i].mesh for i in order] for x, order in zip(subjects, orders, strict=True)]


def _have_same_cells(meshes: Sequence[Mesh]) -> bool:
    first = meshes[0]
    return get_cell_name(first.faces) == "triangles" and all(
        mesh.vertices.shape == first.vertices.shape and np.array_equal(mesh.faces, first.faces)
        for mesh in meshes
    )


def _order_landmarks(
    meshes: Mapping[int, Mesh], names: Sequence[str], faults: dict[int, str]
) -> dict[int, Mesh]:
    """Put labelled landmarks in the most common order."""
    labels = select_common_labels([mesh.landmark_labels for mesh in meshes.values()])[1]
    [(shape, _)] = Counter(mesh.vertices.shape for mesh in meshes.values()).most_common(1)
    results = {}
    for row, mesh in meshes.items():
        try:
            if mesh.vertices.shape != shape:
                raise InputError(f"its landmarks have shape {mesh.vertices.shape}, not {shape}")
            order = match_landmarks(mesh.landmark_labels, labels)
            vertices = mesh.vertices if order is None else mesh.vertices[order]
            results[row] = Mesh(vertices, None, None, mesh.structures, labels)
        except InputError as error:
            faults[row] = f"{names[row]}: {str(error).rstrip('.')}."
    return results
