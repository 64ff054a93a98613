"""Assertions whose bounds follow from the precision and the magnitude, on any processor."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers.oracle import measure_relative_gap


def assert_within_rounding(actual, expected, magnitude=None, *, multiple=16, dtype=None):
    """Assert |actual - expected| ≤ multiple × eps(dtype) × magnitude, with NaN in the same entries.

    Args:
        actual: The computed values.
        expected: An array of the same shape, or a scalar.
        magnitude: The size of the largest intermediate value, times the condition number, as a
            scalar or per entry. The default is max |expected|.
        multiple: The number of rounding errors that may accumulate.
        dtype: The precision of the computation. The default is JAX's current one.
    """
    __tracebackhide__ = True
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert expected.shape in ((), actual.shape), f"shape {actual.shape} is not {expected.shape}"
    magnitude = np.nanmax(np.abs(expected)) if magnitude is None else np.asarray(magnitude, float)
    eps = float(np.finfo(dtype or jnp.result_type(float)).eps)
    is_equal = (actual == expected) | np.isnan(actual) & np.isnan(expected)
    with np.errstate(divide="ignore", invalid="ignore"):
        error = np.where(is_equal, 0, np.abs(actual - expected) / (eps * magnitude)).max()
    assert error <= multiple, f"the error is {error:.3g} × eps × magnitude; the bound is {multiple}"


def assert_congruent(vertices, target, *, multiple=32, dtype=None):
    """Compare shapes after rigid alignment. The magnitude is the diagonal of `target`."""
    assert_within_rounding(
        measure_relative_gap(vertices, target), 0, 1, multiple=multiple, dtype=dtype
    )


@jax.jit
def measure_magnitude(manifold, point):
    """The norm |p| of a point's entries. Rounding displaces the point by about eps × |p|."""
    return jnp.sqrt(manifold.squared_rounding_scale(point))


def assert_scores_close(actual, expected, model, *, multiple=4):
    """Compare PCA scores. They are differences of points, so their magnitude is the mean's."""
    magnitude = measure_magnitude(model.pca.manifold, model.pca.mean)
    assert_within_rounding(actual, expected, magnitude, multiple=multiple)


def assert_bscores_close(actual, expected, bscore, *, same_fit=False, multiple=2):
    """Compare B-scores b = d/σ. Errors of eps × |p| in d and σ give eps × (1 + |b|) |p|/σ.

    With `same_fit`, both sides divide by the same σ, so the error is eps × (|p|/σ + |b|).
    """
    origin = jax.tree.map(lambda leaf: np.asarray(leaf)[0], bscore.origins)
    deviations = np.asarray(bscore.spreads) * np.linalg.norm(np.asarray(bscore.directions), axis=1)
    condition = float(measure_magnitude(bscore.space.manifold, origin)) / deviations.min()
    magnitude = condition + np.abs(np.asarray(expected, float)) * (1 if same_fit else condition)
    assert_within_rounding(actual, expected, magnitude, multiple=multiple)
