"""`geomjax demo`: write a synthetic cohort as files and a table."""

from functools import partial
from pathlib import Path
from typing import Any

from geomjax.datasets import femur_cohort
from geomjax.errors import InputError
from geomjax.events import ProgressEvent, emit_event
from geomjax.io import write_mesh
from geomjax.mesh import Mesh
from geomjax.pipelines.common.legacy_outputs import list_demo_files
from geomjax.pipelines.common.outputs import RECORD_FILE
from geomjax.pipelines.common.provenance import read_record
from geomjax.pipelines.common.run import CommandRun
from geomjax.pipelines.common.shape_files import list_mean_files
from geomjax.pipelines.fit import open_fit_outputs

_TABLE_PATH = Path("synthetic/subjects.csv")
_GENERATING_STAGE = "Generating"


def write_demo_cohort(run: CommandRun) -> Path:
    """Write synthetic femurs in a subdirectory of the output, and return their table's path."""
    cohort, table_path = femur_cohort(), run.output_path / _TABLE_PATH
    _check_fit_outputs(run, cohort[0])
    files = [f"{name}.ply" for name in cohort.names]
    columns: dict[str, Any] = {"file": files, **cohort.columns}
    columns["severity"] = columns["severity"].round(3)
    list_legacy_files = partial(list_demo_files, table_path.name, columns)
    with CommandRun("demo", run.progress, table_path.parent, run.outputs.force) as cohort_run:
        names = [*files, table_path.name]
        cohort_run.open_outputs("demo", names, list_legacy_files=list_legacy_files)
        for file, mesh in zip(files, cohort, strict=True):
            cohort_run.add_file(file, partial(_write_subject, mesh))
        cohort_run.add_table(table_path.name, columns)
        run.progress.plan_stages({_GENERATING_STAGE: len(cohort)})
        with run.progress.track_stage(_GENERATING_STAGE):
            cohort_run.commit({})
    return table_path


def _check_fit_outputs(run: CommandRun, template: Mesh) -> None:
    """Raise if the demo's fit could not write its files, or would replace another cohort's fit."""
    directory, force = run.output_path, run.outputs.force
    with CommandRun("fit", run.progress, directory, force) as fit_run:
        open_fit_outputs(fit_run)
        fit_run.outputs.reserve(*list_mean_files(template))
    if not force and (record := read_record(directory / RECORD_FILE, "fit")):
        source = Path(record.get("inputs", {}).get("source", ""))
        if source.parts[-2:] != _TABLE_PATH.parts:
            raise InputError(
                f"{directory} holds a fit of {source}, which `geomjax demo` did not write. "
                "Change --out, or pass --force to replace it."
            )


def _write_subject(mesh: Mesh, path: Path) -> None:
    write_mesh(path, mesh)
    emit_event(ProgressEvent(1))
