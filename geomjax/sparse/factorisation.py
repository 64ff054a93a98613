"""A sparse factorisation that is computed on the host and applied as dense matrix products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from geomjax._core.dtypes import matmul
from geomjax._core.fusion import materialise
from geomjax._core.module import Module
from geomjax.sparse.dissection import Blocks, number_slots
from geomjax.sparse.multifrontal import eliminate_blocks, plan_fronts
from geomjax.sparse.segment_sum import SegmentSum, put_gather_indices, take


class _Stage(Module):
    """Block elimination of interiors I against boundaries B, with W = A_II⁻¹ A_IB."""

    forward: Array  # [A_II⁻¹, -W], one per block
    backward: Array  # -Wᵀ
    boundary: Array  # the indices of B among the slots of later stages
    updates: SegmentSum  # adds the blocks' contributions to those slots


class BlockFactor(Module):
    """The inverse of a sparse positive definite matrix, applied to the rows of a (3, n) field.

    Unknowns are renumbered into slots: stage after stage and block after block, with padding. On
    the device a block holds its three rows one after the other, so that nothing is ever transposed.
    """

    stages: tuple[_Stage, ...]
    into_slots: Array
    out_of_slots: Array

    def __init__(self, matrix: sparse.coo_array, plan: list[Blocks]):
        nodes, slots = number_slots(plan)
        positions = _compute_slot_positions(plan)
        self.out_of_slots = put_gather_indices(positions[:, slots])
        sources = np.zeros(positions.size, int)
        sources[positions[:, slots]] = np.arange(3 * len(slots)).reshape(3, -1)
        self.into_slots = put_gather_indices(sources)

        stages, start, slot_count = [], 0, len(nodes)
        factors = eliminate_blocks(plan_fronts(*matrix.coords, plan), matrix.data)
        for (interior, boundary), forward in zip(plan, factors, strict=True):
            start += interior.size
            backward = np.ascontiguousarray(forward[:, :, interior.shape[1] :].mT)
            coupled = np.where(boundary < 0, -1, positions[:, slots[boundary]] - 3 * start)
            coupled = coupled.swapaxes(0, 1)
            interior_padding = np.full((len(interior), 3, interior.shape[1]), -1)
            updates = SegmentSum(
                np.concatenate([interior_padding, coupled], axis=2), 3 * (slot_count - start)
            )
            boundary_indices = put_gather_indices(np.maximum(coupled, 0))
            stages.append(
                _Stage(jax.device_put(forward), jax.device_put(backward), boundary_indices, updates)
            )
        self.stages = tuple(stages)

    def __call__(self, field: Array) -> Array:
        # With the blocks on the right, XLA picks a CPU kernel that is several times faster.
        remainder, interior_solutions = take(field, self.into_slots), []
        for stage in self.stages:
            block_count, size, _ = stage.forward.shape
            interior, remainder = jnp.split(remainder, [block_count * 3 * size])
            solved = matmul(interior.reshape(block_count, 3, size), stage.forward)
            interior_solutions.append(solved[..., :size])
            remainder += stage.updates.sum(solved) if len(remainder) else 0
        for stage, interior in zip(self.stages[::-1], interior_solutions[::-1], strict=True):
            interior += (
                matmul(take(remainder, stage.boundary), stage.backward) if len(remainder) else 0
            )
            remainder = jnp.concatenate([materialise(interior).ravel(), remainder])
        return take(remainder, self.out_of_slots)


def _compute_slot_positions(plan: list[Blocks]) -> np.ndarray:
    """Return the (3, slots) device index of each slot's three values."""
    positions, start = [], 0
    for interior, _ in plan:
        stage = start + np.arange(3 * interior.size).reshape(len(interior), 3, -1)
        positions.append(stage.swapaxes(0, 1).reshape(3, -1))
        start += stage.size
    return np.concatenate(positions, axis=1)
