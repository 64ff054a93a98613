"""The thread count of the BLAS libraries that NumPy and SciPy call."""

import sys
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any


def limit_blas_threads() -> AbstractContextManager:
    """Return a context in which BLAS and LAPACK use one thread, in the whole process.

    Their threads busy-wait for each other after each small step of a decomposition. If a core is
    occupied, an `eigh` that takes one thread 50 ms takes seconds.
    """
    return _find_libraries(len(sys.modules)).limit(limits=1, user_api="blas")


@lru_cache(maxsize=1)
def _find_libraries(module_count: int) -> Any:
    """Search again only after an import. Each compiled program makes the search slower."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
