"""Construction of an unbiased template, as the mean of a sample of the subjects."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.remeshing import remesh_surface
from geomjax.mesh.processing.repair import describe_topology
from geomjax.mesh.processing.surface import Surface
from geomjax.mesh.processing.surface_distance import measure_surface_distance
from geomjax.registration.samples import SurfaceSamples
from geomjax.registration.template.fitting import fit_template
from geomjax.registration.template.groupwise import superimpose_shapes
from geomjax.registration.template.preparation import Template
from geomjax.registration.template.quality_control import detect_mirrored, find_plausible_fits
from geomjax.registration.template.scans import Scan

TEMPLATE_SAMPLE_SIZE = 12  # subjects that are averaged

_COARSE_VERTEX_COUNT = 400  # a mesh this coarse closes narrow canals, but not wide openings
_INITIAL_VERTEX_COUNT = 3000  # of the preliminary template, which is fitted to the sample
_MIN_VERTEX_COUNT, _MAX_VERTEX_COUNT = 1000, 20_000  # bounds on the automatic vertex count
_REMESHING_TOLERANCE = 2.5e-4  # mean distance from the surface, in units of √area


def build_mean_template(scans: Sequence[Scan], n_vertices: int | None) -> Surface:
    """Return the mean surface, in the pose of the most typical one.

    If `n_vertices` is None, it is chosen to meet `_REMESHING_TOLERANCE`.
    """
    typical, landmarks = scans[select_typical_surface([scan.surface for scan in scans])]
    initial = remesh_surface(typical, _INITIAL_VERTEX_COUNT, exact=False)
    n_vertices = estimate_vertex_count(initial, typical) if n_vertices is None else n_vertices
    if doubled_genus := describe_topology(initial).doubled_genus:
        coarse = remesh_surface(initial, _COARSE_VERTEX_COUNT, exact=False)
        if describe_topology(coarse).doubled_genus < doubled_genus:
            initial = remesh_surface(coarse, _INITIAL_VERTEX_COUNT, exact=False)
    fits = fit_template(Template(initial, landmarks), scans)
    if detect_mirrored(np.array([fit.pose_errors for fit in fits])).mean() > 0.5:
        initial = initial.reflect_x()
        fits = fit_template(Template(initial), scans)
    is_plausible = find_plausible_fits(np.array([fit.pose_errors for fit in fits]))
    shapes = np.array([fit.mesh.vertices for fit in fits])[is_plausible]
    if len(shapes) < 2:
        return remesh_surface(typical, n_vertices)
    centre = initial.vertices.mean(axis=0)
    aligned, inverses = superimpose_shapes(shapes, initial.vertices - centre)
    mean = centre + np.median(inverses.scale) * aligned.mean(axis=0)
    return remesh_surface(initial.with_vertices(mean), n_vertices)


def select_typical_surface(surfaces: Sequence[Surface]) -> int:
    """Return the index of the surface whose proportions are nearest the median.

    The candidates have the most common counts of components and boundaries, and the lowest genus.
    """
    topologies = [describe_topology(surface) for surface in surfaces]
    [(common_counts, _)] = Counter(topology[:2] for topology in topologies).most_common(1)
    simplest = min(topology for topology in topologies if topology[:2] == common_counts)
    features = np.array([_measure_proportions(surface) for surface in surfaces])
    distances = np.linalg.norm(features - np.median(features, axis=0), axis=1)
    is_candidate = [topology == simplest for topology in topologies]
    return int(np.where(is_candidate, distances, np.inf).argmin())


def _measure_proportions(surface: Surface) -> list[float]:
    """Return the relative principal deviations, and √area scaled to a similar magnitude."""
    frame = SurfaceSamples(surface).frame
    return [*frame.deviations, surface.area**0.5 / frame.radius / 5]


def estimate_vertex_count(remeshed: Surface, original: Surface) -> int:
    """Extrapolate from `remeshed`: the distance from a smooth surface falls as 1/vertex count."""
    distance = measure_surface_distance(ClosestPointQuery(remeshed), ClosestPointQuery(original))
    error = max(distance.mean, distance.percentile_95 / 3) / np.sqrt(original.area)
    count = round(len(remeshed.vertices) * error / _REMESHING_TOLERANCE, -3)
    # A coarse input has no detail that would justify many more vertices than it has.
    max_count = min(_MAX_VERTEX_COUNT, round(2 * len(original.vertices) + 1500, -3))
    return int(np.clip(count, _MIN_VERTEX_COUNT, max_count))
