"""The mesh axes over which values vary, which `shard_map` tracks in their types."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import get_abstract_mesh


def unify_varying_axes[Tree](tree: Tree, *others: Any) -> Tree:
    """Under `shard_map`, mark every leaf as varying wherever any leaf or any of `others` does.

    The gradient of a replicated leaf is then summed over the devices here, and not within a loop.
    """
    if not get_abstract_mesh().manual_axes:
        return tree
    axes = frozenset().union(*map(_get_varying_axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(axes - _get_varying_axes(x)), to="varying"), tree
    )


def run_while_loop[Carry](
    condition: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`lax.while_loop`, whose `carry` may vary over fewer axes than the result of `body`."""
    if get_abstract_mesh().manual_axes:
        carry = unify_varying_axes(carry, jax.eval_shape(body, carry))
    return lax.while_loop(condition, lambda state: unify_varying_axes(body(state), state), carry)


def _get_varying_axes(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying
