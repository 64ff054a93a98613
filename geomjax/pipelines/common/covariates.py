"""The covariates that the command line can name: columns, the centroid size, and logarithms."""

import re
from collections.abc import Sequence

import numpy as np

from geomjax._core.values import compute_label_key, is_number
from geomjax.batching import LazyArray
from geomjax.errors import InputError
from geomjax.io.cohort.subjects import Subjects
from geomjax.mesh import Cohort
from geomjax.mesh.geometry import compute_radius
from geomjax.mesh.topology import find_used_vertices
from geomjax.pipelines.common.labels import find_unknown, unify_spelling
from geomjax.stats import DesignMatrix, design_matrix


class Covariates:
    """The covariates `names`, which are validated against the table before any shape is read.

    Attributes:
        exclusions: The reason for excluding each table row that lacks a value.
    """

    def __init__(self, subjects: Subjects, names: Sequence[str]):
        if len({*map(compute_label_key, names)}) < len(names):
            raise InputError(f"A covariate is named twice in {', '.join(names)}.")
        self.exclusions: dict[int, str] = {}
        self._subjects = subjects
        self._columns = {name: self._parse_covariate(name) for name in names}

    def build_terms(
        self, rows: np.ndarray, cohort: Cohort | None = None
    ) -> dict[str, DesignMatrix]:
        """Return the design matrix of each covariate, for the `rows` whose shapes are `cohort`."""
        terms = {}
        for name, (column, is_logarithm) in self._columns.items():
            if column is not None:
                values = column[rows]
            elif cohort:
                values = _compute_centroid_sizes(cohort)
            else:
                raise InputError(f"The covariate {name} needs shapes, or a column 'size'.")
            if len(set(values)) < 2:
                raise InputError(f"All subjects have the same {name}. Remove that covariate.")
            terms[name] = design_matrix({name: np.log(values) if is_logarithm else values})
        return terms

    def _parse_covariate(self, name: str) -> tuple[np.ndarray | None, bool]:
        """Return its values, or None for the centroid size, and whether to take the logarithm."""
        column_keys = {*map(compute_label_key, self._subjects.columns)}
        match = re.fullmatch(r"(?i)\s*log\((.+)\)\s*", name)
        is_logarithm = False
        if match and compute_label_key(name) not in column_keys:
            name, is_logarithm = match[1], True
        if compute_label_key(name) == "size" and "size" not in column_keys:
            return None, is_logarithm

        cells, names = self._subjects.get_column(name), self._subjects.names
        is_unknown = find_unknown(cells)
        for row in np.flatnonzero(is_unknown).tolist():
            self.exclusions[row] = f"{names[row]} has no {name}."
        known_cells = np.array(cells)[~is_unknown].tolist()
        if not is_logarithm and sum(map(is_number, known_cells)) <= len(known_cells) / 2:
            return unify_spelling(cells), False
        numbers = np.where(is_unknown, np.nan, self._subjects.parse_column(name))
        is_valid = np.isfinite(numbers) & (numbers > 0 if is_logarithm else True)
        for row in np.flatnonzero(~is_unknown & ~is_valid).tolist():
            cause = "a logarithm needs a positive number" if is_logarithm else "others have numbers"
            raise InputError(
                f"{names[row]} has '{cells[row]}' as its {name}, but {cause}. Write a number with "
                "a decimal point, or leave the cell empty."
            )
        return numbers, is_logarithm


def stack_terms(terms: Sequence[DesignMatrix]) -> np.ndarray | None:
    """Concatenate the columns of `terms`, or return None if there are none."""
    return np.hstack([term.values for term in terms]) if terms else None


def describe_terms(terms: dict[str, DesignMatrix]) -> str:
    """List the columns of `terms`, which reveals labels that were read as numbers."""
    return "; ".join(
        f"{name}, as a number" if term.names == (name,) else ", ".join(term.names)
        for name, term in terms.items()
    )


def _compute_centroid_sizes(cohort: Cohort) -> np.ndarray:
    used = find_used_vertices(cohort.stored.shape[1], cohort.faces)
    radii = LazyArray.from_array(cohort.stored).apply_to_rows(lambda x: compute_radius(x[used]))
    return radii * np.sqrt(used.sum())
