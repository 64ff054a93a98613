"""Image files, against the libraries that write them and against hand-encoded DICOM."""

import json

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image as Picture
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.images import Image
from geomjax.io.images import ImageGrid, read_image_with_grid, read_label_image, write_mask
from tests.helpers.dicom import PATIENT_NAME, REPORT_CLASS, write_dicom

AFFINE = np.eye(4)
AFFINE[:3] = np.column_stack(
    [Rotation.from_rotvec([0.3, -0.2, 0.5]).as_matrix() * [0.5, 0.8, 2], [10, -20, 30]]
)
RAS = np.diag([-1, -1, 1, 1])
VOLUME = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
GREY = np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8)
COLOUR = np.dstack([GREY, 255 - GREY, GREY // 2])


def get_itk_affine(image):
    axes = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
    return np.column_stack([axes, image.GetOrigin()])


@pytest.mark.parametrize("extension", [".nii", ".NII.GZ", ".nrrd", ".mha"])
@pytest.mark.parametrize(
    "image",
    [
        Image(VOLUME, AFFINE, "mm"),
        Image(np.stack([VOLUME, -VOLUME], -1) / 3, AFFINE),
        Image(GREY),
        Image(COLOUR, [[0, 2, 5], [3, 0, 7], [0, 0, 1]]),
    ],
    ids=["volume", "channels", "picture", "colour"],
)
def test_medical_formats_round_trip(tmp_path, extension, image):
    gj.write_image(path := tmp_path / f"a{extension}", image)
    result = gj.read_image(path)
    np.testing.assert_array_equal(result.voxels, image.voxels, strict=True)
    np.testing.assert_allclose(result.affine, image.affine, atol=1e-5)
    assert result.unit == image.unit


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".mha"])
def test_itk_reads_written_volume_in_lps(tmp_path, extension):
    gj.write_image(path := tmp_path / f"a{extension}", Image(VOLUME, AFFINE, "mm"))
    image = SimpleITK.ReadImage(path)
    np.testing.assert_allclose(get_itk_affine(image), AFFINE[:3], atol=1e-5)
    assert image[1, 2, 3] == VOLUME[1, 2, 3]


def test_nifti_singleton_axes_scaling_and_byte_order(tmp_path):
    header = nibabel.Nifti1Header(endianness=">")
    file = nibabel.Nifti1Image(VOLUME[..., None], RAS @ AFFINE, header, dtype=">i2")
    nibabel.save(file, path := tmp_path / "a.nii")
    np.testing.assert_array_equal(gj.read_image(path).voxels, VOLUME, strict=True)
    file.header.set_slope_inter(2, -5)
    nibabel.save(file, path)
    np.testing.assert_array_equal(gj.read_image(path).voxels, 2 * VOLUME - 5)
    nibabel.save(nibabel.Nifti1Image(VOLUME[..., :1], np.diag([-2, -3, 1, 1])), path)
    assert gj.read_image(path).affine.tolist() == np.diag([2, 3, 1]).tolist()
    nibabel.save(nibabel.Nifti1Image(np.zeros((2, 2, 2, 20)), np.eye(4)), path)
    with pytest.raises(gj.InputError, match="a series of 20"):
        gj.read_image(path)


@pytest.mark.parametrize(
    ("name", "voxels"),
    [
        ("a.png", GREY),
        ("a.png", COLOUR),
        ("a.png", GREY * np.uint16(200)),
        ("a.tif", GREY * np.uint16(200)),
        ("a.TIFF", GREY / np.float32(7)),
        ("a.tif", COLOUR),
    ],
)
def test_pictures_keep_values_in_pixel_coordinates(tmp_path, name, voxels):
    Picture.fromarray(voxels).save(path := tmp_path / name)
    image = gj.read_image(path)
    np.testing.assert_array_equal(image.voxels, voxels, strict=True)
    assert image.to_indices([7, 2]).tolist() == [2, 7]
    gj.write_image(path, image)
    np.testing.assert_array_equal(Picture.open(path), voxels, strict=True)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P"])
def test_grey_picture_in_any_mode_has_one_channel(tmp_path, mode):
    picture = Picture.fromarray(GREY).convert(mode)
    if mode == "P":
        picture = picture.remap_palette([*range(255, -1, -1)])
    picture.save(path := tmp_path / "a.png")
    np.testing.assert_array_equal(gj.read_image(path).voxels, GREY)


def test_palette_indices_are_labels(tmp_path):
    picture = Picture.fromarray(labels := GREY % 3)
    picture.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    picture.save(path := tmp_path / "a.png")
    np.testing.assert_array_equal(read_label_image(path, [2]).voxels, labels // 2 * 2)
    assert gj.read_image(path).channel_count == 3


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
def test_exif_orientation_is_applied(tmp_path, name):
    (exif := Picture.Exif())[274] = 6  # the viewer rotates by 90° clockwise
    ramp = np.add.outer(8 * np.arange(8), 10 * np.arange(16)).astype(np.uint8)
    Picture.fromarray(ramp).save(path := tmp_path / name, exif=exif)
    np.testing.assert_allclose(gj.read_image(path).voxels, np.rot90(ramp, -1), atol=3)


def test_tiff_pages_form_calibrated_volume(tmp_path):
    first, *others = map(Picture.fromarray, VOLUME.astype(np.uint16))
    options = {"save_all": True, "append_images": others, "x_resolution": 4, "y_resolution": 2}
    description = "ImageJ=1.54\nslices=4\nunit=micron\nspacing=3\n"
    first.save(path := tmp_path / "a.tif", description=description, **options)
    image = gj.read_image(path)
    np.testing.assert_array_equal(image.voxels, VOLUME)
    np.testing.assert_allclose(image.to_world([1, 1, 1]), [0.25e-3, 0.5e-3, 3e-3])
    gj.write_image(path, image)
    np.testing.assert_allclose(gj.read_image(path).affine, image.affine, rtol=1e-6)
    first.save(path, description=f"{description}channels=2\n", **options)
    with pytest.raises(gj.InputError, match="channels or time points"):
        gj.read_image(path)


@pytest.mark.parametrize(
    ("name", "image", "cause"),
    [
        ("a.png", Image(GREY / 7), "only uint8 or uint16"),
        ("a.png", Image(GREY, np.diag([2, 2, 1])), "affine"),
        ("a.png", Image(VOLUME), "volume"),
        ("a.dcm", Image(VOLUME), "Use .nii"),
    ],
)
def test_write_image_refuses_to_lose_data(tmp_path, name, image, cause):
    with pytest.raises(gj.InputError, match=cause):
        gj.write_image(tmp_path / name, image)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    "name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.png", "a.jpg", "a.tif"]
)
def test_truncated_file_is_named(tmp_path, rng, name):
    gj.write_image(path := tmp_path / name, Image(rng.integers(0, 256, (64, 64), np.uint8)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(gj.InputError, match=rf"{name} cannot be read: .*(truncated|corrupt)"):
        gj.read_image(path)


def write_series(directory, indices=range(6), step=AFFINE[:3, 2], **options):
    """File names and instance numbers are both out of order."""
    orientation = (AFFINE[:3, :2] / [0.5, 0.8]).T.ravel()
    for index in indices:
        number = 5 * index % 7
        path = directory / f"IM{options.get('series', 1)}{3 * index % 7}"
        position = AFFINE[:3, 3] + index * step
        pixels = VOLUME[..., index].T
        write_dicom(path, pixels, position, orientation, (0.8, 0.5), instance=number, **options)


def test_dicom_series_is_sorted_by_position_and_rescaled(tmp_path):
    write_series(tmp_path, rescale=(0.5, -1000))
    write_series(tmp_path, [0], series=2)  # a localiser
    write_dicom(tmp_path / "report.dcm", None, series=3, storage_class=REPORT_CLASS)
    (tmp_path / "copy").write_bytes((tmp_path / "IM10").read_bytes())
    (tmp_path / "notes.txt").write_text("notes")
    image, grid = read_image_with_grid(tmp_path)
    np.testing.assert_array_equal(image.voxels, VOLUME / 2 - 1000)
    np.testing.assert_allclose(image.affine, AFFINE, atol=1e-5)
    assert PATIENT_NAME not in json.dumps(grid)


def test_dicom_gantry_tilt_shears_affine(tmp_path):
    write_series(tmp_path, step=(step := AFFINE[:3, 2] + AFFINE[:3, 1]))
    np.testing.assert_allclose(gj.read_image(tmp_path).affine[:3, 2], step, atol=1e-5)


def test_single_dicom_frame_is_picture_and_monochrome1_is_inverted(tmp_path):
    write_dicom(path := tmp_path / "a.dcm", GREY, spacing=(0.2, 0.2))
    image = gj.read_image(path)
    np.testing.assert_array_equal(image.voxels, GREY)
    np.testing.assert_array_equal(image.affine, Image(GREY).affine)
    write_dicom(path, GREY, photometric="MONOCHROME1")
    assert np.ptp(gj.read_image(path).voxels.astype(int) + GREY) == 0


def test_invalid_dicom_series_names_cause(tmp_path):
    write_series(tmp_path / "gap", [0, 1, 2, 4, 5])
    for series in 1, 2:
        write_series(tmp_path / "two", series=series)
    write_series(tmp_path / "echoes", step=np.zeros(3))
    write_series(tmp_path / "cut")
    (file := tmp_path / "cut" / "IM10").write_bytes(file.read_bytes()[:-10])
    (tmp_path / "empty").mkdir()
    for name, cause in {
        "gap": "unevenly spaced, from 2 to 4 mm",
        "two": "2 DICOM series",
        "echoes": "several slices at one position",
        "cut": "IM10 is corrupt or truncated",
        "empty": "no DICOM images",
        "absent": "does not exist",
    }.items():
        with pytest.raises(gj.InputError, match=cause):
            gj.read_image(tmp_path / name)


def write_mask_like(source):
    image, grid = read_image_with_grid(source)
    grid = ImageGrid(*json.loads(json.dumps(grid)))
    path = source.with_name(f"mask{grid.extension}")
    write_mask(path, labels := np.uint8(image.voxels % 3), grid)
    mask = gj.read_image(path)
    np.testing.assert_array_equal(mask.voxels, labels)
    np.testing.assert_allclose(mask.affine, image.affine, atol=1e-9)
    return path


def test_mask_copies_nifti_geometry_but_no_text(tmp_path):
    file = nibabel.Nifti1Image(VOLUME, None)
    file.set_qform(AFFINE, 1)
    file.set_sform(np.diag([1, 2, 3, 1]), 4)
    file.header.set_xyzt_units("micron")
    file.header["descrip"] = PATIENT_NAME
    nibabel.save(file, source := tmp_path / "a.nii")
    path = write_mask_like(source)
    header = nibabel.load(path).header
    assert (header["qform_code"], header["sform_code"]) == (1, 4)
    np.testing.assert_array_equal(header.get_sform(), file.header.get_sform())
    np.testing.assert_array_equal(header.get_qform(), file.header.get_qform())
    assert PATIENT_NAME.encode() not in path.read_bytes()


def test_mask_copies_nrrd_geometry_in_its_unit(tmp_path):
    (source := tmp_path / "a.nrrd").write_bytes(
        b"NRRD0004\ntype: short\ndimension: 3\nspace: RAS\nsizes: 6 5 4\nendian: little\n"
        b'space directions: (2,0,0) (0,0,3) (0,4,0)\nspace units: "um" "um" "um"\n'
        b"space origin: (1,2,3)\nencoding: raw\n\n" + VOLUME.tobytes()
    )
    mask, image = map(SimpleITK.ReadImage, [write_mask_like(source), source])
    np.testing.assert_allclose(get_itk_affine(mask), get_itk_affine(image))


def test_mask_of_jpeg_is_png(tmp_path):
    Picture.fromarray(GREY).save(source := tmp_path / "a.jpg")
    assert write_mask_like(source).name == "mask.png"
