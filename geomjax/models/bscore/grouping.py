"""The healthy and diseased groups of a B-score, and its strata."""

import re
from collections.abc import Hashable
from itertools import count
from numbers import Real
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from geomjax._core.validation import is_traced
from geomjax._core.values import is_number, normalise_category, normalise_labels
from geomjax.errors import InputError

_INTEGER = re.compile(r"([+-]?[0-9]{1,18})(\.0*)?")


class Grouping(NamedTuple):
    """The validated groups and strata of N subjects.

    Attributes:
        healthy: The (N,) mask of the healthy subjects.
        labels: The labels of the S strata, or None.
        healthy_by_stratum: The (S, N) mask of the healthy subjects in each stratum.
        stratum_suffixes: The phrase that names each stratum in a message.
        strata: The (N,) index of each subject's stratum.
    """

    healthy: np.ndarray
    labels: tuple[Hashable, ...] | None
    healthy_by_stratum: np.ndarray
    stratum_suffixes: list[str]
    strata: np.ndarray

    def list_requirements(self) -> list[tuple[np.ndarray, int, str]]:
        """Return the mask, the minimum size and the name of each group that a B-score needs."""
        strata = zip(self.healthy_by_stratum, self.stratum_suffixes, strict=True)
        healthy = [(members, 2, f"healthy{suffix}") for members, suffix in strata]
        return [(~self.healthy, 1, "diseased"), *healthy]

    def list_means(self) -> tuple[np.ndarray, list[str]]:
        """Return the masks and names of the means: healthy, diseased, and of several strata."""
        masks = [self.healthy, ~self.healthy, *self.healthy_by_stratum]
        names = ["The healthy mean", "The diseased mean"]
        if len(self.healthy_by_stratum) > 1:
            names += [f"The healthy mean{suffix}" for suffix in self.stratum_suffixes]
        return np.array(masks[: len(names)]), names


def validate_grouping(diseased: ArrayLike, strata: Any, subject_count: int) -> Grouping:
    """Return the grouping, or raise if it is too small for a B-score."""
    healthy = ~_validate_diseased(diseased, subject_count)
    labels, stratum = _validate_strata(strata, subject_count)
    masks = healthy & (stratum == np.arange(stratum.max() + 1)[:, None])
    suffixes = [""] if labels is None else [f" in stratum {label!r}" for label in labels]
    for suffix, members in zip(suffixes, masks, strict=True):
        if members.sum() < 2:
            raise InputError(
                f"A B-score needs at least 2 healthy shapes{suffix} to measure their spread, "
                f"and got {members.sum()}."
            )
    return Grouping(healthy, labels, masks, suffixes, stratum)


def _validate_diseased(diseased: ArrayLike, subject_count: int) -> np.ndarray:
    if is_traced(diseased):
        raise InputError("`diseased` must be concrete: close over a NumPy array.")
    diseased = np.asarray(diseased)
    if diseased.dtype != bool:
        raise InputError(
            f"`diseased` must be boolean, not {diseased.dtype}. Compare first, as in `grade >= 2`."
        )
    if diseased.shape != (subject_count,):
        raise InputError(f"`diseased` has shape {diseased.shape} for {subject_count} shapes.")
    if not diseased.any():
        raise InputError("A B-score needs at least 1 diseased shape, and got 0.")
    return diseased


def _validate_strata(
    strata: Any, subject_count: int
) -> tuple[tuple[Hashable, ...] | None, np.ndarray]:
    if strata is None:
        return None, np.zeros(subject_count, int)
    if is_traced(strata):
        raise InputError("`strata` must be concrete: close over a NumPy array.")
    if np.shape(strata) != (subject_count,):
        raise InputError(f"`strata` has shape {np.shape(strata)} for {subject_count} shapes.")
    values = normalise_labels(_to_python_values(strata))
    for i, value in enumerate(values):
        if value is None:
            raise InputError(
                f"Shape {i} has no stratum. Set its entry in strata, or remove the shape."
            )
    labels = tuple(sorted(set(values), key=lambda label: (isinstance(label, str), label)))
    return labels, index_strata(values, labels)


def _to_python_values(labels: Any) -> list[Any]:
    """Return labels as Python values, whatever array or list holds them."""
    values = np.asarray(labels, object).ravel()
    return [value.item() if hasattr(value, "item") else value for value in values]


def index_strata(labels: Any, known_labels: tuple[Hashable, ...]) -> np.ndarray:
    """Return the index of each label. Both 1 and "1.0" match the text "1"."""
    indices = {label: index for index, label in enumerate(known_labels)}
    indices = {
        number: index for index, number in _find_integer_labels(known_labels).items()
    } | indices
    values = _to_python_values(labels)
    numbers = {
        normalise_category(x): i
        for i, x in enumerate(known_labels)
        if isinstance(x, str) and is_number(x)
    }
    for value in dict.fromkeys(values):
        if isinstance(value, str) and value not in indices and normalise_category(value) in numbers:
            indices[value] = numbers[normalise_category(value)]
        if value not in indices:
            raise InputError(f"The stratum {value!r} is none of this B-score's: {known_labels}.")
    return np.array([indices[value] for value in values], np.int32).reshape(np.shape(labels))


def compute_stratum_codes(known_labels: tuple[Hashable, ...]) -> np.ndarray:
    """Return the integer that represents each stratum in a traced array."""
    integers = _find_integer_labels(known_labels)
    unused = (code for code in count() if code not in integers.values())
    return np.array(
        [integers[i] if i in integers else next(unused) for i in range(len(known_labels))]
    )


def look_up_strata(strata: Any, known_labels: tuple[Hashable, ...]) -> Any:
    """Return the index of each label. An unknown one raises, or gives -1 if it is traced."""
    if not is_traced(strata):
        return index_strata(strata, known_labels)
    strata, table = jnp.asarray(strata), compute_stratum_codes(known_labels)
    if jnp.issubdtype(strata.dtype, jnp.floating):
        if not all(isinstance(label, Real) for label in known_labels):
            raise InputError(
                f"Traced strata must be integers from stratum_index, got dtype {strata.dtype}."
            )
        table = np.array(known_labels, strata.dtype)
    matches = strata[..., None] == table
    return jnp.where(matches.any(axis=-1), matches.argmax(axis=-1), -1).astype(jnp.int32)


def _find_integer_labels(known_labels: tuple[Hashable, ...]) -> dict[int, int]:
    """Return the labels that are integers, by index. A table supplies them as text."""
    matches = (_INTEGER.fullmatch(str(+x if isinstance(x, bool) else x)) for x in known_labels)
    integers = {index: int(match[1]) for index, match in enumerate(matches) if match}
    return integers if len(set(integers.values())) == len(integers) else {}
