"""Correspondence between landmarks by their labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from geomjax.errors import InputError

type LandmarkLabels = tuple[str, ...]

ABSENT = -1  # the index of a landmark that a shape does not list

_DEFAULT_LABEL = re.compile(r"(.*)-([0-9]+)")  # Slicer's: the node's name and a counter
_SEPARATOR = re.compile(r"[\s_.:/|#()\[\]-]")
_NODE_NUMBER = re.compile(r"_?[0-9]+(?=.*-[0-9]+$)")  # the 3 in F_3-1
_MIN_RESIDUAL_RATIO = 2  # of squared Procrustes residuals, for one order to exclude another
_MAX_ASSIGNMENT_SIZE = 2000  # landmarks; the assignment problem takes cubic time
_MAX_LISTED_LABELS = 5  # in one message


def match_landmarks(
    labels: LandmarkLabels,
    expected: LandmarkLabels,
    vertices: np.ndarray | None = None,
    reference: np.ndarray | None = None,
    *,
    allow_absent: bool = False,
) -> np.ndarray | None:
    """Return the index in `labels` of each `expected` label, or None to keep the row order.

    Slicer never reuses the number of a deleted point. The numbers 1, 3, 4 can therefore be in the
    order of 1, 2, 3, or 4 can replace 2. The coordinates decide between such orders.

    Args:
        labels: The labels of one shape.
        expected: The labels of the reference.
        vertices: The shape's coordinates, if available.
        reference: The reference's coordinates, if available.
        allow_absent: Whether the shape may omit landmarks. Their index is `ABSENT`.

    Raises:
        InputError: If the labels differ or are ambiguous. The message is a clause about "it".
    """
    if labels == expected or not any(labels) or not any(expected):
        return None
    keys, expected_keys = _select_keys(labels, expected)
    is_unique = _is_unique(keys) and _is_unique(expected_keys)
    if is_unique and set(keys) == set(expected_keys):
        by_label = _drop_identity(_pair_keys(keys, expected_keys))
        if by_label is None or not _has_default_labels(labels):
            return by_label
        # A default label records the order of creation, which reordering the rows preserves.
        orders = [by_label, np.arange(len(keys))]
        best = _select_order(orders, vertices, reference)
        return by_label if best is None else _drop_identity(best)

    is_numbered = _is_numbered(labels) or _is_numbered(expected)
    is_subset = is_unique and set(keys) < set(expected_keys)
    if allow_absent and is_subset and not is_numbered:
        return _pair_keys(keys, expected_keys)
    if len(keys) != len(expected_keys) and not (allow_absent and is_subset):
        if is_unique and set(keys) & set(expected_keys):
            raise InputError(_describe_difference(labels, keys, expected, expected_keys))
        return None  # the caller reports the counts
    if is_unique and not is_numbered:
        raise InputError(_describe_difference(labels, keys, expected, expected_keys))

    candidates = _list_candidates(keys, expected_keys)
    order = (
        candidates[0] if len(candidates) == 1 else _select_order(candidates, vertices, reference)
    )
    if order is None and is_unique:
        raise InputError(
            "its landmark numbers have gaps or are out of order, as after a point is deleted and "
            "placed again, and its coordinates do not determine the order. Rename its landmarks "
            f"to {_list_labels(expected)}"
        )
    return None if order is None else _drop_identity(order)


def select_common_labels(files: Sequence[LandmarkLabels]) -> tuple[int, LandmarkLabels]:
    """Return the first index with the most common labels and order, and those labels.

    The labels lose a prefix that is Slicer's default or that differs between those files.
    """
    keys = {labels: _fold_labels(_strip_affixes(labels)) for labels in set(files)}
    members = {order: tuple(sorted(order)) for order in keys.values()}
    order_counts = Counter(keys[labels] for labels in files)
    member_counts = Counter(members[keys[labels]] for labels in files)

    def rank_order(order: LandmarkLabels) -> tuple[int, int, bool]:
        is_consecutive = order == tuple(map(str, range(1, len(order) + 1)))
        return member_counts[members[order]], order_counts[order], is_consecutive

    common = max(order_counts, key=rank_order)
    indices = [index for index, labels in enumerate(files) if keys[labels] == common]
    labels = Counter(files[index] for index in indices).most_common(1)[0][0]
    label_set = set(labels)
    is_shared = 2 * sum(set(other) == label_set for other in files) > member_counts[members[common]]
    has_prefix = not is_shared or _has_default_labels(labels)
    return indices[0], _strip_affixes(labels) if has_prefix else labels


def _select_keys(
    labels: LandmarkLabels, expected: LandmarkLabels
) -> tuple[LandmarkLabels, LandmarkLabels]:
    """Return both sets of labels in the least normalised form that pairs the most of them."""
    forms = [
        (given, _fold_labels(given), _fold_labels(_strip_affixes(given)))
        for given in (labels, expected)
    ]
    pairs = list(zip(*forms, strict=True))
    if _is_numbered(labels) or _is_numbered(expected):
        return _count_from_one(pairs[-1][0]), _count_from_one(pairs[-1][1])
    if all(map(_DEFAULT_LABEL.fullmatch, (*labels, *expected))):  # several nodes in each file
        pairs.append((_remove_node_numbers(labels), _remove_node_numbers(expected)))
    return max(pairs, key=lambda pair: len(set(pair[0]) & set(pair[1])))


def _remove_node_numbers(labels: LandmarkLabels) -> LandmarkLabels:
    return tuple(_NODE_NUMBER.sub("", label) for label in labels)


def _fold_labels(labels: LandmarkLabels) -> LandmarkLabels:
    """Ignore case, spacing, underscores and leading zeros."""
    texts = (unicodedata.normalize("NFKC", label).casefold() for label in labels)
    return tuple(re.sub(r"[\s_]+|(?<![0-9])0+(?=[0-9])", "", text) for text in texts)


def _strip_affixes(labels: LandmarkLabels) -> LandmarkLabels:
    """Remove Slicer's node name, or else the leading and trailing words that all labels share."""
    matches = [_DEFAULT_LABEL.fullmatch(label) for label in labels]
    numbers = tuple(m[2] if m else label for m, label in zip(matches, labels, strict=True))
    if any(matches) and _is_unique(numbers):
        prefixes = {match[1] for match in matches if match}
        names = {prefix.rstrip("_0123456789") for prefix in prefixes}
        if len(names) == len(labels) > 1:  # nasion-1, bregma-2: the counter is the creation order
            labels = tuple(match[1] for match in matches if match)
        elif all(matches) or len(prefixes) == 1:
            labels = numbers
    if len(set(labels)) < 2:
        return labels
    for _ in "prefix", "suffix":
        length = _measure_shared_words(labels)
        labels = tuple(label[length:][::-1] for label in labels)
    stem = _find_common_prefix(labels).rstrip("0123456789")  # as in LM1, LM2
    numbers = tuple(label.removeprefix(stem) for label in labels)
    return numbers if all(map(str.isdecimal, numbers)) else labels


def _measure_shared_words(labels: LandmarkLabels) -> int:
    """Return the length of the common prefix up to a separator, or a number before letters."""
    prefix = _find_common_prefix(labels)
    for length in range(len(prefix), 0, -1):
        last = prefix[length - 1]
        if _SEPARATOR.match(last) or (
            last.isdecimal() and all(label[length : length + 1].isalpha() for label in labels)
        ):
            return length
    return 0


def _find_common_prefix(labels: LandmarkLabels) -> str:
    first, last = min(labels), max(labels)
    return first[: next((i for i, c in enumerate(first) if c != last[i]), len(first))]


def _has_default_labels(labels: LandmarkLabels) -> bool:
    matches = [_DEFAULT_LABEL.fullmatch(label) for label in labels]
    return all(matches) and len({match[1] for match in matches if match}) == 1


def _is_numbered(labels: LandmarkLabels) -> bool:
    """Whether the labels are a program's counter, and not names that a person chose."""
    is_counter = all(label.isdecimal() or _DEFAULT_LABEL.fullmatch(label) for label in labels)
    return is_counter and all(map(str.isdecimal, _strip_affixes(labels)))


def _count_from_one(keys: LandmarkLabels) -> LandmarkLabels:
    is_zero_based = "0" in keys and all(map(str.isdecimal, keys))
    return tuple(str(int(key) + 1) for key in keys) if is_zero_based else keys


def _is_unique(keys: Collection[str]) -> bool:
    return all(keys) and len(set(keys)) == len(keys)


def _pair_keys(keys: Sequence[str], expected_keys: Sequence[str]) -> np.ndarray:
    """Pair equal keys, and then the remaining landmarks in their row order."""
    indices: dict[str, list[int]] = {}
    for index in reversed(range(len(keys))):
        indices.setdefault(keys[index], []).append(index)
    order = np.array([indices[key].pop() if indices.get(key) else ABSENT for key in expected_keys])
    unpaired = np.setdiff1d(np.arange(len(keys)), order)
    order[np.flatnonzero(order == ABSENT)[: len(unpaired)]] = unpaired
    return order


def _list_candidates(keys: LandmarkLabels, expected_keys: LandmarkLabels) -> list[np.ndarray]:
    """Return the distinct orders by row, by label and by the rank of a number."""
    by_row = np.full(len(expected_keys), ABSENT)
    by_row[: len(keys)] = np.arange(len(keys))
    ranks = []
    for given in keys, expected_keys:
        is_numeric = all(map(str.isdecimal, given))
        numbers = np.array([*map(float, given)]) if is_numeric else np.arange(len(given))
        ranks.append([*map(str, numbers.argsort(kind="stable").argsort())])
    orders = by_row, _pair_keys(keys, expected_keys), _pair_keys(*ranks)
    return list({order.tobytes(): order for order in orders}.values())


def _select_order(
    candidates: list[np.ndarray], vertices: np.ndarray | None, reference: np.ndarray | None
) -> np.ndarray | None:
    """Return the candidate that clearly fits the reference best, if no other order does."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial import procrustes
    from scipy.spatial.distance import cdist

    if vertices is None or reference is None or vertices.shape[1] != reference.shape[1]:
        return None
    differs_between_orders = np.ptp(candidates, axis=0) > 0
    fits = []
    for order in candidates:
        points = np.asarray(vertices, float)[order]
        present = (order != ABSENT) & np.isfinite(points + reference).all(axis=1)
        try:
            target, aligned, residual = procrustes(reference[present], points[present])
        except ValueError:  # fewer than two distinct points
            return None
        partial_residual = np.sum((target - aligned)[differs_between_orders[present]] ** 2)
        fits.append((partial_residual, residual, target, aligned, order))
    best, runner_up, *_ = sorted(fits, key=lambda fit: fit[0])
    partial_residual, residual, target, aligned, order = best
    if runner_up[0] <= _MIN_RESIDUAL_RATIO * partial_residual + 1e-12:
        return None
    if len(target) > _MAX_ASSIGNMENT_SIZE:
        return order
    # Several replaced points can give an order that is none of the candidates.
    costs = cdist(target, aligned, "sqeuclidean")
    min_residual = costs[linear_sum_assignment(costs)].sum()
    return order if residual <= _MIN_RESIDUAL_RATIO * min_residual + 1e-12 else None


def _drop_identity(order: np.ndarray) -> np.ndarray | None:
    return None if np.array_equal(order, np.arange(len(order))) else order


def _describe_difference(
    labels: LandmarkLabels,
    keys: LandmarkLabels,
    expected: LandmarkLabels,
    expected_keys: LandmarkLabels,
) -> str:
    clauses = []
    for verb, given, given_keys, other_keys in (
        ("lacks the landmarks", expected, expected_keys, set(keys)),
        ("has the extra landmarks", labels, keys, set(expected_keys)),
    ):
        pairs = zip(given, given_keys, strict=True)
        if unmatched := [label for label, key in pairs if key not in other_keys]:
            clauses.append(f"{verb.removesuffix('s' * (len(unmatched) == 1))} ")
            clauses[-1] += _list_labels(unmatched)
    return f"it {' and '.join(clauses)}. Every subject needs the same landmark labels"


def _list_labels(labels: Iterable[str]) -> str:
    quoted = [f"'{label}'" for label in labels]
    return ", ".join(quoted[:_MAX_LISTED_LABELS] + ["..."] * (len(quoted) > _MAX_LISTED_LABELS))
