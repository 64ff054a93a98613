"""Validation of arguments that may be traced."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from geomjax._core.compat import Tracer, eval_context
from geomjax.errors import InputError


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being transformed by JAX, so that the host cannot read it."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def is_known_true(condition: Any) -> bool:
    """Return whether `condition` is concrete and true everywhere. A traced one is not known."""
    return not is_traced(condition) and bool(np.asarray(condition).all())


def host_only[**P, R](remedy: str = "") -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function that reads its arguments on the host.

    Traced arguments raise an `InputError` that ends with `remedy`. Concrete arguments are evaluated
    immediately, even while the caller is being traced.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        name = getattr(function, "__qualname__", "").removesuffix(".__init__")

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            leaves = jax.tree.leaves((args, kwargs))
            if is_traced([getattr(leaf, "stored", leaf) for leaf in leaves]):  # also a Cohort's
                raise InputError(
                    f"{name} runs on the host and "
                    "requires concrete arguments: it cannot be traced by jit, vmap or grad. "
                    f"{remedy or 'Call it outside the transformed function.'}"
                )
            with eval_context():
                return function(*args, **kwargs)

        return call

    return decorate


def validate_positive(name: str, value: ArrayLike) -> Array:
    """Check that `value` is a positive finite scalar. An invalid traced value becomes NaN."""
    is_real_scalar = np.ndim(value) == 0 and (
        is_traced(value) or np.asarray(value).dtype.kind in "fiu"
    )
    if not (is_real_scalar and (is_traced(value) or 0 < np.asarray(value) < np.inf)):
        raise InputError(f"{name} must be one positive number, got {value!s}.")
    number = jnp.asarray(value, float)
    return number * jnp.where(number > 0, 1, jnp.nan) if is_traced(value) else number


def validate_integer(name: str, value: object, minimum: int) -> None:
    """Check that `value` is an integer of at least `minimum`."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise InputError(f"{name} must be an integer >= {minimum}, got {value!r}.")


def validate_allowances(allow: Collection[str], known: tuple[str, ...]) -> Collection[str]:
    """Return `allow` as a collection, after checking that it names only `known` checks."""
    allow = [allow] if isinstance(allow, str) else allow
    if unknown := set(allow) - set(known):
        choices = " or ".join(map(repr, known))
        raise InputError(f"allow must contain only {choices}, got {min(unknown)!r}.")
    return allow
