"""The per-vertex values of a cohort's files, which need not all have the same ones."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

# The name, the shape at one vertex and the dtype of each array of a file, as JSON values.
type ValueSignature = list[tuple[str, tuple[int, ...], str]]

_NORMAL_NAMES = {"nx", "ny", "nz", "Normals"}  # they depend on the pose of each file


class ValueSelection(NamedTuple):
    """The values to store: those in `names` and, with `keeps_others`, all others but normals."""

    names: Collection[str] = ()
    keeps_others: bool = True

    def select(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: array
            for name, array in values.items()
            if name in self.names or (self.keeps_others and name not in _NORMAL_NAMES)
        }


def describe_values(values: Mapping[str, np.ndarray]) -> ValueSignature:
    return [(name, array.shape[1:], array.dtype.str) for name, array in values.items()]


def merge_signatures(
    signatures: Iterable[ValueSignature], has_gaps: bool
) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """Return each name's most common shape, and a dtype that holds NaN if some file needs it."""
    shapes: dict[str, Counter[tuple[int, ...]]] = {}
    dtypes: dict[str, set[str]] = {}
    file_count = 0
    for signature in signatures:
        file_count += 1
        for name, shape, dtype in signature:
            shapes.setdefault(name, Counter())[tuple(shape)] += 1
            dtypes.setdefault(name, set()).add(dtype)
    merged = {}
    for name, counts in shapes.items():
        [(shape, count)] = counts.most_common(1)
        floats = ["f4"] if has_gaps or count < file_count else []
        merged[name] = shape, np.result_type(*dtypes[name], *floats).newbyteorder("=")
    return merged
