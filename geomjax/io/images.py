"""Reading and writing images."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.images import Image
from geomjax.io.atomic import PathLike, atomic_write
from geomjax.io.formats import images, label_images
from geomjax.io.formats.images import RawImage
from geomjax.io.formats.isolation import IMAGE_LIMIT_FACTOR, run_in_subprocess
from geomjax.io.meshes import create_read_error, to_native_array

# Labels need a lossless format, and an atomic write needs a single file.
_MASK_EXTENSIONS = {".nhdr": ".nrrd", ".mhd": ".mha", ".jpg": ".png", ".jpeg": ".png"}


class ImageGrid(NamedTuple):
    """What a mask needs to share the grid and the format of an image file, as JSON values."""

    extension: str
    affine: list[list[float]]
    unit: str | None
    geometry: Mapping[str, Any]


def read_image(path: PathLike) -> Image:
    """Read a grey or colour image in two or three dimensions.

    Args:
        path: A NIfTI, NRRD, MetaImage, DICOM, PNG, JPEG or TIFF file, or the directory of a DICOM
            series.

    Returns:
        An `Image` with NumPy voxels. A volume's world coordinates are LPS millimetres if its file
        states a frame and a unit. Those of a picture, and of a single DICOM frame, are pixels.

    Raises:
        InputError: If the file is missing, corrupt or of an unknown format, or the directory does
            not hold one evenly spaced series.

    Examples:
        >>> gj.write_image("ramp.png", gj.images.Image(np.arange(6).reshape(2, 3)))
        >>> gj.read_image("ramp.png").voxels.tolist()
        [[0, 1, 2], [3, 4, 5]]
    """
    return read_image_with_grid(Path(path))[0]


def read_image_with_grid(path: Path) -> tuple[Image, ImageGrid]:
    raw = _run_reader(images.read_raw_image, path)
    extension = None if path.is_dir() else images.get_extension(path)
    extension = _MASK_EXTENSIONS.get(extension or "", extension)
    if extension is None or extension not in images.WRITERS:  # DICOM
        extension = ".nii.gz" if len(raw.affine) == 3 else ".png"
    image = _create_image(raw)
    return image, ImageGrid(extension, image.affine[:-1].tolist(), image.unit, raw.geometry)


def read_label_image(path: Path, labels: Collection[int | str] = ()) -> Image:
    """Read the integer values of `labels`, or of all. The other voxels are 0."""
    return _create_image(_run_reader(partial(label_images.read_labels, labels), path))


@host_only()
def write_image(path: PathLike, image: Image) -> None:
    """Write an image atomically. Only JPEG changes the voxels.

    Args:
        path: The file, which ends in .nii, .nii.gz, .nrrd, .mha, .png, .jpg or .tif. Missing
            directories are created.
        image: A concrete image. A volume's coordinates are assumed to be LPS.

    Raises:
        InputError: If the format cannot store the image's voxels or affine, or `image` is traced.
        OSError: If the file cannot be written.

    Examples:
        >>> image = gj.images.Image(np.ones((4, 4, 4)), np.diag([2, 2, 3, 1]))
        >>> gj.write_image("cube.nii.gz", image)
        >>> gj.read_image("cube.nii.gz").spacing.tolist()
        [2.0, 2.0, 3.0]
    """
    if not isinstance(image, Image):
        raise InputError(f"image must be an Image, got {type(image).__name__}.")
    layers = np.moveaxis(to_native_array(image.voxels).reshape(*image.grid_shape, -1), -1, 0)
    _write_raw_image(Path(path), RawImage(layers, np.asarray(image.affine)[:-1], None, image.unit))


def write_mask(path: Path, voxels: np.ndarray, grid: ImageGrid) -> None:
    """Write labels with the header geometry of the file that `grid` describes."""
    affine = np.array(grid.affine)
    _write_raw_image(path, RawImage(voxels[None], affine, None, grid.unit, grid.geometry))


def _run_reader(read: Any, path: Path) -> RawImage:
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist. Correct the path.")
        if path.is_file() and not path.stat().st_size:
            raise InputError(f"{path} is empty. Copy or export it again.")
        return run_in_subprocess(read, path, IMAGE_LIMIT_FACTOR)
    except InputError, ChildProcessError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
    except ValueError as error:
        raise create_read_error(path, str(error)) from error


def _create_image(raw: RawImage) -> Image:
    layers, affine, _, unit, *_ = raw.drop_flat_axis()
    voxels = layers[0] if len(layers) == 1 else np.moveaxis(layers, 0, -1)
    voxels = voxels.astype(voxels.dtype.newbyteorder("="), copy=False)
    return Image(voxels, np.vstack([affine, np.eye(len(affine) + 1)[-1]]), unit and "mm")


def _write_raw_image(path: Path, image: RawImage) -> None:
    if (extension := images.get_extension(path)) not in images.WRITERS:
        raise InputError(f"{path} cannot be written. Use {', '.join(images.WRITERS)}.")
    with atomic_write(path, extension) as temporary_path:
        try:
            images.WRITERS[extension](temporary_path, image)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{path} cannot be written: {error}.") from error
