"""The voxels that some label values, or the names of Slicer's segments, select in an image."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from geomjax.io.formats.images import RawImage

_MAX_LABELS = 2000  # distinct values; an image with more holds intensities
_MAX_LABEL_FRACTION = 0.01  # distance of a value from an integer; more implies probabilities
# If no labels are given, more values or a larger foreground fraction also imply intensities.
_MAX_MERGED_LABELS, _MAX_FOREGROUND_FRACTION = 32, 0.98
_MAX_LISTED = 20  # labels in a message


class _Segment(NamedTuple):
    """`value` is None in files from before Slicer 4.11, where each segment fills a layer."""

    name: str
    identifier: str
    layer: int
    value: int | None


def select_voxels(
    image: RawImage, labels: Collection[int | str]
) -> tuple[np.ndarray, dict[str, bool]]:
    """Return the mask of `labels`, or of all, and whether each named segment is selected."""
    if not (segments := _parse_segments(image.segment_fields or {})):
        if names := [label for label in labels if isinstance(label, str)]:
            raise ValueError(
                f"it has no segment '{names[0]}': only Slicer's .seg.nrrd files have names; "
                "give the label's number"
            )
        return _select_values(image.layers, [*map(int, labels)]).any(axis=0), {}
    if not labels and not image.layers.any():
        raise ValueError("all its segments are empty")
    mask = np.zeros(image.layers.shape[1:], bool) if labels else (image.layers > 0).any(axis=0)
    selection = {_normalise_name(segment.name): not labels for segment in segments}
    for label in labels:
        if segment := _find_segment(segments, label, is_layered=len(image.layers) > 1):
            mask |= _select_segment(image.layers, segment)
            selection[_normalise_name(segment.name)] = True
        elif isinstance(label, int) and (voxels := (image.layers == label).any(axis=0)).any():
            mask |= voxels  # other programs add labels without updating Slicer's metadata
        else:
            listed = ", ".join(f"'{s.name}' ({s.value or 1})" for s in segments[:_MAX_LISTED])
            noun = "label" if isinstance(label, int) else "segment"
            raise ValueError(f"it has no {noun} {label!r}, only {listed}")
    return mask, selection


def select_labels(image: RawImage, labels: Collection[int | str]) -> np.ndarray:
    """Return the values of `labels`, or of all, with 0 elsewhere.

    Slicer numbers segments per file and layer, so a named one gets its position in `labels`.
    """
    mask, _ = select_voxels(image, labels)
    if any(isinstance(label, str) for label in labels):
        values = np.zeros(mask.shape, np.uint16)
        for number, label in enumerate(labels, 1):
            values[select_voxels(image, [label])[0]] = number
    elif len(image.layers) > 1 and labels:
        values = np.max([np.uint32(x) * select_voxels(image, [x])[0] for x in labels], axis=0)
    else:
        values = np.where(mask, image.layers.max(axis=0).round(), 0)
    return values.astype(np.min_scalar_type(int(values.max())))


def _select_segment(layers: np.ndarray, segment: _Segment) -> np.ndarray:
    if not 0 <= segment.layer < len(layers):
        raise ValueError(f"its segment '{segment.name}' is in a layer that it does not have")
    layer = layers[segment.layer]
    if not (mask := layer > 0 if segment.value is None else layer == segment.value).any():
        raise ValueError(f"its segment '{segment.name}' is empty")
    return mask


def _parse_segments(metadata: Mapping[str, str]) -> list[_Segment]:
    fields: dict[int, dict[str, str]] = {}
    for key, text in metadata.items():
        if match := re.fullmatch(r"Segment(\d+)_(\w+)", key):
            fields.setdefault(int(match[1]), {})[match[2]] = text.strip()
    segments = []
    for index, entry in sorted(fields.items()):
        identifier = entry.get("ID", f"Segment{index}")
        value = int(entry["LabelValue"]) if "LabelValue" in entry else None
        layer = int(entry.get("Layer", index if value is None else 0))
        segments.append(_Segment(entry.get("Name", identifier), identifier, layer, value))
    return segments


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _find_segment(segments: list[_Segment], label: int | str, is_layered: bool) -> _Segment | None:
    if isinstance(label, int):  # a name can be a number too, as for teeth
        default = 1 if is_layered else None
        matches = [s for s in segments if label == (s.value or default) or str(label) == s.name]
    else:
        matches = (
            [s for s in segments if s.name == label]
            or [s for s in segments if _normalise_name(s.name) == _normalise_name(label)]
            or [s for s in segments if s.identifier == label]
        )
    if len(matches) > 1:
        listed = " and ".join(f"'{s.name}' (ID {s.identifier})" for s in matches[:_MAX_LISTED])
        raise ValueError(f"label {label!r} matches the segments {listed}; give a name or an ID")
    return matches[0] if matches else None


def _select_values(voxels: np.ndarray, labels: list[int]) -> np.ndarray:
    mask = voxels > 0
    values = voxels[mask]
    present = np.unique(values)
    if not len(present):
        raise ValueError("it has no positive voxel")
    if len(present) > _MAX_LABELS or np.abs(present - present.round()).max() > _MAX_LABEL_FRACTION:
        raise ValueError("it holds intensities or probabilities, not labels; segment it first")
    if not labels and (len(present) > _MAX_MERGED_LABELS or mask.mean() > _MAX_FOREGROUND_FRACTION):
        raise ValueError(
            f"its {len(present)} values look like intensities or probabilities; if they are "
            "labels, name those of the structure"
        )
    if labels:
        present = present.round().astype(int)
        if absent := sorted(set(labels) - set(present.tolist())):
            listed = ", ".join(map(str, present[:_MAX_LISTED]))
            raise ValueError(f"it has no label {absent[0]}, only {listed}")
        mask[mask] = np.isin(values.round(), labels)
    return mask
