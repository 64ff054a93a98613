"""Collective operations between the processes of a distributed job.

All processes make the same calls in the same order. Every exchange begins with a fixed-size
header, so a failed process can report its error in whichever exchange the others are waiting.
"""

import hashlib
import json
from collections.abc import Generator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from geomjax._core.compat import eval_context
from geomjax.errors import HostError, InputError


class ProcessLostError(HostError):
    """A process has terminated without reporting an error, so no exchange is possible."""


def is_main_process() -> bool:
    return jax.process_index() == 0


def assign_local_rows(row_count: int) -> np.ndarray | None:
    """Return the mask of this process's rows (round-robin), or None if it is the only one."""
    process_count = jax.process_count()
    return (
        None if process_count == 1 else np.arange(row_count) % process_count == jax.process_index()
    )


def all_reduce_sum[Tree](tree: Tree) -> Tree:
    """Sum each array over the processes."""
    _begin_exchange()
    return jax.tree.map(lambda x: _all_reduce(np.asarray(x)), tree)


def merge_disjoint[Tree](tree: Tree) -> Tree:
    """Merge, bit for bit, arrays in which each entry is nonzero on at most one process."""
    _begin_exchange()
    return jax.tree.map(lambda x: _merge(np.asarray(x)), tree)


def broadcast_from_main[Tree](tree: Tree) -> Tree:
    """Return the arrays of process 0. All processes must pass the same shapes."""
    return merge_disjoint(tree if is_main_process() else jax.tree.map(np.zeros_like, tree))


def all_gather(value: Any) -> list[Any]:
    """Return the JSON-serialisable `value` of every process."""
    if jax.process_count() == 1:
        return [value]
    return [json.loads(message) for message in _begin_exchange(json.dumps(value).encode())]


def require_equal(value: Any, description: str) -> None:
    """Raise `InputError` unless all processes have the same JSON-serialisable `value`."""
    if jax.process_count() > 1:
        digests = all_gather(hashlib.sha256(json.dumps(value).encode()).hexdigest())
        if other := next((i for i, digest in enumerate(digests) if digest != digests[0]), None):
            raise InputError(
                f"Processes 0 and {other} have different {description}. "
                "Start all processes with the same arguments and files."
            )


def broadcast_first_available(array: np.ndarray | None) -> Any:
    """Return the first `array` that is not None, in process order."""
    if jax.process_count() == 1:
        return array
    for process, layout in enumerate(
        all_gather(array is not None and (array.shape, array.dtype.str))
    ):
        if layout:
            return merge_disjoint(array if process == jax.process_index() else np.zeros(*layout))
    return None


@contextmanager
def synchronise_errors() -> Generator[None]:
    """Make the block end with a barrier, and raise on all processes if it raises on any."""
    if jax.process_count() == 1:
        yield
        return
    _begin_exchange()  # connect while the processes are still synchronised
    try:
        yield
    except HostError:
        raise
    except Exception as error:
        _begin_exchange(failure=(str(error) or repr(error)).encode())
        raise
    _begin_exchange()


def _begin_exchange(message: bytes = b"", failure: bytes = b"") -> list[bytes]:
    """Gather a message from each process. Raise `HostError` if another reports a failure."""
    local_index, header = jax.process_index(), np.zeros((2, jax.process_count()), np.int32)
    header[:, local_index] = len(failure or message), bool(failure)
    lengths, failed = _all_reduce(header)
    if not lengths.any():
        return []
    ends = np.cumsum(lengths)
    # A length that is a power of two limits recompilation.
    text = np.zeros(1 << int(ends[-1]).bit_length(), np.uint8)
    text[ends[local_index] - lengths[local_index] : ends[local_index]] = np.frombuffer(
        failure or message, np.uint8
    )
    messages = [part.tobytes() for part in np.split(_merge(text), ends)[:-1]]
    if failed.any() and not failure:
        raise HostError(f"Process {failed.argmax()} failed: {messages[failed.argmax()].decode()}")
    return messages


def _merge(array: np.ndarray) -> np.ndarray:
    if not array.size:
        return array
    return _all_reduce(array.ravel().view(np.uint8)).view(array.dtype).reshape(array.shape)


def _all_reduce(array: np.ndarray) -> np.ndarray:
    sharding, add = _build_all_reduce()
    try:
        with eval_context():
            total = add(jax.make_array_from_process_local_data(sharding, array[None]))
            return np.array(total.addressable_data(0))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise ProcessLostError(
            "Another process of this job has died, or cannot be reached. Check its log, and "
            f"restart the job. ({str(error).splitlines()[0][:200]})"
        ) from error


@cache
def _build_all_reduce() -> tuple[NamedSharding, Any]:
    mesh = Mesh([jax.local_devices(i)[0] for i in range(jax.process_count())], "processes")
    replicated = NamedSharding(mesh, PartitionSpec())
    add = jax.jit(lambda x: x.sum(axis=0, dtype=x.dtype), out_shardings=replicated)
    return NamedSharding(mesh, PartitionSpec("processes")), add
