"""`register`, in Python and as a command."""

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.io.tables import write_table
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.surface import Surface
from geomjax.pipelines.register import _orient_template
from geomjax.registration.methods import lddmm
from geomjax.registration.template import cohort as cohorts
from geomjax.registration.template.scans import Scan
from tests.helpers.commands import INJECTION_STRING, read_columns, run_geomjax
from tests.helpers.processes import run_on_two_processes, start_command, wait_for_processes

pytestmark = pytest.mark.optimised

SUBJECT_COUNT, VERTEX_COUNT, MIRROR = 6, 1000, np.array([-1, 1, 1])


@pytest.fixture(scope="module")
def surface_pairs():
    """Return open femurs in random poses, in correspondence and remeshed."""
    cohort, rotations = (
        gj.datasets.femur_cohort(SUBJECT_COUNT, 1500),
        Rotation.random(SUBJECT_COUNT, rng=0).as_matrix(),
    )
    ground_truth = [
        mesh.with_vertices(mesh.vertices @ rotation + 300)
        for mesh, rotation in zip(cohort, rotations, strict=True)
    ]
    return ground_truth, [gj.remesh(mesh, 1700 + 50 * i) for i, mesh in enumerate(ground_truth)]


@pytest.fixture(scope="module")
def table(surface_pairs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("raw")
    for i, mesh in enumerate(surface_pairs[1]):
        gj.write_mesh(directory / f"{i}.stl", mesh.with_vertices(mesh.vertices * MIRROR ** (i % 2)))
    cells = {
        "file": [f"{i}.stl" for i in range(SUBJECT_COUNT)],
        "side": "RL" * 3,
        "note": [INJECTION_STRING] * SUBJECT_COUNT,
    }
    write_table(directory / "subjects.csv", cells)
    return directory / "subjects.csv"


def measure_correspondence_error(vertices, ground_truth):
    """Return the mean spread of each vertex's position, mapped from all subjects to the first."""
    closest_points = [
        ClosestPointQuery(Surface(m.vertices, m.faces))(x)
        for x, m in zip(vertices, ground_truth, strict=True)
    ]
    corners = ground_truth[0].vertices[ground_truth[0].faces]
    positions = np.array(
        [np.einsum("pc,pci->pi", f.weights, corners[f.faces]) for f in closest_points]
    )
    return np.linalg.norm(positions - positions.mean(axis=0), axis=2).mean()


@pytest.mark.slow
def test_register_recovers_deformations_in_any_pose_and_unit(surface_pairs):
    ground_truth, raw = surface_pairs
    result = gj.register(raw, n_vertices=VERTEX_COUNT)
    edge_length = to_trimesh(result.template).edges_unique_length.mean()
    assert result.vertices.shape == (SUBJECT_COUNT, VERTEX_COUNT, 3)
    assert (result.faults, result.folds.any()) == ({}, False)
    assert result.distances.mean.max() < 0.02 * edge_length
    assert measure_correspondence_error(result.vertices, ground_truth) < 0.3 * edge_length

    rotation = Rotation.from_rotvec([1, 2, 0]).as_matrix()
    metres = gj.register([raw[0].with_vertices(raw[0].vertices @ rotation / 1000)], result.template)
    distances = np.linalg.norm(1000 * metres.vertices[0] @ rotation.T - result.vertices[0], axis=1)
    assert distances.mean() < 0.1 * edge_length


def to_trimesh(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)


@pytest.mark.slow
def test_refinement_reduces_variance_and_stays_on_surfaces(surface_pairs):
    template = gj.remesh(surface_pairs[1][0], VERTEX_COUNT)
    unrefined, refined = (
        gj.register(surface_pairs[1], template, refine=refine) for refine in (False, True)
    )
    space = gj.PointDistribution(template)
    before, after = (
        gj.fit_model(space, result.cohort).variances for result in (unrefined, refined)
    )
    assert np.log(after).sum() < np.log(before).sum() - 0.5
    surface_distances = trimesh.proximity.closest_point_naive(
        to_trimesh(surface_pairs[1][2]), refined.vertices[2, ::20]
    )[1]
    assert surface_distances.max() < 1e-6
    assert refined.distances.mean.max() < 1.2 * unrefined.distances.mean.max()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"refine": True}, "needs 4 subjects"),
        ({"left": ["L", "R"]}, "left must have a boolean"),
        ({"n_vertices": 500}, "keeps its vertices"),
        ({"template": gj.Mesh(np.eye(3))}, "mesh of triangles"),
    ],
)
def test_invalid_options_are_rejected(surface_pairs, options, cause):
    with pytest.raises(gj.InputError, match=cause):
        gj.register(surface_pairs[1][:2], **{"template": surface_pairs[1][0]} | options)


@pytest.mark.slow
def test_register_output_feeds_fit_and_score(surface_pairs, table, tmp_path):
    directory, model = tmp_path / "out", tmp_path / "model"
    command = "register", table, "--side=side", f"--vertices={VERTEX_COUNT}"
    assert run_geomjax(*command, "--out", directory) == 0
    cells = read_columns(directory / "subjects.csv")
    assert (cells["note"][0], cells["input_file"][1], set(cells["status"])) == (
        "'" + INJECTION_STRING,
        "1.stl",
        {"ok"},
    )
    left, target = (
        gj.read_mesh(directory / cells["file"][1]),
        gj.read_surface(table.with_name("1.stl")),
    )
    assert_allclose(
        gj.surface_distance(left, target).mean, float(cells["distance_mean"][1]), rtol=0.1
    )
    assert to_trimesh(left).volume * to_trimesh(target).volume > 0
    assert "<img src=x" not in (directory / "registration.html").read_text("utf-8")

    command = "fit", directory / "subjects.csv", "--side=side", "--space=pdm"
    assert run_geomjax(*command, "--out", model) == 0
    assert run_geomjax("register", table, "--template", model, "--refine", "--out", directory) == 0
    assert not (directory / "template.ply").exists()
    command = "score", model, directory / "subjects.csv"
    assert run_geomjax(*command, "--out", tmp_path / "new.csv") == 0
    old, new = (
        read_columns(f)["pc1"].astype(float) for f in (model / "scores.csv", tmp_path / "new.csv")
    )
    assert_allclose(new, old, atol=0.15 * old.std())


@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, -1, 1)], ids=["LPS", "RAS"])
def test_untagged_template_is_converted_to_frame_of_subjects(femurs, signs):
    surfaces = [Surface(np.asarray(mesh.vertices, float), mesh.faces) for mesh in femurs[:3]]
    rigid_motions = [gj.align_surface(mesh, femurs[0]) for mesh in femurs[:3]]
    surfaces = [s.with_vertices(m.vertices) for s, m in zip(surfaces, rigid_motions, strict=True)]
    template = surfaces[0].with_vertices(surfaces[0].vertices * signs)
    oriented = _orient_template(template, lambda row: Scan(surfaces[row]), [1, 2])
    assert_allclose(oriented.vertices, surfaces[0].vertices)


def test_poor_fits_are_reported_and_omitted_from_table(surface_pairs, table, tmp_path, capsys):
    box = trimesh.creation.box([30, 50, 80])
    gj.write_mesh(tmp_path / "box.ply", gj.Mesh(box.vertices, box.faces))
    gj.write_mesh(tmp_path / "template.vtk", gj.remesh(surface_pairs[1][0], VERTEX_COUNT))
    files = [*(str(table.with_name(f"{i}.stl")) for i in (0, 2, 4)), "box.ply", "absent.ply"]
    write_table(tmp_path / "s.csv", {"file": files})
    command = "register", tmp_path / "s.csv", "--template", tmp_path / "template.vtk"
    assert run_geomjax(*command, "--out", tmp_path / "out") == 1
    assert not (tmp_path / "out").exists()
    assert run_geomjax(*command, "--skip-bad", "--out", tmp_path / "out") == 0
    assert "box.ply is unlike the template" in capsys.readouterr().err
    cells = read_columns(tmp_path / "out/subjects.csv")
    assert [bool(file) for file in cells["file"]] == [True] * 3 + [False] * 2
    assert (tmp_path / "out/poor/box.ply").exists()
    with pytest.raises(gj.BadSubjects, match=r"box\.ply is unlike"):
        gj.read_cohort(tmp_path / "out/subjects.csv")

    (tmp_path / "subjects.csv").write_text("user data")
    assert run_geomjax(*command, "--skip-bad", "--out", tmp_path) == 1
    assert (tmp_path / "subjects.csv").read_text() == "user data"


def test_interrupted_run_resumes_from_last_batch(surface_pairs, table, tmp_path, monkeypatch):
    gj.write_mesh(tmp_path / "template.vtk", gj.remesh(surface_pairs[1][0], VERTEX_COUNT))
    command = "register", table, "--side=side", "--template", tmp_path / "template.vtk", "--refine"
    monkeypatch.setattr(cohorts, "BATCH_SIZE", 4)
    fit_template, sizes = lddmm.fit_template, []

    def interrupt_second_batch(template, surfaces, **options):
        sizes.append(len(surfaces))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return fit_template(template, surfaces, **options)

    monkeypatch.setattr(lddmm, "fit_template", interrupt_second_batch)
    assert [run_geomjax(*command, "--out", tmp_path / name) for name in "aab"] == [130, 0, 0]
    assert sizes == [4, 2, 2, 4, 2]
    resumed, uninterrupted = (
        gj.read_cohort(tmp_path / f"{name}/subjects.csv", side="side") for name in "ab"
    )
    assert_allclose(resumed.vertices, uninterrupted.vertices, atol=1e-3)


@pytest.mark.slow
def test_devices_and_processes_match_single_device(table, tmp_path):
    command = "register", table, "--side=side", f"--vertices={VERTEX_COUNT}", "--out"
    # This process may hold unoptimised programs, and remeshing amplifies their rounding.
    assert wait_for_processes(start_command(*command, tmp_path / "one"))[0] == [0]
    statuses, outputs = run_on_two_processes(*command, tmp_path / "four", JAX_NUM_CPU_DEVICES="2")
    assert statuses == [0, 0], outputs
    one, four = (
        gj.read_cohort(tmp_path / f"{name}/subjects.csv", side="side") for name in ("one", "four")
    )
    assert_allclose(four.vertices, one.vertices, atol=0.05)


@pytest.mark.slow
def test_real_tali_are_registered_and_wrong_side_is_reported(data):
    names = [f"{side}_0{i}_talus.ply" for side in "LR" for i in (1, 2, 3, 4)]
    surfaces = [gj.read_surface(data / "tali" / name) for name in names]
    result = gj.register(surfaces, left=np.arange(8) < 3, names=names)  # one side is wrong
    assert [*result.faults] == [3]
    assert "L_04_talus.ply fits far better as a mirror image" in result.faults[3]
    for i in 0, 7:
        mesh = to_trimesh(result.template.with_vertices(result.vertices[i]))
        distances = trimesh.proximity.closest_point_naive(mesh, surfaces[i].vertices[::25])[1]
        assert (distances.mean() < 0.1, np.percentile(distances, 95) < 0.3) == (True, True)
        assert np.degrees(mesh.face_adjacency_angles.max()) < 100


@pytest.mark.slow
def test_given_template_rejects_other_and_partial_shapes(data):
    template, talus = (gj.read_surface(data / f"tali/R_0{i}_talus.ply") for i in (3, 4))
    ellipsoid = trimesh.creation.icosphere(3)
    height = talus.vertices[talus.faces, 2].mean(axis=1)
    partial_surface = gj.Mesh(talus.vertices, talus.faces[height < np.quantile(height, 0.93)])
    template = gj.remesh(template, 3000)
    assert (
        "unlike"
        in gj.register(
            [gj.Mesh(ellipsoid.vertices * [3, 2, 1.5], ellipsoid.faces)], template
        ).faults[0]
    )
    with pytest.warns(UserWarning, match="shape 1 is cut short"):
        result = gj.register([talus, partial_surface], template)
    assert (result.faults, [*result.omitted]) == ({}, [1])


@pytest.mark.slow
def test_sliver_in_template_is_no_error(data):
    tibia = gj.Mesh(*(np.load(data / "distal_tibia.npz")[key] for key in ("vertices", "faces")))
    result = gj.register([tibia.with_vertices(tibia.vertices * [1, 1.05, 0.95])], tibia)
    assert (result.faults, result.distances.mean[0] < 0.02) == ({}, True)


@pytest.mark.slow
def test_real_hippocampi_have_consistent_anterior_vertices(data):
    import nibabel

    files = sorted((data / "hippocampi").iterdir())[:5]
    result, anterior_masks = (
        gj.register([*map(gj.read_surface, files)], n_vertices=VERTEX_COUNT),
        [],
    )
    for file, vertices in zip(files, result.cohort.vertices, strict=True):
        image = nibabel.load(file)
        voxels = image.get_fdata()
        centres = nibabel.affines.apply_affine(image.affine, np.argwhere(voxels)) * [-1, -1, 1]
        distances = np.linalg.norm(vertices[:, None] - centres, axis=2)
        anterior_masks.append(voxels[voxels > 0][distances.argmin(axis=1)] == 1)
        assert distances.min(axis=1).mean() < 0.75  # a voxel's face lies 0.5 from its centre
    assert np.mean(anterior_masks == np.median(anterior_masks, axis=0), axis=1).min() > 0.9


@pytest.mark.slow
def test_register_samples_images_as_features(surface_pairs, tmp_path, capsys):
    """The intensity is z plus an offset for each subject. The last image is far from its mesh."""
    rows = []
    for index, mesh in enumerate(surface_pairs[1][:4]):
        affine = np.diag([40.0, 40, 40, 1])
        affine[:3, 3] = 200 + 1000 * (index == 3)
        grid = gj.images.Image(np.zeros((6, 6, 6)), affine)
        image = grid.with_voxels(grid.compute_grid_points()[..., 2] + 10 * index)
        gj.write_image(tmp_path / f"{index}.nrrd", image)
        gj.write_mesh(tmp_path / f"{index}.ply", mesh)
        rows.append(f"{index}.ply,{index}.nrrd")
    (tmp_path / "a.csv").write_text("\n".join(["file,ct", *rows]))
    gj.write_mesh(template := tmp_path / "template.vtk", surface_pairs[0][0])
    options = "--image=ct", "--template", template, "--region=whole", "--allow=unlike", "--skip-bad"
    assert run_geomjax("register", tmp_path / "a.csv", *options, "--out", tmp_path / "out") == 0
    assert "3.ply has 100% of its vertices outside its image" in capsys.readouterr().err
    mesh = gj.read_mesh(tmp_path / "out/meshes/2.ply")
    assert_allclose(mesh.values["intensity"], mesh.vertices[:, 2] + 20, rtol=1e-6)
    fit = "fit", tmp_path / "out/subjects.csv", "--space=pdm", "--features=intensity", "--skip-bad"
    assert run_geomjax(*fit, "--out", tmp_path / "model") == 0
