"""Fitting a template to surfaces: pose search, deformation and projection.

These run on the device. Threads on the host sample the surfaces, and finish and check the fits.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from geomjax.batching import map_in_threads
from geomjax.events import ProgressEvent, emit_event
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.repair import label_components
from geomjax.mesh.processing.surface import Surface, dot
from geomjax.mesh.processing.surface_distance import FlippedFaceDetector, measure_surface_distance
from geomjax.registration.lddmm.measures import Measure
from geomjax.registration.lddmm.momenta import stack_leaves
from geomjax.registration.pose_search import PoseCandidate, find_poses
from geomjax.registration.samples import SurfaceSamples
from geomjax.registration.template.landmarks import fit_guide, warp_to_landmarks
from geomjax.registration.template.preparation import Template, summarise_target
from geomjax.registration.template.projection import project_vertices, repair_flipped_faces
from geomjax.registration.template.region import CroppedScan
from geomjax.registration.template.scans import Scan

FIT_WORK = 3  # progress items per subject: pose, deformation and projection; refinement adds 1

_CANDIDATE_ERROR_RATIO = 1.3  # poses within this factor of the best cost are also deformed
_ORIENTED_ERROR_RATIO = 2  # up to this factor of the best cost, an oriented scan keeps its pose
_MAX_CANDIDATE_COUNT = 4  # poses that are deformed for one surface
_ORIENTATION_FACE_COUNT = 1000  # triangles that decide the orientation of a target's components
_MIN_LENGTH_SCALE = 0.02  # in units of √area, so that fine meshes get no stricter limits
_SKIP_MIRROR_TEST_THRESHOLD = 0.03  # pose error, in radii, up to which no mirror image is tried


class TemplateFitResults(NamedTuple):
    """The fits to N scans. Checkpoints store the fields in this order.

    All but the last three are NaN or 0 for a scan that lacks too much of the region.

    Attributes:
        vertices: (N, V, 3) template vertices on the surfaces.
        distances: (N, 3) mean, 95th percentile and maximum of the surface distance.
        flipped_face_counts: (N,) counts of flipped or collapsed triangles.
        unmatched_area_fraction: (N,) fractions of the mesh area that are far from the surface.
        length_scales: (N,) sizes of the smallest detail that the fits should resolve.
        pose_errors: (N, 2) errors of the selected pose, and of the mirror image's best pose.
        has_converged: (N,) flags of the fits whose iterations reached their tolerances.
        coverage: (N,) fractions of the region that the scans contain.
        used_fractions: (N,) fractions of the scans that are in the region.
        cut_counts: (N,) counts of the scans' open boundaries and flat caps.
    """

    vertices: np.ndarray
    distances: np.ndarray
    flipped_face_counts: np.ndarray
    unmatched_area_fraction: np.ndarray
    length_scales: np.ndarray
    pose_errors: np.ndarray
    has_converged: np.ndarray
    coverage: np.ndarray
    used_fractions: np.ndarray
    cut_counts: np.ndarray

    @property
    def is_short(self) -> np.ndarray:
        """The mask of the scans that were not fitted."""
        return np.isnan(self.length_scales)


class TemplateFit(NamedTuple):
    """The fit to one scan.

    Attributes:
        mesh: The template's triangles, with its vertices on the scan.
        target: The scan, with its triangles in the same orientation.
        pose_errors: The distances from the posed template to the scan and to its mirror image, in
            radii. The default, for a method that estimates no pose, passes the quality checks.
        min_length_scale: The size of the smallest detail that the method resolves on any mesh.
        has_converged: Whether the method's iterations reached their tolerances.
    """

    mesh: Surface
    target: ClosestPointQuery
    pose_errors: tuple[float, float] = 0.0, np.inf
    min_length_scale: float = 0.0
    has_converged: bool = True


def get_length_scale(mesh: Surface) -> float:
    """Return the typical edge length, with a lower bound for fine meshes."""
    return max(mesh.spacing, _MIN_LENGTH_SCALE * np.sqrt(mesh.area))


def fit_template(
    template: Template, scans: Sequence[Scan], is_oriented: bool = False
) -> list[TemplateFit]:
    """Fit all of the template to all of each scan. `is_oriented` is as in `register`."""
    if not scans:
        return []
    poses, mirrored_errors = _search_poses(template, scans, is_oriented)
    emit_event(ProgressEvent(len(scans)))
    items = [(scan.surface, pose) for scan, x in zip(scans, poses, strict=True) for pose in x]

    def summarise_in_pose(item: tuple[Surface, PoseCandidate]) -> list[Measure]:
        surface, pose = item
        return summarise_target(surface.with_vertices(pose.to_template(surface.vertices)))

    deformed = iter(template.deform(stack_leaves(map_in_threads(summarise_in_pose, items))))
    candidates = [
        [template.surface.with_vertices(pose.from_template(next(deformed))) for pose in x]
        for x in poses
    ]
    selections = [
        *map_in_threads(partial(_select_candidate, template), zip(scans, candidates, strict=True))
    ]
    initial, targets, indices = zip(*selections, strict=True)
    meshes = template.projector.fit(initial, [target.surface for target in targets])

    def finish_fit(i: int) -> TemplateFit:
        mesh = project_vertices(meshes[i], targets[i])
        mesh = repair_flipped_faces(mesh, targets[i], initial[i], template.detect_flipped)
        return TemplateFit(mesh, targets[i], (poses[i][indices[i]].error, mirrored_errors[i]))

    fits = []
    for fit in map_in_threads(finish_fit, range(len(scans))):
        fits.append(fit)
        emit_event(ProgressEvent(1))
    return fits


def measure_fits(
    template: Surface, fits: Sequence[TemplateFit], crops: Sequence[CroppedScan]
) -> TemplateFitResults:
    """Compute the quality metrics. `fits` has an entry for each of the `crops` with a scan."""

    def measure_fit(fit: TemplateFit) -> tuple[Any, ...]:
        mesh, target = fit.mesh, fit.target
        distances = np.array(measure_surface_distance(ClosestPointQuery(mesh), target))
        length_scale = max(get_length_scale(mesh), fit.min_length_scale)
        closest = target(mesh.centres)
        is_unmatched = np.linalg.norm(closest.points - mesh.centres, axis=1) > length_scale / 2
        flipped_count = detect_flipped(mesh, target, closest=closest).sum()
        unmatched_fraction = mesh.areas @ is_unmatched / mesh.area
        return (
            mesh.vertices,
            distances,
            flipped_count,
            unmatched_fraction,
            length_scale,
            fit.pose_errors,
            fit.has_converged,
        )

    detect_flipped = FlippedFaceDetector(template)
    measured, nan = map_in_threads(measure_fit, fits), np.nan
    unfitted = nan * template.vertices, [nan] * 3, 0, nan, nan, (nan, nan), False
    rows = [(*(next(measured) if crop.scan else unfitted), *crop[1:]) for crop in crops]
    return TemplateFitResults(*map(np.array, zip(*rows, strict=True)))


def _search_poses(
    template: Template, scans: Sequence[Scan], is_oriented: bool
) -> tuple[list[list[PoseCandidate]], np.ndarray]:
    """Return each scan's candidate poses, and the error of its mirror image."""
    samples = template.samples
    targets = [*map_in_threads(SurfaceSamples, [scan.surface for scan in scans])]
    guides = [fit_guide(scan.landmarks, template.landmarks, samples.frame) for scan in scans]
    candidates = [_select_poses(x, is_oriented) for x in find_poses(samples, targets, guides)]
    indices = [i for i, x in enumerate(candidates) if x[0].error > _SKIP_MIRROR_TEST_THRESHOLD]
    mirrored = [*map_in_threads(lambda i: SurfaceSamples(scans[i].surface.reflect_x()), indices)]
    mirrored_errors = np.full(len(scans), np.inf)
    mirrored_errors[indices] = [
        min(x.error for x in poses) for poses in find_poses(samples, mirrored)
    ]
    return [poses[:_MAX_CANDIDATE_COUNT] for poses in candidates], mirrored_errors


def _select_poses(poses: list[PoseCandidate], is_oriented: bool) -> list[PoseCandidate]:
    """Return those of `poses`, which are in ascending cost, that are worth deforming."""
    if is_oriented:
        max_cost = _ORIENTED_ERROR_RATIO * poses[0].cost
        poses = [x for x in poses if x.is_near_input_pose and x.cost <= max_cost] or poses
    return [pose for pose in poses if pose.cost <= _CANDIDATE_ERROR_RATIO * poses[0].cost]


def _select_candidate(
    template: Template, item: tuple[Scan, list[Surface]]
) -> tuple[Surface, ClosestPointQuery, int]:
    """Return the candidate of least strain, the target in its orientation, and its index."""
    (surface, landmarks), candidates = item
    target, index = ClosestPointQuery(surface), 0
    if len(candidates) > 1:
        index = int(np.argmin([_measure_strain(template.surface, x, target) for x in candidates]))
    mesh = candidates[index]
    if landmarks is not None and template.landmarks is not None:
        template_landmarks = template.samples.frame.normalise(template.landmarks)
        mesh = warp_to_landmarks(mesh, template.surface, template_landmarks, landmarks)

    # An open surface has no intrinsic outside, so orient each component like the template.
    subset = slice(None, None, len(mesh.faces) // _ORIENTATION_FACE_COUNT + 1)
    components, closest_faces = label_components(surface), target(mesh.centres[subset]).faces
    products = dot(mesh.area_normals[subset], surface.normals[closest_faces])
    agreement = np.bincount(components[closest_faces], products, components.max() + 1)
    if (is_reversed := agreement[components] < 0).any():
        faces = np.where(is_reversed[:, None], surface.faces[:, ::-1], surface.faces)
        target = ClosestPointQuery(Surface(surface.vertices, faces))
    return mesh, target, index


def _measure_strain(template: Surface, mesh: Surface, target: ClosestPointQuery) -> float:
    """Return the standard deviation of the edges' log stretches after projection onto `target`."""
    projected = mesh.with_vertices(target(mesh.vertices).points)
    before, after = (
        np.linalg.norm(x.corners - np.roll(x.corners, 1, axis=1), axis=2)
        for x in (template, projected)
    )
    offset = 1e-3 * after.mean() / before.mean()  # keeps the logarithm of a collapsed edge finite
    return float(np.std(np.log(after / before + offset)))
