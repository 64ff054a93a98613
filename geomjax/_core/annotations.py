"""An `ArrayLike` that accepts lists for type checkers, and jaxtyping's shapes at run time."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
else:  # jaxtyping cannot subscript NumPy's, so `inspect.signature` would raise
    from jaxtyping import ArrayLike

__all__ = ["ArrayLike"]
