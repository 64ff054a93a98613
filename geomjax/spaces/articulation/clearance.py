"""The smallest rigid motions of the bodies that restore the margins between them.

The unknowns ξ are a rotation about its centroid and a translation for each body, scaled to the
displacements that they cause. They minimise ½ |ξ|² + ½ k Σ max(0, margin - gap)².
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from geomjax._core.dtypes import matmul
from geomjax._core.fusion import cond_if_any
from geomjax._core.implicit import implicit_root
from geomjax.linalg.algebra import select
from geomjax.linalg.procrustes import compute_centroid
from geomjax.solvers import Solution, dense
from geomjax.solvers.iterate import iterate
from geomjax.spaces.articulation.bodies import (
    compute_body_centroids,
    compute_body_radii,
)
from geomjax.spaces.articulation.gaps import (
    FEATURE_COUNT,
    ClosestFeatures,
    ContactPairs,
    Contacts,
    find_closest_features,
    locate_sources,
    measure_gaps,
)

TOUCH_TOLERANCE = 1e-3  # depth, in units of `length`, up to which surfaces only touch

_STIFFNESS = 500.0  # k: a single point misses its margin by about 1/k of the displacement
_MAX_STEP = 0.2  # norm of a step, within which the linearised gaps are trusted
_MAX_SEARCHES = 60
_ENERGY_ROUNDING = 1000  # relative error of the energy, in machine epsilons
_NEWTON_STEPS, _LINE_SEARCH_HALVINGS = 12, 12  # for each linearisation
_FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE = 1e-5, 1e-10  # norm of the last step


class _Problem(NamedTuple):
    """Lengths are in units of `length`. `rotation_scales` converts unknowns to (C,) angles."""

    contacts: Contacts
    coordinates: Array
    centroids: Array
    rotation_scales: Array

    def build_motions(self, unknowns: Array, bodies: Array | slice) -> tuple[Array, Array]:
        """Return (B, 3, 3) rotations and (B, 3, 1) translations. Cayley's map compiles quickly."""
        halves = unknowns[:, :3] * self.rotation_scales[bodies, None] / 2
        identity, centroids = jnp.eye(3, dtype=halves.dtype), self.centroids[bodies][..., None]
        skews = jnp.cross(identity, halves[:, None])
        factors = 2 / (1 + jnp.sum(halves * halves, axis=1))
        changes = factors[:, None, None] * (skews + matmul(skews, skews))
        return identity + changes, unknowns[:, 3:, None] - matmul(changes, centroids)

    def move_sources(self, pair: ContactPairs, unknowns: Array) -> Array:
        """Return the source points in the target's frame, for the pair's (2, 6) `unknowns`."""
        rotations, translations = self.build_motions(unknowns, pair.bodies)
        moved = matmul(rotations[0], locate_sources(pair, self.coordinates))
        return matmul(rotations[1].T, moved + translations[0] - translations[1])

    def compute_deficits(
        self, pair: ContactPairs, features: ClosestFeatures, unknowns: Array
    ) -> Array:
        points = self.move_sources(pair, unknowns)
        return jnp.ravel(pair.margins - measure_gaps(features, self.coordinates, points))


class _Iterate(NamedTuple):
    unknowns: Array
    energy: Array
    depth: Array
    features: ClosestFeatures
    step: Array


def separate_bodies(
    contacts: Contacts, coordinates: Array, masks: Array, length: Array, can_rotate: Array | bool
) -> Solution[Array]:
    """Move the bodies of (3, V) `coordinates` apart, where a gap is below its margin.

    The residual is the remaining depth of interpenetration over `length`. The solution has not
    converged if no nearby rigid motion removes that.
    """
    scaled = (coordinates - compute_centroid(coordinates)) / length
    rotation_scales = can_rotate / compute_body_radii(scaled, masks)
    problem = _Problem(contacts, scaled, compute_body_centroids(scaled, masks), rotation_scales)
    solution = _minimise_energy(lax.stop_gradient(problem))
    best = solution.value
    unknowns = implicit_root(
        jax.grad(_compute_energy), _solve_hessian, best.unknowns, (problem, best.features)
    )
    rotations, translations = problem.build_motions(unknowns, slice(None))
    # Adding displacements returns a shape without contact unchanged.
    displacements = matmul(rotations - jnp.eye(3, dtype=scaled.dtype), scaled) + translations
    separated = coordinates + length * jnp.sum(displacements * masks[:, None], axis=0)
    return Solution(separated, best.depth <= TOUCH_TOLERANCE, solution.steps, best.depth)


def _minimise_energy(problem: _Problem) -> Solution[_Iterate]:
    """Search and linearise at each trial point. A trial that raises the energy halves the step."""
    pairs, zero = problem.contacts.pairs, jnp.tile(jnp.zeros_like(problem.centroids), 2)

    def search_pair(item: tuple[ContactPairs, Array]) -> tuple[ClosestFeatures, Array]:
        pair, unknowns = item
        points = problem.move_sources(pair, unknowns)
        features = find_closest_features(problem.contacts, pair, problem.coordinates, points)
        return features, problem.compute_deficits(pair, features, unknowns)

    def compute_step(state: tuple[Array, ClosestFeatures, Array]) -> Array:
        unknowns, features, deficits = state
        differentiate = jax.vmap(jax.jacfwd(problem.compute_deficits, 2))
        jacobians = differentiate(pairs, features, unknowns[pairs.bodies])
        return _solve_linearised(
            pairs.bodies, unknowns, deficits, jacobians.reshape(*deficits.shape, -1).mT
        )

    def try_step(best: _Iterate) -> tuple[_Iterate, Array]:
        unknowns = best.unknowns + best.step
        features, deficits = lax.map(search_pair, (pairs, unknowns[pairs.bodies]))
        energy = _sum_energy(unknowns, deficits)
        is_worse = energy > best.energy * (1 + _ENERGY_ROUNDING * jnp.finfo(energy.dtype).eps)
        state = unknowns, features, deficits
        step = cond_if_any((energy > 0) & ~is_worse, compute_step, state, 0 * unknowns)
        depth = jnp.maximum((deficits - pairs.margins[:, None]).max(), 0)
        trial = _Iterate(unknowns, energy, depth, features, step)
        best = select(is_worse, best._replace(step=best.step / 2), trial)
        return best, jnp.linalg.norm(best.step)

    infinity = jnp.asarray(jnp.inf, zero.dtype)
    signs = jnp.zeros((len(pairs.bodies), FEATURE_COUNT, pairs.fractions.shape[1]), zero.dtype)
    features = ClosestFeatures(jnp.stack([signs.astype(jnp.int32)] * 3, 1), signs > 0, signs)
    tolerance = _FLOAT64_TOLERANCE if zero.dtype == jnp.float64 else _FLOAT32_TOLERANCE
    start = _Iterate(zero, infinity, infinity, features, zero)
    return iterate(try_step, start, infinity, tolerance, _MAX_SEARCHES)


def _solve_linearised(bodies: Array, unknowns: Array, deficits: Array, jacobians: Array) -> Array:
    """Minimise the energy of the (D, P) `deficits` with (D, 12, P) `jacobians`, by Newton steps."""
    dtype, size = unknowns.dtype, unknowns.size
    columns = (6 * bodies[..., None] + jnp.arange(6)).reshape(len(bodies), -1)
    selection = jax.nn.one_hot(columns, size, dtype=dtype)
    step_sizes = jnp.append(0.5 ** jnp.arange(_LINE_SEARCH_HALVINGS, dtype=dtype), 0)

    def apply_jacobians(step: Array) -> Array:
        return jnp.sum(step[columns][..., None] * jacobians, axis=1)

    def take_newton_step(step: Array) -> tuple[Array, Array]:
        x, values = unknowns.ravel() + step, deficits + apply_jacobians(step)
        active = jacobians * (_STIFFNESS * (values > 0)).astype(dtype)[:, None]
        flat = selection.reshape(-1, size).T
        gradient = x + matmul(flat, jnp.sum(active * values[:, None], axis=2).ravel())
        blocks = matmul(matmul(active, jacobians.mT), selection).reshape(-1, size)
        direction = -dense.solve(jnp.eye(size, dtype=dtype) + matmul(flat, blocks), gradient)
        change = apply_jacobians(direction)
        energies = jax.vmap(lambda t: _sum_energy(x + t * direction, values + t * change))
        update = step_sizes[jnp.argmin(energies(step_sizes))] * direction
        return step + update, jnp.linalg.norm(update)

    start, tolerance = jnp.asarray(jnp.inf, dtype), jnp.finfo(dtype).eps
    step = iterate(take_newton_step, jnp.zeros(size, dtype), start, tolerance, _NEWTON_STEPS).value
    step *= _MAX_STEP / jnp.maximum(jnp.linalg.norm(step), _MAX_STEP)
    return step.reshape(unknowns.shape)


def _sum_energy(unknowns: Array, deficits: Array) -> Array:
    violations = jnp.where(deficits > 0, deficits, 0)
    return (jnp.sum(unknowns * unknowns) + _STIFFNESS * jnp.sum(violations * violations)) / 2


def _compute_energy(unknowns: Array, fixed: tuple[_Problem, ClosestFeatures]) -> Array:
    problem, features = fixed
    pairs = problem.contacts.pairs
    deficits = jax.vmap(problem.compute_deficits)(pairs, features, unknowns[pairs.bodies])
    return _sum_energy(unknowns, deficits)


def _solve_hessian(unknowns: Array, fixed: tuple[_Problem, ClosestFeatures], rhs: Array) -> Array:
    hessian = jax.hessian(_compute_energy)(unknowns, fixed).reshape(unknowns.size, -1)
    return dense.solve(hessian, rhs.ravel()).reshape(rhs.shape)
