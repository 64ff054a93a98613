"""Traced passes under a caller's device mesh, with explicit, automatic or manual axes."""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, get_abstract_mesh

from geomjax._core.varying_axes import unify_varying_axes
from geomjax.batching.batches import count_items


def map_over_shards(run: Callable[[Any, Any], Any], shared: Any, items: Any) -> Any:
    """Return `run(shared, items)`, for independent items, with each device on its own shard.

    A compiler cannot partition a loop over a sharded axis, and would gather the batch instead.
    """
    mesh = _find_mesh((items, shared))
    if not (axes := {*mesh.explicit_axes, *mesh.auto_axes}):
        return run(*unify_varying_axes((shared, items)))
    batch_spec = PartitionSpec(_choose_batch_axes(mesh, items) or None)

    def reshard(tree: Any, spec: PartitionSpec) -> Any:
        explicit = tuple(
            axis for axis in jax.tree.leaves(tuple(spec)) if axis in mesh.explicit_axes
        )
        sharding = NamedSharding(mesh, PartitionSpec(explicit) if explicit else PartitionSpec())
        return jax.reshard(tree, sharding) if mesh.explicit_axes else tree

    return jax.shard_map(
        lambda *operands: run(*unify_varying_axes(operands)),
        mesh=mesh,
        axis_names=axes,
        in_specs=(PartitionSpec(), batch_spec),
        out_specs=batch_spec,
    )(reshard(shared, PartitionSpec()), reshard(items, batch_spec))


def _find_mesh(operands: Any) -> AbstractMesh:
    """Return the context's mesh, or else that of the first operand that is placed on one."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    context = get_abstract_mesh()
    return next((mesh for mesh in meshes if not mesh.empty), context) if context.empty else context


def _choose_batch_axes(mesh: AbstractMesh, items: Any) -> tuple[str, ...]:
    """Return the batch's explicit axes, and the automatic axes that divide its length."""
    leading_specs = (jax.typeof(x).sharding.spec[0] for x in jax.tree.leaves(items))
    axes = jax.tree.leaves(next(filter(None, leading_specs), ()))
    for axis in mesh.auto_axes:
        if count_items(items) % prod(mesh.shape[name] for name in [*axes, axis]) == 0:
            axes.append(axis)
    return tuple(axes)
