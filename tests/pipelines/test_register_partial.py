"""`register` on scans with a limited field of view, with guides, values and several labels."""

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.io.tables import write_table
from geomjax.mesh.processing.surface import Surface
from geomjax.pipelines.register import _read_region_mode
from tests.helpers.commands import read_columns, run_geomjax
from tests.helpers.long_bones import create_long_bone, cut_surface, generate_scans

pytestmark = pytest.mark.optimised

VERTEX_COUNT = 1000


def to_mesh(surface):
    return gj.Mesh(surface.vertices, surface.faces)


def test_command_models_the_shared_region_and_omits_a_short_scan(tmp_path, capsys):
    scans, inverses = generate_scans([100, 62, 85, 70, 10, 140])
    for i, (scan, inverse) in enumerate(zip(scans, inverses, strict=True)):
        values = {"height": inverse(scan.vertices)[:, 2]}
        gj.write_mesh(tmp_path / f"scans/{i}.ply", gj.Mesh(scan.vertices, scan.faces, values))
    directory = tmp_path / "out"
    assert run_geomjax("register", tmp_path / "scans", "--vertices=1000", "--out", directory) == 0
    assert "4.ply, left out" in capsys.readouterr().out
    cells, omitted = (read_columns(directory / f"{name}.csv") for name in ("subjects", "omitted"))
    assert ([*omitted["input_file"]], [*cells["cuts"]]) == (["4.ply"], [*"11110"])
    assert float(omitted["coverage"][0]) < 0.7 < 0.99 < cells["coverage"].astype(float).min()

    # All scans are of one bone, so each vertex has one true position.
    meshes = [gj.read_mesh(directory / file) for file in cells["file"]]
    positions = np.array(
        [inverses[i](x.vertices) for i, x in zip([0, 1, 2, 3, 5], meshes, strict=True)]
    )
    assert np.linalg.norm(positions - positions.mean(axis=0), axis=2).mean() < 0.3
    assert 57 < positions[..., 2].max() < 65
    assert_allclose([mesh.values["height"] for mesh in meshes], positions[..., 2], atol=1e-2)
    assert len(gj.read_cohort(directory / "subjects.csv")) == 5
    assert "The modelled region" in (directory / "registration.html").read_text("utf-8")


@pytest.mark.parametrize("is_capped", [False, True])
def test_given_template_is_neither_stretched_nor_compressed(is_capped):
    template = gj.remesh(to_mesh(cut_surface(create_long_bone(), 60, is_capped)), VERTEX_COUNT)
    scans, inverses = generate_scans([110, 75, 25])
    with pytest.warns(UserWarning, match="shape 2 is cut short"):
        result = gj.register(scans, template)
    assert ([*result.omitted], result.faults, result.cohort.names) == (
        [2],
        {},
        ("shape 0", "shape 1"),
    )
    for vertices, inverse in zip(result.vertices[:2], inverses, strict=False):
        errors = np.linalg.norm(inverse(vertices) - template.vertices, axis=1)
        assert errors.mean() < 0.01 * np.ptp(template.vertices[:, 2])


def test_whole_region_with_planes_matches_the_boundaries():
    bone = create_long_bone()
    template = gj.remesh(to_mesh(cut_surface(bone, 60, is_capped=False)), VERTEX_COUNT)
    result = gj.register(
        [to_mesh(bone)], template, region="whole", planes=[[(0, 0, 70), (0, 0, 1)]]
    )
    boundary = Surface(template.vertices, template.faces).boundary_edges
    assert_allclose(result.vertices[0, boundary, 2], 70, atol=0.1)


@pytest.mark.slow
def test_one_plane_limits_the_region_of_whole_bones():
    bone = to_mesh(create_long_bone())
    result = gj.register(
        [bone] * 4, n_vertices=VERTEX_COUNT, planes=[None, None, [(0, 0, 40), (0, 0, 1)], None]
    )
    assert_allclose(result.cohort.vertices[..., 2].max(axis=1), 39, atol=1.5)


def test_landmarks_resolve_a_symmetric_pose_and_slide_the_template():
    sphere = trimesh.creation.icosphere(3)
    template = gj.Mesh(sphere.vertices * [30, 20, 12], sphere.faces)
    indices, half_turn = [0, 3, 6, 9, 11], [-1, -1, 1]
    landmarks = template.vertices[indices] * half_turn
    landmarks[0] = template.vertices[sphere.vertex_neighbors[0][0]] * half_turn
    landmarks[4] = np.nan
    result = gj.register(
        [template], template, landmarks=[landmarks], template_landmarks=template.vertices[indices]
    )
    assert np.linalg.norm(result.vertices[0] - template.vertices * half_turn, axis=1).mean() < 1.5
    shift = np.linalg.norm(landmarks[0] - template.vertices[0] * half_turn)
    assert np.linalg.norm(result.vertices[0, indices] - landmarks, axis=1)[:4].max() < 0.25 * shift


@pytest.mark.slow
def test_structures_come_from_one_label_image_with_estimated_landmarks(tmp_path):
    import nibabel

    x, y, z = np.indices((50, 36, 30))
    for i, radius in enumerate([9, 10]):
        voxels = 1 * ((x - 13) ** 2 + (y - 18) ** 2 + 2 * (z - 15) ** 2 < radius**2)
        voxels += (2 + (z > 15)) * (
            2 * (x - 37) ** 2 + (y - 18) ** 2 / 2 + (z - 15) ** 2 < radius**2
        )
        nibabel.save(
            nibabel.Nifti1Image(voxels.astype("u1"), np.diag([-1, -1, 1, 1])), tmp_path / f"{i}.nii"
        )
        points = (13, 18, 15) + radius * np.diag([1, 1, 0.7])
        gj.write_mesh(tmp_path / f"{i}.fcsv", gj.Mesh(points))
    write_table(tmp_path / "s.csv", {"file": ["0.nii", "1.nii"], "points_a": ["0.fcsv", "1.fcsv"]})
    options = "--labels=a=1,b=2,3", "--landmarks=points", f"--vertices={VERTEX_COUNT}"
    assert run_geomjax("register", tmp_path / "s.csv", *options, "--out", tmp_path / "out") == 0
    structures = gj.split_structures(gj.read_cohort(tmp_path / "out/subjects.csv"))
    for name, centre in {"a": (13, 18, 15), "b": (37, 18, 15)}.items():
        assert_allclose(structures[name].vertices.mean(axis=1), [centre] * 2, atol=0.7)
    template, landmarks = (
        gj.read_mesh(tmp_path / "out" / x) for x in ("template_a.ply", "template_landmarks_a.fcsv")
    )
    nearest = np.linalg.norm(template.vertices[:, None] - landmarks.vertices, axis=2).argmin(axis=0)
    assert np.linalg.norm(structures["a"].vertices[1, nearest] - points, axis=1).max() < 1.5


@pytest.mark.slow
def test_real_tibiae_have_no_mode_for_the_height_of_the_cut(data):
    names = [f"R_{i:02}_tibia.ply" for i in (1, 3, 4, 5, 8, 10, 12, 14)]
    scans = [gj.read_surface(data / "tibiae" / name) for name in names]
    result = gj.register(scans, n_vertices=VERTEX_COUNT)
    model = gj.fit_model(gj.PointDistribution(result.template), result.cohort)
    surface = Surface(scans[-1].vertices, scans[-1].faces)
    shorter = to_mesh(cut_surface(surface, surface.vertices[:, 2].max() - 15))
    scores = model.scores(gj.register([shorter], result.template).cohort)[0]
    change = (scores - model.scores(result.cohort)[-1]) / np.sqrt(model.variances)
    assert np.abs(change[:3]).max() < 0.2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"region": "all"}, "region must be"),
        ({"planes": [np.zeros((2, 3))]}, "nonzero normal"),
        ({"planes": [[(0, 0, -99), (0, 0, 1)]]}, "remove all of it"),
        ({"planes": [None, None]}, "an entry for each of 1"),
        ({"landmarks": [np.outer([1, 2, 3], [1, 1, 1])]}, "not on one line"),
        ({"template_landmarks": np.eye(3)}, "requires both"),
    ],
)
def test_invalid_guides_are_rejected(options, cause):
    with pytest.raises(gj.InputError, match=cause):
        gj.register([to_mesh(create_long_bone(2))], **options)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"region_mode": ["whole"], "distance_95": [1]}, "whole"),
        ({"region_mode": ["common"], "distance_95": [1]}, "common"),
        ({"distance_95_tibia": [1]}, "whole"),
        ({}, None),
    ],
)
def test_model_directory_states_how_its_subjects_were_registered(tmp_path, columns, expected):
    write_table(tmp_path / "scores.csv", {"file": ["a.ply"]} | columns)
    assert _read_region_mode(tmp_path) == expected
