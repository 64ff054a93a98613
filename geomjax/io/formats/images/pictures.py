"""PNG, JPEG and TIFF files, through Pillow. A TIFF file of several pages is a volume."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from geomjax.io.formats.frames import convert_to_millimetres, parse_unit
from geomjax.io.formats.images.raw_image import RawImage
from geomjax.io.formats.raw_mesh import check_limits

TIFF_EXTENSIONS = ".tif", ".tiff"
EXTENSIONS = ".png", ".jpg", ".jpeg", *TIFF_EXTENSIONS

_FORMATS = "PNG", "JPEG", "TIFF"
_SUBFILE_TAG, _DESCRIPTION_TAG, _RESOLUTION_TAGS = 254, 270, (283, 282)  # y, then x
_REDUCED_RESOLUTION_FLAG = 1
_JPEG_QUALITY = 95


def read(path: Path, keeps_palette: bool) -> RawImage:
    """Return voxels by page, row and column, as a viewer shows them. Transparency is ignored."""
    from PIL import Image, ImageSequence

    with Image.open(path, formats=_FORMATS) as file:
        file.verify()  # decoding skips the checksums of a PNG file
    with Image.open(path, formats=_FORMATS) as file:
        tags = dict(getattr(file, "tag_v2", {}))
        pages: list[np.ndarray] = []
        for page in ImageSequence.Iterator(file) if file.format == "TIFF" else [file]:
            is_reduced = getattr(page, "tag_v2", {}).get(_SUBFILE_TAG, 0) & _REDUCED_RESOLUTION_FLAG
            if not (pages and is_reduced):
                pages.append(_decode_page(page, keeps_palette))
                check_limits(n_bytes=len(pages) * pages[0].nbytes)
    if len({page.shape for page in pages}) > 1:
        raise ValueError("its pages differ in size; save one picture or one stack")
    layers = np.moveaxis(np.array(pages), -1, 0)
    layers = layers[:1] if (layers == layers[:1]).all() else layers
    description = str(tags.get(_DESCRIPTION_TAG, ""))
    if len(pages) > 1 and re.search(r'\b(channels|frames|Size[CT])="?(?!1\b)\d', description):
        raise ValueError("its pages are channels or time points; save one channel of one volume")
    if len(pages) == 1:
        return RawImage(layers[:, 0], np.eye(2, 3)[::-1])
    spacing, unit = _read_stack_spacing(tags, description)
    return RawImage(layers, (np.eye(3, 4) * spacing[:, None])[::-1], None, unit)


def _decode_page(page: Any, keeps_palette: bool) -> np.ndarray:
    """Return (rows, columns, channels) values."""
    from PIL import ImageOps

    page = ImageOps.exif_transpose(page)
    if page.mode == "1":
        return np.array(page).astype(np.uint8)[..., None]
    if page.mode in ("LA", "La"):
        page = page.getchannel(0)
    elif len(page.getbands()) > 1 or (page.mode == "P" and not keeps_palette):
        page = page.convert("RGB")
    return np.atleast_3d(np.array(page))


def _read_stack_spacing(tags: dict[int, Any], description: str) -> tuple[np.ndarray, str | None]:
    """Return the distances between pages, rows and columns, from ImageJ's calibration."""
    fields = dict(re.findall(r"(?m)^(\w+)=(.*)$", description))
    if "ImageJ" not in fields:
        return np.ones(3), None
    pixel_sizes = [1 / float(tags.get(tag, 1)) for tag in _RESOLUTION_TAGS]
    unit = parse_unit(fields.get("unit", "").replace(r"\u00B5", "u"))
    spacing = np.array([abs(float(fields.get("spacing", 1))), *pixel_sizes])
    return convert_to_millimetres(spacing, unit), unit


def write(path: Path, image: RawImage) -> None:
    from PIL import Image

    axes, is_tiff = image.affine[::-1, :-1], path.suffix in TIFF_EXTENSIONS
    order, spacing = np.abs(axes).argmax(axis=1), axes.max(axis=1)
    is_volume = len(axes) == 3
    expected = np.eye(len(axes))[order] * (spacing[:, None] if is_volume else 1)
    if image.affine[:, -1].any() or not np.array_equal(axes, expected):
        raise ValueError("the format cannot store the image's affine; use .nii.gz, .nrrd or .mha")
    if is_volume and not is_tiff:
        raise ValueError("the format cannot store a volume; use .nii.gz, .nrrd, .mha or .tif")
    voxels = _cast_exactly(image.layers, path.suffix).transpose(*(order + 1), 0)
    voxels = voxels[..., 0] if len(image.layers) == 1 else voxels
    first, *others = map(Image.fromarray, voxels if is_volume else [voxels])
    options: dict[str, Any] = {"compression": "tiff_deflate"} if is_tiff else {}
    if is_volume:
        fields = {"ImageJ": "1.54", "images": len(voxels), "slices": len(voxels)}
        fields |= {"spacing": spacing[0], "unit": "mm" if image.unit else "pixel"}
        options |= {"save_all": True, "append_images": others, "resolution_unit": 1}
        options |= {"y_resolution": 1 / spacing[1], "x_resolution": 1 / spacing[2]}
        options["description"] = "".join(f"{key}={value}\n" for key, value in fields.items())
    elif path.suffix.startswith(".jp"):
        options["quality"] = _JPEG_QUALITY
    first.save(path, **options)


def _cast_exactly(layers: np.ndarray, suffix: str) -> np.ndarray:
    """Return `layers` in a dtype that the format stores, and that keeps every value."""
    if len(layers) not in (1, 3):
        raise ValueError(f"the format stores 1 or 3 channels, not {len(layers)}")
    dtypes = ["uint8"]
    if len(layers) == 1 and not suffix.startswith(".jp"):
        dtypes += ["uint16", "int32", "float32"] if suffix in TIFF_EXTENSIONS else ["uint16"]
    for dtype in [layers.dtype.name] if layers.dtype.name in dtypes else dtypes:
        with np.errstate(invalid="ignore"):
            if np.array_equal(result := layers.astype(dtype), layers, equal_nan=True):
                return result
    raise ValueError(
        f"the format stores only {' or '.join(dtypes)} values here; convert the voxels, or use "
        ".nii.gz, .nrrd or .mha"
    )
