"""GIFTI surfaces, read by nibabel and converted from scanner RAS to LPS."""

import re
from collections.abc import Mapping
from math import prod
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from geomjax.io.formats.frames import convert_to_lps
from geomjax.io.formats.freesurfer import SURFACE_AXES, compute_scanner_transform, convert_from_ras
from geomjax.io.formats.raw_mesh import NO_FACES, RawMesh, check_limits, pad_to_3d

_SCANNER, _ALIGNED, _UNKNOWN = (
    f"NIFTI_XFORM_{name}" for name in ("SCANNER_ANAT", "ALIGNED_ANAT", "UNKNOWN")
)


def read(path: Path) -> RawMesh:
    from nibabel.gifti import GiftiImage

    transforms = _read_header(path)
    image = GiftiImage.from_filename(path, mmap=False)
    points, triangles = map(image.get_arrays_from_intent, ("pointset", "triangle"))
    if len(points) != 1 or len(triangles) > 1:
        raise ValueError(f"it holds {len(points)} surfaces, where one is needed, as in .surf.gii")
    vertices = points[0].data
    values = {
        array.meta.get("Name") or f"values{i}": array.data
        for i, array in enumerate(image.darrays)
        if array not in points + triangles and len(array.data) == len(vertices)
    }
    shape = RawMesh(vertices, triangles[0].data if triangles else NO_FACES, values)
    to_scanner = _select_transform(transforms, {**image.meta, **points[0].meta})
    return shape if to_scanner is None else convert_from_ras(shape, to_scanner)


def write(path: Path, shape: RawMesh) -> None:
    """Write float32 and int32 arrays in RAS, as the standard requires."""
    from nibabel.gifti import GiftiCoordSystem, GiftiDataArray, GiftiImage

    points = convert_to_lps(pad_to_3d(shape.vertices), "RAS")  # the conversion is its own inverse
    system = GiftiCoordSystem(_SCANNER, _SCANNER)
    arrays = [GiftiDataArray(points.astype("f4"), "pointset", coordsys=system)]
    if len(shape.faces):
        arrays.append(GiftiDataArray(shape.faces, "triangle"))
    for name, values in shape.values.items():
        downcast = values.astype("f4" if values.dtype.kind == "f" else "i4")
        arrays.append(GiftiDataArray(downcast, "shape", meta={"Name": name}))
    path.write_bytes(GiftiImage(darrays=arrays).to_bytes())


def _read_header(path: Path) -> list[tuple[str, str, np.ndarray]]:
    """Apply the size limits, and return the source, target and matrix of each transform.

    nibabel keeps only the last transform, and decompresses the arrays as it parses.
    """
    transforms, byte_count = [], 0
    for array in ElementTree.parse(path).iter("DataArray"):
        sizes = [int(size) for name, size in array.items() if re.fullmatch(r"Dim\d", name)]
        byte_count += 4 * prod(sizes)
        is_points = array.get("Intent") == "NIFTI_INTENT_POINTSET"
        row_count = int(array.get("Dim0", 0))
        check_limits(row_count * is_points, row_count, n_bytes=byte_count)
        for element in array.iter("CoordinateSystemTransformMatrix") if is_points else ():
            source, target, matrix = (
                element.findtext(name, "").strip()
                for name in ("DataSpace", "TransformedSpace", "MatrixData")
            )
            affine = np.array(matrix.split(), float).reshape(4, 4) if matrix else np.eye(4)
            if np.linalg.det(affine[:3, :3]):  # zeros are a placeholder
                transforms.append((source or _UNKNOWN, target or _UNKNOWN, affine))
    return transforms


def _select_transform(
    transforms: list[tuple[str, str, np.ndarray]], metadata: Mapping[str, str]
) -> np.ndarray | None:
    """Return the affine to the subject's RAS coordinates, or None if the file states no frame."""
    for _, target, affine in transforms:
        if target == _SCANNER:
            return affine
    if any(source != _UNKNOWN for source, _, _ in transforms):
        return np.eye(4)
    if "VolGeomC_R" in metadata:
        axes = [
            [metadata.get(f"VolGeom{axis}_{c}", x) for c, x in zip("RAS", row, strict=True)]
            for axis, row in zip("XYZ", SURFACE_AXES, strict=True)
        ]
        centre = [metadata[f"VolGeomC_{c}"] for c in "RAS"]
        return compute_scanner_transform(np.array(axes, float), np.array(centre, float))
    stated = [(t, a) for _, t, a in transforms if t != _UNKNOWN or not np.allclose(a, np.eye(4))]
    for target, affine in stated:
        # A normalisation to an atlas would remove the subject's size and proportions.
        is_rigid = np.allclose(affine[:3, :3].T @ affine[:3, :3], np.eye(3), atol=1e-4)
        if is_rigid or target in (_ALIGNED, _UNKNOWN):
            return affine
    is_anatomical = any(name.startswith(("Anatomical", "GeometricType")) for name in metadata)
    return np.eye(4) if stated or is_anatomical else None
