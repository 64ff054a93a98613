"""Exhaustive nearest-neighbour search on the device, for up to some ten thousand points."""

import jax.numpy as jnp
from jax import Array, lax

from geomjax._core.fusion import is_cpu_backend, materialise

_UNROLLED_COUNT = 16  # points per loop iteration on the CPU
_MAX_INDEX_BITS = 14  # leaves 9 bits of the mantissa: distances within 0.1% count as equal


def find_nearest_points(queries: Array, points: Array) -> Array:
    """Return for each of (..., d) `queries` the index of the nearest of (M, d) `points`.

    Distances are compared in float32, so the coordinates should be centred. The result has no
    derivative.
    """
    queries, points = lax.stop_gradient((queries.astype("float32"), points.astype("float32")))
    coordinates = materialise(jnp.unstack(queries.reshape(-1, points.shape[1]), axis=1))
    block_size = min(2**_MAX_INDEX_BITS, len(points) + -len(points) % _UNROLLED_COUNT)
    padded = jnp.pad(points, [(0, -len(points) % block_size), (0, 0)], "edge")
    index_mask = 2 ** (block_size - 1).bit_length() - 1
    if len(padded) == block_size:
        indices = _find_min_keys(coordinates, padded, index_mask) & index_mask
    else:
        blocks = padded.reshape(-1, block_size, points.shape[1])
        keys = lax.map(lambda block: _find_min_keys(coordinates, block, index_mask), blocks)
        indices = block_size * keys.argmin(axis=0) + (keys.min(axis=0) & index_mask)
    return jnp.minimum(indices, len(points) - 1).reshape(queries.shape[:-1])


def _find_min_keys(coordinates: tuple[Array, ...], points: Array, index_mask: int) -> Array:
    """A key is a squared distance's bit pattern, with the point's index in its lowest bits.

    Non-negative floats are ordered like their bits, so one minimum replaces the slower `argmin`.
    """

    def compute_keys(point: Array, index: Array) -> Array:
        distances = sum(jnp.square(point[i] - x) for i, x in enumerate(coordinates))
        return (lax.bitcast_convert_type(distances, jnp.int32) & ~index_mask) | index

    indices = jnp.arange(len(points), dtype=jnp.int32)
    if not is_cpu_backend():
        return compute_keys(points.T[..., None], indices[:, None]).min(axis=0)

    # XLA vectorises this loop over the queries. It is 10 times faster than its reduction.
    def update_keys(keys: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        for i in range(_UNROLLED_COUNT):
            keys = jnp.minimum(keys, compute_keys(group[0][i], group[1] + i))
        return keys, None

    groups = points.reshape(-1, _UNROLLED_COUNT, points.shape[1]), indices[::_UNROLLED_COUNT]
    initial = jnp.full_like(coordinates[0], jnp.iinfo(jnp.int32).max, jnp.int32)
    return lax.scan(update_keys, initial, groups)[0]
