"""DICOM files and series, through SimpleITK. No tag but the geometry leaves this module."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from geomjax.io.formats.images.itk_files import convert_from_itk, read_itk_image
from geomjax.io.formats.images.raw_image import RawImage
from geomjax.io.formats.raw_mesh import check_limits

EXTENSIONS = ".dcm", ".dicom", ".ima"

_HEAD_BYTES = 512  # hold the signature and the storage class
_SIGNATURE = slice(128, 132)
# Directory indices, presentation states, raw data, reports, documents and radiotherapy objects.
_OTHER_CLASS = re.compile(rb"1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(11|66|88|104|481)\b)")
_SERIES_TAG, _INSTANCE_TAG, _POSITION_TAG = "0020|000e", "0008|0018", "0020|0032"
_MAX_LOCALISER_SIZE = 3  # slices; such a series is ignored beside a larger one
_MAX_AXIS_ERROR = 1e-3  # between the pixel axes of one stack, relative to their length
_MAX_POSITION_ERROR = 0.1  # of a slice, in slice distances


class _Slice(NamedTuple):
    """One file. `layers` have three spatial axes."""

    layers: np.ndarray
    affine: np.ndarray
    series: str
    instance: str
    has_position: bool


def is_dicom_image(path: Path) -> bool:
    """Whether a file holds DICOM pixels, by its signature or else its extension."""
    if not path.is_file() or path.name.startswith("._"):  # macOS's resource forks
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    is_dicom = head[_SIGNATURE] == b"DICM" or path.suffix.lower() in EXTENSIONS
    return is_dicom and not _OTHER_CLASS.search(head)


def read(path: Path) -> RawImage:
    """Return a volume in LPS millimetres, or a single frame as a picture."""
    slices = _select_stack(_read_directory(path)) if path.is_dir() else [_read_slice(path)]
    if len(slices) > 1:
        return _stack_slices(slices)
    layers, affine, *_ = slices[0]
    if layers.shape[-1] > 1:
        return RawImage(layers, affine, "LPS", "mm")
    return RawImage(layers[..., 0].swapaxes(1, 2), np.eye(2, 3)[::-1])


def _read_slice(path: Path) -> _Slice:
    """ITK applies the rescale slope and intercept, and inverts MONOCHROME1."""
    image = read_itk_image(path, "GDCMImageIO")
    series, instance, position = (
        image.GetMetaData(tag) if image.HasMetaDataKey(tag) else ""
        for tag in (_SERIES_TAG, _INSTANCE_TAG, _POSITION_TAG)
    )
    layers, affine = convert_from_itk(image)
    layers = layers.astype(np.float32) if layers.dtype == np.float64 else layers
    return _Slice(layers, affine, series, instance or path.name, bool(position.strip()))


def _read_directory(directory: Path) -> list[_Slice]:
    slices, byte_count = [], 0
    for path in filter(is_dicom_image, sorted(directory.iterdir())):
        try:
            slices.append(_read_slice(path))
        except ValueError as error:
            raise ValueError(f"its file {path.name} is corrupt or truncated") from error
        check_limits(n_bytes=(byte_count := byte_count + slices[-1].layers.nbytes))
    if not slices:
        raise ValueError("it holds no DICOM images; give the directory of one series, or a file")
    # A file can be present twice, under two names.
    return [*{(x.instance, x.affine.tobytes()): x for x in slices}.values()]


def _select_stack(slices: list[_Slice]) -> list[_Slice]:
    """Return the only series of parallel slices that is not a localiser."""
    stacks: list[list[_Slice]] = []
    for item in slices:
        if stack := next((x for x in stacks if _are_parallel(x[0], item)), None):
            stack.append(item)
        else:
            stacks.append([item])
    sizes = [sum(x.layers.shape[-1] for x in stack) for stack in stacks]
    if len(stacks) > 1 and sum(size > _MAX_LOCALISER_SIZE for size in sizes) != 1:
        raise ValueError(
            f"it holds {len(stacks)} DICOM series, of up to {max(sizes)} slices; give each series "
            "its own directory"
        )
    return stacks[np.argmax(sizes)]


def _are_parallel(first: _Slice, second: _Slice) -> bool:
    axes = first.affine[:, :2]
    return (
        first.series == second.series
        and first.layers.shape == second.layers.shape
        and np.abs(second.affine[:, :2] - axes).max() <= _MAX_AXIS_ERROR * np.abs(axes).max()
    )


def _stack_slices(slices: list[_Slice]) -> RawImage:
    """Sort by position. The third axis joins the slices' origins, so a gantry tilt is kept."""
    if slices[0].layers.shape[-1] > 1 or not all(x.has_position for x in slices):
        raise ValueError(f"its {len(slices)} DICOM images are not slices; give one of the files")
    axes = slices[0].affine[:, :2]
    normal = np.cross(*axes.T)
    slices = sorted(slices, key=lambda x: normal @ x.affine[:, 3])
    origins = np.array([x.affine[:, 3] for x in slices])
    gaps = np.diff(origins @ normal) / np.linalg.norm(normal)
    if gaps.min() <= _MAX_AXIS_ERROR * gaps.max():
        raise ValueError(
            "it has several slices at one position, such as echoes or time points; give each "
            "volume its own directory"
        )
    step = (origins[-1] - origins[0]) / len(gaps)
    errors = origins - np.linspace(origins[0], origins[-1], len(slices))
    if np.linalg.norm(errors, axis=1).max() > _MAX_POSITION_ERROR * np.linalg.norm(step):
        raise ValueError(
            f"its slices are unevenly spaced, from {gaps.min():.3g} to {gaps.max():.3g} mm; add "
            "any missing ones, or resample the series"
        )
    layers = np.concatenate([x.layers.T for x in slices]).T
    return RawImage(layers, np.column_stack([axes, step, origins[0]]), "LPS", "mm")
