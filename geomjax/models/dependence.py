"""Blocks of dependent shapes, which folds and permutations must not separate."""

from typing import Any

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from geomjax._core.validation import host_only
from geomjax.mesh import Cohort
from geomjax.mesh.signatures import compute_signatures
from geomjax.spaces.representation import ShapeBatch
from geomjax.stats.inference.duplicates import merge_duplicates


@host_only()
def group_dependent_rows(shapes: Cohort | ArrayLike, persons: Any = None) -> Int[np.ndarray, " N"]:
    """Label the rows that are not independent: repeated shapes, and shapes of one person.

    Args:
        shapes: A cohort, or (N, V, d) vertices, in any pose and size.
        persons: (N,) identifiers, if some persons have several shapes.

    Returns:
        One integer per row. Pass them as `persons` to the functions that receive only scores, such
        as `separation`.

    Raises:
        InputError: If `persons` has another length, or a missing value.

    Examples:
        >>> vertices = gj.datasets.femur_cohort(12, 150).vertices
        >>> gj.group_dependent_rows(vertices[[0, 1, 2, 0]]).tolist()
        [0, 1, 2, 0]
    """
    cohort = shapes if isinstance(shapes, Cohort) else Cohort(shapes)
    return merge_duplicates(compute_signatures(cohort), persons)


def find_ordered_blocks(cohort: Cohort | ShapeBatch, persons: Any = None) -> np.ndarray:
    """Return the blocks, numbered in an order that depends on neither row order, pose nor unit."""
    if isinstance(cohort, Cohort):
        signatures = compute_signatures(cohort)
    else:
        signatures = np.asarray(cohort.stored, float).reshape(len(cohort), -1)
    blocks = merge_duplicates(signatures, persons)
    keys = (signatures * np.cos(np.arange(signatures.shape[1]))).sum(axis=1)
    block_keys = np.full(blocks.max() + 1, np.inf)
    np.fmin.at(block_keys, blocks, keys)
    return np.argsort(np.argsort(block_keys, kind="stable"))[blocks]
