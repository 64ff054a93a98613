"""Permutations of subjects that are exchangeable under the null hypothesis."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from geomjax.errors import InputError
from geomjax.stats.covariates import validate_covariates
from geomjax.stats.inference.persons import index_persons

_BATCH_ELEMENTS = 2**20  # elements of the permutations that are generated at once
_TRIAL_COUNT = 999  # permutations drawn to estimate how often one reproduces the observed design
TIE_TOLERANCE = 1e-5  # relative; a statistic this near the observed one counts as equal to it


def generate_permutations(
    rows: np.ndarray, person: np.ndarray, count: int, seed: int, equal_spread: bool = True
) -> Iterator[np.ndarray]:
    """Yield (B, C, N) batches of permutations of the centred (C, N) `rows`, `count` in all.

    Persons with equal row counts exchange their means. Within-person deviations get a random sign,
    because shuffling them would mistake individual trends for a common one. Without `equal_spread`,
    the means also only change sign, so that each person keeps their variance.
    """
    if not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"permutations must be an integer of at least 1, got {count}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a non-negative integer, got {seed}.")
    rng, row_counts = np.random.default_rng(seed), np.bincount(person)
    means = np.array([np.bincount(person, row) for row in rows]) / row_counts * equal_spread
    within_person, batch_size = rows - means[:, person], max(_BATCH_ELEMENTS // rows.size, 1)
    for start in range(0, count, batch_size):
        orders = np.tile(np.arange(len(row_counts)), (min(batch_size, count - start), 1))
        for is_exchangeable in np.unique(row_counts)[:, None] == row_counts:
            orders[:, is_exchangeable] = rng.permuted(orders[:, is_exchangeable], axis=1)
        permuted_rows = means[:, orders[:, person]]
        if within_person.any():
            permuted_rows += rng.choice([-1, 1], orders.shape)[:, person] * within_person[:, None]
        yield permuted_rows.swapaxes(0, 1)


def compute_p_values(observed: Any, permuted: np.ndarray) -> Any:
    """Return the fraction of permutations, the observed one included, at least as extreme."""
    smaller_count = np.searchsorted(np.sort(permuted), observed * (1 - TIE_TOLERANCE))
    return (1 + len(permuted) - smaller_count) / (1 + len(permuted))


def estimate_min_p_value(
    rows: np.ndarray, person: np.ndarray, count: int, equal_spread: bool = True
) -> float:
    """Estimate the smallest p-value: the fraction of permutations that reproduce `rows`."""
    basis = np.linalg.qr(rows.T)[0]
    permuted_rows = generate_permutations(basis.T, person, _TRIAL_COUNT, 0, equal_spread)
    overlaps = np.concatenate([np.square(x @ basis).sum(axis=(1, 2)) for x in permuted_rows])
    if (is_identity := overlaps > basis.shape[1] - TIE_TOLERANCE).all():
        raise InputError(
            "No permutation changes the design: only persons with equal row counts are exchanged, "
            "and these have equal covariates. Use the same row count for more persons."
        )
    return max(float(is_identity.mean()), 1 / (1 + count))


class PermutedDesign:
    """The covariates to test, orthonormalised against a constant and the `nuisance`.

    The covariates' residuals on the nuisance are permuted and residualised again (Smith's method).
    A statistic of their products with the residualised data is then a function of the F ratio.

    Attributes:
        scales: (N,) factors by which the rows of the data must be multiplied.
        tested: (C, N) orthonormal rows, orthogonal to `nuisance`.
        nuisance: (1 + Z, N) orthonormal rows.
        estimator: (C, N) rows, whose products with the data are the least-squares coefficients.
        independent: Whether each person has one row, and all have equal variance.
    """

    def __init__(
        self,
        data: np.ndarray,
        covariates: Any,
        nuisance: Any,
        persons: Any,
        equal_spread: bool,
        permutations: int,
        seed: int,
    ):
        row_count = len(data)
        x = validate_covariates(covariates, row_count)
        z = (
            np.empty((row_count, 0))
            if nuisance is None
            else validate_covariates(nuisance, row_count)
        )
        all_covariates = validate_covariates(np.hstack([z, x]), row_count)
        if row_count < all_covariates.shape[1] + 2:
            raise InputError(
                f"{row_count} subjects are too few for {all_covariates.shape[1]} covariates."
            )
        columns = np.column_stack(
            [np.ones(row_count), all_covariates - all_covariates.mean(axis=0)]
        )
        self.scales = (
            np.ones(row_count)
            if equal_spread
            else _compute_variance_scales(data.reshape(row_count, -1), columns, x)
        )
        basis, triangle = np.linalg.qr(self.scales[:, None] * columns)
        nuisance_count = 1 + z.shape[1]
        self.nuisance, self.tested = basis.T[:nuisance_count], basis.T[nuisance_count:]
        self.estimator = (
            np.linalg.solve(triangle[nuisance_count:, nuisance_count:], self.tested) * self.scales
        )
        person = index_persons(persons, row_count)
        self.independent = equal_spread and person.max() + 1 == row_count
        self.p_least = estimate_min_p_value(
            (x - x.mean(axis=0)).T, person, permutations, equal_spread
        )
        self._permutation_options = person, permutations, seed, equal_spread

    @property
    def degrees(self) -> tuple[int, int]:
        """The degrees of freedom of the effect and of the residuals."""
        effect_count, row_count = self.tested.shape
        return effect_count, row_count - effect_count - len(self.nuisance)

    def remove_nuisance(self, rows: np.ndarray) -> np.ndarray:
        """Return (..., N) `rows` without their components along the nuisance."""
        return rows - rows @ self.nuisance.T @ self.nuisance

    def generate_permuted(self) -> Iterator[np.ndarray]:
        """Yield (B, C, N) batches of permutations of `tested`."""
        for rows in generate_permutations(self.tested, *self._permutation_options):
            if len(self.nuisance) > 1 or not self.independent:
                rows = self.remove_nuisance(rows)
                values, vectors = np.linalg.eigh(rows @ rows.mT)
                scales = np.where(values > 1e-9, values, np.inf)[:, None] ** -0.5
                rows = (vectors * scales).mT @ rows
            yield rows


def _compute_variance_scales(
    data: np.ndarray, columns: np.ndarray, covariates: np.ndarray
) -> np.ndarray:
    """Return row factors that equalise two groups' residual variances, or ones otherwise."""
    distinct_values, group = np.unique(covariates, axis=0, return_inverse=True)
    basis, group = np.linalg.qr(columns)[0].astype(data.dtype), group.ravel()
    degrees = np.bincount(group, 1 - np.sum(basis**2, axis=1))
    squares = np.bincount(group, np.square(data - basis @ (basis.T @ data)).sum(axis=1))
    if len(distinct_values) != 2 or degrees.min() < 0.5 or not squares.min() > 1e-6 * squares.max():
        return np.ones(len(group))
    variances = squares / degrees
    return np.sqrt(variances.min() / variances)[group]
