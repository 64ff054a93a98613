import jax
import numpy as np
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import ConvexHull

import geomjax as gj
from geomjax.cli import main
from geomjax.mesh.topology import orient_faces
from tests.helpers.oracle import (
    Surface,
    apply_random_poses,
    assert_derivatives,
    measure_relative_gap,
)
from tests.helpers.rounding import assert_congruent, assert_within_rounding

GRID_SIZE = 14


@pytest.fixture(scope="module")
def sheet():
    """An irregular flat sheet with a hole and mixed orientation, whose columns are straight."""
    x, y = np.mgrid[:GRID_SIZE, :GRID_SIZE] * [[[1.0]], [[0.5]]]
    y += np.random.default_rng(0).uniform(-0.15, 0.15, y.shape)
    i = np.arange(GRID_SIZE * GRID_SIZE).reshape(GRID_SIZE, GRID_SIZE)
    faces = np.stack([i[:-1, :-1], i[1:, :-1], i[1:, 1:], i[:-1, :-1], i[1:, 1:], i[:-1, 1:]], -1)
    faces = np.delete(faces.reshape(-1, 3), [120, 121], axis=0)
    faces[::3] = faces[::3, ::-1]
    return gj.Mesh(np.column_stack([x.ravel(), y.ravel(), np.zeros(GRID_SIZE * GRID_SIZE)]), faces)


def roll_sheet(sheet):
    """Bend the sheet isometrically along its columns, by more than 2π."""
    heading = np.cumsum(np.linspace(0.3, 0.9, GRID_SIZE - 1))
    spiral = np.cumsum(np.vstack([[0, 0], np.column_stack([np.cos(heading), np.sin(heading)])]), 0)
    x, z = np.repeat(spiral, GRID_SIZE, axis=0).T
    return sheet.with_vertices(
        apply_random_poses(np.column_stack([x, sheet.vertices[:, 1], z])[None])[0]
    )


def curve_sheet(sheet):
    x, y, _ = (sheet.vertices - sheet.vertices.mean(axis=0)).T
    return sheet.with_vertices(np.column_stack([x, y, (x**2 + 2 * y**2) / 12]))


def embed_in_3d(flat):
    return np.pad(np.asarray(flat, float), [(0, 0), (0, 1)])


@pytest.mark.parametrize("unit", [1, 1e-6])
def test_a_developable_patch_flattens_exactly(dtype, sheet, unit):
    flat = gj.flatten(sheet.with_vertices(unit * roll_sheet(sheet).vertices))
    assert (flat.shape, flat.dtype) == ((GRID_SIZE * GRID_SIZE, 2), dtype)
    assert measure_relative_gap(embed_in_3d(flat) / unit, sheet.vertices) < (
        1e-5 if dtype == np.float32 else 1e-10
    )
    assert np.ptp(flat[:, 0]) > np.ptp(flat[:, 1])


def test_a_dome_flattens_to_a_minimum_of_the_energy_with_its_distortion(x64, sheet):
    mesh = curve_sheet(sheet)
    chart, faces = gj.Chart(mesh), orient_faces(sheet.faces)
    surface, flat = Surface(mesh.vertices, faces), embed_in_3d(chart.flat)
    assert np.abs(surface.compute_fcm_energy(surface.encode_flattened(), flat)[1]).max() < 1e-10

    expected = np.linalg.svdvals(surface.compute_gradients(flat))
    distortion = chart.distortion(mesh, chart.flat)
    assert_allclose(distortion.stretches, expected)
    assert_allclose(distortion.area_ratios, expected.prod(axis=1))
    strain2 = np.average(((expected - 1) ** 2).mean(axis=1), weights=surface.area)
    assert_allclose(distortion.mean_strain**2, strain2)
    assert 0.01 < distortion.mean_strain < 0.15
    assert not distortion.folded.any()
    assert chart.distortion(mesh, chart.flat * np.array([1, -1])).folded_share == 1


def test_a_chart_flattens_a_cohort_in_one_pose(sheet):
    chart, nan = gj.Chart(curve_sheet(sheet)), np.nan * sheet.vertices
    shapes = np.stack(
        [curve_sheet(sheet).vertices, sheet.vertices, roll_sheet(sheet).vertices, nan]
    )
    curved, planar, unrolled, failed = jax.jit(chart.flatten)(apply_random_poses(shapes))
    assert_within_rounding(curved, chart.flat)
    assert_within_rounding(unrolled, planar)
    assert np.isnan(failed).all()


@pytest.mark.slow
def test_flatten_derivatives_match_finite_differences(x64, sheet):
    mesh = curve_sheet(sheet)
    assert_derivatives(gj.Chart.flatten, mesh.vertices, gj.Chart(mesh), twice=())


@pytest.mark.slow
def test_components_are_arranged_side_by_side(sheet):
    flat = embed_in_3d(
        gj.flatten(gj.join_structures({"a": roll_sheet(sheet), "b": roll_sheet(sheet)}))
    )
    a, b = np.split(flat, 2)
    assert_congruent(a, sheet.vertices)
    assert_congruent(b, sheet.vertices)
    assert a[:, 0].max() < b[:, 0].min()


def test_flatten_rejects_unsuitable_topology():
    points = np.random.default_rng(0).normal(size=(30, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    i = np.arange(7)[:, None]
    torus = np.vstack([i + [0, 1, 3], i + [0, 3, 2]]) % 7  # noqa: RUF005
    for mesh, message in [
        (gj.Mesh(points, ConvexHull(points).simplices), "is closed"),
        (gj.Mesh(points, torus[1:]), "has a handle"),
        (gj.Mesh(points, (i[:5] + np.arange(3)) % 5), "one-sided"),
        (gj.datasets.pipe(8, 8)[0], "folds over. If it is a tube"),
    ]:
        with pytest.raises(gj.InputError, match=message):
            gj.flatten(mesh)


def test_flatten_command_writes_values_and_picture(sheet, tmp_path, capsys):
    thickness, source = sheet.vertices[:, 0] / 5, tmp_path / "patch.vtk"
    values = {"cartilage $1 $2": thickness, "arrow": sheet.vertices}
    gj.write_mesh(source, gj.Mesh(roll_sheet(sheet).vertices, sheet.faces, values))
    (tmp_path / "t2.txt").write_text(
        "\n".join(["NaN", *(f"{i},5" for i in range(1, GRID_SIZE * GRID_SIZE))])
    )

    def run_flatten(*options):
        return main(["flatten", str(source), *map(str, options)])

    output_path = tmp_path / "flat.vtp"
    assert (
        run_flatten(
            "--values", "cartilage $1 $2", "--values", tmp_path / "t2.txt", "--out", output_path
        )
        == 0
    )
    assert "0.0% root mean square" in capsys.readouterr().out
    flat = gj.read_mesh(output_path)
    assert measure_relative_gap(flat.vertices, sheet.vertices) < 1e-10
    assert_array_equal(flat.faces, sheet.faces)
    assert_array_equal(flat.values["cartilage $1 $2"], thickness)
    assert_array_equal(flat.values["t2"][:3], [np.nan, 1.5, 2.5])
    picture = imread(tmp_path / "flat.png")
    first_panel = picture[len(picture) // 2, : picture.shape[1] // 4, :3]
    assert len(np.unique(first_panel, axis=0)) > GRID_SIZE  # a colour for each column, at least

    (tmp_path / "t2.txt").write_text("1\n2\n")
    for options, message in [
        (["--out", source], "would be overwritten"),
        (["--out", tmp_path / "a.obj"], "could not hold the values"),
        (["--out", output_path, "--values", "depth"], "neither a file nor one of"),
        (["--out", output_path, "--values", tmp_path / "t2.txt"], "has 2 rows"),
        (["--out", output_path, "--picture", tmp_path / "a.bmp"], ".png"),
    ]:
        assert run_flatten(*options) == 1
        assert message in capsys.readouterr().err
