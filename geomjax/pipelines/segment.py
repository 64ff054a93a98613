"""`geomjax segment`: find a shape in each image, with a saved segmenter."""

import json
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from geomjax import viz
from geomjax.batching import distributed
from geomjax.errors import InputError
from geomjax.io.cohort.image_subjects import list_image_subjects, relocate_columns
from geomjax.io.cohort.spool import Spool, SpoolHandle
from geomjax.io.cohort.subjects import Subjects
from geomjax.mesh import Mesh
from geomjax.pipelines.common.checkpoint import CheckpointStore
from geomjax.pipelines.common.image_batches import ImageBatches, ImageResult, PackedMask
from geomjax.pipelines.common.provenance import compute_digest, get_versions
from geomjax.pipelines.common.result_tables import tabulate_results
from geomjax.pipelines.common.run import CommandResult, CommandRun
from geomjax.pipelines.common.saved_segmenter import SavedSegmenter
from geomjax.pipelines.common.study import ColumnOptions
from geomjax.pipelines.common.subject_meshes import SubjectMeshes, format_row_number
from geomjax.pipelines.common.summary import list_names, summarise_cohort, summarise_omitted
from geomjax.viz.page import Section

_STAGE = "Segmenting"
_TABLE_FILE, _PAGE_FILE = "subjects.csv", "segmentation.html"
_MASK_DIRECTORY, _POOR_FIT_DIRECTORY = "masks", "poor"
_RANKING_METRIC = "confidence"
_DRAWN_COUNT, _MAX_LISTED_FAILURES = 8, 100  # on the page; the first is for each of two sections


@dataclass(frozen=True)
class SegmentOptions:
    """The options of `geomjax segment`. The field names are keys of run.json."""

    landmarks: str | None = None
    skip_bad: bool = False


def run_segment(
    run: CommandRun, directory: Path, source: Path, columns: ColumnOptions, options: SegmentOptions
) -> CommandResult:
    """Write each shape and mask, and a table for `fit` that names no file for a poor fit."""
    saved = SavedSegmenter.load(directory)
    subjects = run.use_subjects(list_image_subjects(source, saved.segmenter.dimension))
    side = columns.side or saved.side_column
    settings = {"side": side} | asdict(options)
    distributed.require_equal([saved.digest, settings, subjects.columns], "models or options")
    batches = ImageBatches(subjects, saved.segmenter, side, options.landmarks)
    run.open_outputs(
        "segmentation", [_TABLE_FILE, _PAGE_FILE], inputs=[saved.path, *batches.list_files()]
    )
    results = _Results(run, saved.segmenter.template, batches)
    key = compute_digest(get_versions(), saved.digest, side, options.landmarks, subjects.columns)
    checkpoints = CheckpointStore(run, key)

    run.progress.plan_stages({_STAGE: len(subjects)})
    with checkpoints.time_stage(_STAGE):
        for image_result, vertices in batches.segment_rows(checkpoints):
            results.add(image_result, vertices)
    run.summary = results.summarise()
    if not distributed.is_main_process():
        return CommandResult(run.summary, (), results.errors)
    results.add_outputs(saved.structures)
    run.record_inputs(results.errors, np.array(results.digests))
    run.add_page(_PAGE_FILE, "Segmentation")
    model = {"file": str(saved.path), "sha256": saved.digest, "method": saved.segmenter.method}
    result = run.commit(settings, results.errors, segmenter=model, stages=checkpoints.reports)
    checkpoints.delete_all()
    return result.group_paths(run.output_path)


class _Results:
    """The results by row. Shapes and masks wait in a spool until the outputs are committed."""

    def __init__(self, run: CommandRun, template: Mesh, batches: ImageBatches):
        self._run, self._template, self._batches = run, template, batches
        self._good = SubjectMeshes(run, template, batches.is_left)
        self._poor = SubjectMeshes(run, template, batches.is_left, _POOR_FIT_DIRECTORY)
        for directory in _MASK_DIRECTORY, _POOR_FIT_DIRECTORY:
            run.outputs.reserve_matching(r"\d+(_mask)?\.[\w.]+", directory)
        self._spool, self._masks = Spool(), dict[int, tuple[str, SpoolHandle]]()
        self._metrics: dict[int, dict[str, float]] = {}  # of the rows that have a shape
        self.errors: dict[int, str] = {}
        self.digests: list[str] = []

    def add(self, result: ImageResult, vertices: np.ndarray) -> None:
        self.digests.append(result.digest)
        if result.error:
            self.errors[result.row] = result.error
        if not np.isfinite(vertices).all():
            return
        self._metrics[result.row] = result.metrics
        if distributed.is_main_process():
            (self._poor if result.error else self._good).add(result.row, vertices, {})
            if result.mask:
                content = np.frombuffer(json.dumps(result.mask).encode(), np.uint8)
                extension = PackedMask(*result.mask).extension
                self._masks[result.row] = extension, self._spool.add(content)

    def summarise(self) -> dict[str, str]:
        subjects = self._run.subjects
        lines = summarise_cohort(len(subjects) - len(self.errors), self._template)
        lines |= summarise_omitted(subjects, [x for x in self.errors if x not in self._metrics])
        names = [subjects.names[row] for row in self.errors if row in self._metrics]
        return lines | {"Poor fits": list_names(names) if names else "none"}

    def add_outputs(self, structures: list[str]) -> None:
        run, count = self._run, len(self._run.subjects)
        suffix = ".vtk" if len(self._template.faces) else ".csv"
        good_rows = [row for row in range(count) if row not in self.errors]
        columns = {}
        for structure in structures:
            self._poor.add_files(structure, suffix)
            column = columns[f"file{structure and f'_{structure}'}"] = np.full(count, "", object)
            column[good_rows] = self._good.add_files(structure, suffix)
        for row, (extension, _) in self._masks.items():
            stem = format_row_number(row, count)
            if row in self.errors:
                name = f"{_POOR_FIT_DIRECTORY}/{stem}_mask{extension}"
            else:
                name = f"{_MASK_DIRECTORY}/{stem}{extension}"
                columns.setdefault("mask", np.full(count, "", object))[row] = name
            run.add_file(name, partial(self._write_mask, row))
        for name in dict.fromkeys(name for metrics in self._metrics.values() for name in metrics):
            values = [self._metrics.get(row, {}).get(name, np.nan) for row in range(count)]
            columns[name] = np.array(values, np.float32)
        table = Subjects(run.subjects.source, relocate_columns(run.subjects, run.output_path))
        statuses = {row: run.translate_message(text) for row, text in self.errors.items()}
        run.add_table(_TABLE_FILE, tabulate_results(table, columns, (), statuses))
        run.sections += self._create_sections()

    def _load_mask(self, row: int) -> PackedMask:
        return PackedMask(*json.loads(self._spool.get(self._masks[row][1]).tobytes()))

    def _write_mask(self, row: int, path: Path) -> None:
        self._load_mask(row).write(path)

    def _create_sections(self) -> list[Section]:
        scores = {row: x.get(_RANKING_METRIC, 0.0) for row, x in self._metrics.items()}
        rows, sections = sorted(scores, key=scores.__getitem__), []
        if self.errors:
            table = [["cause"], *([text] for text in self.errors.values())][
                : _MAX_LISTED_FAILURES + 1
            ]
            text = (
                f"These subjects have no file in {_TABLE_FILE}, whose column status lists all of "
                f"them. The shapes of poor fits are in {_POOR_FIT_DIRECTORY}/."
            )
            figures = self._draw_rows([row for row in rows if row in self.errors], scores)
            sections.append(Section("Flagged images", text, figures, table))
        if accepted := [row for row in rows if row not in self.errors]:
            text = "The accepted fits of the lowest confidence. Left subjects are mirrored."
            sections.append(Section("Accepted images", text, self._draw_rows(accepted, scores)))
        if len(rows) > _DRAWN_COUNT:
            names = [self._run.subjects.names[row] for row in scores]
            labels = ["flagged" if row in self.errors else "accepted" for row in scores]
            figure = viz.groups(np.array([*scores.values()]), labels, names, _RANKING_METRIC)
            sections.append(Section("All images", figures={"Confidence": figure}))
        return sections

    def _draw_rows(self, rows: list[int], scores: dict[int, float]) -> dict[str, object]:
        figures = {}
        for row in rows[:_DRAWN_COUNT]:
            try:
                image = self._batches.load_image(row)
            except InputError:  # it was moved after it was segmented
                continue
            mesh = (self._poor if row in self.errors else self._good).load(row)
            mask = image.with_voxels(self._load_mask(row).unpack()) if row in self._masks else None
            title = f"{self._run.subjects.names[row]} (row {row + 1}, confidence {scores[row]:.2f})"
            figures[title] = viz.overlay(image, mesh, mask)
        return figures
