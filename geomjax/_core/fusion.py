"""Barriers that control XLA's loop fusion on the CPU, and conditionals that skip work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from geomjax._core.compat import unvmap_any


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def materialise[Tree](tree: Tree) -> Tree:
    """Return `tree` unchanged, but make XLA write its arrays to memory instead of fusing.

    A producer fused into a gather is recomputed for every index, and one fused into a
    concatenation is not vectorised. Either is up to 10x slower. Each array has a separate
    barrier, so unused arrays are still eliminated.
    """
    return jax.tree.map(lax.optimization_barrier, tree) if is_cpu_backend() else tree


def materialise_tangent[Tree](tree: Tree) -> Tree:
    """Return `tree` unchanged, and apply `materialise` to its derivatives only.

    Reverse mode turns slices into concatenations and gives each intermediate value many consumers,
    so it needs barriers where the primal computation is faster without them.
    """
    inexact, others = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(_materialise_in_jvp(inexact), others)


_materialise_in_jvp = jax.custom_jvp(lambda tree: tree)
_materialise_in_jvp.defjvp(
    lambda primals, tangents: (_materialise_in_jvp(*primals), materialise(*tangents))
)


def unstack[Tree](tree: Tree) -> list[Tree]:
    """Split every leaf along its first axis, such that the gradient is a plain copy."""
    leaves, structure = jax.tree.flatten(materialise_tangent(tree))
    rows = zip(*map(jnp.unstack, leaves), strict=True)
    return materialise_tangent([jax.tree.unflatten(structure, row) for row in rows])


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def repeat[Tree](tree: Tree, n: int) -> Tree:
    """Broadcast along a new first axis of length `n`, with a gradient that avoids a reduction."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (n, *x.shape)), tree)


@repeat.defjvp
def _[Tree](n: int, primals: tuple[Tree], tangents: tuple[Tree]) -> tuple[Tree, Tree]:
    return repeat(*primals, n), jax.tree.map(lambda x: stack([x] * n), materialise(*tangents))


def force_row_major(array: Array) -> Array:
    """Return `array` in row-major layout. XLA otherwise propagates a transposed layout."""
    return materialise(array.ravel()).reshape(array.shape)


def concatenate(arrays: Sequence[Array]) -> Array:
    """`jnp.concatenate`, as a plain copy."""
    return materialise(jnp.concatenate(materialise(list(arrays))))


def stack(arrays: Sequence[Array]) -> Array:
    """`jnp.stack`, as a plain copy."""
    return materialise(jnp.stack(materialise(list(arrays))))


def unfused_sum(array: Array) -> Array:
    """`jnp.sum` after a barrier, because XLA's reduction library runs fused producers slowly."""
    return jnp.sum(materialise(array).ravel())


def cond_if_any[Tree](
    condition: Array, fn: Callable[[Any], Tree], argument: Any, otherwise: Tree
) -> Tree:
    """Return `where(condition, fn(argument), otherwise)`, skipping `fn` if no item needs it.

    A plain `cond` would run both branches under `vmap`. The checkpoint avoids allocating the
    residuals of `fn` in the common case, where it is skipped.
    """

    @jax.checkpoint
    def select_result(argument: Any, otherwise: Tree) -> Tree:
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), fn(argument), otherwise)

    return lax.cond(
        unvmap_any(condition), select_result, lambda _, default: default, argument, otherwise
    )


def serialise_on_cpu(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make `vmap` of `fn` a sequential loop on the CPU."""
    return sequential_vmap(lambda *arrays: fn(*arrays)) if is_cpu_backend() else fn
