"""Sliding semilandmarks (Bookstein, 1997; Gunz, Mitteroecker and Bookstein, 2005).

Each step minimises a quadratic criterion over the tangents, and returns the points to their curves
and surfaces. The specimens stay in their own coordinates, since neither criterion depends on pose.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from geomjax._core.annotations import ArrayLike
from geomjax._core.blas import limit_blas_threads
from geomjax._core.validation import host_only, validate_integer
from geomjax.errors import InputError
from geomjax.linalg.procrustes import fit_rotation_on_host
from geomjax.mesh import Cohort, Mesh
from geomjax.mesh.processing.surface import Surface, dot
from geomjax.mesh.topology import get_cell_name, orient_faces
from geomjax.morphometrics.configurations import validate_configurations, validate_indices
from geomjax.morphometrics.sliding_domains import CurveDomain, SlidingDomain, SurfaceDomain
from geomjax.morphometrics.splines import compute_bending_energy_matrix
from geomjax.registration.template.groupwise import superimpose_shapes
from geomjax.solvers.solution import Solution, report_on_host

# From (L, d) landmarks, and the (T,) landmark indices of (T, d) tangents, to the gradient and the
# Hessian along those tangents.
type _CriterionFn = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_CRITERIA = "bending-energy", "procrustes"
_MAX_STEP_LENGTH = 0.2  # in radii; the tangents approximate the geometry only nearby
_DAMPING = 1e-9  # relative to the Hessian's largest entry, for directions that cost nothing
_MAX_INITIAL_DISTANCE = 0.25  # in radii, from a semilandmark to its curve or surface


@host_only()
def slide_semilandmarks(
    shapes: Cohort | Float[ArrayLike, "N L d"],
    *,
    curves: Sequence[Int[ArrayLike, " M"]] = (),
    surface_points: Int[ArrayLike, " S"] | None = None,
    outlines: Sequence[Sequence[ArrayLike | None]] | None = None,
    surfaces: Sequence[Mesh] | None = None,
    criterion: str = "bending-energy",
    reference: Float[ArrayLike, "L d"] | None = None,
    n_rounds: int = 3,
    tolerance: float = 1e-4,
    max_steps: int = 200,
) -> Solution[np.ndarray]:
    """Slide semilandmarks along their curves and surfaces, to match a reference.

    Args:
        shapes: (N, L, d) landmarks and semilandmarks, in any poses.
        curves: The landmark indices of each curve, in order. Its first and last landmarks are
            fixed, and they are the same one if it is closed.
        surface_points: The indices of the semilandmarks that slide on a surface.
        outlines: For each specimen and each curve, a (P, d) polyline on which the curve lies. The
            default, or None, is a cubic spline through the curve's initial landmarks.
        surfaces: The triangle mesh of each specimen, in the coordinates of its landmarks. It is
            required for `surface_points`, unless `shapes` is a cohort of triangle meshes.
        criterion: "bending-energy" minimises the energy of the spline from the reference, and
            "procrustes" the Procrustes distance from it.
        reference: (L, d) landmarks, such as the mean of an earlier result. The default is the
            Procrustes mean of `shapes`.
        n_rounds: How often that mean is computed and all specimens slide to it. It is ignored if
            `reference` is given.
        tolerance: The largest remaining step at convergence, in units of the specimen's root mean
            square radius.
        max_steps: The limit on the steps for one specimen in one round.

    Returns:
        A `Solution` with (N, L, d) landmarks in each specimen's coordinates, and each specimen's
        convergence report of the last round.

    Raises:
        InputError: If an argument is invalid, a landmark is missing, a semilandmark is listed twice
            or is far from its curve or surface, or the reference is degenerate.

    Examples:
        >>> reference = np.array([[0.0, 0], [1, 0], [2, 0], [1, 2]])
        >>> shape = np.array([[0.0, 0], [0.4, 0], [2, 0], [1, 2]])
        >>> slide = gj.morphometrics.slide_semilandmarks
        >>> solution = slide([shape], curves=[[0, 1, 2]], reference=reference)
        >>> solution.value_or_raise()[0, 1].round(3).tolist()
        [1.0, 0.0]
    """
    landmarks = validate_configurations("shapes", shapes)
    if criterion not in _CRITERIA:
        raise InputError(f"criterion must be one of {', '.join(_CRITERIA)}, got {criterion!r}.")
    validate_integer("n_rounds", n_rounds, 1)
    validate_integer("max_steps", max_steps, 1)
    if reference is not None and np.shape(reference) != landmarks.shape[1:]:
        raise InputError(
            f"reference must have shape {landmarks.shape[1:]}, got {np.shape(reference)}."
        )
    if surfaces is None and isinstance(shapes, Cohort) and len(shapes.faces):
        surfaces = [*shapes]
    domains = _create_domains(landmarks, curves, surface_points, outlines, surfaces)
    with limit_blas_threads():
        for _ in range(n_rounds if reference is None else 1):
            mean = superimpose_shapes(landmarks)[0].mean(axis=0) if reference is None else reference
            differentiate = _prepare_criterion(criterion, mean)
            reports = [
                _slide_specimen(shape, specimen_domains, differentiate, tolerance, max_steps)
                for shape, specimen_domains in zip(landmarks, domains, strict=True)
            ]
    step_counts, residuals = map(np.array, zip(*reports, strict=True))
    return report_on_host(landmarks, residuals <= tolerance, step_counts, residuals)


def _create_domains(
    landmarks: np.ndarray, curves: Any, surface_points: Any, outlines: Any, surfaces: Any
) -> list[list[SlidingDomain]]:
    """Validate the semilandmarks, and return the curves and the surface of each specimen."""
    specimen_count, count, dimension = landmarks.shape
    curves = [validate_indices(f"curves[{i}]", x, count) for i, x in enumerate(curves)]
    if any(curve.ndim != 1 or len(curve) < 3 for curve in curves):
        raise InputError("curves must be a list of index lists, each with at least 3 entries.")
    on_surface = np.ravel([] if surface_points is None else surface_points)
    on_surface = validate_indices("surface_points", on_surface, count)
    uses = np.bincount(np.concatenate([on_surface, *(x[1:-1] for x in curves)]), minlength=count)
    if not uses.any():
        raise InputError("There are no semilandmarks. Pass curves or surface_points.")
    ends = np.array([curve[[0, -1]] for curve in curves], int)
    uses[np.unique(ends)] += 1
    if uses.max() > 1:
        raise InputError(
            f"Landmark index {uses.argmax()} is listed twice. Curves may share only their ends."
        )
    outlines = [[None] * len(curves)] * specimen_count if outlines is None else outlines
    if len(outlines) != specimen_count or any(len(x) != len(curves) for x in outlines):
        raise InputError(f"outlines must have {specimen_count} lists of {len(curves)} polylines.")
    if len(on_surface) and (dimension != 3 or surfaces is None or len(surfaces) != specimen_count):
        raise InputError(f"surface_points requires 3D landmarks and {specimen_count} surfaces.")

    result = []
    for row, shape in enumerate(landmarks):
        domains: list[SlidingDomain] = []
        for index, (curve, outline) in enumerate(zip(curves, outlines[row], strict=True)):
            try:
                polyline = None if outline is None else np.asarray(outline, float)
                domains.append(CurveDomain(shape, curve, polyline))
            except InputError as error:
                raise InputError(f"In curves[{index}] of shapes[{row}], {error}.") from error
        if len(on_surface):
            domains.append(SurfaceDomain(shape, on_surface, _convert_surface(surfaces, row)))
        distance = max(np.linalg.norm(x.points - shape[x.indices], axis=1).max() for x in domains)
        if not distance <= _MAX_INITIAL_DISTANCE * _measure_radius(shape):
            raise InputError(
                f"A semilandmark of shapes[{row}] is at a distance of {distance:.3g} from its "
                "outline or surface. They must be in the same coordinate system and unit."
            )
        result.append(domains)
    return result


def _convert_surface(surfaces: Sequence[Mesh], row: int) -> Surface:
    mesh = surfaces[row]
    is_mesh = isinstance(mesh, Mesh) and get_cell_name(mesh.faces) == "triangles"
    if not (is_mesh and np.isfinite(np.asarray(mesh.vertices)).all()):
        raise InputError(f"surfaces[{row}] must be a Mesh of triangles with finite vertices.")
    return Surface(mesh.vertices, orient_faces(np.asarray(mesh.faces)))


def _measure_radius(shape: np.ndarray) -> float:
    return float(np.sqrt(shape.var(axis=0).sum()))


def _slide_specimen(
    shape: np.ndarray,
    domains: list[SlidingDomain],
    differentiate: _CriterionFn,
    tolerance: float,
    max_steps: int,
) -> tuple[int, float]:
    """Update `shape` in place. Return the step count and the length of the last step, in radii."""
    radius, step_size, residual = _measure_radius(shape), 1.0, np.inf
    movement, step_count = np.zeros_like(shape), 0
    for domain in domains:
        shape[domain.indices] = domain.points
    while step_count < max_steps and not residual <= tolerance:
        frames = [domain.compute_tangents() for domain in domains]
        pairs = zip(domains, frames, strict=True)
        indices = np.concatenate([domain.indices.repeat(x.shape[1]) for domain, x in pairs])
        tangents = np.vstack([x.reshape(-1, shape.shape[1]) for x in frames])
        gradient, hessian = differentiate(shape - shape.mean(axis=0), indices, tangents)
        hessian += (_DAMPING * np.abs(hessian).max() or 1) * np.eye(len(hessian))
        displacements = np.zeros_like(shape)
        np.add.at(displacements, indices, -np.linalg.solve(hessian, gradient)[:, None] * tangents)
        limit = _MAX_STEP_LENGTH * radius
        factor = step_size * limit / max(np.linalg.norm(displacements, axis=1).max(), limit)
        start = shape.copy()
        for domain in domains:
            domain.move_points(factor * displacements[domain.indices])
            shape[domain.indices] = domain.points
        # The Hessian omits the curvature, so a step can overshoot, and the next one then reverses.
        previous, movement = movement, shape - start
        step_size = step_size / 2 if np.vdot(previous, movement) < 0 else min(1.2 * step_size, 1)
        residual = float(np.linalg.norm(movement, axis=1).max() / (factor * radius))
        step_count += 1
    return step_count, residual


def _prepare_criterion(criterion: str, reference: Any) -> _CriterionFn:
    if criterion == "procrustes":
        [centred] = validate_configurations("reference", [reference])
        return partial(_differentiate_distance, centred - centred.mean(axis=0))
    try:
        matrix = compute_bending_energy_matrix(reference)
    except InputError as error:
        raise InputError(f"The reference has no bending energy. {error}") from error
    return partial(_differentiate_energy, np.asarray(matrix))


def _differentiate_energy(
    matrix: np.ndarray, shape: np.ndarray, indices: np.ndarray, tangents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    gradient = dot((matrix @ shape)[indices], tangents)
    return gradient, matrix[np.ix_(indices, indices)] * (tangents @ tangents.T)


def _differentiate_distance(
    reference: np.ndarray, shape: np.ndarray, indices: np.ndarray, tangents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Differentiate sin² ρ = |r|² / |shape|², where r is the residual of the similarity fit."""
    aligned, axes = reference @ fit_rotation_on_host(reference, shape).T, np.eye(shape.shape[1])
    spins = [np.outer(a, b) - np.outer(b, a) for a, b in combinations(axes, 2)]
    motions = [aligned, *(aligned @ x for x in spins), *(0 * aligned + x for x in axes)]
    basis = np.linalg.qr(np.reshape(motions, (len(motions), -1)).T)[0]
    residuals = shape - np.vdot(shape, aligned) / np.vdot(aligned, aligned) * aligned
    gradient = residuals - np.vdot(residuals, residuals) / np.vdot(shape, shape) * shape
    overlaps = np.einsum("tim,ti->tm", basis.reshape(*shape.shape, -1)[indices], tangents)
    return dot(gradient[indices], tangents), np.eye(len(indices)) - overlaps @ overlaps.T
