"""The posterior distribution of a partially observed shape."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float
from numpy.typing import ArrayLike

from geomjax._core.dtypes import cast, matmul, safe_sqrt
from geomjax._core.module import Module
from geomjax._core.validation import is_traced, validate_positive
from geomjax.batching import map_items
from geomjax.batching.modes import as_array, get_array_module
from geomjax.errors import InputError
from geomjax.mesh import Cohort, Mesh, join_structures, split_structures
from geomjax.mesh.correspondence import order_landmarks, order_values
from geomjax.mesh.mesh import as_coordinates
from geomjax.mesh.operators.harmonic import estimate_correlation_size, extend_harmonically
from geomjax.mesh.structures import normalise_structure_name, reorder_structures
from geomjax.mesh.values import mask_values
from geomjax.models.fitting.observations import clamp_noise
from geomjax.models.fitting.optimisation import (
    centre_model,
    decode_probe_shapes,
    fit_with_probes,
    validate_model,
)
from geomjax.models.fitting.poses import PoseParametrisation, count_pose_parameters
from geomjax.models.input_checks import check_inputs
from geomjax.models.shape_model import ShapeModel
from geomjax.registration.transforms import fit_similarity
from geomjax.solvers import Solution, dense
from geomjax.spaces import FeatureSpace, Shapes, ShapeSpace
from geomjax.spaces.features import get_features

_PRIOR_NOISE_RATIO = 0.3  # prior noise level, relative to the model's deviation per coordinate
_PRIOR_SAMPLE_SIZE = 4  # the weight of that prior, in observed coordinates
_NOISE_ITERATIONS = 12  # fixed-point iterations of the noise estimate


class Completion(Module):
    """A completed shape, in the coordinates of the observed vertices. A batch adds a leading axis.

    Attributes:
        vertices: (V, d) vertices: the observed ones unchanged, and the most probable others.
        deviations: (V,) expected root mean square errors, which are zero for observed vertices.
        scores: (K,) most probable mode scores.
        covariance: The (K, K) posterior covariance of the scores.
        noise: The standard deviation of an observed coordinate about the model's shape.
        values: The per-vertex values of the input. At an estimated vertex they count as missing.
            Missing values are estimated for the model's features, and are otherwise NaN.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> completion = gj.complete(model, cohort[1], missing=[0, 1, 2]).value
        >>> np.flatnonzero(completion.deviations).tolist()
        [0, 1, 2]
    """

    vertices: Float[Array, "*N V d"]
    deviations: Float[Array, "*N V"]
    scores: Float[Array, "*N K"]
    covariance: Float[Array, "*N K K"]
    noise: Float[Array, "*N"]
    values: dict[str, Any] = eqx.field(default_factory=dict)


class _LinearModel(NamedTuple):
    """The model to first order in the standard scores and the pose. Lengths are in radii."""

    jacobian: Array  # (unknowns, V, d)
    gram: Array  # of the Jacobian at the observed vertices
    prior: Array  # the diagonal of the prior's precision

    def compute_covariance(self, noise_variance: Array) -> Array:
        precision = self.gram / noise_variance + jnp.diag(self.prior)
        scale = lax.rsqrt(jnp.diag(precision))
        return scale[:, None] * dense.solve(scale[:, None] * precision * scale, jnp.diag(scale))

    def compute_vertex_variances(self, covariance: Array) -> Array:
        """Return the variance of each vertex, summed over its coordinates."""
        product = jnp.tensordot(covariance, self.jacobian, 1, precision="highest")
        return jnp.maximum(jnp.sum(product * self.jacobian, axis=(0, 2)), 0)


def complete(
    model: ShapeModel,
    shapes: Shapes | Mapping[str, Shapes],
    missing: ArrayLike | None = None,
    *,
    noise: ArrayLike | None = None,
    max_steps: int = 500,
    allow: Collection[str] = (),
) -> Solution[Completion]:
    """Estimate the vertices that are NaN or `missing`, in one shape or a batch, in any pose.

    The model is fitted to the observed vertices. On a mesh, the residual of that fit is extended
    harmonically into the missing region, so that the result is continuous. The model's features
    are estimated in the same way, from the fitted shape and their observed values.

    Args:
        model: The shape model, in a space whose shapes are vertices.
        shapes: (V, d) or (N, V, d) vertices, a `Mesh` or a `Cohort`, in correspondence with the
            model; or some of its structures by name, from which the others are predicted.
        missing: The indices of further vertices to estimate, or a (V,) or (N, V) boolean mask.
        noise: The standard deviation of the observed coordinates about the model's shape. By
            default, it is estimated for each shape.
        max_steps: The maximum number of evaluations of the loss.
        allow: The checks of the completed shapes to disable: "size", "mirrored" or both.

    Returns:
        A `Solution` whose value is a `Completion`. `converged` is false for a shape with too few
        observed vertices to determine a pose.

    Raises:
        InputError: If `model` has no vertices, `shapes` is not in correspondence with it, or
            `missing` or `noise` is invalid.
        BadSubjects: If a completed shape is mirrored, or in another unit than the training shapes.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> completion = gj.complete(model, cohort[1], missing=[0, 1, 2]).value
        >>> np.allclose(completion.vertices, cohort.vertices[1], atol=1)
        True
    """
    given = _mask_missing_vertices(validate_model(model), shapes, missing)
    xp, dtype = get_array_module(given), model.mean_shape.dtype
    is_observed = xp.isfinite(given).all(axis=-1, keepdims=True)
    observed = xp.where(is_observed, given, 0)
    observed_count = xp.maximum(is_observed.sum(axis=-2, keepdims=True), 1)
    origin = observed.sum(axis=-2, keepdims=True) / observed_count
    items = ((observed - origin) * is_observed).astype(dtype), is_observed[..., 0]

    noise = None if noise is None else cast(validate_positive("noise", noise), dtype)
    probes = decode_probe_shapes(centre_model(model), len(model.variances))
    shared = model, probes, noise, max_steps
    solution = map_items(_complete_one, shared, items, batched=given.ndim == 3)

    xp = get_array_module(solution.value, given)
    vertices = xp.where(is_observed, observed, xp.asarray(solution.value.vertices) + origin)
    checked = xp.where(xp.asarray(solution.converged)[..., None, None], vertices, np.nan)
    check_inputs(model.space, model.pca.mean, model.training_range, shapes, checked, allow)
    values = _collect_values(model.shape_space, shapes, is_observed[..., 0])
    solution = solution.with_value(replace(solution.value, vertices=vertices, values=values))
    return _estimate_features(model, solution) if get_features(model.space) else solution


def _collect_values(space: ShapeSpace, shapes: Any, is_observed: Any) -> dict[str, Any]:
    """Return the input's values in the model's order, with NaN at the unobserved vertices."""
    if isinstance(shapes, Mapping):
        given = {normalise_structure_name(name): shape for name, shape in shapes.items()}
        if not any(getattr(shape, "values", None) for shape in given.values()):
            return {}
        kind, parts = Mesh if is_observed.ndim == 1 else Cohort, {}
        for name, part in split_structures(space.reference).items():
            shape: Any = given.get(normalise_structure_name(name))
            has_values = isinstance(shape, Mesh | Cohort)
            values = (
                order_values(shape, (), part.landmark_labels, part.vertices) if has_values else {}
            )
            parts[name] = kind(
                np.zeros((*is_observed.shape[:-1], len(part.vertices), 3)), values=values
            )
        values = join_structures(parts).values
    else:
        values = space.order_values(shapes) if isinstance(shapes, Mesh | Cohort) else {}
    return {name: mask_values(as_array(x), is_observed) for name, x in values.items()}


def _estimate_features(model: ShapeModel, solution: Solution[Completion]) -> Solution[Completion]:
    space, completion, converged = model.space, solution.value, solution.converged
    assert isinstance(space, FeatureSpace)
    batch_shape, dtype = completion.scores.shape[:-1], completion.scores.dtype
    values, xp = dict(completion.values), get_array_module(completion, model)
    for name, shape, _ in space.layout:
        expected = (*batch_shape, len(space.means), *shape)
        given = values.get(name, np.full(expected, np.nan, dtype))
        if given.shape != expected:
            raise InputError(f"values[{name!r}] must have the shape {expected}, got {given.shape}.")
        columns = space.columns[name]
        targets = given.astype(dtype).reshape(*batch_shape, len(space.means), -1)
        shared = model, np.arange(columns.start, columns.stop)
        item = completion.scores, completion.covariance, targets
        estimate = map_items(_estimate_feature, shared, item, batched=bool(batch_shape))
        exists = xp.asarray(space.scales)[:, columns] > 0
        estimates = xp.where(exists, xp.asarray(estimate.value), np.nan).reshape(expected)
        values[name] = xp.where(xp.isfinite(given), given, estimates)
        converged = converged & estimate.converged
    return Solution(
        replace(completion, values=values), converged, solution.steps, solution.residual
    )


def _estimate_feature(shared: tuple[Any, Array], item: tuple[Array, ...]) -> Solution[Array]:
    """Update the scores' posterior by one feature's (V, C) values, and extend their residuals."""
    (model, columns), (scores, covariance, targets) = cast(shared, item[0].dtype), item
    space, deviations = model.space, model.pca.deviations
    modes = model.pca.modes[:, -space.means.size :].reshape(-1, *space.means.shape)
    slopes = (modes / jnp.where(space.scales > 0, space.scales, jnp.inf))[..., columns]
    mean = space.unscale_features(model.pca.mean[-1])[:, columns]
    is_observed = jnp.isfinite(targets).all(axis=1) & (space.scales[:, columns[0]] > 0)
    weights, faces = is_observed.astype(targets.dtype), space.base.faces
    offsets = jnp.where(is_observed[:, None], targets - mean, 0)

    jacobian = deviations[:, None, None] * slopes
    unit = jnp.maximum(safe_sqrt(jnp.mean(jacobian**2)), jnp.finfo(targets.dtype).tiny ** 0.25)
    rows = (jacobian * weights[:, None] / unit).reshape(len(scores), -1)
    linear = _LinearModel(jacobian / unit, matmul(rows, rows.T), jnp.ones_like(scores))
    noise = unit * _estimate_noise(linear, offsets / unit, weights, faces)[0]

    rows = (slopes * weights[:, None] / noise).reshape(len(scores), -1)
    innovation = matmul(rows, offsets.ravel() / noise - matmul(scores, rows))
    system = jnp.eye(len(scores), dtype=rows.dtype) + matmul(covariance, matmul(rows, rows.T))
    scores += dense.solve(system, matmul(covariance, innovation))
    fitted = jnp.tensordot(scores, slopes, 1, precision="highest")
    correction = extend_harmonically(offsets - fitted, is_observed, faces)
    return correction.with_value(mean + fitted + correction.value)


def _mask_missing_vertices(space: ShapeSpace, shapes: Any, missing: ArrayLike | None) -> Any:
    """Return all vertices in the model's order, with NaN for those to estimate."""
    if isinstance(shapes, Mapping):
        shapes = _join_partial_structures(space, shapes)
    if isinstance(shapes, Mesh | Cohort):
        space.prepare(shapes)  # checks the correspondence
        shapes = reorder_structures(space.structures, shapes)
        shapes = order_landmarks(shapes, space.landmark_labels, space.structures, space.centred)
    vertices = as_coordinates(shapes)
    space.prepare(vertices)
    if missing is None or not (mask := as_array(missing)).size:
        return vertices
    mask = _validate_missing(mask, vertices.shape[:-1])
    return get_array_module(vertices, mask).where(mask[..., None], np.nan, vertices)


def _validate_missing(missing: Any, shape: tuple[int, ...]) -> Any:
    """Convert indices or a mask to a mask that broadcasts to `shape`, (V,) or (N, V)."""
    count = shape[-1]
    if not is_traced(missing) and missing.dtype.kind in "iu" and missing.ndim == 1:
        if len(missing) == count and missing.max() <= 1:
            raise InputError("missing must be boolean if it is a mask, as in `values > 0`.")
        if not np.all((missing >= 0) & (missing < count)):
            raise InputError(
                f"missing must contain indices from 0 to {count - 1}, "
                f"got {missing.min()} to {missing.max()}."
            )
        return np.isin(np.arange(count), missing)
    if missing.dtype != bool or missing.shape not in ((count,), shape):
        raise InputError(
            f"missing must list vertex indices, or have a boolean for each of {count} vertices; "
            f"got {missing.dtype} {missing.shape}."
        )
    return missing


def _get_structure_vertices(space: ShapeSpace, key: str, structure: Any) -> Any:
    """Return the vertices of the structure `key`, with labelled landmarks in the model's order."""
    if not isinstance(structure, Mesh | Cohort):
        return structure
    if structure.landmark_labels and space.landmark_labels and space.structures:
        for name, expected in split_structures(space.reference).items():
            if normalise_structure_name(name) == key:
                return order_landmarks(structure, expected.landmark_labels, (), expected.vertices)
    return structure.vertices


def _join_partial_structures(space: ShapeSpace, structures: Mapping[str, Any]) -> Any:
    """Concatenate `structures` in the model's order, with NaN for the absent ones."""
    counts = {normalise_structure_name(name): count for name, count in space.structures}
    given = {}
    for name, structure in structures.items():
        key = normalise_structure_name(name)
        given[key] = as_coordinates(_get_structure_vertices(space, key, structure))
    if not given or not given.keys() <= counts.keys():
        raise InputError(
            f"shapes must name some of the model's structures ({', '.join(counts) or 'none'}), "
            f"got {list(structures)}."
        )
    *batch_shape, _, d = next(iter(given.values())).shape
    expected = {name: (*batch_shape, count, d) for name, count in counts.items()}
    for name, vertices in given.items():
        if vertices.shape != expected[name]:
            raise InputError(
                f"shapes['{name}'] must have the shape {expected[name]}, got {vertices.shape}."
            )
    absent = {name: np.full(shape, np.nan, np.float32) for name, shape in expected.items()}
    return get_array_module(given).concatenate([*(absent | given).values()], axis=-2)


def _complete_one(shared: tuple[Any, ...], item: tuple[Array, Array]) -> Solution[Completion]:
    (model, probes, noise, max_steps), (targets, is_observed) = shared, item
    space, mode_count, d = model.shape_space, len(model.variances), targets.shape[1]
    is_observed = is_observed if space.used is None else is_observed & space.used
    weights = is_observed.astype(targets.dtype)
    pose = fit_similarity(model.mean_shape, targets, weights, with_scale=not space.keeps_size)

    parametrisation = PoseParametrisation.from_pose(pose, model.mean_shape)
    radius = parametrisation.radius
    zero = jnp.zeros(mode_count + count_pose_parameters(space), targets.dtype)
    jacobian = jax.jacfwd(parametrisation.apply_linear_model, 1)(probes, zero)
    jacobian = jnp.moveaxis(jacobian, -1, 0) / radius
    rows = (jacobian * weights[:, None]).reshape(len(zero), -1)
    linear = _LinearModel(jacobian, matmul(rows, rows.T), zero.at[:mode_count].set(1))
    correlation_size = jnp.ones_like(radius)
    if noise is None:
        offsets = (targets - parametrisation.initial.apply(probes[0])) / radius
        relative_noise, correlation_size = _estimate_noise(linear, offsets, weights, space.faces)
        noise = radius * relative_noise
    noise = clamp_noise(noise, radius)

    loss = Partial(_compute_loss, targets, weights / noise)
    fit = fit_with_probes(model, probes, loss, jnp.ones_like(noise), pose, max_steps)
    residuals = (targets - fit.value.vertices) * weights[:, None]
    correction = extend_harmonically(residuals, is_observed, space.faces)

    covariance = linear.compute_covariance((noise / radius) ** 2)
    posterior_variances = radius**2 * linear.compute_vertex_variances(covariance)
    posterior_variances += d * noise**2 / correlation_size
    # The posterior omits the model's own error. The leave-one-out error of a training shape has
    # the covariance Σ Σ up to a factor, which is estimated from the observed residuals.
    error_profile = linear.compute_vertex_variances(matmul(covariance * linear.prior, covariance))
    observed_total = jnp.sum(error_profile * weights)
    error_variances = error_profile * jnp.sum(residuals**2)
    error_variances /= jnp.where(observed_total > 0, observed_total, 1)
    deviations = safe_sqrt(jnp.maximum(posterior_variances, error_variances)) * ~is_observed

    score_scales = jnp.outer(model.pca.deviations, model.pca.deviations)
    completion = Completion(
        vertices=fit.value.vertices + correction.value,
        deviations=deviations,
        scores=fit.value.scores,
        covariance=covariance[:mode_count, :mode_count] * score_scales,
        noise=noise / jnp.sqrt(correlation_size),
    )
    is_determined = (is_observed.sum() >= d) & jnp.isfinite(deviations).all()
    converged = fit.converged & correction.converged & is_determined
    return Solution(completion, converged, fit.steps, fit.residual)


def _estimate_noise(
    linear: _LinearModel, offsets: Array, weights: Array, cells: Array
) -> tuple[Array, Array]:
    """Return the noise level, and the number of vertices whose residuals are correlated.

    The variance is the sum of squared residuals over the residual degrees of freedom (MacKay's
    estimate). Correlated vertices count as one observation, so the level is that of independent
    noise with the same information.
    """
    rows = linear.jacobian.reshape(len(linear.prior), -1)
    prior_variance = _PRIOR_NOISE_RATIO**2 * matmul(linear.prior, jnp.mean(rows**2, axis=1))
    rhs = matmul(rows, jnp.ravel(offsets * weights[:, None]))
    min_variance = jnp.finfo(rows.dtype).eps ** 2

    def update_variance(variance: Array, _: None) -> tuple[Array, Array]:
        covariance = linear.compute_covariance(variance)
        fitted = matmul(matmul(covariance, rhs) / variance, rows).reshape(offsets.shape)
        residuals = (offsets - fitted) * weights[:, None]
        correlation_size = estimate_correlation_size(residuals, weights, cells)
        observation_count = offsets.shape[1] * weights.sum() / correlation_size
        parameter_count = len(rows) - jnp.sum(jnp.diag(covariance) * linear.prior)  # effective
        degrees_of_freedom = jnp.maximum(observation_count - parameter_count, 0)
        sum_of_squares = jnp.sum(residuals**2) + _PRIOR_SAMPLE_SIZE * prior_variance
        variance = sum_of_squares / (degrees_of_freedom + _PRIOR_SAMPLE_SIZE) + min_variance
        return variance, correlation_size

    initial = prior_variance + min_variance
    variance, correlation_sizes = lax.scan(update_variance, initial, length=_NOISE_ITERATIONS)
    return jnp.sqrt(variance), correlation_sizes[-1]


def _compute_loss(targets: Array, weights: Array, vertices: Array) -> Array:
    return 0.5 * jnp.sum(((vertices - targets) * weights[:, None]) ** 2)
