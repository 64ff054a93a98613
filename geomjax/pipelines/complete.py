"""`geomjax complete`: estimate the missing vertices of subjects from a saved model."""

from collections.abc import Collection
from dataclasses import asdict
from functools import partial
from pathlib import Path

import jax
import numpy as np

from geomjax import viz
from geomjax._core.options import COHORT_ALLOWANCES
from geomjax._core.values import compute_label_key
from geomjax.errors import BadSubjects, InputError
from geomjax.io.cohort.partial_shapes import PartialShapes
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.tables import read_numbers
from geomjax.mesh import Cohort, Mesh
from geomjax.mesh.values import mask_values
from geomjax.models import Completion, complete
from geomjax.pipelines.common.legacy_outputs import list_recorded_files
from geomjax.pipelines.common.run import CommandResult, CommandRun
from geomjax.pipelines.common.saved_fit import SavedFit
from geomjax.pipelines.common.shape_files import create_shape_writer
from geomjax.pipelines.common.study import ColumnOptions
from geomjax.pipelines.common.summary import summarise_cohort, summarise_omitted
from geomjax.spaces import FeatureSpace
from geomjax.viz.page import Section

_COMPLETING_STAGE = "Completing"
_SHAPE_DIRECTORY, _TABLE_FILE, _PAGE_FILE = "completed", "completion.csv", "completion.html"
_MAX_DRAWN_SUBJECTS = 6


def run_complete(
    run: CommandRun,
    model_directory: Path,
    source: Path,
    columns: ColumnOptions,
    *,
    missing: Path | None,
    noise: float | None,
) -> CommandResult:
    """Write each subject in its own coordinates, and a table of them that `score` accepts.

    `missing` is a table of the vertices to replace in every subject.
    """
    saved, subjects = SavedFit.load(model_directory), run.list_subjects(source)
    columns, reference = columns.with_saved_options(saved), saved.model.shape_space.reference
    run.open_outputs(
        "completion",
        [_TABLE_FILE, _PAGE_FILE],
        inputs=[missing] if missing else [],
        list_legacy_files=partial(list_recorded_files, [_TABLE_FILE, _PAGE_FILE]),
    )
    run.outputs.reserve_matching(r"\d+(_.+)?\.(vtk|csv)", _SHAPE_DIRECTORY)

    shapes = PartialShapes(subjects, reference, columns.side)
    if missing:
        shapes.vertices[:, _read_vertex_mask(missing, shapes.vertices.shape[1])] = np.nan
    is_missing = np.asarray(~np.isfinite(shapes.vertices).all(axis=2))
    run.progress.plan_stages({_COMPLETING_STAGE: len(subjects)})
    with jax.enable_x64(saved.float64), run.progress.track_stage(_COMPLETING_STAGE):
        # The checks run afterwards, so that an invalid shape fails only its own row.
        cohort = Cohort(shapes.vertices, reference.faces, values=_stack_features(saved, shapes))
        solution = complete(saved.model, cohort, noise=noise, allow=COHORT_ALLOWANCES)
        solution = jax.device_get(solution)
    completed = solution.value
    errors = {
        row: f"{subjects.names[row]} cannot be completed from its {np.sum(~is_missing[row])} "
        "points: they are too few to fix a pose, or no shape of the model fits them."
        for row in np.flatnonzero(~solution.converged & is_missing.any(axis=1)).tolist()
    } | shapes.errors
    errors = _validate_completed(saved, subjects, shapes, completed.vertices, errors, columns.allow)
    if not (rows := [row for row in range(len(subjects)) if row not in errors]):
        raise BadSubjects(errors)

    deviations = np.where(is_missing, completed.deviations, 0)
    files = _add_shapes(run, shapes, completed, deviations, is_missing, rows)
    counts = is_missing[rows].sum(axis=1)
    rms_deviations = np.sqrt(np.sum(deviations[rows] ** 2, axis=1) / np.maximum(counts, 1))
    results = {"completed": counts, "deviation": rms_deviations, "noise": completed.noise[rows]}
    run.add_results(_TABLE_FILE, files | results, errors)

    run.summary = summarise_cohort(len(rows), reference) | summarise_omitted(subjects, errors)
    completed_count = int(np.count_nonzero(counts))
    run.summary["Completed"] = f"{completed_count:,}, with up to {counts.max():,} points each"
    if completed_count:
        median = np.median(rms_deviations[counts > 0])
        run.summary["Expected error"] = f"{median:.3g} in the median subject"
    figures = {}
    for index in np.argsort(-rms_deviations)[: min(_MAX_DRAWN_SUBJECTS, completed_count)]:
        mesh = reference.with_vertices(completed.vertices[row := rows[index]])
        figures[subjects.names[row]] = viz.shape(mesh, deviations[row], "expected error")
    text = "Observed vertices are pale. Errors are root mean squares, in the unit of the files."
    run.sections.append(Section("The least certain subjects", text, figures))
    run.record_inputs(errors, shapes.vertices)
    run.add_page(_PAGE_FILE, "Completion")
    options = asdict(columns) | {"missing": missing and str(missing), "noise": noise}
    result = run.commit(options, errors, model=saved.to_record())
    return result.group_paths(run.output_path)


def _stack_features(saved: SavedFit, shapes: PartialShapes) -> dict[str, np.ndarray]:
    """Return the values of the model's features in all files, with NaN where a file has none."""
    space, features = saved.model.space, {}
    for name, shape, _ in space.layout if isinstance(space, FeatureSpace) else ():
        features[name] = np.full((*shapes.vertices.shape[:2], *shape), np.nan)
        by_structure = dict(shapes.split_by_structure(features[name]))
        for (structure, row), values in shapes.values.items():
            if name in values and values[name].shape[1:] == shape:
                by_structure[structure][row] = values[name]
    return features


def _read_vertex_mask(path: Path, vertex_count: int) -> np.ndarray:
    columns = {compute_label_key(name): column for name, column in read_numbers(path).items()}
    column = columns.get("missing", next(iter(columns.values())) if len(columns) == 1 else ())
    is_mask = "missing" in columns or len(set(np.nan_to_num(column))) <= 2
    if len(column) != vertex_count or not is_mask:
        raise InputError(
            f"{path} needs a column named 'missing', or a single one of 0 and 1, with a number "
            f"for each of the model's {vertex_count} vertices."
        )
    return np.nan_to_num(column) != 0


def _validate_completed(
    saved: SavedFit,
    subjects: Subjects,
    shapes: PartialShapes,
    vertices: np.ndarray,
    errors: dict[int, str],
    allow: Collection[str],
) -> dict[int, str]:
    """Return `errors`, with those of the other rows' completed `vertices`."""
    rows = [row for row in range(len(subjects)) if row not in errors]
    errors = errors | shapes.validate_completed(vertices, rows, allow)
    if rows := [row for row in rows if row not in errors]:
        names = [subjects.names[row] for row in rows]
        cohort = Cohort(vertices[rows], saved.model.shape_space.faces, names)
        errors |= {rows[i]: error for i, error in saved.find_unit_errors(cohort, allow).items()}
    return dict(sorted(errors.items()))


def _add_shapes(
    run: CommandRun,
    shapes: PartialShapes,
    completed: Completion,
    deviations: np.ndarray,
    is_missing: np.ndarray,
    rows: list[int],
) -> dict[str, np.ndarray]:
    """Add a file for each structure of `rows`, and return the columns that list them."""
    vertices = np.array(completed.vertices)
    features = {name: dict(shapes.split_by_structure(x)) for name, x in completed.values.items()}
    vertices[shapes.is_left, :, 0] *= -1
    structure_deviations = dict(shapes.split_by_structure(deviations))
    structure_masks = dict(shapes.split_by_structure(is_missing))
    digit_count, columns = len(str(len(vertices))), {}
    for structure, structure_vertices in shapes.split_by_structure(vertices):
        model, suffix, files = shapes.structures[structure], structure and f"_{structure}", []
        faces = np.asarray(model.faces)
        # Swapping two corners restores the orientation of a mirrored triangle or tetrahedron.
        mirrored_faces = faces[:, [1, 0, *range(2, faces.shape[1])]]
        for row in rows:
            is_observed, given = (
                ~structure_masks[structure][row],
                shapes.values.get((structure, row), {}),
            )
            carried = {name: mask_values(x, is_observed) for name, x in given.items()}
            estimated = {name: x[structure][row] for name, x in features.items()}
            values = carried | {name: x for name, x in estimated.items() if np.isfinite(x).any()}
            values |= {
                "completed": structure_masks[structure][row].astype(int),
                "deviation": structure_deviations[structure][row],
            }
            cells = mirrored_faces if shapes.is_left[row] else faces
            mesh = Mesh(structure_vertices[row], cells, values, (), model.landmark_labels)
            stem = f"{_SHAPE_DIRECTORY}/{row + 1:0{digit_count}}{suffix}"
            file, writer = create_shape_writer(stem, mesh)
            run.add_file(file, writer)
            files.append(file)
        columns[f"file{suffix}"] = np.array(files)
    return columns
