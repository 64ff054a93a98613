"""Comparison of the labels, curves and scales of a cohort's landmark files."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from geomjax.batching import distributed
from geomjax.errors import InputError
from geomjax.io.formats.points import measure_disparity
from geomjax.io.formats.tps import describe_missing_scale
from geomjax.mesh.landmark_labels import LandmarkLabels, match_landmarks, select_common_labels

OUTLINE_REMEDY = "For outlines, first use match_outlines."

_MAX_COMPARED_FILES = 100  # per process, to find one that is in a model's order


class LandmarkFile(NamedTuple):
    """The fields of `RawMesh` that are compared, with the file's name."""

    name: str
    labels: LandmarkLabels
    curve_sizes: tuple[int, ...]
    has_scale: bool | None

    @classmethod
    def from_json(cls, fields: list[Any]) -> LandmarkFile:
        name, labels, curve_sizes, has_scale = fields
        return cls(name, tuple(labels), tuple(curve_sizes), has_scale)


def compare_settings(
    files: Mapping[int, LandmarkFile], allow: Collection[str]
) -> Iterator[tuple[int, str]]:
    """Yield the rows that lack the others' scale, or divide their points into other curves."""
    requires_scale = "size" not in allow and any(file.has_scale for file in files.values())
    counts = Counter(file.curve_sizes for file in files.values() if file.curve_sizes)
    expected = counts.most_common(1)[0][0] if counts else ()
    for row, file in files.items():
        if requires_scale and file.has_scale is False:
            yield row, describe_missing_scale(file.name)
        if file.curve_sizes not in ((), expected):
            actual, majority = (
                " + ".join(map(str, sizes)) for sizes in (file.curve_sizes, expected)
            )
            yield (
                row,
                f"{file.name} is not in correspondence with the others: its curves have {actual} "
                f"points, not {majority}. Resample each curve to the same number of points. "
                f"{OUTLINE_REMEDY}",
            )


def select_model_order(
    labels: Mapping[int, LandmarkLabels],
    load_vertices: Callable[[int], np.ndarray | None],
    model: np.ndarray,
    is_distributed: bool,
) -> LandmarkLabels:
    """Return the files' common labels for a model without any, in the order that fits it best.

    `load_vertices` gives None for the rows of other processes.
    """
    _, common = select_common_labels([*labels.values()])
    shapes = ((row, shape) for row in labels if (shape := load_vertices(row)) is not None)
    fits = [[measure_disparity([model, x]), row] for row, x in islice(shapes, _MAX_COMPARED_FILES)]
    if is_distributed:
        fits = [fit for shard in distributed.all_gather(fits) for fit in shard]
    for _, row in sorted(fits):
        with suppress(InputError):
            order = match_landmarks(common, labels[int(row)])
            return common if order is None else tuple(common[index] for index in order)
    return common
