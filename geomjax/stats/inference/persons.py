"""Rows that belong to one person, such as two knees or several visits, are not independent."""

from typing import Any

import numpy as np

from geomjax._core.values import is_missing
from geomjax.errors import InputError

DEFAULT_FOLD_COUNT = 5


def index_persons(persons: Any, row_count: int) -> np.ndarray:
    """Return each row's person, indexed in order of appearance. None makes all distinct."""
    if persons is None:
        return np.arange(row_count)
    if np.shape(persons) != (row_count,):
        raise InputError(f"persons must have shape ({row_count},), got {np.shape(persons)}.")
    indices: dict[Any, int] = {}
    for i, name in enumerate(names := np.asarray(persons, object).tolist()):
        if name is None or name != name or (isinstance(name, str) and is_missing(name)):
            raise InputError(f"Subject {i} has no person. Add an identifier.")
        indices.setdefault(name, len(indices))
    return np.array([indices[name] for name in names], int)


def classify_persons(classes: np.ndarray, person: np.ndarray) -> np.ndarray:
    """Return an integer per person that identifies the set of classes of their rows."""
    names, index = np.unique(classes, return_inverse=True)
    has_class = np.zeros((person.max() + 1, len(names)), bool)
    has_class[person, index] = True
    return np.unique(has_class, axis=0, return_inverse=True)[1].ravel()


def assign_folds(
    classes: np.ndarray, person: np.ndarray, fold_count: int, seed: int, partition_count: int
) -> np.ndarray:
    """Return each row's fold in `partition_count` random partitions, stratified by person class."""
    person_classes = classify_persons(classes, person)
    keys = person_classes + np.random.default_rng(seed).random(
        (partition_count, len(person_classes))
    )
    return keys.argsort(axis=1).argsort(axis=1)[:, person] % fold_count
