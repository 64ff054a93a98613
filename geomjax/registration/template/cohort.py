"""Registration of a template to a whole cohort, in batches."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from geomjax._core.blas import limit_blas_threads
from geomjax.batching import map_in_threads
from geomjax.errors import InputError
from geomjax.events import ProgressEvent, emit_event
from geomjax.mesh.processing.surface import Surface
from geomjax.registration.template.common_region import crop_to_common_region
from geomjax.registration.template.construction import TEMPLATE_SAMPLE_SIZE
from geomjax.registration.template.fitting import FIT_WORK, TemplateFitResults, measure_fits
from geomjax.registration.template.groupwise import MIN_SHAPE_COUNT, refine_correspondence
from geomjax.registration.template.method import RegistrationMethod
from geomjax.registration.template.quality_control import find_plausible_fits
from geomjax.registration.template.region import (
    CroppedScan,
    Region,
    estimate_landmarks,
)
from geomjax.registration.template.scans import LoadFn

BATCH_SIZE = 48  # subjects that are in memory, and in one checkpoint

# `checkpoint(rows, fit_batch, is_joint)` returns `fit_batch(rows)`. It may load a saved result, or
# divide the rows among processes unless the batch is refined jointly.
type CheckpointFn = Callable[
    [np.ndarray, Callable[[np.ndarray], TemplateFitResults], bool], TemplateFitResults
]


class FitSettings(NamedTuple):
    """How a template is fitted.

    Attributes:
        method: The method that builds the template and fits it.
        region: "common" crops each scan to the template, and "whole" does not.
        refine: Whether to refine the correspondence.
        landmarks: The template's (L, 3) guiding landmarks, if any.
        reference_shapes: (M, V, 3) shapes against which each batch is refined. If None, the first
            batch is refined jointly, and its plausible fits become the reference shapes.
    """

    method: RegistrationMethod
    region: str
    refine: bool
    landmarks: np.ndarray | None = None
    reference_shapes: np.ndarray | None = None


def select_template(
    load_scan: LoadFn,
    rows: np.ndarray,
    n_vertices: int | None,
    settings: FitSettings,
    required_rows: Collection[int] = (),
) -> Surface:
    """Build the mean template of a reproducible random sample of `rows`.

    The cuts of `required_rows` limit the common region, however much they remove.
    """
    order = _shuffle_rows(rows)
    with limit_blas_threads(), settings.method.precompile():
        if settings.region == "whole":
            scans = [*map_in_threads(load_scan, order[:TEMPLATE_SAMPLE_SIZE])]
        else:
            is_required = np.isin(order, [*required_rows])
            sample = np.argsort(~is_required, kind="stable")[:BATCH_SIZE]
            scans = [*map_in_threads(load_scan, order[sample])]
            scans = crop_to_common_region(scans, is_required[sample])[:TEMPLATE_SAMPLE_SIZE]
        return settings.method.build_template(scans, n_vertices)


def select_landmarks(template: Surface, load_scan: LoadFn, rows: np.ndarray) -> np.ndarray | None:
    """Estimate the template's landmarks from a random sample of the `rows` that have some."""
    with limit_blas_threads():
        sample = _shuffle_rows(rows)[:TEMPLATE_SAMPLE_SIZE]
        return estimate_landmarks(template, [*map_in_threads(load_scan, sample)])


def fit_cohort(
    load_scan: LoadFn,
    rows: np.ndarray,
    template: Surface,
    settings: FitSettings,
    checkpoint: CheckpointFn = lambda rows, fit_batch, is_joint: fit_batch(rows),
) -> Iterator[tuple[np.ndarray, TemplateFitResults]]:
    """Fit `template` to the scans of `rows`. Yield the rows and the results of each batch."""

    def fit_batch(batch_rows: np.ndarray) -> TemplateFitResults:
        scans = [*map_in_threads(load_scan, batch_rows)]
        crops = region.crop_scans(scans) if region else [*map(CroppedScan, scans)]
        fits = fit_scans([crop.scan for crop in crops if crop.scan])
        emit_event(ProgressEvent((FIT_WORK + refine) * (len(crops) - len(fits))))
        has_reference = reference_shapes is not None
        pose_errors = np.reshape([fit.pose_errors for fit in fits], (-1, 2))
        indices = np.flatnonzero(find_plausible_fits(pose_errors) | has_reference)
        if refine and len(indices) >= (1 if has_reference else MIN_SHAPE_COUNT):
            selected = [fits[i].mesh for i in indices], [fits[i].target for i in indices]
            refined = refine_correspondence(*selected, template, reference_shapes)
            for i, mesh in zip(indices, refined, strict=True):
                fits[i] = fits[i]._replace(mesh=mesh)
        return measure_fits(template, fits, crops)

    refine, reference_shapes, order = (
        settings.refine,
        settings.reference_shapes,
        _shuffle_rows(rows),
    )
    if refine and reference_shapes is None and len(rows) < MIN_SHAPE_COUNT:
        raise InputError(
            f"Refinement needs {MIN_SHAPE_COUNT} subjects, got {len(rows)}. Add subjects, or pass "
            "refine=False."
        )
    with limit_blas_threads():
        fit_scans = settings.method.prepare_fit(template, settings.landmarks)
        region = Region(template, settings.landmarks) if settings.region == "common" else None
        for batch_rows in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE)):
            is_joint = refine and reference_shapes is None
            batch = checkpoint(batch_rows, fit_batch, is_joint)
            is_plausible = find_plausible_fits(batch.pose_errors)
            if is_joint and is_plausible.sum() >= MIN_SHAPE_COUNT:
                reference_shapes = batch.vertices[is_plausible]
            yield batch_rows, batch


def concatenate_batches(
    batches: Iterable[tuple[np.ndarray, TemplateFitResults]],
) -> TemplateFitResults:
    """Return the results of `fit_cohort` in ascending order of the rows."""
    rows, results = zip(*batches, strict=True)
    order, fields = np.argsort(np.concatenate(rows)), zip(*results, strict=True)
    return TemplateFitResults(*(np.concatenate(field)[order] for field in fields))


def _shuffle_rows(rows: np.ndarray) -> np.ndarray:
    """Tables are often sorted by group, which would bias the template and the first batch."""
    return np.random.default_rng(0).permutation(rows)
