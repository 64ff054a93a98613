"""A table of subjects with its shapes and labels, validated before a long computation."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from geomjax._core.options import COHORT_ALLOWANCES
from geomjax.errors import BadSubjects, InputError
from geomjax.io.cohort.file_values import ValueSelection
from geomjax.io.cohort.inspection import SizePolicy
from geomjax.io.cohort.reader import CohortReader, CohortReadResult
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.tables import resolve_column_name
from geomjax.mesh import Cohort
from geomjax.mesh.values import describe_features, find_value_errors
from geomjax.models.bscore.grouping import validate_grouping
from geomjax.models.dependence import group_dependent_rows
from geomjax.pipelines.common.identifiers import check_independent_rows
from geomjax.pipelines.common.labels import Groups, parse_groups, parse_persons, parse_strata
from geomjax.pipelines.common.saved_fit import SavedFit
from geomjax.spaces.features import FeatureSpace, get_features
from geomjax.stats.inference.persons import index_persons

READING_STAGE = "Reading"


@dataclass(frozen=True)
class ColumnOptions:
    """The meaning of a table's columns. `group`, `strata`, `side` and `person` are column names.

    The field names are keys of run.json.
    """

    group: str | None = None
    healthy: tuple[str, ...] = ()
    diseased: tuple[str, ...] = ()
    strata: str | None = None
    side: str | None = None
    allow: tuple[str, ...] = ()
    person: str | None = None
    independent_rows: bool = False

    def with_saved_options(self, saved: SavedFit) -> ColumnOptions:
        """Return a copy that includes the options that a model stores."""
        side, allow = self.side or saved.side_column, (*self.allow, *saved.allow)
        if not saved.model.shape_space.keeps_size and "size" not in allow:
            allow = *allow, "size"
        return replace(self, strata=saved.strata_column, side=side, allow=allow)


@dataclass(frozen=True)
class Study:
    """A table with its shapes. The `all_` attributes cover the omitted rows too.

    Attributes:
        repeated_rows: The rows that count as an earlier row's person, because their shapes are
            nearly identical.
        excluded_rows: The omitted rows that are irrelevant to the analysis, and so not invalid.
    """

    subjects: Subjects
    read_result: CohortReadResult
    all_groups: Groups | None
    all_strata: np.ndarray | None
    all_persons: np.ndarray | None
    repeated_rows: tuple[int, ...] = ()
    excluded_rows: frozenset[int] = frozenset()

    @property
    def cohort(self) -> Cohort:
        """The remaining subjects. Raises `BadSubjects` if there are none."""
        if not self.read_result.cohort:
            raise BadSubjects(self.errors)
        return self.read_result.cohort

    @property
    def rows(self) -> np.ndarray:
        """The table row of each subject in `cohort`."""
        return self.read_result.rows

    @property
    def errors(self) -> dict[int, str]:
        """The reason for omitting each other row."""
        return self.read_result.errors

    @property
    def input_errors(self) -> dict[int, str]:
        """`errors` without the excluded rows."""
        return {row: error for row, error in self.errors.items() if row not in self.excluded_rows}

    @property
    def groups(self) -> Groups | None:
        return self.all_groups and self.all_groups.select_rows(self.rows)

    @property
    def strata(self) -> np.ndarray | None:
        return None if self.all_strata is None else self.all_strata[self.rows]

    @property
    def persons(self) -> np.ndarray | None:
        return None if self.all_persons is None else self.all_persons[self.rows]

    def drop_subjects(self, errors: Mapping[int, str]) -> Study:
        """Return a copy without the subjects in `errors`, whose keys index `cohort`."""
        return replace(self, read_result=self.read_result.drop_subjects(errors))

    def exclude_rows(self, reasons: Mapping[int, str]) -> Study:
        """Return a copy without the table rows in `reasons`, which do not count as invalid."""
        by_index = {i: reasons[row] for i, row in enumerate(self.rows.tolist()) if row in reasons}
        return replace(self.drop_subjects(by_index), excluded_rows=self.excluded_rows | {*reasons})

    def merge_repeats(self) -> Study:
        """Return a copy with one person for each set of nearly identical shapes."""
        if not len(self.rows):
            return self
        persons = index_persons(self.persons, len(self.rows))
        blocks = group_dependent_rows(self.cohort, self.persons)
        first_indices = np.unique(blocks, return_index=True)[1][blocks]
        if not (is_repeat := persons != persons[first_indices]).any():
            return self
        all_persons = np.full(len(self.subjects), -1)
        all_persons[self.rows] = blocks
        repeated_rows = tuple(self.rows[is_repeat].tolist())
        return replace(self, all_persons=all_persons, repeated_rows=repeated_rows)

    def check_groups(self, rows: np.ndarray) -> None:
        """Raise unless the table's `rows` suffice for a B-score, if there are groups."""
        if groups := self.all_groups:
            strata = None if self.all_strata is None else self.all_strata[rows]
            # Each stratum needs healthy subjects, but only the entire cohort needs diseased ones.
            validate_grouping(~groups.healthy[rows], strata, len(rows))
            validate_grouping(groups.diseased[rows], None, len(rows))

    def check_usable(self, skip_bad: bool) -> None:
        """Raise if a subject is invalid without `skip_bad`, or if too few subjects remain."""
        if self.input_errors and not skip_bad:
            raise BadSubjects(self.input_errors)
        if self.errors and len(self.rows) < 2:
            raise BadSubjects(self.errors)
        try:
            self.check_groups(self.rows)
        except InputError as error:
            raise InputError(
                f"{BadSubjects(self.errors)}\nToo few are left without them. {error}"
            ) from error


def retry_without_invalid[Result](
    study: Study, skip_bad: bool, compute: Callable[[Study], Result]
) -> tuple[Study, Result]:
    """Repeat `compute(study)` without the subjects that it rejects, if `skip_bad`.

    Some defects show only in a shape space. `compute` raises `BadSubjects` for them, with indices
    into `study.cohort`. Returns the remaining study and its result.
    """
    while True:
        study.check_usable(skip_bad)
        try:
            return study, compute(study)
        except BadSubjects as error:
            study = study.drop_subjects(error.faults)


def _find_feature_errors(
    cohort: Cohort, features: Collection[str], saved: SavedFit | None
) -> dict[int, str]:
    if saved and isinstance(space := saved.model.space, FeatureSpace):
        return find_value_errors(cohort, space.supports)
    try:
        describe_features(cohort, features)
    except BadSubjects as error:
        return error.faults
    return {}


def read_study(
    subjects: Subjects,
    columns: ColumnOptions,
    saved: SavedFit | None,
    scale_free_cells: Collection[str] = (),
    tested_columns: Collection[str | None] | None = None,
    features: Collection[str] = (),
    keeps_all_values: bool = False,
) -> Iterator[Study]:
    """Read all files: as one study for a new fit, or in batches for a saved one.

    Args:
        subjects: The table.
        columns: The meaning of its columns.
        saved: The fit against which to validate the shapes, if any.
        scale_free_cells: The cell types for which the command ignores size.
        tested_columns: The columns in the command's folds or permutation tests, besides the
            groups, or None if it needs no independent rows for them.
        features: The per-vertex values that every subject needs, unless `saved` has its own.
        keeps_all_values: Whether to store the other per-vertex values too.

    Raises:
        InputError: With all errors of the table itself, followed by those of its files.
    """
    needs_independence = not saved and (columns.group or tested_columns is not None)
    if saved:
        columns, features = columns.with_saved_options(saved), get_features(saved.model.space)
    table_errors: list[str] = []

    @contextmanager
    def collect_error() -> Generator[None]:
        try:
            yield
        except InputError as error:
            table_errors.append(str(error))

    groups = strata = persons = side = None
    label_errors, row_errors = dict[int, str](), dict[int, str]()
    allow = *columns.allow, "mirrored"  # unless the side column is valid
    with collect_error():
        if columns.group:
            groups = parse_groups(subjects, columns.group, columns.healthy, columns.diseased)
    with collect_error():
        if columns.strata:
            known_strata = saved.bscore.strata if saved and saved.bscore else None
            strata, label_errors = parse_strata(subjects, columns.strata, known_strata)
    with collect_error():
        if columns.person:
            persons, person_errors = parse_persons(subjects, columns.person)
            label_errors = person_errors | label_errors
        elif needs_independence and not columns.independent_rows:
            categories = columns.group, columns.strata, columns.side, *(tested_columns or ())
            check_independent_rows(subjects, categories)
    with collect_error():
        side = columns.side and resolve_column_name(subjects.columns, columns.side)
        allow = columns.allow
    with collect_error():
        like = saved.model.shape_space.reference if saved else None
        size_policy = SizePolicy(scale_free_cells, compare_sizes=not saved)
        # With features, the other values are kept so that an error can list their names.
        selection = ValueSelection(features, keeps_all_values or (bool(features) and not saved))
        reader = CohortReader(
            subjects, side, like, allow, True, label_errors, size_policy, selection
        )
        for result in reader.read_batches() if saved else [reader.read()]:
            if saved and result.cohort:
                result = result.drop_subjects(saved.find_unit_errors(result.cohort, allow))
            elif result.cohort:  # the reader has made these checks
                result.cohort.allow = COHORT_ALLOWANCES
            if features and result.cohort:
                result = result.drop_subjects(_find_feature_errors(result.cohort, features, saved))
            row_errors |= result.errors
            study = Study(subjects, result, groups, strata, persons)
            study.check_groups(np.delete(np.arange(len(subjects)), list(label_errors)))
            if not table_errors:
                yield study.merge_repeats() if needs_independence else study
    if table_errors:
        file_errors = [str(BadSubjects(row_errors))] if row_errors else []
        raise InputError("\n".join(table_errors + file_errors))
