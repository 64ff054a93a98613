"""The energy whose minimiser is the shape of given fundamental coordinates.

    E(x) = ½ Σⱼ min over rotations Fⱼ of Σᵢ wᵢ |Gᵢ(x) - Fⱼ Cⱼᵢ Uᵢ|²

Here i runs over the neighbours of triangle j, Gᵢ is the 3x2 deformation gradient, and wᵢ is the
area of triangle i over its number of neighbours. Up to a constant, that is

    E(x) = ½ x·Lx - Σⱼ max over rotations Fⱼ of Fⱼ·Mⱼ(x)

for the Laplacian L and the moments Mⱼ = Σₖ xₖ bⱼₖᵀ. Here k runs over the six vertices of the
triangle and its neighbours, and only the lever arms b depend on the point.
"""

import typing
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from geomjax._core.dtypes import cast
from geomjax._core.fusion import concatenate, materialise, unstack
from geomjax._core.implicit import implicit_root
from geomjax._core.module import Module
from geomjax._core.varying_axes import unify_varying_axes
from geomjax.batching import get_item
from geomjax.linalg import spd
from geomjax.linalg.algebra import Mat3, Mat32, Sym2, Vec3
from geomjax.linalg.polar import compute_nearest_rotation, linearise_nearest_rotation
from geomjax.linalg.rotations import Rotation
from geomjax.mesh.operators.dual_graph import DualGraph
from geomjax.mesh.operators.poisson import Poisson
from geomjax.mesh.operators.triangles import Triangles
from geomjax.solvers import Solution, cg
from geomjax.solvers.conjugate_gradients import Operator
from geomjax.solvers.nonlinear_cg import minimise
from geomjax.spaces.fcm_frames import gather_transitions
from geomjax.sparse.segment_sum import take

_STRAIN_TOLERANCE = {"float32": 2e-6, "float64": 1e-10}  # root mean square residual strain
_POISSON_TOLERANCE = 80  # in eps, so that an encoded shape is recovered to rounding error
_DERIVATIVE_TOLERANCE = {"float32": 1e-3, "float64": 1e-8}  # relative error of a derivative
_MAX_STEPS = 10_000  # per shape, and per derivative

type _Linearisation = tuple[ReconstructionEnergy, Array, Mat3, Mat3]  # with x, moments and frames


class Start(NamedTuple):
    """The initial shape: the one that best fits `frames`, or else `vertices`."""

    frames: Rotation
    vertices: Array  # (3, V), of the reference's size
    uses_frames: Array


def reconstruct_vertices(
    poisson: Poisson, dual: DualGraph, transitions: Rotation, log_stretches: Sym2, start: Start
) -> Solution[Array]:
    """Return the (3, V) minimiser nearest to `start`, with each component in an arbitrary pose.

    The residual is the root mean square strain that corresponds to the remaining gradient.
    """
    s, area = log_stretches, poisson.cells.measure
    size, log_scale = lax.stop_gradient(
        (jnp.sqrt(area.sum()), 0.5 * jnp.average(s.xx + s.yy, weights=area))
    )
    problem = _Problem(poisson, dual, transitions, log_stretches, size, log_scale)
    constant, start = lax.stop_gradient((problem, start._replace(vertices=start.vertices / size)))
    solution = constant.build_energy().minimise(start)
    x = solution.value
    offset = implicit_root(
        _compute_gradient,
        _solve_hessian,
        jnp.zeros_like(x),
        (problem, x),
        has_aux=True,
        recompute=True,
    )
    return solution.with_value(size * jnp.exp(log_scale) * (x + offset))


class _Problem(NamedTuple):
    poisson: Poisson
    dual: DualGraph
    transitions: Rotation
    log_stretches: Sym2
    size: Array  # the square root of the reference's area
    log_scale: Array  # of the typical stretch

    def build_energy(self) -> ReconstructionEnergy:
        """With unit area and a typical stretch of 1, E is a mean squared strain in any unit."""
        triangles = typing.cast(Triangles, self.poisson.cells).scale_by(1 / self.size)
        poisson, s = eqx.tree_at(lambda p: p.cells, self.poisson, triangles), self.log_stretches
        relative = Sym2(s.xx - self.log_scale, s.yy - self.log_scale, s.xy)
        return ReconstructionEnergy(poisson, self.dual, self.transitions, relative)


class _Terms(NamedTuple):
    """The linear functions of a shape on which E depends."""

    vertices: Array
    gradients: Mat32  # times √area
    moments: Mat3


class ReconstructionEnergy(Module):
    """E for one point, with its exact gradient and Hessian."""

    poisson: Poisson
    dual: DualGraph
    levers: Vec3  # (6, F): b, in the triangle's frame
    basis: tuple[Array, Array]  # (6, F): √area times basis gradient; zero at the opposite vertices

    def __init__(
        self, poisson: Poisson, dual: DualGraph, transitions: Rotation, log_stretches: Sym2
    ):
        self.poisson, self.dual = poisson, dual
        triangles = typing.cast(Triangles, poisson.cells)
        basis = triangles.basis_gradient_x, triangles.basis_gradient_y
        self.basis = jax.tree.map(
            lambda b: jnp.pad(b * jnp.sqrt(triangles.measure), [(0, 3), (0, 0)]), basis
        )

        # The columns of w C U, which is the weighted gradient of the neighbour across each side.
        stretches = jax.vmap(spd.exp2)(log_stretches) * (triangles.measure / dual.neighbour_count)
        stretches = take(stretches, dual.neighbour) * (dual.direction != 0)
        rotations = gather_transitions(transitions, dual.edge, dual.direction)
        rotations, stretches = materialise((rotations, stretches))
        predicted = rotations.to_matrix().get_plane_columns() @ stretches
        following, preceding = (
            predicted.apply(*materialise(take(basis, corner))) for corner in dual.shared_corners
        )

        def stack_by_vertex(following: Array, preceding: Array) -> Array:
            # Corner k follows side k - 1 and precedes side k - 2. A neighbour's levers sum to zero.
            own = jnp.roll(following, 1, axis=0) + jnp.roll(preceding, 2, axis=0)
            return concatenate([own, -following - preceding])

        self.levers = jax.tree.map(stack_by_vertex, *materialise((following, preceding)))

    def compute_gradient(self, x: Array) -> tuple[Array, tuple[Mat3, Mat3]]:
        """Return ∂E/∂x, plus x where the Laplacian pins it; and the moments and frames at x."""
        terms = self._compute_terms(x)
        frames = compute_nearest_rotation(terms.moments)
        return self._compute_forces(terms, frames), (terms.moments, frames)

    def build_hessian(self, moments: Mat3, frames: Mat3) -> Operator:
        """Return the derivative of the gradient, at a shape with these `moments` and `frames`."""
        differentiate_frames = linearise_nearest_rotation(moments, frames)

        def apply(u: Array) -> Array:
            terms = self._compute_terms(u)
            return self._compute_forces(terms, differentiate_frames(terms.moments))

        return apply

    def minimise(self, start: Start) -> Solution[Array]:
        """Minimise with fixed frames, which is a Poisson problem, and then with optimal frames.

        Both stages run in one loop, so that the iteration is compiled once.
        """
        precondition = _build_preconditioner(self)
        frames, zero = start.frames.to_matrix(), jnp.zeros_like(start.vertices)
        tolerance = _STRAIN_TOLERANCE[zero.dtype.name]
        # An infinite tolerance skips the first stage.
        eps = jnp.finfo(zero.dtype).eps
        first_tolerance = jnp.where(start.uses_frames, _POISSON_TOLERANCE * eps, jnp.inf)

        def advance(is_free: Array, terms: _Terms, step: Array) -> tuple[_Terms, Array]:
            # Add up the terms of the steps: rounding whole vertices would exceed the tolerance.
            change = self._compute_terms(step)
            change = change._replace(moments=change.moments * is_free)
            terms = materialise(jax.tree.map(jnp.add, terms, change))
            return terms, self._compute_forces(terms, compute_nearest_rotation(terms.moments))

        def run_stage(x: Array, is_free: Array) -> tuple[Array, Solution[None]]:
            # Moments that stay equal to the frames have those as their nearest rotations.
            no_gradients = jax.tree.map(jnp.zeros_like, frames.get_plane_columns())
            terms = _Terms(zero, no_gradients, frames * ~is_free)
            limit = jnp.where(is_free, tolerance, first_tolerance)
            solution = minimise(
                partial(advance, is_free), precondition, terms, x, limit, _MAX_STEPS
            )
            return solution.value, solution.with_value(None)

        x = unify_varying_axes(jnp.where(start.uses_frames, 0, start.vertices), self, start)
        x, reports = lax.scan(run_stage, x, jnp.array([False, True]))
        return jax.tree.map(lambda field: field[-1], reports).with_value(x)

    def _compute_terms(self, x: Array) -> _Terms:
        origin, *others = unstack(materialise(take(Vec3.from_array(x), self.dual.stencil)))
        edges, levers = (
            [vertex - origin for vertex in others],
            [get_item(self.levers, k) for k in range(1, 6)],
        )
        moments = [Mat3(e * b.x, e * b.y, e * b.z) for e, b in zip(edges, levers, strict=True)]
        basis = [get_item(self.basis, k) for k in (1, 2)]
        first, second = (Mat32(e * u, e * v) for e, (u, v) in zip(edges[:2], basis, strict=True))
        return _Terms(x, first + second, sum(moments[1:], moments[0]))

    def _compute_forces(self, terms: _Terms, frames: Mat3) -> Array:
        """Return L x - Σ F b."""
        gradients, frames = materialise((terms.gradients, frames))
        forces = gradients.apply(*self.basis) - frames.apply(self.levers)
        pin_forces = jnp.where(self.poisson.laplacian.pinned, terms.vertices, 0)
        return self.dual.stencils.sum_vectors(forces) + pin_forces


def _build_preconditioner(energy: ReconstructionEnergy) -> Operator:
    """Return L⁻¹ in float32, which is faster and only approximates the inverse Hessian anyway."""
    laplacian = cast(energy.poisson.laplacian, jnp.float32)
    return lambda field: laplacian.precondition(field.astype(jnp.float32)).astype(field.dtype)


def _build_pose_penalty(energy: ReconstructionEnergy, x: Array) -> Callable[[Array], Array]:
    """Return the gradient of a penalty on each component's rotation away from x.

    The penalty affects only the pose. Without it the Hessian would be singular.
    """
    levers = Vec3.from_array(lax.stop_gradient(energy.poisson.laplacian).apply(x))
    sum_over_components = energy.poisson.sum_over_components
    size = sum_over_components(levers.dot(Vec3.from_array(x)))
    normalised_levers = levers / jnp.where(size > 0, size, 1)

    def apply(u: Array) -> Array:
        torques = jax.tree.map(sum_over_components, levers.cross(Vec3.from_array(u)))
        return torques.cross(normalised_levers).to_array()

    return apply


def _compute_gradient(u: Array, args: tuple[_Problem, Array]) -> tuple[Array, _Linearisation]:
    energy, x = args[0].build_energy(), args[1]
    gradient, (moments, frames) = energy.compute_gradient(x + u)
    return gradient + _build_pose_penalty(energy, x)(u), (energy, x, moments, frames)


def _solve_hessian(u: Array, linearisation: _Linearisation, rhs: Array) -> Array:
    energy, x, moments, frames = linearisation
    hessian, penalty = energy.build_hessian(moments, frames), _build_pose_penalty(energy, x)
    return cg(
        lambda v: hessian(v) + penalty(v),
        rhs,
        _build_preconditioner(energy),
        tolerance=_DERIVATIVE_TOLERANCE[u.dtype.name],
        max_steps=_MAX_STEPS,
        settle=True,
    ).value
