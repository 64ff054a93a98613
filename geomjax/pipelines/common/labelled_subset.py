"""The subjects of a study that are healthy or diseased, and the B-scores that they define."""

from typing import Any

import numpy as np

from geomjax.errors import BadSubjects
from geomjax.mesh import Cohort
from geomjax.models.bscore.folds import draw_partitions
from geomjax.models.bscore.grouping import validate_grouping
from geomjax.models.bscore.heldout import FoldFits, fit_folds, select_heldout
from geomjax.models.bscore.score import score_points
from geomjax.models.dependence import find_ordered_blocks
from geomjax.models.training import collect_shapes, encode_for_fit
from geomjax.pipelines.common.study import Study
from geomjax.spaces import Representation
from geomjax.stats.inference.persons import index_persons


class LabelledSubset:
    """The subjects that are in either group. `indices` locates them in the study's cohort."""

    def __init__(self, study: Study):
        assert study.groups
        self._study, self.indices = study, np.flatnonzero(study.groups.is_labelled)
        self.cohort, self.diseased = study.cohort[self.indices], study.groups.diseased[self.indices]
        self.persons = None if study.persons is None else study.persons[self.indices]
        self.strata = None if study.strata is None else study.strata[self.indices]
        self.grouping = validate_grouping(self.diseased, self.strata, len(self.indices))

    def draw_partitions(self) -> np.ndarray:
        """Return candidate folds of the labelled subjects, or raise if they are too few."""
        return draw_partitions(self.grouping, find_ordered_blocks(self.cohort, self.persons))

    def fit_folds(self, space: Representation, cohort: Cohort, partitions: Any) -> FoldFits:
        """Fit the unscaled B-scores, given the study's whole `cohort` as `space` collects it."""
        try:
            with encode_for_fit(space, cohort[self.indices]) as points:
                return fit_folds(space, points, self.grouping, partitions)
        except BadSubjects as error:
            raise error.remap_rows(self.indices) from error

    def list_axes(self, fits: FoldFits) -> np.ndarray:
        """Return the geodesics of `fits` on which each subject of the study needs a score."""
        is_healthy = np.zeros(len(self._study.cohort), bool)
        is_healthy[self.indices] = self.grouping.healthy
        strata = fits.stacked.resolve_strata(self._study.strata, is_healthy.shape)
        return fits.list_axes(np.asarray(strata), self._assign_folds(fits), is_healthy)

    def select_heldout(self, fits: FoldFits, times: np.ndarray) -> np.ndarray:
        """Score each subject by a fit without its person, given the scores at `list_axes`."""
        spreads = fits.compute_spreads(times[self.indices], self.grouping)
        return select_heldout(times, spreads, self.list_axes(fits), self._assign_folds(fits))

    def compute_heldout_scores(self, space: Representation) -> np.ndarray:
        """Score every subject of the study with a B-score fitted without that subject's person."""
        cohort = collect_shapes(space, self._study.cohort)
        fits = self.fit_folds(space, cohort, self.draw_partitions())
        times = score_points(fits.stacked, space.encode_lazily(cohort), self.list_axes(fits))
        return self.select_heldout(fits, np.asarray(times))

    def _assign_folds(self, fits: FoldFits) -> np.ndarray:
        """Return the fold of each subject's person, or -1 if that person is in no fit."""
        persons = index_persons(self._study.persons, len(self._study.cohort))
        person_folds = np.full(persons.max() + 1, -1)
        person_folds[persons[self.indices]] = fits.folds
        return person_folds[persons]
