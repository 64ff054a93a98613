"""The stages of a reconstruction. Each runs one program on a batch of scans."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, islice
from math import ceil
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from geomjax._core.fusion import is_cpu_backend
from geomjax.batching import get_item, map_in_threads
from geomjax.batching.batches import ItemFn, call_jitted
from geomjax.batching.passes import vectorise
from geomjax.mesh.processing.surface import Surface, build_kd_tree
from geomjax.models.fitting.optimisation import decode_shapes
from geomjax.models.fitting.pose_search import (
    MAX_SEARCH_POINT_COUNT,
    PoseEstimate,
    SearchSurface,
    search_pose,
)
from geomjax.models.fitting.reconstruction.posterior import (
    STEP_COUNT,
    ErrorEstimate,
    FitState,
    Observations,
    estimate_errors,
    refine_fit,
)
from geomjax.models.fitting.reconstruction.prior import ANY_STRUCTURE, ShapePrior
from geomjax.models.fitting.reconstruction.relative_poses import compute_pose_factors
from geomjax.models.fitting.reconstruction.scans import ScanSamples
from geomjax.registration.icp import IcpLandmarks
from geomjax.registration.transforms import SimilarityTransform
from geomjax.spaces.articulation.posing import INTERPENETRATION_WARNING

BATCH_SIZE = 16  # scans per program on an accelerator

_FIT_POINT_COUNT = 1536
_MAX_FIT_DISTANCE = 0.4  # from the result of the search; farther points do not enter the fit
_CLEAR_DISTANCE = 0.05  # within it of one structure, and further from others, a point is on it
_MIN_POINT_FRACTION = 0.02  # of such points; a structure with fewer is absent
_INITIAL_NOISE = 0.02  # added to that of the prior, for the inaccuracy of the search
_MIN_ROUNDS, _MAX_ROUNDS = 2, 6  # calls of `refine_fit`
_STEP_TOLERANCE = 0.15  # on `step_length`, relative to the prior's deviation or the noise
# In diameters of an open surface: the length of a scan above which only its ends are searched, and
# the length of those.
_MAX_LENGTH_RATIO, _WINDOW_LENGTH_RATIO = 1.1, 0.7
_MIRROR = np.array([-1, 1, 1])
_LANDMARK_BLOCK = 6  # landmarks are padded to a multiple, so that few counts are compiled


class Placement(NamedTuple):
    """Where one part of a scan lies on the model.

    Attributes:
        transform: The transform from the scan's coordinates to those of the prior.
        vertices: The approximate (V, 3) shape, in the scan's coordinates.
        margin: `PoseEstimate.margin`.
        mirror_margin: How much higher the cost is for the mirror image of the part.
        mirror_pose_margin: The `margin` of that mirror image.
        mirror_distance: The 95th percentile of the distance between the two surfaces.
    """

    transform: SimilarityTransform
    vertices: np.ndarray
    margin: float
    mirror_margin: float
    mirror_pose_margin: float
    mirror_distance: float


@dataclass
class ScanFit:
    """One scan on its way through the stages. `landmarks` has vertex indices."""

    parts: list[ScanSamples]
    landmarks: IcpLandmarks
    placements: list[Placement] = field(init=False)
    observations: Observations = field(init=False)
    state: FitState = field(init=False)
    factor: np.ndarray = field(init=False)
    errors: ErrorEstimate = field(init=False)
    step_count: int = 0


def run_stages(prior: ShapePrior, fits: list[ScanFit]) -> None:
    """Fill in the placements, the state and the errors of `fits`."""
    _search_poses(prior, fits)
    for fit, start in zip(fits, map_in_threads(partial(_start_fit, prior), fits), strict=True):
        fit.observations, fit.state = start
    shared = prior.linear, prior.put(np.array(float(not prior.model.shape_space.keeps_size)))
    active = fits
    for round_index in range(_MAX_ROUNDS):
        if round_index == 1:
            _decode_shapes(prior, active)
        results = map_batch(refine_fit, shared, [(f.observations, f.state) for f in active])
        for fit, result in zip(active, results, strict=True):
            fit.state, fit.factor = result
            fit.step_count += STEP_COUNT
        if round_index + 1 >= _MIN_ROUNDS:
            active = [fit for fit in active if measure_step(prior, fit.state) > 1]
    results = map_batch(estimate_errors, shared, [(fit.state, fit.factor) for fit in fits])
    for fit, errors in zip(fits, results, strict=True):
        fit.errors = errors


def measure_step(prior: ShapePrior, state: FitState) -> float:
    """Return the length of the last step, relative to the tolerance."""
    return float(state.step_length / (_STEP_TOLERANCE * max(prior.deviation, state.noise)))


def assign_vertices(prior: ShapePrior, parts: list[ScanSamples]) -> np.ndarray:
    """Return for each vertex the part that shows its structure, or 0 if none does."""
    return np.argmax([prior.labels == part.label for part in parts], axis=0)


def _search_poses(prior: ShapePrior, fits: list[ScanFit]) -> None:
    """Search for each part and for its mirror image, in batches with the same structure."""
    placements, keeps_size = {}, np.array(prior.model.shape_space.keeps_size)
    for label in sorted({part.label for fit in fits for part in fit.parts}):
        target = prior.get_search_target(label)
        queries = {
            part: _list_queries(prior, part, fit.landmarks)
            for fit in fits
            for part in fit.parts
            if part.label == label
        }
        items = [item for part_items in queries.values() for item in part_items]
        results = iter(map_batch(_search_pose, (target.surface, keeps_size), items))
        for part, part_items in queries.items():
            placements[part] = _place_part(prior, part, [*islice(results, len(part_items))])
    for fit in fits:
        fit.placements = [placements[part] for part in fit.parts]


def _get_search_frame(prior: ShapePrior, part: ScanSamples) -> SimilarityTransform:
    """Return the transform from the coordinates of the search to those of the scan."""
    return SimilarityTransform(np.eye(3), np.median(part.points, axis=0), prior.unit)


def _list_queries(prior: ShapePrior, part: ScanSamples, landmarks: IcpLandmarks) -> list[Any]:
    """Return the arguments of the search for each window of `part` and its mirror image."""
    frame, target = _get_search_frame(prior, part), prior.get_search_target(part.label)
    offset = (frame.translation - prior.origin) / prior.unit
    is_on_part = (part.label == ANY_STRUCTURE) | (prior.labels[landmarks.indices] == part.label)
    positions, indices = frame.apply_inverse(landmarks.points), landmarks.indices
    landmarks = IcpLandmarks(positions, target.nearest_samples[indices], 1.0 * is_on_part)
    queries = []
    for window in _list_windows(prior, part.label, frame.apply_inverse(part.points)):
        points = np.resize(window, (MAX_SEARCH_POINT_COUNT, 3))
        for signs in 1, _MIRROR:
            mirrored = landmarks._replace(points=landmarks.points * signs)
            queries.append(
                prior.convert((points * signs, offset * signs, _pad_landmarks(mirrored)))
            )
    return queries


def _list_windows(prior: ShapePrior, label: int, points: np.ndarray) -> list[np.ndarray]:
    """Return the points, or both their ends if they are far longer than an open surface."""
    surface = Surface(prior.mean.vertices, prior.select_faces(label))
    if not (prior.model.shape_space.keeps_size and prior.get_search_target(label).is_open):
        return [points]
    diameter = 2 * np.linalg.norm(surface.centres - surface.centroid, axis=1).max()
    heights = points @ np.linalg.eigh(np.cov(points.T))[1][:, -1]
    low, high = np.quantile(heights, [0.03, 0.97])
    if high - low < _MAX_LENGTH_RATIO * diameter:
        return [points]
    length = _WINDOW_LENGTH_RATIO * diameter
    return [points[heights < low + length], points[heights > high - length]]


def _place_part(prior: ShapePrior, part: ScanSamples, estimates: list[PoseEstimate]) -> Placement:
    """Choose among the results for `_list_queries`."""
    frame, target = _get_search_frame(prior, part), prior.get_search_target(part.label)
    estimates = jax.tree.map(lambda x: np.asarray(x, float), estimates)
    (best, *others), (mirrored, *_) = (
        sorted(estimates[start::2], key=lambda estimate: float(estimate.cost)) for start in (0, 1)
    )
    shape, mirrored_shape = (
        x.transform.apply(prior.mean.vertices + target.modes @ x.scores) for x in (best, mirrored)
    )
    used, distance = np.unique(prior.select_faces(part.label)), np.inf
    if np.isfinite([shape, mirrored_shape]).all():
        distances = build_kd_tree(shape[used]).query(mirrored_shape[used] * _MIRROR)[0]
        distance = np.quantile(distances, 0.95) / best.transform.scale - prior.mean.spacing / 2
    cost = float(best.cost)
    return Placement(
        frame.compose(best.transform).invert(),
        frame.apply(shape),
        min([float(best.margin), *(float(other.cost) - cost for other in others)]),
        float(mirrored.cost) - cost,
        float(mirrored.margin),
        distance,
    )


def _search_pose(
    shared: tuple[SearchSurface, Array], item: tuple[Array, Array, IcpLandmarks]
) -> PoseEstimate:
    return search_pose(shared[0], item[0], item[1], shared[1], item[2])


def _start_fit(prior: ShapePrior, fit: ScanFit) -> tuple[Observations, FitState]:
    """Move all parts onto the model at one scale, and select the points near it."""
    scale = 1 / prior.unit
    if not prior.model.shape_space.keeps_size:
        scale = float(np.mean([placement.transform.scale for placement in fit.placements]))
    owners, vertices = assign_vertices(prior, fit.parts), prior.mean.vertices.copy()
    positions = fit.landmarks.points.copy()
    columns, point_counts = [], np.zeros(len(prior.centroids), int)
    for index, (part, placement) in enumerate(zip(fit.parts, fit.placements, strict=True)):
        near, counts = _select_near_points(prior, part, placement, scale)
        near, point_counts = near[: _FIT_POINT_COUNT // len(fit.parts)], point_counts + counts
        centre = part.points[near if len(near) else slice(None)].mean(axis=0)
        anchor = placement.transform.apply(centre[None])[0]
        transform = SimilarityTransform(placement.transform.rotation, anchor, scale)
        transform = transform.shift_input(-centre)
        fit.placements[index] = placement._replace(transform=transform)
        vertices[owners == index] = transform.apply(placement.vertices[owners == index])
        is_owned = owners[fit.landmarks.indices] == index
        positions[is_owned] = transform.apply(positions[is_owned])
        points, normals = transform.apply(part.points[near]), transform.rotate(part.normals[near])
        columns.append((points, normals, np.full(len(near), part.label), np.ones(len(near))))

    observations = Observations._make([
        *(_pad_rows(np.concatenate(x), _FIT_POINT_COUNT) for x in zip(*columns, strict=True)),
        all(part.is_oriented for part in fit.parts),
        point_counts > 0,
        _pad_landmarks(fit.landmarks._replace(points=positions)),
    ])  # fmt: skip
    count, pose_factors = len(point_counts), compute_pose_factors(prior, point_counts)
    identity = SimilarityTransform(np.eye(3), np.zeros(3), np.ones(()))
    state = FitState(
        identity,
        jax.tree.map(lambda x: np.stack([x] * count), identity),
        pose_factors,
        np.linalg.inv(pose_factors),
        np.zeros(prior.modes.shape[2]),
        np.zeros((3, prior.linear.basis.shape[1])),
        prior.mean.vertices,
        vertices,
        noise=np.array(2 * prior.deviation + _INITIAL_NOISE),
        step_length=np.array(np.inf),
    )
    return prior.convert((observations, state))


def _select_near_points(
    prior: ShapePrior, part: ScanSamples, placement: Placement, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the points near the placed shape, and their count by structure.

    Only points that are clearly nearer to one structure count. An absent structure would otherwise
    attach itself to the facing side of the joint.
    """
    labels = range(len(prior.centroids)) if part.label == ANY_STRUCTURE else [part.label]
    distances = np.full((len(prior.centroids) + 1, len(part.points)), np.inf)
    for label in labels:
        vertices = placement.vertices[np.unique(prior.select_faces(label))]
        if len(vertices) and np.isfinite(vertices).all():
            limit = (_MAX_FIT_DISTANCE + prior.mean.spacing) / scale
            query = build_kd_tree(vertices).query(part.points, distance_upper_bound=limit)
            distances[label] = scale * query[0]
    first, second = np.sort(distances, axis=0)[:2]
    is_clear = (first < _CLEAR_DISTANCE + prior.mean.spacing) & (
        second > first + 2 * _CLEAR_DISTANCE
    )
    counts = np.bincount(distances.argmin(axis=0)[is_clear], minlength=len(prior.centroids))
    counts[counts < _MIN_POINT_FRACTION * counts.sum()] = 0
    counts[labels[counts[labels].argmax()]] += 1  # at least one structure is present
    return np.flatnonzero(np.isfinite(first)), counts


def _decode_shapes(prior: ShapePrior, fits: list[ScanFit]) -> None:
    """Make each linear model exact at its current scores, which matters in a curved space."""
    scores = np.array([fit.state.scores for fit in fits])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", INTERPENETRATION_WARNING)  # the scan sets the poses
        shapes = decode_shapes(prior.model, scores * np.asarray(prior.model.pca.deviations))
    for fit, shape in zip(fits, np.asarray(shapes) / prior.unit, strict=True):
        if np.isfinite(shape).all():
            fit.state = fit.state._replace(
                base=prior.convert(shape - prior.modes @ fit.state.scores)
            )


def _pad_landmarks(landmarks: IcpLandmarks) -> IcpLandmarks:
    count = max(ceil(len(landmarks.points) / _LANDMARK_BLOCK), 1) * _LANDMARK_BLOCK
    return IcpLandmarks(*(_pad_rows(array, count) for array in landmarks))


def _pad_rows(array: np.ndarray, count: int) -> np.ndarray:
    return np.pad(array, [(0, count - len(array))] + [(0, 0)] * (array.ndim - 1))


def map_batch(fn: ItemFn, shared: Any, items: Sequence[Any]) -> list[Any]:
    """Return `fn(shared, item)` on the host. A CPU's cores take one item each."""
    size = 1 if is_cpu_backend() else BATCH_SIZE
    groups: dict[tuple, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(tuple(x.shape for x in jax.tree.leaves(item)), []).append(index)

    def run_chunk(indices: tuple[int, ...]) -> dict[int, Any]:
        padded = [items[index] for index in np.resize(indices, size)]
        chunk = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        results = jax.device_get(call_jitted(vectorise(fn, size == 1), shared, chunk))
        return {index: get_item(results, row) for row, index in enumerate(indices)}

    chunks = [chunk for group in groups.values() for chunk in batched(group, size, strict=False)]
    results: dict[int, Any] = {}
    for chunk_results in map_in_threads(run_chunk, chunks):
        results |= chunk_results
    return [results[index] for index in range(len(items))]
