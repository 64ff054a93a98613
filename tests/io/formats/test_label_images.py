"""The frames, units, segments and size limits of label images."""

import nibabel
import numpy as np
import pytest
import SimpleITK
import trimesh
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.cli import main
from geomjax.io.cohort.subjects import Subjects
from geomjax.mesh.processing.cuts import find_caps
from geomjax.mesh.processing.surface import Surface
from geomjax.pipelines.common.raw_surfaces import RawSurfaces
from geomjax.pipelines.common.scan_guides import ScanGuides

INDICES = np.moveaxis(np.indices((36, 18, 20)), 0, -1)
CENTRES = {"femur": (9, 8, 10), "tibia": (26, 8, 10), "cartilage": (13, 8, 10)}
BALLS = {name: np.linalg.norm(INDICES - centre, axis=-1) < 6 for name, centre in CENTRES.items()}
SPACING, ORIGIN = np.array([1, 2, 1.5]), np.array([5, -7, 11])
EXPECTED = SPACING * CENTRES["femur"] + ORIGIN


def measure_centre(path, labels=None):
    vertices = gj.read_surface(path, labels).vertices
    return (vertices.min(axis=0) + vertices.max(axis=0)) / 2


def write_nifti(path, qform_code, sform_code, unit="mm", sform_signs=(1, 1, 1)):
    image, affine = nibabel.Nifti1Image(BALLS["femur"].astype("u1"), None), np.diag([*SPACING, 1])
    affine[:3, 3] = ORIGIN
    image.header.set_qform(affine, qform_code)
    affine[:3, 3] += 40
    image.header.set_sform(affine * [*sform_signs, 1], sform_code)
    image.header.set_xyzt_units(unit, "sec")
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize("unit", ["unknown", "meter", "micron"])
@pytest.mark.parametrize("codes", [(0, 0), (1, 0), (0, 2), (1, 1), (1, 2), (2, 1), (1, 4)])
def test_nifti_surface_matches_itk_coordinates(tmp_path, codes, unit):
    path = write_nifti(tmp_path / "a.nii.gz", *codes, unit)
    image = SimpleITK.ReadImage(path)
    expected = image.TransformIndexToPhysicalPoint(CENTRES["femur"])
    assert_allclose(measure_centre(path), expected, atol=0.05 * image.GetSpacing()[0])


def test_nifti_with_ambiguous_handedness_is_rejected(tmp_path):
    with pytest.raises(gj.InputError, match="qform and sform are mirror images"):
        gj.read_surface(write_nifti(tmp_path / "a.nii", 1, 2, sform_signs=(-1, 1, 1)))


def write_nrrd(path, layers, fields=(), space="LPS", spacing=(1, 1, 1), origin=(0, 0, 0)):
    layers = np.array(layers, "u1")
    voxels, is_layered = (layers, True) if len(layers) > 1 else (layers[0], False)
    directions = " ".join(str(tuple(row)).replace(" ", "") for row in np.diag(spacing).tolist())
    lines = [
        "NRRD0004",
        "type: uchar",
        f"dimension: {voxels.ndim}",
        f"space: {space}",
        f"sizes: {' '.join(map(str, voxels.shape))}",
        f"space directions: {'none ' * is_layered}{directions}",
        f"kinds: {'list ' * is_layered}domain domain domain",
        f"space origin: ({','.join(map(str, origin))})",
        "encoding: raw",
        *fields,
    ]
    path.write_bytes("\n".join([*lines, "", ""]).encode() + voxels.tobytes("F"))
    return path


@pytest.mark.parametrize(
    ("space", "signs"),
    [("right-anterior-superior", [-1, -1, 1]), ("LAS", [1, -1, 1]), ("scanner-xyz", 1)],
)
@pytest.mark.parametrize(
    ("units", "factors"),
    [('"cm" "cm" "cm"', 10), ('"mm" "microns" "m"', [1, 1e-3, 1e3]), ('"" "" ""', 1)],
)
def test_nrrd_space_and_units_are_converted(tmp_path, space, signs, units, factors):
    geometry = SPACING * signs / factors, ORIGIN * signs / np.array(factors)
    fields = [f"space units: {units}"]
    path = write_nrrd(tmp_path / "a.nrrd", [BALLS["femur"]], fields, space, *geometry)
    assert_allclose(measure_centre(path), EXPECTED, atol=0.05)


def test_metaimage_units_are_converted(tmp_path):
    header = (
        "ObjectType = Image\nNDims = 3\nDimSize = 36 18 20\nOffset = 0.5 -0.7 1.1\n"
        "ElementSpacing = 0.1 0.2 0.15\nDistanceUnits = cm\nElementType = MET_UCHAR\n"
        "ElementDataFile = LOCAL\n"
    )
    (tmp_path / "a.mha").write_bytes(header.encode() + BALLS["femur"].tobytes("F"))
    assert_allclose(measure_centre(tmp_path / "a.mha"), EXPECTED, atol=0.05)


def write_segmentation(path, segments):
    """`segments` maps each name to its ball, label value and layer."""
    layers, fields = np.zeros((1 + max(s[2] for s in segments.values()), 36, 18, 20)), []
    for index, (name, (ball, value, layer)) in enumerate(segments.items()):
        layers[layer][BALLS.get(ball, False)] = value
        entries = {"ID": f"Segment_{index}", "Name": name, "LabelValue": value, "Layer": layer}
        fields += [f"Segment{index}_{key}:={text}" for key, text in entries.items()]
    return write_nrrd(path, layers, fields)


@pytest.fixture
def knee(tmp_path):
    segments = {
        "Fémur left": ("femur", 1, 0),
        "tibia": ("tibia", 2, 0),
        "cartilage": ("cartilage", 1, 1),
        "patella": (None, 3, 0),
    }
    return write_segmentation(tmp_path / "knee.seg.nrrd", segments)


@pytest.mark.parametrize(
    ("labels", "expected_x"),
    [
        ("Fémur left", 9),
        ("FE\u0301MUR LEFT", 9),
        ("cartilage", 13),
        ("Segment_2", 13),
        (2, 26),
        (["cartilage", "Fémur left"], 11),
        (["cartilage", 2], 19.5),
        (None, 17.5),
    ],
)
def test_overlapping_segments_are_selected_by_name_or_value(knee, labels, expected_x):
    assert_allclose(measure_centre(knee, labels), [expected_x, 8, 10], atol=0.1)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (1, "matches the segments 'Fémur left' .* and 'cartilage'"),
        ("fibula", "no segment 'fibula', only 'Fémur left' .1., 'tibia' .2."),
        ("patella", "'patella' is empty"),
        (1.5, "labels must be integers"),
    ],
)
def test_invalid_segment_selection_reports_cause(knee, labels, cause):
    with pytest.raises(gj.InputError, match=cause):
        gj.read_surface(knee, labels)


def test_register_command_takes_segment_names_and_values(knee, tmp_path, capsys):
    command = ["register", str(tmp_path), "--out", str(tmp_path / "out")]
    assert main([*command, "--labels", "2, Fémur left,fibula"]) == 1
    assert "no segment 'fibula'" in capsys.readouterr().err


def test_segment_name_needs_a_segmentation(tmp_path):
    with pytest.raises(gj.InputError, match="no segment 'femur'"):
        gj.read_surface(write_nifti(tmp_path / "a.nii", 1, 1), "femur")


def test_old_segmentations_have_a_layer_per_segment(tmp_path):
    fields = ["Segment0_Name:=femur", "Segment1_Name:=tibia"]
    path = write_nrrd(tmp_path / "a.seg.nrrd", [BALLS["femur"], BALLS["tibia"]], fields)
    assert_allclose(measure_centre(path, "tibia"), CENTRES["tibia"], atol=0.05)


@pytest.mark.parametrize("fields", [[], ["Segment0_Name:=femur", "Segment0_LabelValue:=1"]])
def test_labels_without_segment_metadata_are_selected_by_value(tmp_path, fields):
    path = write_nrrd(tmp_path / "a.nrrd", [BALLS["femur"], 2 * BALLS["cartilage"]], fields)
    assert_allclose(measure_centre(path, 2), CENTRES["cartilage"], atol=0.05)
    assert_allclose(measure_centre(path), [11, 8, 10], atol=0.1)


def test_register_detects_segments_that_are_numbered_differently(tmp_path):
    for name, (femur, tibia) in {"a": (1, 2), "b": (2, 1), "c": (1, 2)}.items():
        segments = {"femur": ("femur", femur, 0), "tibia": ("tibia", tibia, 0)}
        write_segmentation(tmp_path / f"{name}.seg.nrrd", segments)
    subjects = Subjects.from_source(tmp_path, raw=True)
    guides = {"": ScanGuides(subjects, "", None, None, None)}
    by_value, by_name = (
        RawSurfaces(subjects, None, {"": [label]}, guides) for label in (1, "femur")
    )
    assert [*by_value.errors] == [1]
    assert "selects ['tibia'] in it and ['femur'] in other files" in by_value.errors[1]
    assert (by_name.errors, len(set(by_name.digests)), by_name.frame_summary) == ({}, 1, "3 LPS")


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
def test_image_size_limit_is_applied_to_the_header(tmp_path, name):
    path = tmp_path / name
    if name == "a.nii.gz":
        header = nibabel.Nifti1Header()
        header.set_data_shape((2000, 2000, 2000))
        with nibabel.openers.Opener(path, "wb") as file:
            header.write_to(file)
    else:
        SimpleITK.WriteImage(SimpleITK.Image([3, 4, 5], SimpleITK.sitkInt16), path)
        path.write_bytes(path.read_bytes().replace(b"3 4 5", b"2000 2000 1000"))
    with pytest.raises(gj.InputError, match="limit is 4,000,000,000"):
        gj.read_surface(path)


def test_label_at_the_image_edge_ends_in_a_flat_cap(tmp_path):
    import nibabel

    x, y, z = np.indices((30, 30, 18))
    mask = (x - 15) ** 2 + (y - 15) ** 2 + (z - 13) ** 2 < 100
    nibabel.save(nibabel.Nifti1Image(mask.astype("u1"), np.eye(4)), tmp_path / "cut.nii")
    mesh = gj.read_surface(tmp_path / "cut.nii")
    [cap] = find_caps(Surface(mesh.vertices, mesh.faces))
    assert_allclose(cap.area, mask[:, :, -1].sum(), rtol=0.05)
    assert_allclose(mesh.vertices[:, 2].max(), 17.5, atol=1e-3)
    assert_allclose(trimesh.Trimesh(mesh.vertices, mesh.faces).volume, mask.sum(), rtol=0.01)
