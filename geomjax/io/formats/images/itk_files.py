"""NRRD and MetaImage files, through SimpleITK."""

import re
import zlib
from collections.abc import Sequence
from itertools import takewhile
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from geomjax.io.formats.frames import convert_to_millimetres
from geomjax.io.formats.images.raw_image import RawImage
from geomjax.io.formats.raw_mesh import check_limits

EXTENSIONS = ".nrrd", ".nhdr", ".mha", ".mhd"

_NRRD_FRAMES = {
    "right-anterior-superior": "RAS",
    "left-anterior-superior": "LAS",
    "left-posterior-superior": "LPS",
}
_NO_UNIT = re.compile(r"(?i)\?*|none|unknown|px|(pi|vo)xels?")
_META_UNIT_KEY = "ITK_VoxelUnits"


def read(path: Path) -> RawImage:
    is_meta = path.suffix.lower() in (".mha", ".mhd")
    image = read_itk_image(path, "MetaImageIO" if is_meta else "NrrdImageIO")
    if image.GetDimension() > 3:
        raise ValueError("it is not one volume, but a series; export one of them")
    metadata = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    segment_fields = {key: text for key, text in metadata.items() if re.match(r"Segment\d+_", key)}
    is_segmentation = (
        metadata.get("NRRD_kinds[pixel]") == "list"
        or ".seg." in path.name.lower()
        or segment_fields
    )
    frame: str | None
    if is_meta:
        _check_compressed(path)
        frame, units = "LPS", [metadata.get(_META_UNIT_KEY, "")]
    else:
        frame, units = _read_nrrd_space(path)
    layers, stored_affine = convert_from_itk(image)
    affine, unit = _apply_axis_units(stored_affine, units)
    geometry = {"affine": stored_affine.tolist(), "shape": image.GetSize(), "units": units}
    return RawImage(
        layers, affine, frame, unit, geometry, segment_fields if is_segmentation else None
    )


def read_itk_image(path: Path, io_name: str) -> Any:
    """Return a SimpleITK image, after checking the size that its header declares."""
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(io_name)
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        sample = SimpleITK.Image([1, 1], reader.GetPixelID(), 1)
        voxel_bytes = reader.GetNumberOfComponents() * sample.GetSizeOfPixelComponent()
        check_limits(n_bytes=prod(reader.GetSize()) * voxel_bytes)
        return reader.Execute()
    except RuntimeError as error:  # its message mainly names ITK's source files
        raise ValueError("it is corrupt or truncated, or its data file is missing") from error


def convert_from_itk(image: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the (L, *grid) layers and the (d, d + 1) affine."""
    import SimpleITK

    axes = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
    layers = SimpleITK.GetArrayFromImage(image).T.reshape(-1, *image.GetSize())
    return layers, np.column_stack([axes, image.GetOrigin()])


def write(path: Path, image: RawImage) -> None:
    import SimpleITK

    affine = np.array(image.geometry.get("affine", image.affine))
    units = [*filter(None, image.geometry.get("units", [image.unit] * len(affine)))]
    layers = image.layers.reshape(-1, *image.geometry.get("shape", image.layers.shape[1:]))
    is_vector = len(layers) > 1
    result = SimpleITK.GetImageFromArray((layers if is_vector else layers[0]).T, is_vector)
    spacing = np.linalg.norm(affine[:, :-1], axis=0)
    result.SetSpacing(spacing.tolist())
    result.SetDirection((affine[:, :-1] / spacing).ravel().tolist())
    result.SetOrigin(affine[:, -1].tolist())
    if units and path.suffix == ".mha":
        result.SetMetaData(_META_UNIT_KEY, units[0])
    SimpleITK.WriteImage(result, str(path), useCompression=True)
    if units and path.suffix == ".nrrd":  # ITK does not write this field
        quoted = " ".join(f'"{unit}"' for unit in (units * len(affine))[: len(affine)])
        path.write_bytes(
            path.read_bytes().replace(b"\n\n", f"\nspace units: {quoted}\n\n".encode(), 1)
        )


def _read_nrrd_space(path: Path) -> tuple[str | None, list[str]]:
    """Return the frame and units. ITK converts the first to LPS, and drops the second."""
    with path.open(encoding="utf-8", errors="replace") as file:
        pairs = (line.partition(": ") for line in takewhile(str.strip, file))
        fields = {name.lower().replace(" ", ""): value.strip() for name, _, value in pairs}
    space = fields.get("space", "").lower().replace(" ", "-")
    frame = space.upper() if space.upper() in _NRRD_FRAMES.values() else _NRRD_FRAMES.get(space)
    return frame, re.findall(r'"([^"]*)"', fields.get("spaceunits") or fields.get("units", ""))


def _apply_axis_units(affine: np.ndarray, units: Sequence[str]) -> tuple[np.ndarray, str | None]:
    """Scale the rows of `affine` to millimetres. `units` has one entry, or one for each row."""
    if not (units := [unit for unit in units if not _NO_UNIT.fullmatch(unit)]):
        return affine, None
    if len(set(units)) > 1 and len(units) != len(affine):
        raise ValueError(f"it has the units {', '.join(units)} for {len(affine)} axes")
    factors = np.array([convert_to_millimetres(np.ones(1), unit) for unit in units])
    factors = factors if len(units) == len(affine) else factors[0]
    return affine * factors, "/".join(dict.fromkeys(units))


def _check_compressed(path: Path) -> None:
    """ITK ignores the checksum of a MetaImage."""
    header, _, rest = path.read_bytes().partition(b"ElementDataFile")
    name, _, data = rest.partition(b"\n")
    if re.search(rb"(?i)CompressedData\s*=\s*T", header):
        name = name.strip(b" =\r")
        data = data if name.upper() == b"LOCAL" else (path.parent / name.decode()).read_bytes()
        zlib.decompress(data, wbits=47)  # zlib's header or gzip's
