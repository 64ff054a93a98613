"""Gathers, and sums of items by owner written as gathers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from geomjax._core.fusion import materialise
from geomjax._core.module import Module
from geomjax.linalg.algebra import Vec3

_MAX_HEIGHT = 24  # rows of the table; sums over the rows are unrolled
_SCATTER_COST = 16  # of adding one overflow column to its owner, in gathers
_KERNEL_COST = 20_000  # of the further kernels that any overflow needs, in gathers


def take[Tree](values: Tree, index: Array) -> Tree:
    """`x.ravel()[index]` on every leaf, for indices known to be in range."""

    def gather(x: Array) -> Array:
        return lax.gather(x.ravel(), index.reshape(-1, 1), axes, (1,), mode="promise_in_bounds")

    axes = lax.GatherDimensionNumbers((), (0,), (0,))
    return jax.tree.map(lambda x: gather(x).reshape(index.shape), materialise(values))


def put_indices(values: np.ndarray) -> Array:
    """Put an index table on the device."""
    return jax.device_put(np.ascontiguousarray(values, np.int32))


def put_gather_indices(values: np.ndarray) -> Array:
    """Put a table for `take` on the device. XLA clamps an unsigned index at one end only."""
    return jax.device_put(np.ascontiguousarray(values, np.uint32))


class SegmentSum(Module):
    """A segment sum as a padded table: column j lists the items of owner j.

    Gathers are faster than a scatter-add on the CPU, and repeatable on a GPU. An owner with more
    items than the table has rows overflows into more columns, so one vertex of high valence does
    not pad all the others.
    """

    items: Array  # (height, owners + spills)
    filled: Array  # False where `items` is padding
    spill_owners: Array
    n_owners: int = eqx.field(static=True)

    def __init__(self, owners: np.ndarray, n_owners: int):
        """Item i belongs to `owners.flat[i]`, or is ignored if that is negative."""
        owners = owners.ravel()
        items = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        owners = owners[items]
        counts = np.bincount(owners, minlength=n_owners)

        def count_overflow_columns(height: int) -> np.ndarray:
            return np.maximum(counts - 1, 0) // height

        def estimate_cost(height: int) -> int:
            overflow_count = count_overflow_columns(height).sum()
            kernel_cost = _KERNEL_COST * (overflow_count > 0)
            return height * n_owners + (height + _SCATTER_COST) * overflow_count + kernel_cost

        height = min(range(1, _MAX_HEIGHT + 1), key=estimate_cost)
        overflow_counts = count_overflow_columns(height)
        overflow_index, row = np.divmod(
            np.arange(len(items)) - (counts.cumsum() - counts)[owners], height
        )
        column = np.where(
            overflow_index,
            n_owners + (overflow_counts.cumsum() - overflow_counts)[owners] + overflow_index - 1,
            owners,
        )
        table = np.full((height, n_owners + overflow_counts.sum()), -1)
        table[row, column] = items

        self.items = put_gather_indices(np.maximum(table, 0))
        self.filled = jax.device_put(table >= 0)
        self.spill_owners = put_gather_indices(np.repeat(np.arange(n_owners), overflow_counts))
        self.n_owners = n_owners

    def arrange[Tree](self, values: Tree) -> Tree:
        """Lay values out as the table, with zeros for padding."""
        return jax.tree.map(lambda x: jnp.where(self.filled, x, 0), take(values, self.items))

    def sum_arranged[Tree](self, table: Tree) -> Tree:
        """Sum an arranged table by owner."""
        return jax.tree.map(self._add_overflow, sum_rows(table))

    def sum[Tree](self, values: Tree) -> Tree:
        """Return the sum of each owner's values."""
        return self.sum_arranged(self.arrange(values))

    def sum_vectors(self, vectors: Vec3) -> Array:
        """Return `sum(vectors)` as a (3, owners) array, with one scatter in place of three."""
        return self._add_overflow(sum_rows(self.arrange(vectors)).to_array())

    def _add_overflow(self, columns: Array) -> Array:
        primary, overflow = jnp.split(columns, [self.n_owners], axis=-1)
        return primary.at[..., self.spill_owners].add(overflow, mode="promise_in_bounds")


def sum_rows[Tree](table: Tree) -> Tree:
    """Sum over a short first axis, unrolled: XLA fuses that with the producer, unlike `sum`."""
    return jax.tree.map(lambda x: sum((x[i] for i in range(1, len(x))), x[0]), table)
