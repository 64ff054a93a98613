"""`geomjax reconstruct`: whole shapes from partial scans in any pose, with a saved model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import batched
from pathlib import Path

import jax
import numpy as np

from geomjax import viz
from geomjax.batching import map_in_threads
from geomjax.events import ProgressEvent, emit_event
from geomjax.io.formats.registry import FORMATS
from geomjax.mesh.topology import get_cell_name
from geomjax.models import Reconstruction
from geomjax.models.fitting.reconstruction.shapes import get_prior, reconstruct_batch
from geomjax.models.fitting.reconstruction.stages import BATCH_SIZE
from geomjax.pipelines.common.partial_scans import PartialScans
from geomjax.pipelines.common.provenance import compute_digest
from geomjax.pipelines.common.raw_surfaces import assign_labels
from geomjax.pipelines.common.result_tables import tabulate_results
from geomjax.pipelines.common.run import CommandResult, CommandRun
from geomjax.pipelines.common.saved_fit import SavedFit
from geomjax.pipelines.common.study import ColumnOptions
from geomjax.pipelines.common.subject_meshes import SubjectMeshes
from geomjax.pipelines.common.summary import summarise_cohort, summarise_omitted
from geomjax.viz.page import Section

_STAGE = "Reconstructing"
_TABLE_FILE, _PAGE_FILE = "subjects.csv", "reconstruction.html"
_DEFAULT_SUFFIX = ".vtk"
_VERTEX_VALUES = "uncertainty", "surface_uncertainty", "distance"
_MAX_DRAWN_SUBJECTS, _MAX_LISTED_FAILURES = 4, 100


@dataclass(frozen=True)
class ReconstructOptions:
    """The options of `geomjax reconstruct`. The field names are keys of run.json."""

    landmarks: str | None = None
    labels: Sequence[int | str] = ()
    format: str = _DEFAULT_SUFFIX[1:]
    skip_bad: bool = False


def run_reconstruct(
    run: CommandRun,
    model_directory: Path,
    source: Path,
    columns: ColumnOptions,
    options: ReconstructOptions,
) -> CommandResult:
    """Write each shape in its scan's coordinates, and a table of them that `score` accepts."""
    saved = SavedFit.load(model_directory)
    subjects, labels = assign_labels(run.list_subjects(source, raw=True), options.labels)
    columns, reference = columns.with_saved_options(saved), saved.model.shape_space.reference
    scans = PartialScans(subjects, saved, columns.side, labels, options.landmarks)
    run.open_outputs("reconstruction", [_TABLE_FILE, _PAGE_FILE], inputs=scans.landmark_paths)
    meshes = SubjectMeshes(run, reference, scans.is_left)

    errors, digests, summaries = dict[int, str](), [], {}
    run.progress.plan_stages({_STAGE: len(subjects)})
    with jax.enable_x64(saved.float64), run.progress.track_stage(_STAGE):
        get_prior(saved.model)  # an unsuitable model fails the run before any scan is read
        for rows in batched(range(len(subjects)), BATCH_SIZE, strict=False):
            loaded = dict(zip(rows, map_in_threads(scans.load_row, rows), strict=True))
            errors |= {row: result for row, result in loaded.items() if isinstance(result, str)}
            fits = {row: result for row, result in loaded.items() if not isinstance(result, str)}
            digests += [compute_digest(*(x.points for x in fit.parts)) for fit in fits.values()]
            solutions = reconstruct_batch(saved.model, [*fits.values()]) if fits else []
            for row, solution in zip(fits, solutions, strict=True):
                if cause := (shape := solution.value).cause:
                    errors[row] = f"{subjects.names[row]} cannot be reconstructed: {cause}."
                    continue
                meshes.add(row, shape.vertices, {x: getattr(shape, x) for x in _VERTEX_VALUES})
                summaries[row] = _summarise_shape(shape)
            emit_event(ProgressEvent(len(rows)))

    errors = dict(sorted(errors.items()))
    names = next(iter(summaries.values()), {})
    results = {name: np.array([x[name] for x in summaries.values()], np.float32) for name in names}
    files = _add_files(
        meshes, scans.output_structures, options.format, get_cell_name(reference.faces)
    )
    statuses = {row: run.translate_message(text) for row, text in errors.items()}
    run.add_table(_TABLE_FILE, tabulate_results(subjects, files | results, errors, statuses))
    run.summary = summarise_cohort(len(summaries), reference) | summarise_omitted(subjects, errors)
    if summaries:
        _describe_results(run, meshes, [*summaries], results)
    if errors:
        table = [[message] for message in errors.values()][:_MAX_LISTED_FAILURES]
        text = f"The column status of {_TABLE_FILE} lists all of them."
        run.sections.append(Section("Failures", text, table=[["cause"], *table]))
    run.record_inputs(errors, np.array(digests))
    run.add_page(_PAGE_FILE, "Reconstruction")
    result = run.commit(asdict(columns) | asdict(options), errors, model=saved.to_record())
    return result.group_paths(run.output_path)


def _summarise_shape(shape: Reconstruction) -> dict[str, float]:
    return {
        "distance_mean": shape.scan_distances[0],
        "distance_95": shape.scan_distances[1],
        "observed_fraction": float(shape.observed_fraction),
        "outlier_fraction": float(shape.outlier_fraction),
        "uncertainty_mean": shape.uncertainty.mean(),
        "uncertainty_max": shape.uncertainty.max(),
    }


def _add_files(
    meshes: SubjectMeshes, structures: list[str], format_name: str, cell_name: str
) -> dict[str, np.ndarray]:
    """Return the columns of files. A format that loses data is written beside the default one."""
    suffix = f".{format_name}"
    is_lossless = FORMATS[suffix].supports("values") and FORMATS[suffix].supports(cell_name)
    suffixes = {"file": suffix} if is_lossless else {"file": _DEFAULT_SUFFIX, format_name: suffix}
    return {
        f"{column}{structure and f'_{structure}'}": meshes.add_files(structure, suffix)
        for column, suffix in suffixes.items()
        for structure in structures
    }


def _describe_results(
    run: CommandRun, meshes: SubjectMeshes, rows: list[int], results: dict[str, np.ndarray]
) -> None:
    fractions, uncertainties = results["observed_fraction"], results["uncertainty_mean"]
    run.summary["Observed"] = f"{fractions.min():.0%} to {fractions.max():.0%} of the surface"
    for label, values in ("Distance", results["distance_mean"]), ("Uncertainty", uncertainties):
        run.summary[label] = (
            f"mean {np.median(values):.2g} in the median subject; at worst {values.max():.2g}"
        )
    names, axes = [run.subjects.names[row] for row in rows], ("observed", "mean uncertainty")
    scatter = viz.scatter(np.column_stack([fractions, uncertainties]), names, None, axes)
    figures = {"Each subject": scatter.update_yaxes(scaleanchor=None)}
    for index in np.argsort(-uncertainties)[:_MAX_DRAWN_SUBJECTS]:
        mesh = meshes.load(rows[index])
        figures[names[index]] = viz.shape(mesh, mesh.values["uncertainty"], "uncertainty")
    text = (
        "The uncertainty is the radius around a vertex that holds its true position with a "
        "probability of 95%, in the unit of the scans. The least certain subjects are shown, with "
        "left ones mirrored."
    )
    run.sections.append(Section("Uncertainty", text, figures))
