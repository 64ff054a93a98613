"""`geomjax train-segmenter`: learn to find a shape in images, from images with that shape."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from geomjax import viz
from geomjax._core.options import SEGMENTATION_METHODS
from geomjax.errors import BadSubjects
from geomjax.io import save
from geomjax.io.models import SEGMENTER_FILE
from geomjax.pipelines.common.run import CommandResult, CommandRun
from geomjax.pipelines.common.study import READING_STAGE, ColumnOptions
from geomjax.pipelines.common.summary import list_names, summarise_cohort, summarise_omitted
from geomjax.pipelines.common.training_subjects import LazyRows, TrainingSubjects
from geomjax.registration.template.construction import TEMPLATE_SAMPLE_SIZE
from geomjax.registration.template.fitting import FIT_WORK
from geomjax.segmentation import Segmenter, train_segmenter
from geomjax.segmentation.training_shapes import TrainingShapes, find_training_shapes
from geomjax.viz.page import Section

_SHAPE_STAGE, _TRAINING_STAGE = "Matching the shapes", "Training"
_PAGE_FILE = "training.html"
_MAX_POOR_FRACTION = 0.2  # of the shapes; more poor registrations are an error
_DRAWN_COUNT = 6


@dataclass(frozen=True)
class TrainingOptions:
    """The options of `geomjax train-segmenter`. The field names are keys of run.json."""

    method: str = SEGMENTATION_METHODS[0]
    space: str = ""
    labels: Sequence[int | str] = ()
    effort: float = 1.0
    seed: int = 0
    skip_bad: bool = False


def run_train_segmenter(
    run: CommandRun, source: Path, columns: ColumnOptions, options: TrainingOptions
) -> CommandResult:
    """Write the segmenter and a page. A few poor registrations are omitted with a warning."""
    subjects = TrainingSubjects(source, columns, options.labels)
    run.use_subjects(subjects.table)
    run.open_outputs("training", [SEGMENTER_FILE, _PAGE_FILE], inputs=subjects.list_files())
    count = len(subjects.table)
    run.progress.plan_stages({READING_STAGE: count})
    with run.progress.track_stage(READING_STAGE):
        subjects.validate_rows()
    errors = dict(subjects.errors)
    if len(errors) == count or (errors and not options.skip_bad):
        raise BadSubjects(errors)

    rows = [row for row in range(count) if row not in errors]
    run.progress.plan_stages({_SHAPE_STAGE: FIT_WORK * (len(rows) + TEMPLATE_SAMPLE_SIZE)})
    with run.progress.track_stage(_SHAPE_STAGE):
        names = [subjects.table.names[row] for row in rows]
        shapes = find_training_shapes(LazyRows(subjects.load_shape, rows), names)
    poor_fits = {rows[index]: message for index, message in shapes.faults.items()}
    if len(poor_fits) > _MAX_POOR_FRACTION * len(rows) and not options.skip_bad:
        raise BadSubjects(poor_fits)
    if poor_fits:
        warning = run.translate_message(str(BadSubjects(poor_fits)))
        run.progress.print_message(f"geomjax: warning: {warning}")

    rows = [row for row in rows if row not in poor_fits]
    indices = dict(zip(rows, range(len(rows)), strict=True))
    while True:
        try:
            segmenter = _train(run, subjects, shapes, indices, options)
            break
        except BadSubjects as error:
            errors |= error.remap_rows(np.array([*indices])).faults
            indices = {row: index for row, index in indices.items() if row not in errors}
            if not (options.skip_bad and indices):
                raise BadSubjects(errors) from error

    notes = {"side_column": columns.side, "structures": subjects.structures}
    run.add_file(SEGMENTER_FILE, partial(save, fitted=segmenter, notes=notes))
    run.summary = summarise_cohort(len(indices), segmenter.template)
    run.summary |= summarise_omitted(subjects.table, errors)
    if poor_fits:
        names = [subjects.table.names[row] for row in poor_fits]
        run.summary["Poor shapes"] = f"{list_names(names)}, left out"
    run.summary["Method"] = segmenter.method
    if segmenter.labels:
        run.summary["Labels"] = ", ".join(map(str, segmenter.labels))
    run.sections += _create_sections(subjects, shapes, indices, errors | poor_fits)
    run.record_inputs(errors | poor_fits, np.array([subjects.digests[row] for row in indices]))
    run.add_page(_PAGE_FILE, "Segmenter")
    return run.commit(asdict(columns) | asdict(options), errors)


def _train(
    run: CommandRun,
    subjects: TrainingSubjects,
    shapes: TrainingShapes,
    indices: dict[int, int],
    options: TrainingOptions,
) -> Segmenter:
    """Train on the rows of `indices`, which gives their positions in `shapes`."""
    label_images = shapes.label_images and [shapes.label_images[i] for i in indices.values()]
    run.progress.plan_stages({_TRAINING_STAGE: len(indices)})
    with run.progress.track_stage(_TRAINING_STAGE):
        return train_segmenter(
            LazyRows(subjects.load_image, [*indices]),
            shapes.cohort[[*indices.values()]],
            label_images=label_images,
            method=options.method,
            space=options.space or None,
            effort=options.effort,
            seed=options.seed,
        )


def _create_sections(
    subjects: TrainingSubjects,
    shapes: TrainingShapes,
    indices: dict[int, int],
    errors: dict[int, str],
) -> list[Section]:
    rows, figures = [*indices], {}
    for position in np.unique(np.linspace(0, len(rows) - 1, _DRAWN_COUNT).astype(int)):
        row, index = rows[position], indices[rows[position]]
        mask = shapes.label_images[index] if shapes.label_images else None
        figure = viz.overlay(subjects.load_image(row), shapes.cohort[index], mask)
        figures[subjects.table.names[row]] = figure
    text = (
        "Check that each shape lies on its structure. Left subjects are mirrored. To measure the "
        "accuracy, segment images that were not used for training."
    )
    sections = [Section("Training examples", text, figures)]
    if errors:
        table = [["cause"], *([message] for _, message in sorted(errors.items()))]
        sections.append(Section("Left out", table=table))
    return sections
