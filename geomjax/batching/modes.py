"""Control flow that works in both execution modes, so that an algorithm is written once.

If any operand is traced, an algorithm runs inside one compiled program. Otherwise the host drives
it, pass by pass, and its batch may be on a disk or spread over several processes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from geomjax._core.compat import eval_context
from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import matmul
from geomjax._core.fusion import cond_if_any
from geomjax._core.validation import is_traced
from geomjax.batching.batches import broadcast_if_distributed
from geomjax.batching.passes import load_batch


def get_array_module(*operands: Any) -> Any:
    """Return `jax.numpy` if traced, else NumPy, which keeps float64 and compiles nothing."""
    return jnp if is_traced(operands) else np


def as_array(value: Any, dtype: DTypeLike | None = None) -> Any:
    """Convert `value` to a NumPy array of `dtype`. A traced value keeps its own dtype."""
    return jnp.asarray(value) if is_traced(value) else np.asarray(value, dtype)


def multiply_matrices(first: Any, second: Any) -> Any:
    """Return `first @ second`: in NumPy unless traced, and in full precision on any device."""
    return matmul(first, second) if is_traced((first, second)) else np.matmul(first, second)


def can_stream(*operands: Any) -> bool:
    """Return whether the host can drive passes over these operands, without loading the batch."""
    return not is_traced(operands)


def enter_mode(*operands: Any) -> AbstractContextManager[Any]:
    """Evaluate concrete `operands` immediately, even while the caller traces something else."""
    return nullcontext() if is_traced(operands) else eval_context()


def run_algorithm(
    algorithm: Callable[..., Any], option: Any, batch: Any, *operands: Any, fuse: bool = False
) -> Any:
    """Return `algorithm(option, batch, *operands)`, for a hashable `option`.

    It runs as one program if anything is traced, or with `fuse`, which suits small batches.
    """
    if fuse or is_traced((batch, operands)):
        return _compile(algorithm)(option, load_batch(batch), *operands)
    with eval_context():
        return algorithm(option, batch, *operands)


def run_while[Carry](
    batch: Any, condition: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`lax.while_loop` for a `body` that passes over `batch`.

    On the host, every process continues from the carry of process 0, so all take the same branch.
    """
    if is_traced((batch, carry)):
        return lax.while_loop(condition, body, carry)
    carry = broadcast_if_distributed(batch, carry)
    while condition(jax.tree.map(np.asarray, carry)):
        carry = broadcast_if_distributed(batch, body(carry))
    return carry


def run_if_any[Tree](
    condition: Any, fn: Callable[[Any], Tree], argument: Any, otherwise: Tree
) -> Tree:
    """Return `fn(argument)` if the scalar `condition` holds, and skip `fn` if it does not."""
    if is_traced(condition):
        return cond_if_any(condition, fn, argument, otherwise)
    return fn(argument) if np.asarray(condition) else otherwise


def detach[Tree](tree: Tree) -> Tree:
    """`lax.stop_gradient`, which also accepts a lazy batch."""
    return lax.stop_gradient(tree) if is_traced(tree) else tree


def attach_derivative[Tree](value: Tree, rebuild: Callable[[], Tree], *operands: Any) -> Tree:
    """Return `rebuild()`, which equals `value` but is differentiable, if `operands` are traced."""
    return rebuild() if is_traced(operands) else value


@cache
def _compile(algorithm: Callable[..., Any]) -> Callable[..., Any]:
    return CachedProgram(algorithm, static_argnums=0)
