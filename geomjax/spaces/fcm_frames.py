"""The initial frame of each triangle for FCM decoding, from the rotations between neighbours."""

from math import cos, pi

import jax.numpy as jnp
from jax import Array, lax

from geomjax._core.fusion import materialise
from geomjax.linalg.rotations import Rotation
from geomjax.mesh.operators.dual_graph import DualGraph
from geomjax.sparse.segment_sum import take

_MAX_SEAM_ANGLE = pi / 2  # radians; a larger mismatch can converge to a vortex


def gather_transitions(transitions: Rotation, edge: Array, direction: Array) -> Rotation:
    """Return the rotations across `edge`: inverted where `direction` is -1, the identity at 0."""
    rotations = take(transitions, edge)
    return Rotation(jnp.where(direction == 0, 1, rotations.w), rotations.v * direction)


def chain_frames(dual: DualGraph, transitions: Rotation) -> tuple[Rotation, Array]:
    """Multiply the transitions down a spanning forest, by pointer jumping.

    This is exact for an integrable point. Otherwise it concentrates the inconsistency in seams.

    Returns:
        The frames, and whether all seams are small enough for a minimisation to remove them.
    """

    def jump_pointers(_: int, state: tuple[Rotation, Array]) -> tuple[Rotation, Array]:
        chain, ancestor = state
        return take(chain, ancestor) @ chain, take(ancestor, ancestor)

    links = gather_transitions(transitions, dual.parent_edge, dual.parent_direction)
    frames, _ = lax.fori_loop(0, dual.forest_doublings, jump_pointers, (links, dual.parent))
    first, second = (take(frames, faces) for faces in dual.pairs)
    seam_cosines = materialise(jnp.abs((first @ transitions @ second.inverse()).w))
    return frames.normalise(), jnp.min(seam_cosines) > cos(_MAX_SEAM_ANGLE / 2)
