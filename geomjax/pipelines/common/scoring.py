"""The scores that `fit` and `score` compute, and their columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from geomjax.batching import get_item
from geomjax.io.cohort.subjects import Subjects
from geomjax.models import BScore, ShapeModel
from geomjax.models.all_scores import AllScores, compute_all_scores
from geomjax.models.outliers import OutlierStatistics
from geomjax.models.robust import OUTLIER_THRESHOLD
from geomjax.models.training import explain_failures
from geomjax.pipelines.common.study import Study

SCORING_STAGE = "Scoring"


class Scores(NamedTuple):
    """The `values` of the table's `rows` that could be scored, and the other rows' `errors`."""

    rows: np.ndarray
    values: AllScores
    errors: dict[int, str]

    @classmethod
    def concatenate(cls, batches: list[Scores]) -> Scores:
        rows, values, errors = zip(*batches, strict=True)
        return cls(
            np.concatenate(rows),
            AllScores(*map(np.concatenate, zip(*values, strict=True))),
            {row: error for batch in errors for row, error in batch.items()},
        )


@dataclass(frozen=True)
class ScoredCohort:
    """A table of subjects with its scores. Only a fit has `heldout` scores, which may be NaN."""

    model: ShapeModel
    bscore: BScore | None
    subjects: Subjects
    scores: Scores
    outlier_statistics: OutlierStatistics | None
    heldout: np.ndarray | None = None

    @cached_property
    def names(self) -> list[str]:
        return [self.subjects.names[row] for row in self.scores.rows]

    @cached_property
    def outlyingness(self) -> np.ndarray | None:
        return self.outlier_statistics and self.outlier_statistics.outlyingness(self.scores.values)

    @property
    def outliers(self) -> list[tuple[str, float]]:
        """The name and outlyingness of each outlier, in descending order."""
        if (values := self.outlyingness) is None:
            return []
        indices = np.argsort(-values)[: np.sum(values > OUTLIER_THRESHOLD)]
        return [(self.names[index], values[index]) for index in indices]

    @property
    def damaged_vertices(self) -> dict[int, int]:
        """The worst vertex of each shape that fails the per-vertex test, by index in `names`."""
        values, statistics = self.scores.values, self.outlier_statistics
        indices = np.flatnonzero(statistics.find_local_damage(values)) if statistics else ()
        return {int(index): int(values.worst_vertices[index]) for index in indices}

    @property
    def pose_outliers(self) -> list[str]:
        """The names of the subjects whose relative poses are outliers."""
        indices = np.flatnonzero(self.scores.values.pose_outlyingness > OUTLIER_THRESHOLD)
        return [self.names[index] for index in indices]

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The result columns of the table of scores."""
        values = self.scores.values
        columns = {"bscore": values.bscores} if self.bscore else {}
        if self.heldout is not None:
            columns["bscore_heldout"] = self.heldout
        columns |= {f"pc{number}": scores for number, scores in enumerate(values.modes.T, 1)}
        if (outlyingness := self.outlyingness) is not None:
            columns["outlyingness"] = outlyingness.round(2)
            columns["outlier"] = np.where(outlyingness > OUTLIER_THRESHOLD, "yes", "no")
            if self.model.shape_space.articulation:
                columns["pose_outlyingness"] = values.pose_outlyingness.astype(float).round(2)
        return columns


def score_study(
    model: ShapeModel, bscore: BScore | None, study: Study, vertex_scales: Any
) -> Scores:
    """Score the study's subjects. Those that cannot be scored are added to the errors."""
    if not len(study.rows):
        modes = np.empty((0, len(model.variances)), model.variances.dtype)
        empty = np.empty(0, modes.dtype)
        values = AllScores(empty, empty, modes, empty, empty.astype(int), empty, empty)
        return Scores(study.rows, values, study.errors)
    strata = None
    if bscore:
        strata = np.asarray(bscore.resolve_strata(study.strata, study.rows.shape))[:, None]
    values = compute_all_scores(model, bscore, study.cohort, strata, vertex_scales)
    return drop_failures(model, bscore, study, values)


def drop_failures(
    model: ShapeModel, bscore: BScore | None, study: Study, values: AllScores
) -> Scores:
    """Keep the first column of B-scores. Subjects without finite `values` become errors."""
    values = values._replace(bscores=values.bscores[:, 0])
    results, base_points = np.column_stack(values), [model.pca.mean]
    if bscore and not np.isfinite(results).all():
        base_points += [get_item(bscore.origins, index) for index in range(len(bscore.spreads))]
    errors = explain_failures(model.space, study.cohort, results, base_points)
    study = study.drop_subjects(errors)
    values = AllScores(*(np.delete(column, list(errors), axis=0) for column in values))
    return Scores(study.rows, values, study.errors)
