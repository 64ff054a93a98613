"""Direct solves with sparse matrices on the host, for meshes that are each used once."""

from collections.abc import Callable

import numpy as np
from scipy import sparse


def factorise_positive_definite(matrix: sparse.sparray) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function that solves with a symmetric positive definite `matrix`."""
    from scipy.sparse.linalg import splu  # slow to import

    options = {"SymmetricMode": True}
    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options).solve
