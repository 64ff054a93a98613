"""`read_cohort`, and each defect that would otherwise give a wrong model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from tests.helpers.cohort_files import MIRROR, collect_errors, write_meshes
from tests.helpers.oracle import apply_random_poses
from tests.helpers.rounding import assert_scores_close


def permute_faces(faces, seed):
    """Permute the order of the triangles, and that of each one's corners."""
    rng = np.random.default_rng(seed)
    return rng.permuted(rng.permutation(faces), axis=1)


def test_directory_is_read_in_natural_order_with_any_face_order(femurs, tmp_path):
    for i, name in enumerate(["s1.ply", "S2.vtk", "s10.obj"]):
        gj.write_mesh(tmp_path / name, gj.Mesh(femurs.vertices[i], permute_faces(femurs.faces, i)))
    for name in "notes.txt", "._s1.ply", "s1.fcsv":
        (tmp_path / name).touch()
    cohort = gj.read_cohort(tmp_path)
    assert cohort.names == ("s1.ply", "S2.vtk", "s10.obj")
    assert_allclose(cohort.vertices, femurs.vertices[:3])
    assert cohort[[2, 0]].columns["file"].tolist() == ["s10.obj", "s1.ply"]
    directed = np.stack([cohort.faces, np.roll(cohort.faces, 1, axis=1)], axis=-1).reshape(-1, 2)
    assert len(np.unique(directed, axis=0)) == len(directed)  # the winding is consistent


def test_stl_files_correspond_by_triangle_order(femurs, tmp_path):
    rng = np.random.default_rng(0)
    meshes = [gj.Mesh(x, rng.permuted(femurs.faces, axis=1)) for x in femurs.vertices[:3]]
    cohort = gj.read_cohort(write_meshes(tmp_path, meshes, ".stl"))
    numbers = np.linalg.norm(cohort.vertices[0, :, None] - femurs.vertices[0], axis=2).argmin(
        axis=1
    )
    assert_allclose(cohort.vertices, femurs.vertices[:3, numbers], rtol=1e-6)
    assert_allclose(gj.read_cohort(tmp_path, like=femurs[5]).vertices, femurs.vertices[:3], 1e-6)

    gj.write_mesh(tmp_path / "s3.ply", femurs[3])
    assert_allclose(gj.read_cohort(tmp_path).vertices, femurs.vertices[:4], rtol=1e-6)
    gj.write_mesh(tmp_path / "s0.stl", gj.Mesh(femurs.vertices[0], rng.permutation(femurs.faces)))
    [(row, error)] = collect_errors(tmp_path).items()
    assert (row, "same order" in error) == (0, True)


@pytest.mark.parametrize("space_type", ["pdm", "dcm"], indirect=True)
def test_unreferenced_vertices_change_no_score(space_type, femurs, tmp_path):
    rng, translated = np.random.default_rng(0), femurs.vertices + 1e7
    meshes = [gj.Mesh(np.vstack([rng.normal(size=3), x]), femurs.faces + 1) for x in translated]
    meshes[1] = gj.Mesh(translated[1], femurs.faces)
    meshes[2] = gj.Mesh(np.vstack([translated[2], np.zeros((2, 3))]), femurs.faces)
    cohort = gj.read_cohort(write_meshes(tmp_path, meshes))
    assert_array_equal(cohort.vertices[:, 1:], translated)
    model, clean = (gj.fit_model(space_type(c[0]), c, 2, atlas=False) for c in (cohort, femurs))
    assert_scores_close(model.scores(cohort), clean.scores(femurs), clean)


def flatten_triangle(mesh, height=0.0):
    """Move the apex of triangle 7 to `height` times the base's length above the base."""
    vertices = mesh.vertices.copy()
    a, b, c = vertices[mesh.faces[7]]
    up = np.cross(np.cross(b - a, c - a), b - a)
    lift = height * np.linalg.norm(b - a) * up / np.linalg.norm(up)
    vertices[mesh.faces[7, 2]] = (a + b) / 2 + lift
    return mesh.with_vertices(vertices)


def create_moebius_strip():
    faces = (np.arange(5)[:, None] + np.arange(3)) % 5
    return gj.Mesh(np.random.default_rng(0).normal(size=(5, 3)), faces)


def add_non_manifold_face(mesh):
    fin = [*mesh.faces[100, :2], len(mesh.vertices)]
    return gj.Mesh(np.vstack([mesh.vertices, [1, 2, 3]]), np.vstack([mesh.faces, fin]))


DEFECTS = {
    "vertex 0 .* not finite": lambda m: m.with_vertices(
        m.vertices * np.arange(150)[:, None] ** -0.1
    ),
    "triangle 7 has collapsed": lambda m: flatten_triangle(m, 1.9e-6),
    "3 triangles share the edge .* non-manifold": add_non_manifold_face,
    "not orientable": lambda _: create_moebius_strip(),
    "30 vertices and .* not 150": lambda _: gj.datasets.femur_cohort(1, 30)[0],
    "other triangles": lambda m: gj.Mesh(m.vertices, (m.faces + 1) % 150),
    "vertices were in another order": lambda m: m.with_vertices(
        m.vertices[np.arange(150) * 67 % 150]
    ),
    "mirror image": lambda m: m.with_vertices(m.vertices * MIRROR),
    "another unit": lambda m: m.with_vertices(m.vertices / 10),
    "another unit.*mirror image": lambda m: m.with_vertices(m.vertices * -25.4),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("unit", [1e-6, 1e3])
@pytest.mark.parametrize("message", DEFECTS)
def test_read_cohort_reports_invalid_first_file(femurs, tmp_path, message, unit):
    meshes = [gj.Mesh(x * unit, femurs.faces) for x in apply_random_poses(femurs.vertices)[:4]]
    write_meshes(tmp_path, [DEFECTS[message](meshes[0]), *meshes[1:]])
    for options in {}, {"like": meshes[1]}:
        with pytest.raises(gj.BadSubjects, match=f"^1 subject .*\n  s0.ply .*{message}"):
            gj.read_cohort(tmp_path, **options)


def test_all_errors_are_listed_or_skipped(femurs, tmp_path):
    write_meshes(
        tmp_path,
        [femurs[0], flatten_triangle(femurs[1]), flatten_triangle(femurs[2], 2.1e-6), femurs[3]],
    )
    (tmp_path / "empty.ply").touch()
    names = ["s0.ply", "s1.ply", "s2.ply", "gone.ply", "empty.ply", "", "s3.ply"]
    (tmp_path / "t.csv").write_text("file,side\n" + ",R\n".join(names) + ",both")
    errors = collect_errors(tmp_path / "t.csv", side="Side")
    causes = {1: "collapsed", 3: "does not exist", 4: "is empty", 5: "nothing in", 6: "'both'"}
    assert errors.keys() == causes.keys()
    assert all(cause in errors[row] for row, cause in causes.items())
    with pytest.warns(UserWarning, match="4 subjects cannot be used"):
        cohort = gj.read_cohort(tmp_path / "t.csv", skip_bad=True)
    assert cohort.names == ("s0.ply", "s2.ply", "s3.ply")


def test_left_shapes_are_mirrored_and_wrong_side_is_detected(femurs, tmp_path):
    left = [gj.Mesh(x * MIRROR, femurs.faces[:, ::-1]) for x in femurs.vertices[:2]]
    write_meshes(tmp_path, [*left, femurs[2], femurs[3]])
    table = "file,side\ns0.ply,left\ns1.ply,{}\ns2.ply,r\ns3.ply, Right"
    (tmp_path / "t.csv").write_text(table.format("L"))
    cohort = gj.read_cohort(tmp_path / "t.csv", side="side")
    assert_array_equal(cohort.vertices, femurs.vertices[:4])
    assert_array_equal(cohort.faces, femurs.faces)
    assert [*collect_errors(tmp_path / "t.csv")] == [2, 3]
    assert not collect_errors(tmp_path / "t.csv", allow="mirrored")
    (tmp_path / "t.csv").write_text(table.format("R"))
    assert [*collect_errors(tmp_path / "t.csv", side="side")] == [1]
