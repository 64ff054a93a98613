"""`geomjax check`: validate a cohort's files without fitting."""

from collections import Counter
from pathlib import Path

from geomjax.errors import BadSubjects
from geomjax.events import ProgressEvent, emit_event
from geomjax.io.formats.frames import summarise_frames
from geomjax.pipelines.common.fit_options import FitOptions
from geomjax.pipelines.common.run import CommandResult, CommandRun
from geomjax.pipelines.common.saved_fit import SavedFit
from geomjax.pipelines.common.study import READING_STAGE, ColumnOptions, read_study
from geomjax.pipelines.common.summary import summarise_cohort


def run_check(
    run: CommandRun,
    source: Path,
    columns: ColumnOptions,
    options: FitOptions,
    model_directory: Path | None,
) -> CommandResult:
    """Run the checks of `fit`, or those of `score` with a model, and raise with every error."""
    saved = None if model_directory is None else SavedFit.load(model_directory)
    subjects = run.list_subjects(source)
    scale_free_cells = () if saved else options.list_scale_free_cells()
    errors, frames, example = dict[int, str](), Counter[str](), None
    run.progress.plan_stages({READING_STAGE: len(subjects)})
    with run.progress.track_stage(READING_STAGE):
        for study in read_study(
            subjects, columns, saved, scale_free_cells, None, options.feature_weights
        ):
            errors |= study.errors
            frames += study.read_result.frames
            if example is None and len(study.rows):
                example = study.cohort[0]
            if saved:  # reading in batches emits no events
                emit_event(ProgressEvent(len(study.rows) + len(study.errors)))
    if errors or example is None:
        raise BadSubjects(errors)
    lines = {"Coordinates": summarise_frames(frames), "Checked": "no errors found"}
    return CommandResult(summarise_cohort(len(subjects), example) | lines)
