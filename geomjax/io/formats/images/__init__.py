"""Image files, of intensities or labels: one reader and one writer for each format."""

from pathlib import Path

import numpy as np

from geomjax.io.formats.images import dicom, itk_files, nifti, pictures
from geomjax.io.formats.images.raw_image import RawImage
from geomjax.io.formats.raw_mesh import check_limits

VOLUME_EXTENSIONS = *nifti.EXTENSIONS, *itk_files.EXTENSIONS
EXTENSIONS = *VOLUME_EXTENSIONS, *pictures.EXTENSIONS, *dicom.EXTENSIONS
WRITERS = {
    **dict.fromkeys(nifti.EXTENSIONS, nifti.write),
    **dict.fromkeys((".nrrd", ".mha"), itk_files.write),
    **dict.fromkeys(pictures.EXTENSIONS, pictures.write),
}


def get_extension(path: Path) -> str | None:
    """Return the extension of an image file in lower case, or None for another name."""
    return next(filter(path.name.lower().endswith, EXTENSIONS), None)


def read_raw_image(path: Path, keeps_palette: bool = False) -> RawImage:
    """Read a file or a DICOM directory. With `keeps_palette`, a palette's indices are the voxels.

    Raises:
        ValueError: With a clause about "it", if the file is invalid.
    """
    check_limits(n_bytes=path.stat().st_size)
    extension = None if path.is_dir() else get_extension(path)
    if extension in nifti.EXTENSIONS:
        image = nifti.read(path)
    elif extension in itk_files.EXTENSIONS:
        image = itk_files.read(path)
    elif extension in pictures.EXTENSIONS:
        image = pictures.read(path, keeps_palette)
    elif path.is_dir() or dicom.is_dicom_image(path):
        image = dicom.read(path)
    else:
        raise ValueError(f"it is not a known image format; save it as one of {', '.join(WRITERS)}")
    if not (np.isfinite(image.affine).all() and np.linalg.det(image.affine[:, :-1])):
        raise ValueError("its header declares voxels of zero size")
    if image.layers.dtype.kind not in "fiub" or not image.layers.size:
        raise ValueError(f"its voxels are {image.layers.dtype} {image.layers.shape[1:]}, not reals")
    return image
