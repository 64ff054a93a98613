"""NIfTI images, through nibabel."""

import gzip
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from geomjax.io.formats.frames import convert_to_lps, convert_to_millimetres
from geomjax.io.formats.images.raw_image import RawImage
from geomjax.io.formats.raw_mesh import check_limits

EXTENSIONS = ".nii", ".nii.gz"

_UNITS = {1: "m", 2: "mm", 3: "um"}
_SCANNER_CODE = 1
_MAX_CHANNEL_COUNT = 4  # along the fourth axis; a longer one is a time series
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d"),
    *("qoffset_x", "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z"),
)


def read(path: Path) -> RawImage:
    import nibabel

    image = nibabel.load(path, mmap=False)
    assert isinstance(image, nibabel.Nifti1Image)
    header, shape = image.header, [*map(int, image.shape)]
    check_limits(n_bytes=prod(shape) * image.get_data_dtype().itemsize)
    if len(shape) > 3 and shape[3] > _MAX_CHANNEL_COUNT:
        raise ValueError(f"it is not one volume, but a series of {shape[3]}; export one of them")
    if path.suffix.lower() == ".gz":  # nibabel does not verify the checksum
        with gzip.open(path) as file:
            while file.read(2**24):
                check_limits(n_bytes=file.tell())
    affine, frame = _select_affine(header)
    unit = _UNITS.get(int(header["xyzt_units"]) & 0b111)
    affine = convert_to_millimetres(convert_to_lps(affine[:3].T, frame).T, unit)
    voxels = np.asanyarray(image.dataobj)
    if voxels.dtype.names:  # RGB or RGBA
        voxels = structured_to_unstructured(voxels)[..., :3]
    layers = np.moveaxis(voxels.reshape(*[*shape, 1, 1][:3], -1), -1, 0)
    fields = {name: header[name].tolist() for name in _GEOMETRY_FIELDS}
    return RawImage(layers, affine, frame, unit, {"fields": fields, "shape": shape[:3]})


def _select_affine(header: Any) -> tuple[np.ndarray, str | None]:
    """Choose between the qform and the sform as ITK does, and hence Slicer."""
    qform_code, sform_code = header["qform_code"], header["sform_code"]
    if not qform_code and not sform_code:  # Method 1 of nifti1.h; nibabel would flip x
        return np.diag([*header["pixdim"][1:4], 1.0]), None
    if sform_code == _SCANNER_CODE or not qform_code:
        return header.get_sform(), "RAS"
    qform = header.get_qform()
    if sform_code and np.linalg.det(qform) * np.linalg.det(header.get_sform()) < 0:
        raise ValueError(
            "its qform and sform are mirror images, so left and right are ambiguous; set "
            "qform_code or sform_code to 0 for the wrong one"
        )
    return qform, "RAS"


def write(path: Path, image: RawImage) -> None:
    import nibabel

    layers = image.layers
    shape = image.geometry.get("shape", layers.shape[1:])
    if len(layers) > 1:  # the fifth axis holds vectors
        shape = *[*shape, 1, 1][:4], len(layers)
    result = nibabel.Nifti1Image(
        np.moveaxis(layers, 0, -1).reshape(shape), None, dtype=layers.dtype
    )
    if image.geometry:
        for name, value in image.geometry["fields"].items():
            result.header[name] = value
    else:
        affine, dimension = np.eye(4), len(image.affine)
        affine[:dimension, [*range(dimension), 3]] = image.affine
        affine[:3] = convert_to_lps(affine[:3].T, "RAS").T  # the conversion is its own inverse
        result.header.set_qform(affine, _SCANNER_CODE)
        result.header.set_sform(affine, _SCANNER_CODE)
        result.header.set_xyzt_units(image.unit)
    if len(layers) > 1:
        result.header.set_intent("vector")
    nibabel.save(result, path)
