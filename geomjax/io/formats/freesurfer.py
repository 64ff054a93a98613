"""FreeSurfer's surfaces, read by nibabel and converted from scanner RAS to LPS."""

import re
from pathlib import Path

import numpy as np

from geomjax.io.formats.frames import convert_to_lps, transform_shape
from geomjax.io.formats.raw_mesh import RawMesh, check_limits

# FreeSurfer's surface coordinates give every volume these voxel axes (rows), and the centre 0.
SURFACE_AXES = np.array([[-1, 0, 0], [0, 0, -1], [0, 1, 0]])
_SCANNER_COORDINATES_TAG = np.array([2, 1], ">i4").tobytes()  # TAG_OLD_USEREALRAS, true
_FOOTER_BYTES = 4096  # after the faces; enough for the volume geometry


def is_freesurfer(path: Path) -> bool:
    """Test the magic number. These files have no common extension: lh.white, rh.pial, ..."""
    try:
        with path.open("rb") as file:
            return file.read(3) == b"\xff\xff\xfe"
    except OSError:
        return False


def read(path: Path) -> RawMesh:
    from nibabel.freesurfer import read_geometry

    with path.open("rb") as file:
        file.readline(), file.readline()
        counts = np.frombuffer(file.read(8), ">i4").tolist()
        check_limits(*counts)
        file.seek(12 * sum(counts), 1)
        footer = file.read(_FOOTER_BYTES)  # nibabel does not report the scanner coordinates tag
    to_scanner = np.eye(4)
    if re.search(rb"valid\s*=\s*1", footer) and not footer.startswith(_SCANNER_COORDINATES_TAG):
        rows = dict(re.findall(rb"(?m)^([xyzc])ras\s*=(.*)\n", footer))
        if len(rows) < 4:
            raise ValueError("its volume geometry is truncated")
        geometry = np.array([rows[key].split() for key in (b"x", b"y", b"z", b"c")], float)
        to_scanner = compute_scanner_transform(geometry[:3], geometry[3])
    return convert_from_ras(RawMesh(*read_geometry(path)), to_scanner)


def convert_from_ras(shape: RawMesh, to_scanner: np.ndarray) -> RawMesh:
    """Apply the affine `to_scanner`, and convert its RAS result to LPS."""
    shape = transform_shape(shape, to_scanner)
    return shape._replace(vertices=convert_to_lps(shape.vertices, "RAS"), frame="RAS", unit="mm")


def compute_scanner_transform(voxel_axes: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the affine from FreeSurfer's surface coordinates to those of the scanner."""
    return np.column_stack([voxel_axes.T @ SURFACE_AXES, centre])
