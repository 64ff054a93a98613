"""The model, B-score and options that `fit` saved in a directory."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import jax

from geomjax.errors import BadSubjects, InputError
from geomjax.io.models import (
    BSCORE_FILE,
    MODEL_FILE,
    SEGMENTER_FILE,
    load,
    load_with_space,
    read_header,
)
from geomjax.mesh import Cohort
from geomjax.models import BScore, ShapeModel
from geomjax.models.input_checks import check_inputs
from geomjax.models.outliers import OutlierStatistics


@dataclass(frozen=True)
class SavedFit:
    """`run_id` is equal in the files of one fit, and None in a file from `geomjax.save`."""

    directory: Path
    model: ShapeModel
    bscore: BScore | None
    float64: bool
    strata_column: str | None
    side_column: str | None
    allow: tuple[str, ...]
    run_id: str | None
    outlier_statistics: OutlierStatistics | None

    @classmethod
    def load(cls, directory: Path) -> SavedFit:
        """Load a fit in its own precision."""
        model_path, bscore_path = directory / MODEL_FILE, directory / BSCORE_FILE
        if not model_path.is_file() and (directory / SEGMENTER_FILE).is_file():
            raise InputError(
                f"{directory} holds a segmenter, not a shape model. Use it with `geomjax segment`, "
                "and give this command a directory from `geomjax fit`."
            )
        if not model_path.is_file():
            raise InputError(
                f"{directory} is not a directory from `geomjax fit`: it has no {MODEL_FILE}."
            )
        header = read_header(model_path)
        notes, float64 = header["notes"], header.get("precision") == "float64"
        with jax.enable_x64(float64):
            model = load(model_path)
            space = getattr(model, "space", None)
            bscore = load_with_space(bscore_path, space) if bscore_path.exists() else None
        if not isinstance(model, ShapeModel) or not isinstance(bscore, BScore | None):
            raise InputError(f"{MODEL_FILE} must be a shape model, and {BSCORE_FILE} a B-score.")
        bscore_notes = read_header(bscore_path)["notes"] if bscore else {}
        if bscore and bscore_notes.get("run") != notes.get("run"):
            raise InputError(f"{model_path} and {bscore_path} are from two fits. Fit again.")
        if notes.get("has_bscore") and not bscore:
            raise InputError(
                f"{bscore_path} is missing. Copy it beside {MODEL_FILE}, or fit again."
            )
        return cls(
            directory,
            model,
            bscore,
            float64,
            strata_column=bscore_notes.get("strata_column"),
            side_column=notes.get("side_column"),
            allow=tuple(notes.get("allow", ())),
            run_id=notes.get("run"),
            outlier_statistics=OutlierStatistics(**notes["norms"]) if notes.get("norms") else None,
        )

    def to_record(self) -> dict[str, str | None]:
        """Return the entry `model` of the record of a command that uses this fit."""
        return {"folder": str(self.directory), "run": self.run_id}

    def find_unit_errors(self, cohort: Cohort, allow: Collection[str]) -> dict[int, str]:
        """Return a message for each shape whose size does not fit the training shapes' unit."""
        model, allow = self.model, (*allow, "mirrored")  # the readers check the side
        vertices = model.shape_space.prepare(cohort)
        try:
            check_inputs(model.space, model.pca.mean, model.training_range, cohort, vertices, allow)
        except BadSubjects as error:
            return error.faults
        return {}
