"""The series of visits in a table. A series is one side of one person."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geomjax._core.values import compute_label_key
from geomjax.analysis.visits import group_visits
from geomjax.io.cohort.subjects import Subjects
from geomjax.pipelines.common.labels import find_unknown, parse_persons, parse_times
from geomjax.pipelines.common.study import ColumnOptions
from geomjax.stats.inference.persons import index_persons


class Visits(NamedTuple):
    """An entry per table row. `persons` are normalised, and `person_cells` are as written."""

    times: np.ndarray
    persons: np.ndarray
    sides: np.ndarray
    person_cells: np.ndarray

    @classmethod
    def from_table(cls, subjects: Subjects, columns: ColumnOptions, time_column: str) -> Visits:
        """Parse the visits, and raise unless some series has two."""
        assert columns.person
        times = parse_times(subjects, time_column)
        persons, _ = parse_persons(subjects, columns.person)
        cells = subjects.get_column(columns.side) if columns.side else "r" * len(subjects)
        sides = np.array([compute_label_key(cell)[:1] or "?" for cell in cells])
        is_known = np.isfinite(times) & ~find_unknown(persons)
        group_visits(persons[is_known], times[is_known], sides[is_known])
        return cls(times, persons, sides, np.array(subjects.get_column(columns.person)))

    @property
    def series(self) -> np.ndarray:
        """Each row's person, with the side if the table has both."""
        if len(set(self.sides)) == 1:
            return self.persons
        return np.array([f"{p} {side}" for p, side in zip(self.persons, self.sides, strict=True)])

    def find_single_visits(self, rows: np.ndarray, names: Sequence[str]) -> dict[int, str]:
        """Return a reason for each of `rows` that has no time, or no second visit."""
        has_time = np.isfinite(self.times[rows])
        counts = Counter(self.series[rows[has_time]].tolist())
        return {
            row: f"{names[row]} has no {'second visit' if is_timed else 'time'}."
            for row, series, is_timed in zip(
                rows.tolist(), self.series[rows], has_time, strict=True
            )
            if not is_timed or counts[series] < 2
        }

    def find_first_visits(self, rows: np.ndarray) -> np.ndarray:
        """Return the index in `rows` of each series' earliest visit, in order of appearance."""
        series = index_persons(self.series[rows], len(rows))
        order = np.lexsort((self.times[rows], series))
        return order[np.unique(series[order], return_index=True)[1]]
