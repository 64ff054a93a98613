"""The selected labels of an image file, as voxels or as a surface."""

from collections.abc import Collection
from pathlib import Path

from geomjax._core.isosurface import extract_mask_surface
from geomjax.io.formats.frames import transform_shape
from geomjax.io.formats.images import VOLUME_EXTENSIONS, RawImage, read_raw_image
from geomjax.io.formats.raw_mesh import RawMesh, check_limits
from geomjax.io.formats.segments import select_labels, select_voxels

_NOT_A_VOLUME = "it is not one volume with one label in each voxel"


def is_image(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_EXTENSIONS)


def read_surface(labels: Collection[int | str], path: Path) -> tuple[RawMesh, dict[str, bool]]:
    """Return the surface in LPS with outward normals, and whether each segment is selected."""
    image = _read_label_layers(path)
    if len(image.geometry["shape"]) != 3:
        raise ValueError(_NOT_A_VOLUME)
    mask, selection = select_voxels(image, labels)
    points, faces = extract_mask_surface(mask)
    check_limits(len(points), len(faces))
    surface = transform_shape(RawMesh(points, faces), image.affine)
    return surface._replace(frame=image.frame, unit=image.unit), selection


def read_labels(labels: Collection[int | str], path: Path) -> RawImage:
    """Return a 2D or 3D image with one layer, in which only `labels` are not 0."""
    image = _read_label_layers(path)
    return image._replace(layers=select_labels(image, labels)[None])


def _read_label_layers(path: Path) -> RawImage:
    image = read_raw_image(path, keeps_palette=True)
    if len(image.layers) > 1 and image.segment_fields is None:
        raise ValueError(f"{_NOT_A_VOLUME}; export it as one label map")
    return image
