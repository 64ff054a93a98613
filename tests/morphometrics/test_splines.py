import jax
import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from scipy.interpolate import RBFInterpolator

import geomjax as gj
from geomjax import morphometrics as gm
from tests.helpers.commands import read_columns, run_geomjax

# The five-landmark example of Bookstein (1989), "Principal warps".
SOURCE = np.transpose(
    [[3.6929, 6.5827, 6.7756, 4.8189, 5.6969], [10.3819, 8.8386, 12.0866, 11.2047, 10.0748]]
)
TARGET = np.transpose(
    [[3.9724, 6.6969, 6.5394, 5.4016, 5.7756], [6.5354, 4.1181, 7.2362, 6.4528, 5.1142]]
)


def test_bookstein_example():
    warps = gm.compute_principal_warps(SOURCE)
    assert_allclose(warps.energies, [0.1480, 0.2837], atol=1e-4)
    expected = [
        [-0.4941, -0.2415, -0.3370, 0.4700, 0.6026],
        [-0.2152, 0.3265, -0.1346, 0.6554, -0.6320],
    ]
    assert_allclose(warps.vectors, expected, atol=2e-4)
    energy = gm.compute_bending_energy(SOURCE, TARGET)
    assert_allclose(energy / 2, 0.0430, atol=1e-4)  # the mean over the two coordinates
    assert_allclose(warps.energies @ np.sum(warps.compute_scores(TARGET) ** 2, axis=1), energy)


@pytest.mark.parametrize(("dimension", "kernel"), [(2, "thin_plate_spline"), (3, "linear")])
def test_batch_of_warps_matches_scipy_in_any_unit(dimension, kernel, rng):
    source, points, *targets = rng.normal(size=(4, 12, dimension))
    expected = [RBFInterpolator(source, x, kernel=kernel, degree=1)(points) for x in targets]
    assert_allclose(
        gm.warp_points(1e-6 * points + 1, 1e-6 * source + 1, targets), expected, atol=1e-7
    )


@pytest.mark.parametrize("dimension", [2, 3])
def test_energy_matrix_inverts_kernel_on_non_affine_subspace(dimension, rng):
    source, target = 7 * rng.normal(size=(2, 9, dimension))
    distances = np.linalg.norm(source[:, None] - source, axis=2)
    kernel = distances**2 * np.log(distances**2 + np.eye(9)) if dimension == 2 else -distances
    constraints = np.column_stack([np.ones(9), source])
    null_space = np.linalg.svd(constraints)[0][:, dimension + 1 :]
    expected = null_space @ np.linalg.solve(null_space.T @ kernel @ null_space, null_space.T)
    assert_allclose(gm.compute_bending_energy_matrix(source), expected, atol=1e-12)
    assert abs(gm.compute_bending_energy(source, source @ target[:dimension] + 1e3)) < 1e-9


def test_planar_energy_matches_numerical_integral():
    source = SOURCE - SOURCE.mean(axis=0)
    axis = np.sinh(np.linspace(-5, 5, 500))
    nodes = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1)
    values = gm.warp_points(nodes.reshape(-1, 2), source, TARGET).reshape(nodes.shape)
    slopes = np.gradient(values, axis, axis, axis=(0, 1))
    density = np.square([np.gradient(x, axis, axis, axis=(0, 1)) for x in slopes]).sum((0, 1, 4))
    integral = np.trapezoid(np.trapezoid(density, axis), axis)
    assert_allclose(integral, 16 * np.pi * gm.compute_bending_energy(source, TARGET), rtol=0.02)


@pytest.mark.parametrize("dimension", [2, 3])
def test_traced_derivatives_match_finite_differences(dimension, rng):
    arguments, tangents = rng.normal(size=(2, 2, 2, 7, dimension))  # two sources and two targets

    def compute_loss(source, target):
        points = gm.warp_points(source[:3] * np.array([[1], [0.5], [2]]), source, target)
        return (points**2).sum() + gm.compute_bending_energy(source, target)

    gradients = jax.jit(jax.vmap(jax.grad(compute_loss, (0, 1))))(*arguments)
    plus, minus = (
        sum(map(compute_loss, *(arguments + h * tangents), strict=True)) for h in (1e-6, -1e-6)
    )
    error = np.vdot(gradients, tangents) - (plus - minus) / 2e-6
    assert abs(error) < 1e-4 * np.linalg.norm(gradients) * np.linalg.norm(tangents)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (SOURCE * [1, 0], TARGET, "one line"),
        (np.pad(SOURCE, [(0, 0), (0, 1)]), TARGET, "one plane"),
        (SOURCE[[0, 1, 2, 3, 1]], TARGET, r"indices \(1, 4\) coincide"),
        (SOURCE * [[1], [1], [np.nan], [1], [1]], TARGET, r"source\[2\] is not finite"),
        (SOURCE, TARGET[:4], "target must have shape"),
        (SOURCE[:2], TARGET[:2], "L > d"),
    ],
)
def test_invalid_landmarks_raise_error(source, target, message):
    with pytest.raises(gj.InputError, match=message):
        gm.warp_points(source, source, target)


def test_grid_has_square_cells_and_affine_expansion(rng):
    source, matrices = rng.normal(size=(6, 3)) * [3, 2, 1], rng.normal(size=(2, 3, 3))
    grid = gm.compute_deformation_grid(source, source @ matrices, 5)
    assert max(grid.nodes.shape) == 6
    assert_allclose(np.ptp(grid.nodes[1, 1, 1] - grid.nodes[0, 0, 0]), 0, atol=1e-12)
    assert ((grid.nodes[0, 0, 0] < source) & (source < grid.nodes[-1, -1, -1])).all()
    assert_allclose(grid.compute_expansion()[:, 2, 1, 0], np.linalg.det(matrices))


@pytest.mark.parametrize("dimension", [2, 3])
def test_figure_draws_lines_and_magnified_landmarks(dimension, rng):
    source = rng.normal(size=(6, dimension))
    lines, markers = gj.viz.deformation_grid(source, 1.1 * source, 10, n_cells=4).data
    assert 6 <= np.isnan(lines.x).sum() <= 10
    assert len(markers.x) == 6
    if dimension == 2:
        assert_allclose(np.ptp(markers.x), 2 * np.ptp(source[:, 0]), rtol=1e-6)


@pytest.fixture(scope="module")
def specimen():
    sphere = trimesh.creation.icosphere(1)
    mesh = gj.Mesh(sphere.vertices * [1, 2, 3], sphere.faces, {"index": np.arange(42.0)})
    return mesh, gj.Mesh(mesh.vertices[:8], landmark_labels="abcdefgh")


def test_warped_mesh_follows_labels_and_keeps_orientation(specimen):
    mesh, landmarks = specimen
    target = gj.Mesh(landmarks.vertices[::-1] * [-2, 1, 1], landmark_labels="hgfedcba")
    warped = gm.warp_mesh(mesh, landmarks, target)
    assert_allclose(warped.vertices, mesh.vertices * [-2, 1, 1], atol=1e-9)
    assert trimesh.Trimesh(warped.vertices, warped.faces).volume > 0
    assert_allclose(warped.values["index"], mesh.values["index"])
    with pytest.raises(gj.InputError, match="same coordinate system"):
        gm.warp_mesh(mesh, 10 * landmarks.vertices, target)


def test_export_warps_mesh_to_modes(specimen, tmp_path, rng):
    mesh, landmarks = specimen
    sample = rng.normal(landmarks.vertices, 0.05, (6, 8, 3))
    gj.write_mesh(tmp_path / "mesh.vtk", mesh)
    gj.write_mesh(tmp_path / "landmarks.particles", gj.Mesh(landmarks.vertices))
    model, output = tmp_path / "model", tmp_path / "meshes"
    gj.save(
        model / "model.npz",
        gj.fit_model(gj.PointDistribution(gj.Mesh(sample[0])), sample, 1, False),
    )
    warp = "--warp", tmp_path / "mesh.vtk", tmp_path / "landmarks.particles"
    assert run_geomjax("export", model, "modes", "--steps=3", *warp, "--out", output) == 0
    shapes = gj.mode_sequence(gj.load(model), 0, [-3, 0, 3])
    expected = gm.warp_sequence(mesh, landmarks, shapes)
    assert_allclose(expected.vertices[:, :8], shapes.vertices, atol=1e-9)
    files = read_columns(output / "modes.csv")["file"]
    for file, frame in zip(files[:3], expected.meshes(), strict=True):
        exported = gj.read_mesh(output / file)
        assert_allclose(exported.vertices, frame.vertices, atol=1e-5)
        assert_allclose(exported.values["displacement"], frame.values["displacement"], atol=1e-5)
