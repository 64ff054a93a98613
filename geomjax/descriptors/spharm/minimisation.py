"""Minimisation of the distortion by L-BFGS, preconditioned by a periodically factorised Hessian."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from geomjax.descriptors.spharm.distortion_energy import (
    DistortionEnergy,
    MapState,
    regularise_area_ratios,
)
from geomjax.solvers.solution import Solution, report_on_host
from geomjax.sparse.host_solve import factorise_positive_definite

type _SolveFn = Callable[[np.ndarray], np.ndarray]

_TOLERANCE = 3e-3  # on the root of the predicted decrease of the energy, whose minimum is about 1
_STEPS_PER_FACTORISATION = 10
_INITIAL_SOFTNESS = 3.0  # ε; without the barrier, the first steps can be long
_SOFTNESS_RATIO = 0.3  # factor on χ of the worst flipped triangle, per factorisation
_SOFT_TOLERANCE = 0.1  # like `_TOLERANCE`, before ε is reduced
_MIN_RATIO_PER_SOFTNESS = 0.01  # least J over ε, from which ε becomes 0
_DAMPING = 2e-6  # relative to the Hessian's diagonal; it covers the rounding errors of float32
_MAX_STEP_LENGTH = 0.5  # radians, for any vertex
_MAX_BACKTRACKS = 30
_MIN_DECREASE = 1e-4  # fraction of the predicted decrease (Armijo)
_MAX_BAND_ENTRIES = 2 * 10**7  # up to here, a banded factorisation is faster than a sparse one


def minimise_distortion(
    energy: DistortionEnergy, points: np.ndarray, max_steps: int
) -> Solution[np.ndarray]:
    """Improve (V, 3) unit vectors. A converged result has no flipped triangle."""
    state, assembler = energy.measure_map(points.T.copy()), _HessianAssembler(energy.faces)
    step_count, softness, residual = 0, _INITIAL_SOFTNESS, np.inf
    while step_count < max_steps and not residual <= _TOLERANCE:
        frames = _build_tangent_frames(state.points)
        solve = assembler.factorise(energy.compute_hessians(state, softness, frames))
        precondition = partial(_solve_in_frames, solve, frames)
        count = min(_STEPS_PER_FACTORISATION, max_steps - step_count)
        state, count, residual = _run_lbfgs(energy, state, softness, precondition, count)
        step_count += count
        if softness:
            softness = _reduce_softness(state.area_ratios.min(), softness, residual)
            residual = np.inf
    covers_once = energy.weights @ state.area_ratios < 1.5  # the degree of the map is an integer
    is_converged = residual <= _TOLERANCE and covers_once
    return report_on_host(state.points.T, is_converged, step_count, residual)


def _reduce_softness(min_ratio: float, softness: float, residual: float) -> float:
    """Return the ε at which the worst triangle has a smaller χ, or 0 once that is safe."""
    if min_ratio > _MIN_RATIO_PER_SOFTNESS * softness:
        return 0.0
    if residual > _SOFT_TOLERANCE:  # a barrier would lock the remaining folds in
        return softness
    target = _SOFTNESS_RATIO * regularise_area_ratios(np.array(min_ratio), softness)
    return float(2 * np.sqrt(target * (target - min_ratio)))


def _run_lbfgs(
    energy: DistortionEnergy, state: MapState, softness: float, precondition: _SolveFn, count: int
) -> tuple[MapState, int, float]:
    """Return the state after at most `count` steps, their number, and the last residual."""
    value, gradient = (
        energy.compute_value(state, softness),
        energy.compute_gradient(state, softness),
    )
    history: list[tuple[np.ndarray, np.ndarray]] = []
    for step in range(1, count + 1):
        direction = -_apply_inverse_hessian(history, precondition, gradient)
        direction -= np.sum(direction * state.points, axis=0) * state.points
        decrease = -np.vdot(gradient, direction)
        if not (trial := _search_line(energy, state, softness, direction, value, decrease)):
            return state, step, 0.0 if abs(decrease) < _TOLERANCE**2 else np.inf
        displacement, (state, value) = trial[0].points - state.points, trial
        residual = float(np.sqrt(decrease / 2))
        if residual <= _TOLERANCE or step == count:
            break
        previous, gradient = gradient, energy.compute_gradient(state, softness)
        if np.vdot(displacement, change := gradient - previous) > 0:
            history.append((displacement, change))
    return state, step, residual


def _search_line(
    energy: DistortionEnergy,
    state: MapState,
    softness: float,
    direction: np.ndarray,
    value: float,
    decrease: float,
) -> tuple[MapState, float] | None:
    """Return the first state along `direction` with a sufficient decrease, and its energy."""
    length = _MAX_STEP_LENGTH / max(np.abs(direction).max(), _MAX_STEP_LENGTH)
    for _ in range(_MAX_BACKTRACKS if decrease > 0 else 0):
        points = state.points + length * direction
        trial = energy.measure_map(points / np.linalg.norm(points, axis=0))
        trial_value = energy.compute_value(trial, softness)
        if trial_value <= value - _MIN_DECREASE * length * decrease:
            return trial, trial_value
        length /= 2
    return None


def _apply_inverse_hessian(
    history: list[tuple[np.ndarray, np.ndarray]], precondition: _SolveFn, vector: np.ndarray
) -> np.ndarray:
    """Apply the BFGS updates by the (step, gradient change) pairs to the preconditioner."""
    if not history:
        return precondition(vector)
    *earlier, (step, change) = history
    curvature = np.vdot(step, change)
    coefficient = np.vdot(step, vector) / curvature
    result = _apply_inverse_hessian(earlier, precondition, vector - coefficient * change)
    return result + (coefficient - np.vdot(change, result) / curvature) * step


def _build_tangent_frames(points: np.ndarray) -> np.ndarray:
    """Return (2, 3, V) orthonormal tangents at (3, V) unit vectors."""
    first = np.cross(points, np.eye(3)[:, np.abs(points).argmin(axis=0)], axis=0)
    first /= np.linalg.norm(first, axis=0)
    return np.array([first, np.cross(points, first, axis=0)])


def _solve_in_frames(solve: _SolveFn, frames: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    solution = solve(np.einsum("aiv,iv->va", frames, vectors))
    return np.einsum("aiv,va->iv", frames, solution)


class _HessianAssembler:
    """Sums and factorises the Hessians of (3, F) `faces`, in an order of small bandwidth."""

    def __init__(self, faces: np.ndarray):
        from scipy.sparse.csgraph import reverse_cuthill_mckee  # slow to import

        edges = faces.ravel(), np.roll(faces, 1, axis=0).ravel()
        graph = sparse.csr_array((np.ones(faces.size), edges))
        self._order = reverse_cuthill_mckee(graph, symmetric_mode=True)
        self._ranks, self._size = np.argsort(self._order), 2 * len(self._order)
        self._unknowns = (2 * self._ranks[faces][:, None] + [[0], [1]]).reshape(6, -1)
        self._band_width = int(np.ptp(self._unknowns, axis=0).max()) + 1
        self._upper = np.triu_indices(6)
        first, second = (self._unknowns[indices].ravel() for indices in self._upper)
        self._rows, self._columns = np.maximum(first, second), np.minimum(first, second)

    def factorise(self, hessians: np.ndarray) -> _SolveFn:
        """Return the function that solves for (V, 2) right-hand sides."""
        is_banded = self._band_width * self._size <= _MAX_BAND_ENTRIES
        factorise = self._factorise_banded if is_banded else self._factorise_sparse
        solve = factorise(hessians[self._upper].ravel())
        return lambda rhs: solve(rhs[self._order].ravel()).reshape(-1, 2)[self._ranks]

    def _factorise_banded(self, entries: np.ndarray) -> _SolveFn:
        from scipy.linalg import cho_solve_banded, cholesky_banded

        indices = self._columns * (self._band_width - 1) + self._rows
        band = np.bincount(indices, entries, self._size * self._band_width)
        band = band.astype(np.float32).reshape(self._size, -1).T  # solves are memory-bound
        band[0] *= 1 + _DAMPING
        try:
            factor = cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False)
        except np.linalg.LinAlgError:  # float32 is insufficient
            return self._factorise_sparse(entries)
        return lambda rhs: cho_solve_banded((factor, True), np.float32(rhs), check_finite=False)

    def _factorise_sparse(self, entries: np.ndarray) -> _SolveFn:
        lower = sparse.csc_array((entries, (self._rows, self._columns)))
        diagonal = sparse.diags_array((_DAMPING - 1) * lower.diagonal())
        return factorise_positive_definite(lower + lower.T + diagonal)
