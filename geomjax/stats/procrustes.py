"""Procrustes analysis of landmarks: fits, distances and the superimposition of a sample."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import (
    as_floats,
    cast,
    centre_and_downcast,
    get_float_dtype,
    matmul,
    safe_sqrt,
)
from geomjax._core.fusion import force_row_major
from geomjax.batching import map_items, weighted_sum
from geomjax.batching.modes import as_array
from geomjax.errors import InputError
from geomjax.linalg.procrustes import compute_centroid, fit_rotation
from geomjax.manifolds import KendallManifold, Manifold, Point, SizeAndShapeManifold
from geomjax.manifolds.kendall import Configurations
from geomjax.manifolds.sphere import compute_cos_and_sinc
from geomjax.solvers import Solution
from geomjax.stats.barycentre import compute_barycentre
from geomjax.stats.mean import SUM_ERROR_FACTOR, frechet_mean

# Each distance from Kendall's angle ρ, or from the distance between sizes-and-shapes.
_DISTANCES = {
    "riemannian": (KendallManifold, lambda rho: rho),
    "full": (KendallManifold, jnp.sin),
    "partial": (KendallManifold, lambda rho: 2 * jnp.sin(rho / 2)),
    "size-and-shape": (SizeAndShapeManifold, lambda distance: distance),
}


class Alignment(NamedTuple):
    """A similarity transform with `vertices = scale * shape @ rotation.T + translation`.

    Attributes:
        vertices: (V, d) aligned landmarks. A batch adds a leading axis to every attribute.
        rotation: The (d, d) orthogonal matrix.
        scale: The scale factor.
        translation: The (d,) translation.

    Examples:
        >>> square = np.array([[0.0, 0.0], [1.0, 0.0], [1.0, 1.0], [0.0, 1.0]])
        >>> np.round(gj.procrustes(square, square + 2).translation, 3).tolist()
        [2.0, 2.0]
    """

    vertices: Float[Array, "*N V d"]
    rotation: Float[Array, "*N d d"]
    scale: Float[Array, "*N"]
    translation: Float[Array, "*N d"]


class Superimposition(NamedTuple):
    """The result of generalised Procrustes analysis.

    Attributes:
        mean: The (V, d) mean shape, centred at the origin.
        aligned: The (N, V, d) shapes, aligned to the mean.
        sizes: The (N,) centroid sizes of the input shapes.

    Examples:
        >>> square = np.array([[0.0, 0.0], [1.0, 0.0], [1.0, 1.0], [0.0, 1.0]])
        >>> gj.generalised_procrustes(np.stack([square, 2 * square])).value.aligned.shape
        (2, 4, 2)
    """

    mean: Float[Array, "V d"]
    aligned: Float[Array, "N V d"]
    sizes: Float[Array, " N"]


def centroid_size(shapes: Float[ArrayLike, "*N V d"]) -> Float[Array, "*N"]:
    """Compute the centroid size √Σ |xᵢ - centroid|².

    Args:
        shapes: (V, d) or (N, V, d) landmarks, with d 2 or 3.

    Returns:
        A scalar, or (N,) sizes.

    Raises:
        InputError: If `shapes` has another shape.

    Examples:
        >>> square = np.array([[0.0, 0.0], [1.0, 0.0], [1.0, 1.0], [0.0, 1.0]])
        >>> round(float(gj.centroid_size(square)), 4)
        1.4142
    """
    return _compute_sizes(_validate_and_downcast(shapes)[0])


def procrustes(
    shapes: Float[ArrayLike, "*N V d"],
    target: Float[ArrayLike, "V d"],
    *,
    scale: bool = False,
    reflect: bool = False,
) -> Alignment:
    """Align landmarks to `target` by least squares (Dryden and Mardia, 2016).

    Args:
        shapes: (V, d) or (N, V, d) landmarks, with d 2 or 3.
        target: (V, d) landmarks.
        scale: Whether to fit a scale factor, besides the rotation and translation.
        reflect: Whether to allow reflections.

    Returns:
        An `Alignment` with the aligned landmarks and the transform.

    Raises:
        InputError: If the shapes of `shapes` and `target` are incompatible.

    Examples:
        >>> square = np.array([[0.0, 0.0], [1.0, 0.0], [1.0, 1.0], [0.0, 1.0]])
        >>> round(float(gj.procrustes(square, 3 * square, scale=True).scale), 4)
        3.0
    """
    moving, fixed = _validate_and_downcast(shapes), _validate_and_downcast(target)
    _check_pair(moving[0], fixed[0], requires_single_target=True)
    return map_items(_FITS[bool(scale), bool(reflect)], fixed, moving, batched=moving[0].ndim == 3)


def procrustes_distance(
    first: Float[ArrayLike, "*#N V d"],
    second: Float[ArrayLike, "*#N V d"],
    kind: str = "riemannian",
    *,
    reflect: bool = False,
) -> Array:
    """Compute the Procrustes distance between landmarks (Dryden and Mardia, 2016).

    Args:
        first: (V, d) or (N, V, d) landmarks.
        second: (V, d) or (N, V, d) landmarks. Two batches are compared pair by pair.
        kind: "riemannian" for Kendall's angle ρ, "full" for sin ρ, "partial" for 2 sin(ρ/2), or
            "size-and-shape" for the Euclidean distance after rigid alignment.
        reflect: Whether to allow reflections.

    Returns:
        A scalar, or (N,) distances.

    Raises:
        InputError: If `kind` is unknown, or the shapes are incompatible.

    Examples:
        >>> square = np.array([[0.0, 0.0], [1.0, 0.0], [1.0, 1.0], [0.0, 1.0]])
        >>> round(float(gj.procrustes_distance(square, 2 * square, "size-and-shape")), 4)
        1.4142
    """
    if kind not in _DISTANCES:
        raise InputError(f"kind must be one of {', '.join(_DISTANCES)}, got {kind!r}.")
    a, b = _validate_and_downcast(first)[0], _validate_and_downcast(second)[0]
    _check_pair(a, b, requires_single_target=False)
    manifold = _DISTANCES[kind][0](a.shape[-2], a.shape[-1], reflect)
    if a.ndim == b.ndim:
        return map_items(_build_pair_distance(kind), manifold, (a, b), batched=a.ndim == 3)
    single_shape, batch = sorted((a, b), key=np.ndim)
    return map_items(_build_single_distance(kind), (manifold, single_shape), batch)


def generalised_procrustes(
    shapes: Float[ArrayLike, "N V d"],
    weights: Float[ArrayLike, " N"] | None = None,
    *,
    scale: bool = True,
    reflect: bool = False,
    max_steps: int = 100,
) -> Solution[Superimposition]:
    """Align landmarks to their common mean (Gower, 1975; Goodall, 1991).

    Args:
        shapes: (N, V, d) landmarks, with d 2 or 3.
        weights: (N,) non-negative weights, which are scaled to sum to 1. By default all are equal.
        scale: If True, use the full Procrustes mean, which minimises Σ wᵢ sin² ρᵢ and has unit
            size. If False, use the mean size-and-shape.
        reflect: Whether to allow reflections.
        max_steps: The maximum number of iterations.

    Returns:
        A `Solution` whose value is a `Superimposition`.

    Raises:
        InputError: If `shapes` has another shape, or `weights` is invalid.

    Examples:
        >>> square = np.array([[0.0, 0.0], [1.0, 0.0], [1.0, 1.0], [0.0, 1.0]])
        >>> result = gj.generalised_procrustes(np.stack([square, 2 * square])).value_or_raise()
        >>> round(float(gj.centroid_size(result.mean)), 4)
        1.0
    """
    shapes = _validate_and_downcast(shapes)[0]
    if shapes.ndim != 3:
        raise InputError(f"shapes must have shape (N, V, d), got {shapes.shape}.")
    _, landmark_count, dimension = shapes.shape
    manifold = (KendallManifold if scale else SizeAndShapeManifold)(
        landmark_count, dimension, reflect
    )
    points = map_items(_convert_to_point, manifold, shapes)
    find_centre = partial(compute_barycentre, _compute_full_update) if scale else frechet_mean
    solution = find_centre(manifold, points, weights, max_steps=max_steps)
    mean = manifold.to_matrix(solution.value)
    aligned = procrustes(shapes, mean, scale=scale, reflect=reflect).vertices
    return solution.with_value(Superimposition(mean, aligned, centroid_size(shapes)))


def _validate_and_downcast(shapes: ArrayLike) -> tuple[Any, Any]:
    """Return the shapes and the origins that were subtracted before any downcast."""
    x: Any = as_array(shapes)
    if x.dtype.kind not in "fiu" or x.ndim not in (2, 3) or x.shape[-1] not in (2, 3):
        raise InputError(
            "Expected landmarks as numbers of shape (V, d) or (N, V, d), with d 2 or 3; "
            f"got {x.dtype} {x.shape}."
        )
    dtype = get_float_dtype(x)
    if x.dtype == dtype or not isinstance(x, np.ndarray):  # only NumPy can hold more digits
        return x.astype(dtype, copy=False), np.zeros(x.shape[:-2] + x.shape[-1:], dtype)
    return centre_and_downcast(x.astype(float, copy=False), 0, dtype), x[..., 0, :].astype(dtype)


def _subtract_centroid(shape: Array, origin: Array) -> tuple[Array, Array]:
    """Return the centred (d, V) array, and the centroid."""
    x = force_row_major(shape.T)
    centre = compute_centroid(x)
    return x - centre, origin + centre[:, 0]


@jax.jit
def _compute_sizes(shapes: Array) -> Array:
    x = shapes.mT
    return jnp.linalg.norm(x - x.mean(axis=-1, keepdims=True), axis=(-2, -1))


def _check_pair(first: Array, second: Array, requires_single_target: bool) -> None:
    has_unequal_batches = first.ndim == second.ndim == 3 and first.shape != second.shape
    if (
        first.shape[-2:] != second.shape[-2:]
        or has_unequal_batches
        or (requires_single_target and second.ndim == 3)
    ):
        raise InputError(f"Cannot match landmarks of shape {first.shape} to {second.shape}.")


def _fit(
    scaled: bool, reflect: bool, fixed: tuple[Array, Array], moving: tuple[Array, Array]
) -> Alignment:
    pair = cast((fixed, moving), get_float_dtype((fixed, moving)))
    (target, target_centroid), (shape, shape_centroid) = (
        _subtract_centroid(*operand) for operand in pair
    )
    rotation = fit_rotation(shape, target, reflect)
    rotated = matmul(rotation, shape)
    scale = jnp.sum(rotated * target) / jnp.sum(shape**2) if scaled else jnp.ones((), shape.dtype)
    translation = target_centroid - scale * matmul(rotation, shape_centroid)
    return Alignment(scale * rotated.T + target_centroid, rotation, scale, translation)


_FITS = {(s, r): partial(_fit, s, r) for s, r in product([False, True], repeat=2)}


def _convert_to_point(manifold: Configurations, shape: Array) -> Array:
    return manifold.from_matrix(shape)


@cache
def _build_pair_distance(kind: str) -> Callable[[Configurations, tuple[Array, Array]], Array]:
    def distance(manifold: Configurations, pair: tuple[Array, Array]) -> Array:
        points = map(manifold.from_matrix, as_floats(pair))
        return _DISTANCES[kind][1](safe_sqrt(manifold.squared_dist(*points)))

    return distance


@cache
def _build_single_distance(kind: str) -> Callable[[tuple[Configurations, Array], Array], Array]:
    return lambda shared, shape: _build_pair_distance(kind)(shared[0], (shared[1], shape))


def _compute_full_update(
    manifold: Manifold, p: Point, points: Point, weights: Any, _: Array
) -> tuple[Array, Array]:
    weighted_tangent, weight, variance = weighted_sum(
        _compute_full_term, (manifold, p), points, weights
    )
    return weighted_tangent / weight, SUM_ERROR_FACTOR * variance


@jax.checkpoint
def _compute_full_term(base: tuple[Manifold, Point], q: Point) -> tuple[Array, Array, Array]:
    """Return minus the gradient of ½ sin² ρ, its curvature normal to the geodesic, and ρ²."""
    v, square = base[0].log_and_square(base[1], q)
    cos, sinc = compute_cos_and_sinc(square)
    return cos * sinc * v, cos * cos, square
