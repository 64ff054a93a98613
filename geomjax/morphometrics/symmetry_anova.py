"""Procrustes ANOVA of individuals by sides (Klingenberg and McIntyre, 1998)."""

from math import exp, lgamma
from typing import Any, NamedTuple

import numpy as np

from geomjax._core.options import DEFAULT_PERMUTATION_COUNT
from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.morphometrics.symmetry import SymmetryComponents
from geomjax.stats import Significance
from geomjax.stats.inference.permutations import compute_p_values, generate_permutations
from geomjax.stats.inference.persons import index_persons

_MIN_MEAN_SQUARE = 1e-24  # in squared centroid sizes; a smaller one is rounding error


class SymmetryAnova(NamedTuple):
    """The table of a Procrustes ANOVA, and its tests.

    Attributes:
        sums_of_squares: The Procrustes sums of squares of "individual", "side", "interaction" and
            "error". The last is 0 without replicates.
        degrees: The degrees of freedom of the same effects.
        individual: The test of the individuals against the interaction. It has no permutation
            p-value.
        directional: The test of directional asymmetry: the side against the interaction.
        fluctuating: The test of fluctuating asymmetry: the interaction against the error. It is
            None without replicates.

    Examples:
        >>> shapes = np.random.default_rng(0).normal([[-1, 0], [1, 0], [0, 2]], 0.01, (10, 3, 2))
        >>> components = gj.morphometrics.decompose_object_symmetry(shapes, [[0, 1]])
        >>> gj.morphometrics.compute_symmetry_anova(components).degrees
        {'individual': 9, 'side': 1, 'interaction': 9, 'error': 0}
    """

    sums_of_squares: dict[str, float]
    degrees: dict[str, int]
    individual: Significance
    directional: Significance
    fluctuating: Significance | None


@host_only()
def compute_symmetry_anova(
    components: SymmetryComponents,
    individuals: Any = None,
    *,
    permutations: int = DEFAULT_PERMUTATION_COUNT,
    seed: int = 0,
) -> SymmetryAnova:
    """Test for directional and fluctuating asymmetry by Procrustes ANOVA.

    The permutation test of directional asymmetry exchanges the sides of whole individuals. That of
    fluctuating asymmetry exchanges the asymmetric components of rows between individuals.

    Args:
        components: A result of `decompose_object_symmetry` or `decompose_matching_symmetry`.
        individuals: (N,) labels, which are equal for replicate measurements. Every individual needs
            the same number of rows. By default, each row is another individual.
        permutations: The number of random permutations.
        seed: The seed of the permutations.

    Returns:
        The `SymmetryAnova`. The parametric p-values assume isotropic variation.

    Raises:
        InputError: If there are fewer than 2 individuals, their row counts differ, or their
            asymmetry does not vary.

    Examples:
        >>> shapes = np.random.default_rng(0).normal([[-1, 0], [1, 0], [0.1, 2]], 0.01, (10, 3, 2))
        >>> components = gj.morphometrics.decompose_object_symmetry(shapes, [[0, 1]])
        >>> gj.morphometrics.compute_symmetry_anova(components).directional.p_value < 0.01
        True
    """
    from scipy.special import fdtrc  # slow to import

    symmetric, asymmetric = _group_replicates(components, individuals)
    count, replicate_count, _ = symmetric.shape
    # Matching sides are two configurations per row, whose squares sum to twice those of the parts.
    weight = 2 if components.is_matching else 1
    individual_squares, symmetric_error = _split_variation(symmetric)
    interaction_squares, asymmetric_error = _split_variation(asymmetric)
    side_squares = count * replicate_count * np.sum(asymmetric.mean(axis=(0, 1)) ** 2)
    squares = {
        "individual": weight * individual_squares,
        "side": weight * float(side_squares),
        "interaction": weight * interaction_squares,
        "error": weight * (symmetric_error + asymmetric_error),
    }
    symmetric_dimension, asymmetric_dimension = components.dimensions
    degrees = {
        "individual": (count - 1) * symmetric_dimension,
        "side": asymmetric_dimension,
        "interaction": (count - 1) * asymmetric_dimension,
        "error": count * (replicate_count - 1) * (symmetric_dimension + asymmetric_dimension),
    }
    if not squares["interaction"] > _MIN_MEAN_SQUARE * degrees["interaction"]:
        raise InputError("The asymmetry is the same in all individuals, so it cannot be tested.")

    def run_f_test(effect: str, residual: str, p_value: float, min_p_value: float) -> Significance:
        pair = degrees[effect], degrees[residual]
        ratio = squares[effect] / squares[residual] if squares[residual] else np.inf
        f, fraction = ratio * pair[1] / pair[0], squares[effect] / sum(squares.values())
        min_p_value = max(min_p_value, 1 / (1 + permutations))  # NaN remains NaN
        return Significance(f, p_value, float(fdtrc(*pair, f)), pair, fraction, min_p_value)

    individual = run_f_test("individual", "interaction", np.nan, np.nan)
    p_value = _permute_sides(asymmetric.mean(axis=1), permutations, seed)
    directional, fluctuating = run_f_test("side", "interaction", p_value, 0.5 ** (count - 1)), None
    if replicate_count > 1:
        # The fraction of the permutations that keep all replicates together.
        log_fraction = lgamma(count + 1) + count * lgamma(replicate_count + 1)
        log_fraction -= lgamma(count * replicate_count + 1)
        p_value = _permute_replicates(asymmetric, permutations, seed)
        fluctuating = run_f_test("interaction", "error", p_value, exp(log_fraction))
    return SymmetryAnova(squares, degrees, individual, directional, fluctuating)


def _group_replicates(components: SymmetryComponents, individuals: Any) -> list[np.ndarray]:
    """Return both components as (individual, replicate, coordinate) arrays."""
    row_count = len(components.symmetric)
    if individuals is not None and np.shape(individuals) != (row_count,):
        raise InputError(
            f"individuals must have shape ({row_count},), got {np.shape(individuals)}."
        )
    counts = np.bincount(person := index_persons(individuals, row_count))
    if len(counts) < 2:
        raise InputError("The analysis requires at least 2 individuals, got 1.")
    if counts.min() != counts.max():
        raise InputError(
            f"Every individual must have the same number of rows, got {counts.min()} to "
            f"{counts.max()}. Omit the extra replicates."
        )
    order, shape = np.argsort(person, kind="stable"), (len(counts), counts[0], -1)
    return [x[order].reshape(shape) for x in (components.symmetric, components.asymmetric)]


def _split_variation(values: np.ndarray) -> tuple[float, float]:
    """Return the sums of squares between and within individuals."""
    means = values.mean(axis=1, keepdims=True)
    between = values.shape[1] * np.sum((means - means.mean(axis=0)) ** 2)
    return float(between), float(np.sum((values - means) ** 2))


def _reduce_columns(rows: np.ndarray) -> np.ndarray:
    """Return rows with the same inner products, and no more columns than rows."""
    return np.linalg.qr(rows.T, "r").T


def _permute_sides(asymmetries: np.ndarray, permutation_count: int, seed: int) -> float:
    """Sign changes keep the total sum of squares, so F increases with the squared mean."""
    count, rows = len(asymmetries), _reduce_columns(asymmetries)
    ones, persons = np.ones((1, count)), np.arange(count)
    batches = generate_permutations(ones, persons, permutation_count, seed, equal_spread=False)
    permuted = np.concatenate([np.sum((signs[:, 0] @ rows) ** 2, axis=1) for signs in batches])
    return float(compute_p_values(np.sum(rows.sum(axis=0) ** 2), permuted))


def _permute_replicates(asymmetries: np.ndarray, permutation_count: int, seed: int) -> float:
    """The statistic is the sum of squares between individuals."""
    count, replicate_count, column_count = asymmetries.shape
    rows = asymmetries.reshape(-1, column_count)
    rows, indices = _reduce_columns(rows - rows.mean(axis=0)), np.arange(len(rows))

    def compute_statistic(order: np.ndarray) -> float:
        sums = rows[order].reshape(count, replicate_count, -1).sum(axis=1)
        return float(np.vdot(sums, sums))

    batches = generate_permutations(indices[None], indices, permutation_count, seed)
    permuted = [compute_statistic(order) for x in batches for order in x[:, 0].astype(int)]
    return float(compute_p_values(compute_statistic(indices), np.array(permuted)))
