"""Derivative rules that confine NaN to the failed items of a batch.

A failed item is NaN, and so is any derivative that depends on it. In reverse mode, 0 · NaN would
also reach the gradient of a loss that excludes the item, through shared parameters. These rules
keep a zero cotangent zero.
"""

from collections.abc import Callable
from functools import cache, reduce, wraps
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from geomjax._core.fusion import materialise, materialise_tangent, unfused_sum
from geomjax._core.varying_axes import unify_varying_axes


@jax.custom_jvp
def nan_unless(is_valid: Array, x: Array) -> Array:
    """Return `x` where `is_valid`, else NaN. Nonzero derivatives become NaN likewise."""
    return jnp.where(is_valid, x, jnp.nan)


@nan_unless.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return nan_unless(*primals), _propagate_nan_tangent(primals[0], tangents[1])


def _propagate_nan_tangent(is_valid: Array, tangent: Array) -> Array:
    # A linear solve is JAX's public way to have any function treated as linear and symmetric.
    return lax.custom_linear_solve(
        lambda x: x,
        tangent,
        lambda _, x: jnp.where(is_valid | (x == 0), x, jnp.nan),
        symmetric=True,
    )


@cache
def mask_failed_gradients(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `fn` so that a failed call makes a gradient NaN only if its result is used.

    A call has failed if its result holds a non-finite number or a false flag.
    """

    @jax.custom_jvp
    def call(*args: Any) -> Any:
        result = fn(*args)
        return _add_dependency(_has_succeeded(result), result)

    def apply_jvp_rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        is_varying = jax.tree.map(lambda t: not isinstance(t, SymbolicZero), tangents)
        varying, fixed = eqx.partition(primals, is_varying)
        result, linear = jax.linearize(
            lambda args: materialise_tangent(fn(*eqx.combine(args, fixed))), varying
        )
        is_valid = _has_succeeded(result)

        tangents = eqx.filter(tangents, is_varying)

        def mask_invalid(tree: Any) -> Any:
            return materialise(jax.tree.map(lambda x: jnp.where(is_valid, x, 0), tree))

        if isinstance(result, Array) and not result.ndim:
            # For a scalar result, store each item's gradient instead of all its residuals.
            (gradients,) = jax.linear_transpose(linear, varying)(jnp.ones_like(result))
            terms = jax.tree.map(lambda s, t: unfused_sum(s * t), mask_invalid(gradients), tangents)
            tangent = sum(jax.tree.leaves(terms), jnp.zeros_like(result))
        else:
            tangent = linear(mask_invalid(tangents))
        tangent_sum = sum(map(jnp.sum, jax.tree.leaves(tangents)))
        nan_tangent = _propagate_nan_tangent(is_valid, jnp.where(is_valid, 0, tangent_sum))

        def add_nan_tangent(value: Array, tangent: Array) -> Any:
            if eqx.is_inexact_array(value):
                return tangent + nan_tangent.astype(tangent.dtype)
            return zero_from_primal(value, symbolic_zeros=True)

        result = _add_dependency(is_valid, result)
        return result, jax.tree.map(add_nan_tangent, result, tangent)

    call.defjvp(apply_jvp_rule, symbolic_zeros=True)
    return wraps(fn)(lambda *args: call(*unify_varying_axes(args)))


def contract_rows(product: Callable[[Array, Array], Array], rows: Array, shared: Array) -> Array:
    """A bilinear `product` per row. Non-finite rows add nothing to the gradient of `shared`."""
    if any((sharding := jax.typeof(rows).sharding).spec):
        # The transposed product sums over the sharded axis, and must know its result's mesh.
        shared = jax.reshard(shared, sharding.update(spec=jax.P()))

    def differentiate_shared(tangent: Array, _: Array, rows: Array, shared: Array) -> Array:
        is_valid = jnp.isfinite(rows).all(axis=-1, keepdims=True)
        return jnp.where(is_valid, product(jnp.where(is_valid, rows, 0), tangent), 0)

    call = jax.custom_jvp(lambda rows, shared: product(rows, shared))
    call.defjvps(lambda tangent, _, rows, shared: product(tangent, shared), differentiate_shared)
    return call(rows, shared)


def _has_succeeded(result: Any) -> Array:
    leaves = jax.tree.leaves(result)
    flags = (jnp.all(x) if x.dtype == bool else jnp.isfinite(unfused_sum(x)) for x in leaves)
    return reduce(jnp.logical_and, flags)


def _add_dependency(is_valid: Array, result: Any) -> Any:
    """Make each leaf depend on `is_valid` under `vmap`, as its tangent does. XLA removes it."""
    return jax.tree.map(lambda x: jnp.where(is_valid, x, x), result)
