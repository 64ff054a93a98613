"""Implicit differentiation of the root of an equation.

The rule is a primitive and not a `custom_jvp`: reverse mode removes a `custom_jvp` from the body
of a `scan`, which silently gives wrong second derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jax import Array, lax

from geomjax._core.compat import Primitive, ad, batching, mlir

# Maps (root leaves, argument leaves, argument tangents or None) to the tangents of the root.
_Rule = Callable[[Sequence[Array], Sequence[Array], Sequence[Any]], Sequence[Array]]


def implicit_root[Tree](
    equation: Callable[[Tree, Any], Any],
    solve_jacobian: Callable[[Tree, Any, Any], Tree],
    root: Tree,
    args: Any,
    *,
    has_aux: bool = False,
    recompute: bool = False,
) -> Tree:
    """Give `root` the derivatives that `equation(root, args) = 0` implies, to any order.

    They are dx = -(∂f/∂x)⁻¹ (∂f/∂args) d args, and `solve_jacobian(root, args, rhs)` applies the
    inverse. Find the root from `stop_gradient(args)`; neither function may close over a tracer.

    With `has_aux`, `equation` also returns values that `solve_jacobian` gets in place of `args`.
    With `recompute`, reverse mode stores only `root` and `args`, and no intermediate value.
    """
    roots, root_tree = jax.tree.flatten(lax.stop_gradient(root))
    leaves, args_tree = jax.tree.flatten(args)

    def rule(
        roots: Sequence[Array], leaves: Sequence[Array], args_tangents: Sequence[Any]
    ) -> list[Array]:
        x, leaves, args_tangents = (
            jax.tree.unflatten(root_tree, roots),
            list(leaves),
            list(args_tangents),
        )
        varying, fixed = eqx.partition(leaves, [tangent is not None for tangent in args_tangents])

        def compute_residual(varying: list[Any]) -> Any:
            return equation(x, jax.tree.unflatten(args_tree, eqx.combine(varying, fixed)))

        _, rhs, *aux = jax.jvp(compute_residual, [varying], [args_tangents], has_aux)
        solution = solve_jacobian(x, aux[0] if aux else jax.tree.unflatten(args_tree, leaves), rhs)
        return [-leaf for leaf in jax.tree.leaves(solution)]

    final_rule = jax.checkpoint(rule, prevent_cse=False) if recompute else rule
    return jax.tree.unflatten(
        root_tree, _root_p.bind(*roots, *leaves, root_count=len(roots), rule=final_rule)
    )


def _select_roots(*operands: Any, root_count: int, rule: _Rule) -> Sequence[Any]:
    return operands[:root_count]


def _apply_jvp_rule(
    operands: Sequence[Array], tangents: Sequence[Any], *, root_count: int, rule: _Rule
) -> Any:
    roots = _root_p.bind(*operands, root_count=root_count, rule=rule)
    args_tangents = [
        None if isinstance(t, ad.Zero) or t.dtype == jax.float0 else t
        for t in tangents[root_count:]
    ]
    return roots, rule(roots, operands[root_count:], args_tangents)


def _apply_batching_rule(
    operands: Sequence[Array], axes: Sequence[Any], *, root_count: int, rule: _Rule
) -> Any:
    # Move the batch axis of the roots to 0.
    roots, _ = jax.vmap(lambda *xs: (xs[:root_count], None), tuple(axes))(*operands)

    def batched_rule(
        roots: Sequence[Array], leaves: Sequence[Array], args_tangents: Sequence[Any]
    ) -> Any:
        args_axes = list(axes[root_count:])
        return jax.vmap(rule, (0, args_axes, args_axes))(roots, list(leaves), list(args_tangents))

    return _root_p.bind(*roots, *operands[root_count:], root_count=root_count, rule=batched_rule), [
        0
    ] * root_count


_root_p = Primitive("implicit_root")
_root_p.multiple_results = True
_root_p.def_impl(_select_roots)
_root_p.def_abstract_eval(_select_roots)
mlir.register_lowering(_root_p, lambda _, *operands, **params: _select_roots(*operands, **params))
ad.primitive_jvps[_root_p] = _apply_jvp_rule
batching.primitive_batchers[_root_p] = _apply_batching_rule
