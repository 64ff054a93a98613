"""The public functions that reconstruct shapes from scans."""

import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import batched, repeat
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from geomjax._core.blas import limit_blas_threads
from geomjax._core.module import Module
from geomjax._core.validation import host_only
from geomjax.batching import map_in_threads
from geomjax.errors import InputError
from geomjax.linalg.procrustes import fit_rotation_on_host
from geomjax.mesh import Mesh
from geomjax.models.fitting.optimisation import validate_model
from geomjax.models.fitting.plausibility import FitSolution, describe_failure
from geomjax.models.fitting.reconstruction.assessment import assess_fit
from geomjax.models.fitting.reconstruction.landmarks import Landmarks, resolve_landmarks
from geomjax.models.fitting.reconstruction.prior import ShapePrior
from geomjax.models.fitting.reconstruction.scans import Scan, sample_scan
from geomjax.models.fitting.reconstruction.stages import (
    BATCH_SIZE,
    ScanFit,
    measure_step,
    run_stages,
)
from geomjax.models.shape_model import ShapeModel
from geomjax.solvers import Solution

_prior_cache: dict[int, ShapePrior] = {}  # of the last model, by its id, while it exists


class Reconstruction(Module):
    """A whole shape, in the coordinates and the unit of its scan.

    `vertices` follow the scan more closely than the modes can. They are near
    `scale * model.shape(scores) @ rotation.T + translation`, up to each structure's own pose.

    Attributes:
        vertices: The (V, 3) vertices, in correspondence with the model.
        uncertainty: (V,) radii. With a probability of 95%, the true position of a vertex lies
            within that distance of it.
        surface_uncertainty: (V,) distances. With a probability of 95%, the true surface passes
            within that distance of the vertex.
        distance: The (V,) distance of each vertex from the scan, which is large where the scan
            has no surface.
        scan_distances: The mean and the 95th percentile of the scan's distance from the shape,
            without its outliers.
        outlier_fraction: The fraction of the scan that was ignored as stray points or artefacts.
            Caps and parts beyond the model's boundary do not count.
        observed_fraction: The fraction of the shape's area that has points of the scan.
        scores: The (K,) most probable mode scores.
        rotation: The (3, 3) rotation matrix.
        translation: The (3,) translation.
        scale: The scale factor, which is 1 unless the space removes size.
        failure: 0, or the code of `cause`.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> gj.models.reconstruct_shape(model, cohort.vertices[1] / 1000).value.cause
        'it is too small for the model; check the unit'
    """

    vertices: Float[np.ndarray, "V 3"]
    uncertainty: Float[np.ndarray, " V"]
    surface_uncertainty: Float[np.ndarray, " V"]
    distance: Float[np.ndarray, " V"]
    scan_distances: Float[np.ndarray, " 2"]
    outlier_fraction: Float[np.ndarray, ""]
    observed_fraction: Float[np.ndarray, ""]
    scores: Float[np.ndarray, " K"]
    rotation: Float[np.ndarray, "3 3"]
    translation: Float[np.ndarray, " 3"]
    scale: Float[np.ndarray, ""]
    failure: Int[np.ndarray, ""]

    @property
    def cause(self) -> str:
        """Why the reconstruction failed, or "" if it did not."""
        return describe_failure(self.failure)


@host_only("Use `fit_points` under a transformation.")
def reconstruct_shape(
    model: ShapeModel,
    scan: Scan,
    *,
    landmarks: Landmarks | None = None,
    model_landmarks: Mesh | None = None,
) -> Solution[Reconstruction]:
    """Reconstruct a whole shape from a partial scan in any pose, without correspondence.

    A global search finds the pose. The shape is then the most probable one under the model's
    modes plus a smooth residual, with a robust loss. Stray points, artefacts, flat caps and parts
    beyond an open boundary of the model are ignored. Each structure has its own rigid pose.

    Args:
        model: A shape model of triangle or tetrahedral meshes.
        scan: A `Mesh`, or (P, 3) points, of any part of the model's surface; or one of those for
            some of its structures, by name. It must be of the model's side, and in its unit unless
            the space removes size.
        landmarks: Optional positions in the scan's coordinates, which decide an ambiguous pose: a
            mapping from vertex indices or labels to positions, or a `Mesh` of labelled landmarks.
        model_landmarks: Landmarks on `model.mean_shape`, which define the labels of `landmarks`.
            Without them, each label must be a zero-based vertex index.

    Returns:
        A `Solution` whose value is a `Reconstruction`. If the fit is implausible or ambiguous,
        `converged` is false and `value.cause` gives the reason.

    Raises:
        InputError: If `model` has no surface, `scan` has too few points or names an unknown
            structure, or a landmark is invalid.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> scan = gj.Mesh(cohort.vertices[1], cohort.faces[:200])
        >>> gj.models.reconstruct_shape(model, scan).value_or_raise().vertices.shape
        (150, 3)
    """
    return next(
        reconstruct_shapes(model, [scan], landmarks=[landmarks], model_landmarks=model_landmarks)
    )


def reconstruct_shapes(
    model: ShapeModel,
    scans: Iterable[Scan],
    *,
    landmarks: Iterable[Landmarks | None] | None = None,
    model_landmarks: Mesh | None = None,
) -> Iterator[Solution[Reconstruction]]:
    """Apply `reconstruct_shape` to many scans, in batches that fill the device.

    Args:
        model: A shape model of triangle or tetrahedral meshes.
        scans: The scans. They are consumed 16 at a time, so a generator keeps the memory bounded.
        landmarks: The landmarks of each scan, or None for a scan without them.
        model_landmarks: Landmarks on `model.mean_shape`, which define their labels.

    Yields:
        The `Solution` of each scan, in order.

    Raises:
        InputError: As `reconstruct_shape` does, or if `landmarks` has another length than `scans`.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> solutions = gj.models.reconstruct_shapes(model, [cohort[1]])
        >>> [bool(solution.converged) for solution in solutions]
        [True]
    """
    structures = validate_model(model).structures
    if isinstance(scans, Mesh | dict):
        raise InputError("scans must be a sequence of scans. For one, use `reconstruct_shape`.")

    def prepare_scan(pair: tuple[Scan, Landmarks | None]) -> ScanFit:
        indexed = resolve_landmarks(pair[1], model_landmarks, np.asarray(model.mean_shape))
        return ScanFit(sample_scan(pair[0], structures), indexed)

    for batch in batched(_pair_landmarks(scans, landmarks), BATCH_SIZE, strict=False):
        yield from reconstruct_batch(model, [*map_in_threads(prepare_scan, batch)])


def reconstruct_batch(model: ShapeModel, fits: list[ScanFit]) -> list[Solution[Reconstruction]]:
    """Reconstruct scans that are already validated and sampled."""
    prior = get_prior(model)
    with limit_blas_threads():
        run_stages(prior, fits)
        return [*map_in_threads(partial(_create_solution, prior), fits)]


def get_prior(model: ShapeModel) -> ShapePrior:
    """Return the prior of `model`. That of the last model is cached, since it decodes each mode."""
    if (prior := _prior_cache.get(id(model))) is None:
        prior = ShapePrior(model)
        _prior_cache.clear()
        _prior_cache[id(model)] = prior
        weakref.finalize(model, _prior_cache.pop, id(model), None)
    return prior


def _pair_landmarks(
    scans: Iterable[Scan], landmarks: Iterable[Landmarks | None] | None
) -> Iterator[tuple[Scan, Landmarks | None]]:
    remaining, message = (
        repeat(None) if landmarks is None else iter(landmarks),
        "landmarks must have one entry for each scan.",
    )
    for scan in scans:
        if (entry := next(remaining, ...)) is ...:
            raise InputError(message)
        yield scan, entry
    if landmarks is not None and next(remaining, ...) is not ...:
        raise InputError(message)


def _create_solution(prior: ShapePrior, fit: ScanFit) -> Solution[Reconstruction]:
    assessment, state = assess_fit(prior, fit), fit.state
    shape = prior.unit * (state.base + prior.modes @ state.scores) + prior.origin
    scale = 1 / (prior.unit * state.transform.scale * fit.placements[0].transform.scale)
    scale = 1.0 if prior.model.shape_space.keeps_size else scale
    centroid, target = shape.mean(axis=0), assessment.vertices.mean(axis=0)
    rotation = np.full((3, 3), np.nan)
    if np.isfinite(target).all():
        rotation = fit_rotation_on_host(shape - centroid, assessment.vertices - target)
    reconstruction = Reconstruction(
        **assessment._asdict(),
        scores=state.scores * np.asarray(prior.model.pca.deviations),
        rotation=rotation,
        translation=target - scale * rotation @ centroid,
        scale=np.array(scale),
    )
    report: Any = (
        assessment.failure == 0,
        np.int32(fit.step_count),
        np.float32(measure_step(prior, state)),
    )
    return FitSolution(reconstruction, *report)
