"""Correspondence by minimum description length, over reparameterisations of the outlines.

The cost is that of Kotcheff and Taylor (1998), log det(I + Σ / δ²), for the covariance Σ of the
shapes and a resolution δ. Its global minimum gathers all points where the shapes agree. To prevent
that, the mean displacement of the points over the cohort is fixed, and stretching has a cost.
"""

from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from geomjax._core.blas import limit_blas_threads
from geomjax.descriptors.outlines.elastic import INTERVAL_COUNT, match_elastically
from geomjax.descriptors.outlines.polygons import compute_mean_curve, list_sample_positions
from geomjax.solvers import Solution


class _Stage(NamedTuple):
    """One level of the coarse-to-fine search.

    Attributes:
        basis_size: The number of cosines that make up a displacement along the outline.
        resolution: δ, as a Procrustes distance.
        smoothing: The width of the Gaussian that smooths the outlines, as a fraction of them.
    """

    basis_size: int
    resolution: float
    smoothing: float


_STAGES = _Stage(24, 0.01, 0.005), _Stage(48, 0.003, 0.002)
_MAX_LOG_STRETCH = np.log(8)
_MAX_SATURATION = 0.9  # of the bound on the stretch, in a starting point
_STRETCH_WEIGHT = 10.0  # of the mean squared logarithm of the stretch
_TABLE_SIZE = 512  # spline intervals per outline
_MAX_STEP_COUNT = 5000
_TOLERANCE = 1e-6  # on the relative decrease of the cost in one step


class _Splines:
    """Quadratic B-splines through smoothed outlines. Their tangents are continuous."""

    def __init__(self, table: np.ndarray, closed: bool):
        self.closed = closed
        options: Any = {"mode": "wrap"} if closed else {"mode": "reflect", "reflect_type": "odd"}
        self.table = np.pad(table, [(0, 0), (1, 2)], **options)

    def evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points at (N, P) fractions of the arc length, and their derivatives."""
        scaled = _TABLE_SIZE * (positions % 1 if self.closed else positions)
        nearest = np.rint(scaled).astype(int)
        indices = nearest + self.table.shape[1] * np.arange(len(positions))[:, None]
        before, centre, after = (self.table.take(indices + offset) for offset in range(3))
        offsets, slopes, bends = scaled - nearest, (after - before) / 2, after - 2 * centre + before
        points = centre + offsets * slopes + (offsets**2 / 2 + 1 / 8) * bends
        return points, _TABLE_SIZE * (slopes + offsets * bends)


class _Warp:
    """Monotonic positions of P points, from (N, K) coefficients of their displacement."""

    def __init__(self, coefficients: np.ndarray, point_count: int, closed: bool):
        self.closed = closed
        self.basis = _build_basis(coefficients.shape[1], point_count - (not closed))
        self.log_stretches = coefficients @ self.basis
        self.saturations = np.tanh(self.log_stretches / _MAX_LOG_STRETCH)
        lengths = np.exp(_MAX_LOG_STRETCH * self.saturations)
        self.lengths = lengths / lengths.sum(axis=1, keepdims=True)
        positions = np.pad(self.lengths.cumsum(axis=1), [(0, 0), (1, 0)])[:, :point_count]
        if closed:  # the first coefficient is the mean displacement
            uniform_mean = (1 - 1 / point_count) / 2
            positions += coefficients[:, :1] + uniform_mean - positions.mean(axis=1, keepdims=True)
        self.positions = positions

    def compute_cost(self, position_gradients: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the cost of stretching, and the coefficients' gradient of the whole cost."""
        shifts = position_gradients.sum(axis=1)
        if self.closed:
            centred = position_gradients - position_gradients.mean(axis=1, keepdims=True)
            position_gradients = np.pad(centred, [(0, 0), (0, 1)])
        by_length = position_gradients[:, :0:-1].cumsum(axis=1)[:, ::-1]
        by_length -= np.vecdot(by_length, self.lengths)[:, None]
        weight = _STRETCH_WEIGHT / self.lengths.shape[1]
        by_stretch = by_length * self.lengths * (1 - self.saturations**2)
        gradients = (by_stretch + 2 * weight * self.log_stretches) @ self.basis.T
        gradients[:, 0] = shifts * self.closed
        return weight * float(np.square(self.log_stretches).sum()), gradients


type _ModelCost = Callable[[np.ndarray], tuple[float, np.ndarray]]


def minimise_description_length(
    sample: Callable[[np.ndarray], np.ndarray],
    point_count: int,
    closed: bool,
    known: np.ndarray | None,
) -> np.ndarray:
    """Return the (N, P) fractions of the arc length at which the outlines correspond.

    Args:
        sample: Returns the (N, M) complex points of the aligned outlines at (M,) fractions.
        point_count: P.
        closed: Whether the outlines are closed. The ends of open ones do not move.
        known: (M, P) complex points of shapes in correspondence, whose model is kept fixed.
    """
    from scipy.ndimage import gaussian_filter1d

    table = sample(list_sample_positions(_TABLE_SIZE + (not closed), closed))
    basis_sizes = [min(stage.basis_size, point_count // 2) for stage in _STAGES]
    # A new outline is optimised alone, so that it does not depend on the others.
    row_groups = np.arange(len(table)).reshape((1, -1) if known is None else (-1, 1))
    with limit_blas_threads():
        elastic = _fit_elastic_warps(sample, closed, known, basis_sizes[0])
        starts = [np.zeros_like(elastic), elastic]
        for stage, basis_size in zip(_STAGES, basis_sizes, strict=True):
            width, mode = stage.smoothing * _TABLE_SIZE, "wrap" if closed else "nearest"
            smoothed = gaussian_filter1d(table, width, mode=mode)
            starts = [np.pad(x, [(0, 0), (0, basis_size - x.shape[1])]) for x in starts]
            options = point_count, closed, stage.resolution, known
            best = []
            for rows in row_groups:
                results = [_optimise_warps(smoothed[rows], x[rows], *options) for x in starts]
                best.append(min(results, key=itemgetter(0))[1])
            starts = [np.vstack(best)]
    return _Warp(starts[0], point_count, closed).positions


def _fit_elastic_warps(
    sample: Callable[[np.ndarray], np.ndarray],
    closed: bool,
    known: np.ndarray | None,
    basis_size: int,
) -> np.ndarray:
    """Return the coefficients of elastic matches to a typical outline, or to the known mean."""
    from scipy.ndimage import gaussian_filter1d

    grid = np.linspace(0, 1, INTERVAL_COUNT + 1)
    curves = sample(grid)
    if known is None:
        shapes = _project(curves, pole := compute_mean_curve(curves))[0]
        reference = curves[np.linalg.norm(shapes - _normalise(pole), axis=1).argmin()]
    else:
        positions = list_sample_positions(known.shape[1], closed)
        period = 1 if closed else None
        reference = np.interp(grid, positions, compute_mean_curve(known), period=period)
    fractions = match_elastically(curves, reference, closed)
    lengths = gaussian_filter1d(np.diff(fractions), INTERVAL_COUNT / (2 * basis_size))
    if known is None:  # respace the points so that the geometric mean of the stretches is 1
        parameters = np.append(0, np.exp(np.log(lengths).mean(axis=0)).cumsum())
        smoothed = fractions[:, :1] + np.pad(lengths.cumsum(axis=1), [(0, 0), (1, 0)])
        fractions = np.array([np.interp(grid * parameters[-1], parameters, x) for x in smoothed])
        lengths = np.diff(fractions)
    log_stretches = np.log(lengths) - np.log(lengths).mean(axis=1, keepdims=True)
    saturations = np.clip(log_stretches / _MAX_LOG_STRETCH, -_MAX_SATURATION, _MAX_SATURATION)
    basis = _build_basis(basis_size, INTERVAL_COUNT)
    coefficients = _MAX_LOG_STRETCH * np.arctanh(saturations) @ np.linalg.pinv(basis)
    coefficients[:, 0] = closed * (fractions - grid)[:, :-1].mean(axis=1)
    return coefficients


@cache
def _build_basis(basis_size: int, interval_count: int) -> np.ndarray:
    """Return the logarithms of the stretches, which are the derivatives of sine displacements."""
    frequencies = np.pi * np.arange(basis_size)[:, None]
    return frequencies * np.cos(frequencies * (np.arange(interval_count) + 0.5) / interval_count)


def _optimise_warps(
    table: np.ndarray,
    initial: np.ndarray,
    point_count: int,
    closed: bool,
    resolution: float,
    known: np.ndarray | None,
) -> tuple[float, np.ndarray]:
    """Return the local minimum of the cost near the coefficients `initial`, and its location."""
    from scipy.optimize import minimize

    splines = _Splines(table, closed)
    if known is None:
        pole = compute_mean_curve(
            splines.evaluate(_Warp(initial, point_count, closed).positions)[0]
        )
        compute_model_cost: _ModelCost = _compute_cohort_cost
    else:
        pole = compute_mean_curve(known)
        compute_model_cost = _create_fixed_cost(_project(known, pole)[0].view(float) / resolution)

    def constrain(values: np.ndarray) -> np.ndarray:
        values = values.reshape(initial.shape)
        return values - values.mean(axis=0) if known is None else values

    def compute_cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        warp = _Warp(initial + resolution * constrain(parameters), point_count, closed)
        points, tangents = splines.evaluate(warp.positions)
        shapes, factors = _project(points, pole)
        model_cost, by_shape = compute_model_cost(shapes.view(float) / resolution)
        # The pullback through `_project`, which is holomorphic.
        by_shape = by_shape.view(complex).conj() / resolution
        radial = (by_shape * shapes).sum(axis=1, keepdims=True) * _normalise(pole).conj()
        by_point = (by_shape - by_shape.mean(axis=1, keepdims=True) - radial) / factors
        stretch_cost, gradients = warp.compute_cost((by_point * tangents).real)
        return model_cost + stretch_cost, resolution * constrain(gradients).ravel()

    options = {"maxiter": _MAX_STEP_COUNT, "ftol": _TOLERANCE}
    start = np.zeros(initial.size)
    result = minimize(compute_cost, start, jac=True, method="L-BFGS-B", options=options)
    solution = Solution(result.x, result.success, result.nit, abs(result.jac).max())
    remedy = "Check that the outlines are of one structure."
    step = solution.value_or_raise("The description length", remedy)
    return result.fun, initial + resolution * constrain(step)


def _normalise(curve: np.ndarray) -> np.ndarray:
    return curve / np.linalg.norm(curve)


def _project(curves: np.ndarray, pole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Kendall's gnomonic coordinates at `pole`, and the similarities that they remove."""
    centred = curves - curves.mean(axis=1, keepdims=True)
    factors = centred @ _normalise(pole).conj()[:, None]
    return centred / factors, factors


def _compute_cohort_cost(shapes: np.ndarray) -> tuple[float, np.ndarray]:
    """Return N log det(I + Σ) of (N, D) `shapes`, and its gradient."""
    from scipy.linalg import cho_factor, cho_solve

    centred = shapes - shapes.mean(axis=0)
    is_wide = len(centred) < centred.shape[1]
    rows = centred if is_wide else centred.T  # both Gram matrices have this determinant
    factor = cho_factor(np.eye(len(rows)) + rows @ rows.T / len(shapes))
    gradients = 2 * cho_solve(factor, rows)
    cost = 2 * len(shapes) * np.log(factor[0].diagonal()).sum()
    return cost, np.ascontiguousarray(gradients if is_wide else gradients.T)


def _create_fixed_cost(known: np.ndarray) -> _ModelCost:
    """Return the first-order cost of adding a shape to `known`: a squared Mahalanobis distance."""
    mean = known.mean(axis=0)
    _, deviations, modes = np.linalg.svd((known - mean) / len(known) ** 0.5, full_matrices=False)
    shrinkages = deviations**2 / (1 + deviations**2)

    def compute_cost(shapes: np.ndarray) -> tuple[float, np.ndarray]:
        offsets = shapes - mean
        whitened = offsets - (offsets @ modes.T * shrinkages) @ modes
        return float(np.vdot(offsets, whitened)), 2 * whitened

    return compute_cost
