import csv

import meshio
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import logm
from scipy.spatial import Delaunay
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.cli import main
from geomjax.linalg.algebra import Mat3
from tests.helpers.marks import mark_slow
from tests.helpers.oracle import (
    align_rigidly,
    apply_random_poses,
    apply_symmetric_function,
    assert_derivatives,
    compute_gl_squared_norm,
    compute_nearest_rotation,
    measure_relative_gap,
)
from tests.helpers.rounding import assert_congruent, assert_scores_close, assert_within_rounding

in_volume_spaces = pytest.mark.parametrize(
    "space_type", [gj.DifferentialCoordinates, mark_slow(gj.GLCoordinates)]
)


@pytest.fixture(scope="module")
def blocks():
    """Bent blocks. Their tetrahedra come in both orientations."""
    rng = np.random.default_rng(0)
    grid = np.stack(np.meshgrid(*map(np.arange, (7, 5, 4))), axis=-1).reshape(-1, 3)
    inside = ((grid > 0) & (grid < [6, 4, 3])).all(axis=1, keepdims=True)
    base = grid + inside * rng.uniform(-0.2, 0.2, grid.shape)
    cells = Delaunay(base).simplices
    cells = cells[np.abs(np.linalg.det(compute_edges(base, cells))) > 0.1]
    shapes = [base + 0.15 * np.sin(base @ rng.normal(size=(3, 3)) / 3) for _ in range(6)]
    return gj.Cohort(apply_random_poses(np.array(shapes)), cells)


def compute_edges(vertices, cells):
    return (vertices[cells[:, 1:]] - vertices[cells[:, :1]]).mT


def compute_gradients(blocks, i):
    reference, cells = blocks.vertices[0], blocks.faces
    return compute_edges(align_rigidly(blocks.vertices[i], reference), cells) @ np.linalg.inv(
        compute_edges(reference, cells)
    )


def compute_volumes(blocks):
    return np.abs(np.linalg.det(compute_edges(blocks.vertices[0], blocks.faces))) / 6


@in_volume_spaces
def test_distance_and_round_trip(space_type, dtype, blocks):
    space, a, b = space_type(blocks[0]), compute_gradients(blocks, 1), compute_gradients(blocks, 2)
    if space.name == "glm":
        squares = compute_gl_squared_norm(np.array([logm(m) for m in np.linalg.inv(a) @ b]))
    else:
        p, q = (Rotation.from_matrix(compute_nearest_rotation(m)) for m in (a, b))
        s, t = (apply_symmetric_function(np.log, m.mT @ m) / 2 for m in (a, b))
        squares = 2 * (p.inv() * q).magnitude() ** 2 + ((s - t) ** 2).sum(axis=(1, 2))
    points, tolerance = map(space.encode, blocks.vertices[1:3]), 1000 * np.finfo(dtype).eps
    assert_allclose(
        space.manifold.squared_dist(*points), compute_volumes(blocks) @ squares, tolerance
    )
    assert (
        measure_relative_gap(space.decode(space.encode(blocks))[3], blocks.vertices[3]) < tolerance
    )


@pytest.mark.slow
def test_decode_is_the_least_squares_fit_of_the_gradients(x64, blocks):
    space, targets = gj.GLCoordinates(blocks[0]), compute_gradients(blocks, 1)
    targets += 0.1 * np.random.default_rng(0).normal(size=targets.shape)
    root, n = np.sqrt(compute_volumes(blocks))[:, None, None], blocks.vertices.shape[1]
    operator = compute_edges(np.eye(n), blocks.faces) @ np.linalg.inv(
        compute_edges(blocks.vertices[0], blocks.faces)
    )
    least_squares = np.linalg.lstsq(
        (root * operator).mT.reshape(-1, n), (root * targets).mT.reshape(-1, 3)
    )
    point = Mat3.from_array(np.moveaxis(targets, 0, -1))
    # The last singular value is that of translation.
    condition = least_squares[3][0] / least_squares[3][-2]
    assert_congruent(space.decode(point), least_squares[0], multiple=32 * condition)


@pytest.mark.slow
def test_derivatives_at_the_reference(x64, blocks):
    def round_trip(space, x):
        space = space.with_reference(x[0])
        return space.decode(space.encode(x[1]))

    space = gj.DifferentialCoordinates(blocks[0])
    assert_derivatives(round_trip, blocks.vertices[[0, 0]], space, twice=["forward"])


@in_volume_spaces
def test_fit_reports_inverted_and_mirrored_volumes(space_type, blocks):
    shapes, (a, b, c, d) = blocks.vertices.copy(), blocks.faces[5]
    shapes[1, a] = 2 * shapes[1, [b, c, d]].mean(axis=0) - shapes[1, a]
    shapes[2] *= [-1, 1, 1]
    space = space_type(blocks[0])
    assert np.isnan(space.decode(space.encode(shapes))).all(axis=(1, 2)).tolist() == [
        0,
        1,
        1,
        0,
        0,
        0,
    ]
    with pytest.raises(
        gj.InputError, match=r"shape 1: .* turned inside out.*\n.*shape 2: .*mirror"
    ):
        gj.fit_model(space, shapes)


def test_surface_functions_reject_volumes(blocks, tmp_path):
    for call, message in [
        (gj.FundamentalCoordinates, "use DifferentialCoordinates or GLCoordinates"),
        (gj.flatten, "triangles"),
        (lambda mesh: gj.shell_energy(mesh, mesh), "triangles"),
        (
            lambda mesh: gj.write_mesh(tmp_path / "a.ply", mesh),
            r"cannot be written with tetrahedra.*\.vtu",
        ),
    ]:
        with pytest.raises(gj.InputError, match=message):
            call(blocks[0])


@pytest.mark.slow
def test_fit_and_score_commands(blocks, tmp_path, capsys):
    """Meshers list the surface's triangles too."""
    (tmp_path / "in").mkdir()
    for i, suffix in enumerate(["vtu", "vtk", "msh", "mesh", "vtu", "vtk"]):
        cells = [("tetra", blocks.faces)] + [("triangle", blocks.faces[:9, :3])] * (suffix != "msh")
        kind = {"msh": "gmsh", "mesh": "medit"}.get(suffix, suffix)
        meshio.write_points_cells(
            tmp_path / f"in/{i}.{suffix}", blocks.vertices[i], cells, file_format=kind
        )
    source, output_directory = str(tmp_path / "in"), tmp_path / "out"
    assert (
        main(
            [
                "fit",
                source,
                "--space",
                "glm",
                "--tau",
                "2",
                "--kappa",
                "3",
                "--out",
                str(output_directory),
            ]
        )
        == 0
    )
    assert main(["score", str(output_directory), source, "--out", str(tmp_path / "again.csv")]) == 0
    assert "tau 2, nu 1, kappa 3" in capsys.readouterr().out

    model = gj.fit_model(gj.GLCoordinates(blocks[0], tau=2, kappa=3), blocks)
    rows = csv.DictReader((tmp_path / "again.csv").read_text().splitlines())
    assert_scores_close([float(row["pc1"]) for row in rows], model.scores(blocks)[:, 0], model)
    mean, surface = (
        gj.read_mesh(output_directory / "mean.vtu"),
        gj.read_mesh(output_directory / "mean.ply"),
    )
    assert_within_rounding(mean.vertices, model.mean_shape)
    enclosed = np.linalg.det(surface.vertices[surface.faces]).sum()
    assert_allclose(enclosed, np.abs(np.linalg.det(compute_edges(mean.vertices, mean.faces))).sum())
