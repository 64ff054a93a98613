"""Checkpoints after each stage, from which a killed job resumes."""

import json
import shutil
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import jax
import numpy as np

from geomjax.batching import distributed
from geomjax.events import ConvergenceEvent, subscribe
from geomjax.io.atomic import atomic_write
from geomjax.io.formats import npz
from geomjax.pipelines.common.provenance import SHORT_DIGEST_LENGTH, compute_digest
from geomjax.pipelines.common.run import CommandRun

CHECKPOINT_DIRECTORY = ".unfinished"

type Checkpoint = tuple[dict[str, Any], list[np.ndarray]]  # a report, and the result's leaves


class CheckpointStore:
    """The checkpoints of `run`. Only process 0 accesses the files.

    Args:
        run: The run, whose lock also covers its checkpoints.
        key: A digest of everything on which the results depend.

    Attributes:
        reports: For each stage, its duration and the convergence of its iterations.
    """

    def __init__(self, run: CommandRun, key: str):
        self._progress = run.progress
        self._root = run.output_path / CHECKPOINT_DIRECTORY / run.command
        self._directory = self._root / key[:SHORT_DIGEST_LENGTH]
        self.reports: dict[str, dict[str, Any]] = {}
        if distributed.is_main_process() and self._root.exists() and not self._directory.exists():
            self._progress.print_message(
                "An unfinished run had other inputs or options, so its checkpoints are ignored."
            )

    def run_stage[Tree](
        self, rows: np.ndarray, name: str, layout: Any, compute: Callable[[], Tree]
    ) -> Tree:
        """Return `compute()` for the subjects in `rows`, or its checkpoint.

        The result must be a pytree of arrays with the structure of `layout`.
        """

        def compute_checkpoint() -> Checkpoint:
            with self.time_stage(name):
                leaves = [*map(np.asarray, jax.tree.leaves(compute()))]
            return self.reports[name], leaves

        (report, leaves), is_resumed = self.load_or_compute(rows, name, compute_checkpoint)
        if is_resumed:
            self._progress.skip_stage(name)
        self.reports[name] = report | {"resumed": is_resumed}
        return jax.tree.unflatten(jax.tree.structure(layout), jax.device_put(leaves))

    def load_or_compute(
        self, rows: np.ndarray, name: str, compute: Callable[[], Checkpoint]
    ) -> tuple[Checkpoint, bool]:
        """Return the checkpoint for `rows` and `name`, and whether an earlier run saved it."""
        path = self._get_path(rows, name)
        stored = _read_checkpoint(path) if distributed.is_main_process() else None
        if checkpoint := _broadcast_checkpoint(stored):
            return checkpoint, True
        report, leaves = compute()
        if distributed.is_main_process():
            with atomic_write(path) as temporary_path:
                np.savez(temporary_path, *leaves, report=json.dumps(report))
        return (report, leaves), False

    def load_leaf(self, rows: np.ndarray, name: str, index: int) -> np.ndarray:
        """Read one array of a checkpoint that `load_or_compute` returned. For process 0 only."""
        with npz.open_archive(self._get_path(rows, name)) as archive:
            return np.asarray(archive[f"arr_{index}"])

    @contextmanager
    def time_stage(self, name: str) -> Generator[None]:
        """Add a stage to `reports`, without a checkpoint."""
        iterations: dict[str, Any] = {}

        def record_event(event: object) -> None:
            if isinstance(event, ConvergenceEvent):  # a repeated iteration keeps its last event
                iterations[event.name] = {"steps": event.steps, "residual": event.residual}

        start = time.perf_counter()
        with self._progress.track_stage(name), subscribe(record_event):
            yield
        seconds = round(time.perf_counter() - start, 2)
        self.reports[name] = {"seconds": seconds, "resumed": False, "converged": iterations}

    def delete_all(self) -> None:
        """Delete this command's checkpoints, for any key."""
        if distributed.is_main_process():
            shutil.rmtree(self._root, ignore_errors=True)
            with suppress(OSError):  # it may hold the checkpoints of another command
                self._root.parent.rmdir()

    def _get_path(self, rows: np.ndarray, name: str) -> Path:
        return self._directory / f"{compute_digest(name, rows)[:SHORT_DIGEST_LENGTH]}.npz"


def _read_checkpoint(path: Path) -> Checkpoint | None:
    with suppress(OSError, BadZipFile, ValueError), npz.open_archive(path) as archive:
        leaves = [archive[f"arr_{index}"] for index in range(len(archive) - 1)]
        return json.loads(archive["report"].item()), leaves
    return None


def _broadcast_checkpoint(checkpoint: Checkpoint | None) -> Checkpoint | None:
    """Return the checkpoint of process 0 in all processes."""
    if not (
        header := distributed.all_gather(checkpoint and (checkpoint[0], len(checkpoint[1])))[0]
    ):
        return None
    report, leaf_count = header
    leaves = checkpoint[1] if checkpoint else [None] * leaf_count
    return report, [*map(distributed.broadcast_first_available, leaves)]
