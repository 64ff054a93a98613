"""The maximum a posteriori shape and pose of a model, given a loss on its vertices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from geomjax._core.compat import eval_jaxpr
from geomjax._core.dtypes import cast, matmul
from geomjax._core.fusion import is_cpu_backend
from geomjax._core.implicit import implicit_root
from geomjax._core.module import Module
from geomjax._core.nan_masking import mask_failed_gradients
from geomjax._core.validation import is_traced, validate_positive
from geomjax.batching import map_in_threads
from geomjax.batching.modes import enter_mode
from geomjax.errors import InputError
from geomjax.models.fitting.plausibility import FitFailure, describe_failure
from geomjax.models.fitting.poses import (
    PoseLike,
    PoseParametrisation,
    compute_rms_length,
    count_pose_parameters,
    validate_pose,
)
from geomjax.models.shape_model import ShapeModel
from geomjax.registration.transforms import SimilarityTransform
from geomjax.solvers import Solution, cg, dense, lbfgs
from geomjax.solvers.iterate import iterate
from geomjax.spaces import ShapeSpace
from geomjax.spaces.gradient_based import GradientSpace
from geomjax.stats import TangentPCA

_RESTART_INTERVAL = 40  # L-BFGS steps after which the preconditioner is recomputed
# On the root mean square displacement of the vertices, in radii.
_FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE = 2e-5, 1e-9


class ShapeFit(Module):
    """A shape in a pose: `vertices = scale * model.shape(scores) @ rotation.T + translation`.

    Attributes:
        scores: (K,) mode scores.
        rotation: The (d, d) rotation matrix.
        translation: The (d,) translation.
        vertices: The (V, d) fitted vertices.
        loss: The loss at `vertices`, without the prior term.
        scale: The scale factor, which is 1 unless the space removes size.
        failure: 0, or the code of `cause`.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> fit = gj.fit_landmarks(model, np.arange(0, 150, 10), cohort.vertices[1, ::10]).value
        >>> fit.rotation.shape, float(fit.scale)
        ((3, 3), 1.0)
    """

    scores: Float[Array, " K"]
    rotation: Float[Array, "d d"]
    translation: Float[Array, " d"]
    vertices: Float[Array, "V d"]
    loss: Float[Array, ""]
    scale: Float[Array, ""]
    failure: Int[Array, ""] | int = 0

    @property
    def cause(self) -> str:
        """Why the fit, or the first one of a batch, failed. It is "" if none did."""
        return describe_failure(self.failure)


class _Problem(NamedTuple):
    """The unknowns are the scores in standard deviations, followed by the pose parameters."""

    model: ShapeModel  # centred at the origin
    loss: Partial
    prior: Array
    pose: PoseParametrisation

    @property
    def mode_count(self) -> int:
        return len(self.model.variances)

    def compute_scores(self, unknowns: Array) -> Array:
        return unknowns[: self.mode_count] * self.model.pca.deviations

    def build_transform(self, unknowns: Array) -> SimilarityTransform:
        return self.pose.build_transform(unknowns[self.mode_count :])

    def compute_vertices(self, unknowns: Array) -> Array:
        shape = self.model.shape(self.compute_scores(unknowns))
        return self.build_transform(unknowns).apply(shape)

    def compute_objective(self, unknowns: Array) -> Array:
        prior = 0.5 * self.prior * jnp.sum(unknowns[: self.mode_count] ** 2)
        return self.loss(self.compute_vertices(unknowns)) + prior


def fit_shape(
    model: ShapeModel,
    loss: Callable[[Float[Array, "V d"]], Float[Array, ""]],
    *,
    prior: ArrayLike = 1.0,
    pose: PoseLike | None = None,
    max_steps: int = 500,
) -> Solution[ShapeFit]:
    """Minimise loss(vertices) + ½ prior Σ scoreₖ²/varianceₖ over the scores and a pose.

    The pose is rigid, with a scale if the space removes size. The search is local. The result is
    differentiable in the model, the prior and the values that `loss` closes over.

    Args:
        model: The shape model, in a space whose shapes are vertices.
        loss: A differentiable scalar function of (V, d) vertices, ideally a negative
            log-likelihood. It is recompiled at each call, unless it is a
            `jax.tree_util.Partial(function, data)`.
        prior: The positive weight of the model's normal distribution.
        pose: The initial (d, d) rotation and (d,) translation of the mean shape, optionally
            followed by a scale. By default, the identity.
        max_steps: The maximum number of evaluations of the loss.

    Returns:
        A `Solution` whose value is a `ShapeFit`. Its residual is the root mean square displacement
        of the vertices in the last steps, relative to the shape's radius.

    Raises:
        InputError: If `model` has no vertices, `loss` does not return a scalar, `prior` is not
            positive, or `pose` is invalid.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> target = model.mean_shape + 5
        >>> fit = gj.fit_shape(model, lambda x: jnp.sum((x - target) ** 2)).value
        >>> np.allclose(fit.vertices, target, atol=0.1)
        True
    """
    validate_model(model)
    mean, dtype = model.mean_shape, model.mean_shape.dtype
    if getattr(jax.eval_shape(lambda x: loss(x), mean), "shape", None) != ():
        raise InputError("loss must return one number.")
    if not isinstance(loss, Partial):
        # A new lambda bypasses the trace cache: the values that `loss` reads may have changed.
        traced = jax.make_jaxpr(lambda x, f=loss: f(x))(mean)
        loss = Partial(partial(_evaluate_jaxpr, traced.jaxpr), traced.consts)
    initial_pose = cast(validate_pose(pose, mean.shape[1]), dtype)
    prior = cast(validate_positive("prior", prior), dtype)
    operands = model, loss, prior, lax.stop_gradient(initial_pose), max_steps
    return (mask_failed_gradients(_fit_shape) if is_traced(operands) else _fit_shape)(*operands)


def validate_model(model: ShapeModel) -> ShapeSpace:
    """Return the space of `model`. Raise unless it is a `ShapeModel` whose shapes are vertices."""
    if not isinstance(model, ShapeModel):
        raise InputError(f"model must be a ShapeModel, got {type(model).__name__}.")
    return model.shape_space


def fit_with_probes(
    model: ShapeModel,
    probes: Array,
    loss: Partial,
    prior: Array,
    pose: SimilarityTransform,
    max_steps: int,
    start: Array | None = None,
) -> Solution[ShapeFit]:
    """Run `fit_shape`, given `decode_probe_shapes` of the centred model for all its modes.

    `start` has the initial standard scores of the leading modes.
    """
    problem = _Problem(centre_model(model), loss, prior, _parametrise_pose(pose, model.mean_shape))
    solution = _minimise_objective(problem, *lax.stop_gradient((probes, start)), max_steps)
    scores = _compute_scores(problem, solution.value)
    # Outside a program, this reuses the compiled decoder.
    shape = problem.model.shape(scores)
    return solution.with_value(_build_fit(problem, solution, shape, model.mean_shape))


def centre_model(model: ShapeModel) -> ShapeModel:
    """Return the model that decodes shapes around the origin, where rounding is smallest."""
    return eqx.tree_at(lambda m: m.shape_space.origin, model, replace_fn=jnp.zeros_like)


def decode_probe_shapes(model: ShapeModel, n_modes: int) -> Array:
    """Return the mean shape, then the shapes one standard deviation along the leading modes."""
    return decode_shapes(model, _list_probe_scores(model.pca, n_modes))


def decode_shapes(model: ShapeModel, scores: Any) -> Array:
    """`model.shape` for (N, K) `scores`, without a compilation for each N where that is slow."""
    if is_traced(model) or not (is_cpu_backend() and isinstance(model.space, GradientSpace)):
        return model.shape(scores)
    # Such a decoder takes seconds to compile, so use its one-shape program, as the result does.
    with enter_mode(model):
        shapes = map_in_threads(lambda row: np.asarray(model.shape(row)), np.asarray(scores))
        return jax.device_put(np.stack([*shapes]))


def _evaluate_jaxpr(jaxpr: Any, constants: list[Array], vertices: Array) -> Array:
    return eval_jaxpr(jaxpr, constants, vertices)[0]


# Each of these is one program, where eager operations would compile dozens.
_compute_scores = jax.jit(_Problem.compute_scores)


@jax.jit(static_argnums=1)
def _list_probe_scores(pca: TangentPCA, n_modes: int) -> Array:
    return jnp.pad(jnp.diag(pca.deviations[:n_modes]), [(1, 0), (0, 0)])


@jax.jit
def _parametrise_pose(pose: SimilarityTransform, mean_shape: Array) -> PoseParametrisation:
    return lax.stop_gradient(PoseParametrisation.from_pose(pose, mean_shape))


@jax.jit
def _build_fit(
    problem: _Problem, solution: Solution[Array], shape: Array, mean_shape: Array
) -> ShapeFit:
    unknowns, failure = (
        solution.value,
        jnp.where(solution.converged, 0, FitFailure.NOT_CONVERGED.value),
    )
    transform = problem.build_transform(unknowns)
    rotation, translation, scale = transform.shift_input(-mean_shape.mean(axis=0))
    scores, vertices = problem.compute_scores(unknowns), transform.apply(shape)
    return ShapeFit(scores, rotation, translation, vertices, problem.loss(vertices), scale, failure)


def _fit_shape(
    model: ShapeModel, loss: Partial, prior: Array, pose: SimilarityTransform, max_steps: int
) -> Solution[ShapeFit]:
    probes = decode_probe_shapes(centre_model(lax.stop_gradient(model)), len(model.variances))
    return fit_with_probes(model, probes, loss, prior, pose, max_steps)


@jax.jit
def _minimise_objective(
    problem: _Problem, probes: Array, scores: Array | None, max_steps: int
) -> Solution[Array]:
    """Restart L-BFGS with a new preconditioner, until a whole run makes no progress.

    Short steps alone do not show convergence: an outdated preconditioner also causes them.
    """
    detached, dtype = lax.stop_gradient(problem), probes.dtype
    tolerance = _FLOAT64_TOLERANCE if dtype == jnp.float64 else _FLOAT32_TOLERANCE
    zero = jnp.zeros(detached.mode_count + count_pose_parameters(detached.model.shape_space), dtype)

    def run_lbfgs(state: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
        start, _, steps, _ = state
        axes, displacements = _compute_whitening(detached, probes, start)

        def measure_step(y: Array) -> Array:
            step = jnp.tensordot(y, displacements, 1, precision="highest")
            return compute_rms_length(step) / detached.pose.radius

        run = lbfgs.minimise(
            lambda y: detached.compute_objective(start + matmul(axes, y)),
            zero,
            measure_step,
            tolerance,
            jnp.minimum(_RESTART_INTERVAL, max_steps - steps),
        )
        steps = steps + run.steps
        residual = jnp.maximum(run.residual, measure_step(run.value) / 10)
        state = start + matmul(axes, run.value), axes, steps, residual
        return state, jnp.where(steps < max_steps, residual, 0)

    infinity = jnp.asarray(jnp.inf, dtype)
    initial = zero if scores is None else zero.at[: len(scores)].set(scores)
    state: tuple[Array, ...] = initial, jnp.diag(zero), jnp.int32(0), infinity
    best, axes, steps, residual = iterate(run_lbfgs, state, infinity, tolerance, max_steps).value
    offset = implicit_root(_compute_gradient, _solve_hessian, zero, (problem, best, axes))
    return Solution(best + matmul(axes, offset), residual <= tolerance, steps, residual)


def _compute_whitening(problem: _Problem, probes: Array, unknowns: Array) -> tuple[Array, Array]:
    """Return axes in which the linearised model's Hessian is I, and their vertex displacements."""
    linear_model = partial(problem.pose.apply_linear_model, probes)
    jacobian = jnp.moveaxis(jax.jacfwd(linear_model)(unknowns), -1, 0)
    _, apply_loss_hessian = jax.linearize(jax.grad(problem.loss), linear_model(unknowns))
    products = jax.vmap(apply_loss_hessian)(jacobian)
    hessian = jnp.einsum("ivx,jvx->ij", jacobian, products, precision="highest")

    # The pose has no prior, but the loss may be independent of it.
    regulariser = jnp.ones_like(unknowns).at[: problem.mode_count].set(problem.prior)
    scale = lax.rsqrt(jnp.abs(jnp.diag(hessian)) + regulariser)
    values, vectors = dense.eigh(scale[:, None] * hessian * scale)
    values = jnp.abs(values) + matmul(regulariser * scale**2, vectors**2)
    axes = scale[:, None] * vectors * lax.rsqrt(values)
    return axes, jnp.tensordot(axes.T, jacobian, 1, precision="highest")


def _compute_gradient(y: Array, whitened: tuple[_Problem, Array, Array]) -> Array:
    problem, best, axes = whitened
    return jax.grad(lambda y: problem.compute_objective(best + matmul(axes, y)))(y)


def _solve_hessian(y: Array, whitened: tuple[_Problem, Array, Array], rhs: Array) -> Array:
    _, hessian = jax.linearize(lambda y: _compute_gradient(y, whitened), y)
    return cg(hessian, rhs, tolerance=1e-8 if y.dtype == jnp.float64 else 1e-3).value
