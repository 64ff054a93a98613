"""An array whose rows are read on demand, from memory, a disk or another process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.fusion import is_cpu_backend
from geomjax.batching import distributed

_BLOCK_BYTES = 2**21  # bytes read at once, small enough to stay in the CPU cache


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An (N, ...) array that is not loaded. `np.asarray` loads it.

    Attributes:
        read: A thread-safe function from row indices to rows, which may have a narrower dtype.
        shape: The shape of the whole array.
        dtype: The dtype of the loaded array.
        local_mask: The (N,) mask of the rows that this process can read, or None if the array
            is not distributed. All processes must then make the same calls.
        resident: The accelerator array that holds the rows and the (N,) index of each row in it,
            or None if they are elsewhere.
    """

    read: Callable[[np.ndarray], Any]
    shape: tuple[int, ...]
    dtype: np.dtype
    local_mask: np.ndarray | None = None
    resident: tuple[Array, np.ndarray] | None = None

    @classmethod
    def from_array(cls, array: Any) -> LazyArray:
        """Return a lazy view of a host or device array."""
        if isinstance(array, LazyArray):
            return array
        if isinstance(array, Array) and not is_cpu_backend():
            resident = array, np.arange(len(array))
            return cls(partial(_take, array), array.shape, array.dtype, None, resident)
        array = np.asarray(array)

        def read(rows: np.ndarray) -> np.ndarray:
            is_contiguous = len(rows) == 1 or (len(rows) and (np.diff(rows) == 1).all())
            return array[rows[0] : rows[-1] + 1] if is_contiguous else array.take(rows, axis=0)

        return cls(read, array.shape, array.dtype)

    @classmethod
    def from_local_rows(cls, array: Any, local_mask: np.ndarray | None) -> LazyArray:
        """Return the distributed array of which `array` holds this process's rows."""
        local = cls.from_array(array)
        if local_mask is None:
            return local
        if not len(local):
            return replace(local, shape=(len(local_mask), *local.shape[1:]), local_mask=local_mask)
        return replace(local[np.maximum(np.cumsum(local_mask) - 1, 0)], local_mask=local_mask)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def row_bytes(self) -> int:
        """The size of one row, and at least 1."""
        return max(prod(self.shape[1:]) * self.dtype.itemsize, 1)

    @property
    def local_indices(self) -> np.ndarray:
        """The indices of the rows that this process can read."""
        return get_local_indices(self.local_mask, len(self))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """Return one loaded row for a scalar index, else a lazy view."""
        indices = np.arange(len(self))[index]
        if indices.ndim == 0:
            return np.asarray(self[indices[None]])[0]
        local_mask = None if self.local_mask is None else self.local_mask[indices]
        shape = len(indices), *self.shape[1:]
        resident = self.resident and (self.resident[0], self.resident[1][indices])
        return LazyArray(
            lambda rows: self.read(indices[rows]), shape, self.dtype, local_mask, resident
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.map_blocks(np.asarray, dtype)

    def map_blocks(
        self, fn: Callable[[Any], np.ndarray], dtype: Any = None, mapper: Callable[..., Any] = map
    ) -> np.ndarray:
        """Apply a row-wise `fn` to blocks of rows, in bounded memory, or to all resident rows.

        `mapper` may be `map_in_threads`.
        """
        empty, local = fn(np.empty((0, *self.shape[1:]), self.dtype)), self.local_indices
        array = np.zeros((len(self), *empty.shape[1:]), dtype or empty.dtype)
        block_size = max(len(local) if self.resident else _BLOCK_BYTES // self.row_bytes, 1)
        blocks = [local[start : start + block_size] for start in range(0, len(local), block_size)]
        results = mapper(lambda rows: fn(self.read(rows)), blocks)
        for rows, result in zip(blocks, results, strict=True):
            array[rows] = result
        return array if self.local_mask is None else distributed.merge_disjoint(array)

    def __reduce__(self) -> Any:
        return LazyArray.from_array, (np.asarray(self),)

    def apply_to_rows(
        self, fn: Callable[[np.ndarray], Any], dtype: Any = float, mapper: Callable[..., Any] = map
    ) -> np.ndarray:
        """Apply a NumPy function to each row, on the process that holds it.

        `dtype` is the dtype of one result, such as `(float, 2)` for a pair. `mapper` is as in
        `map_blocks`.
        """
        values = np.zeros(len(self), dtype)

        def fill(rows: np.ndarray) -> None:
            for row in rows:
                values[row] = fn(self.read(row[None])[0])

        local = self.local_indices
        [*mapper(fill, np.array_split(local, len(local) * self.row_bytes // _BLOCK_BYTES + 1))]
        return values if self.local_mask is None else distributed.merge_disjoint(values)


def get_local_indices(local_mask: np.ndarray | None, row_count: int) -> np.ndarray:
    """Return the indices in `local_mask`, or all indices if it is None."""
    return np.arange(row_count) if local_mask is None else np.flatnonzero(local_mask)


def map_rows_lazily(fn: Callable[..., Any], arrays: Sequence[Any], dtype: Any = None) -> Any:
    """Return `fn(*arrays)` for a row-wise `fn`. It is deferred if any array is lazy."""
    if not any(isinstance(array, LazyArray) for array in arrays):
        return fn(*arrays)
    operands = [LazyArray.from_array(array) for array in arrays]
    empty = fn(*(np.empty((0, *operand.shape[1:]), operand.dtype) for operand in operands))
    return LazyArray(
        lambda rows: fn(*(np.asarray(operand.read(rows)) for operand in operands)),
        (len(operands[0]), *empty.shape[1:]),
        np.dtype(dtype or empty.dtype),
        next((operand.local_mask for operand in operands if operand.local_mask is not None), None),
    )


_take = jax.jit(lambda array, rows: jnp.take(array, rows, axis=0, mode="clip"))
