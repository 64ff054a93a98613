"""Posing one decoded shape or a batch, with a warning where the bodies cannot be separated."""

import warnings
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import cast
from geomjax._core.fusion import is_cpu_backend
from geomjax._core.validation import is_traced
from geomjax.batching import map_items
from geomjax.batching.batches import ItemFn, call_jitted
from geomjax.batching.modes import enter_mode
from geomjax.spaces.articulation.clearance import separate_bodies
from geomjax.spaces.articulation.gaps import Contacts, compute_min_gaps
from geomjax.spaces.articulation.model import Articulation, EncodedPose

INTERPENETRATION_WARNING = (
    "The structures of a generated shape interpenetrate, and no small rigid motion separates them. "
    "The shape may be too far from the mean."
)


def pose_shapes(articulation: Articulation, encoded: EncodedPose, shapes: Array) -> Array:
    """Predict what (V, 3) or (N, V, 3) `shapes` lack of the poses, and separate the bodies."""
    if is_traced((articulation, shapes)):
        return map_items(_build_item_fn(encoded), articulation, shapes, batched=shapes.ndim == 3)[0]
    is_sharded = isinstance(shapes, Array) and len(shapes.sharding.device_set) > 1
    with enter_mode(shapes):
        if shapes.ndim == 2:
            posed, is_clear = _pose_on_host(articulation, encoded, shapes)
        elif is_cpu_backend() and len(shapes) and not is_sharded:
            # One program serves all batch sizes, and no shape waits for another's iteration.
            results = [_pose_on_host(articulation, encoded, shape) for shape in np.asarray(shapes)]
            posed, is_clear = jax.device_put([np.stack(x) for x in zip(*results, strict=True)])
        else:
            posed, is_clear = map_items(_build_item_fn(encoded), articulation, shapes)
        if not np.asarray(is_clear).all():
            warnings.warn(INTERPENETRATION_WARNING, stacklevel=1)
    return posed


def measure_min_gaps(shared: tuple[Contacts, Array], shape: Array) -> Array:
    """Return each pair's narrowest gap in one (V, 3) `shape`, in units of the shared length."""
    contacts, length = cast(shared, shape.dtype)
    return compute_min_gaps(contacts, (shape - shape.mean(axis=0)).T / length)


def _pose_on_host(articulation: Articulation, encoded: EncodedPose, shape: Any) -> tuple[Any, Any]:
    """Most shapes need no separation, whose program takes seconds to compile."""
    if encoded != "all":
        shape = _predict_poses(articulation._replace(contacts=None), encoded, shape)
    if contacts := articulation.contacts:
        gaps = call_jitted(measure_min_gaps, (contacts, articulation.skeleton.length), shape)
        if np.any(np.asarray(gaps) < np.asarray(contacts.pairs.margins)):
            return _separate_one(articulation, np.bool(encoded != "orientation"), shape)
    return jax.device_put(shape), np.int32(1)


@cache
def _build_item_fn(encoded: EncodedPose) -> ItemFn:
    def pose_one(articulation: Articulation, shape: Array) -> tuple[Array, Array]:
        shape = shape if encoded == "all" else _predict_poses(articulation, encoded, shape)
        if not articulation.contacts:
            return shape, jnp.int32(1)
        return _separate_one(articulation, encoded != "orientation", shape)

    return pose_one


@partial(CachedProgram, static_argnums=1)
def _predict_poses(articulation: Articulation, encoded: EncodedPose, shape: Array) -> Array:
    return cast(articulation, shape.dtype).predict_poses(shape.T, encoded == "orientation").T


@CachedProgram
def _separate_one(articulation: Articulation, can_rotate: Any, shape: Array) -> tuple[Array, Array]:
    """Return the shape, and 0 if it still interpenetrates. A false flag would mask gradients."""
    skeleton, _, contacts = cast(articulation, shape.dtype)
    assert contacts
    solution = separate_bodies(contacts, shape.T, skeleton.masks, skeleton.length, can_rotate)
    return solution.value.T, (solution.converged | ~jnp.isfinite(shape).all()).astype(jnp.int32)
