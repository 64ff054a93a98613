"""Several components, several structures, holes and handles."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.cli import main
from tests.helpers.oracle import apply_random_poses, measure_diagonal, measure_relative_gap
from tests.helpers.rounding import assert_bscores_close, assert_congruent, assert_within_rounding


@pytest.fixture(scope="module")
def joints():
    """A femur, and a ring with a hole in it whose position differs between subjects."""
    femurs, rng = gj.datasets.femur_cohort(8, 60), np.random.default_rng(0)
    upright = np.array([gj.PointDistribution(femurs[0]).encode(v) for v in femurs.vertices], float)
    u, v = (2 * np.pi * a.ravel() / n for a, n in zip(np.mgrid[:10, :6], (10, 6), strict=True))
    torus = np.column_stack(
        [(30 + 9 * np.cos(v)) * np.cos(u), (20 + 9 * np.cos(v)) * np.sin(u), 9 * np.sin(v)]
    )
    indices = np.arange(60).reshape(10, 6)
    right, up, diagonal = (np.roll(indices, shift, (0, 1)) for shift in [(1, 0), (0, 1), (1, 1)])
    faces = np.stack([indices, right, diagonal, indices, diagonal, up], axis=-1).reshape(-1, 3)[2:]
    rings = [
        torus + np.sin(torus @ rng.normal(size=(3, 3)) / 20) + rng.normal(70, 3, 3)
        for _ in range(8)
    ]
    structures = (
        gj.Cohort(upright, femurs.faces, femurs.names, femurs.columns),
        gj.Cohort(rings, faces),
    )
    return gj.join_structures(dict(zip(["femur", "ring"], structures, strict=True)))


def test_split_inverts_join(joints):
    structures = gj.split_structures(joints)
    assert joints.structures == joints[0].structures == (("femur", 60), ("ring", 60))
    assert_array_equal(gj.join_structures(structures).faces, joints.faces)
    assert_array_equal(gj.split_structures(joints[2])["ring"].vertices, joints.vertices[2, 60:])
    with pytest.raises(gj.InputError, match="8 for a, 3 for b"):
        gj.join_structures({"a": joints, "b": joints[:3]})


def test_relative_pose_encoding_of_each_space(space_type, joints):
    space, shape = space_type(joints[0]), joints.vertices[1]
    shapes, ring = np.stack([shape] * 8), shape[60:]
    centre, rotation = ring.mean(axis=0), Rotation.from_rotvec([0.3, 0, 0]).as_matrix()
    shapes[1, 60:], shapes[2, 60:] = ring + 20, (ring - centre) @ rotation + centre
    unchanged, shifted, rotated = np.asarray(space.decode(space.encode(shapes)))[:3]
    assert_congruent(rotated[:60], shape[:60])
    assert_congruent(rotated[60:], ring)

    def centre_components(x):
        return np.vstack([component - component.mean(axis=0) for component in (x[:60], x[60:])])

    keeps_position = measure_relative_gap(shifted, shapes[1]) < 1e-5
    keeps_orientation = (
        measure_relative_gap(centre_components(rotated), centre_components(shapes[2])) < 1e-5
    )
    assert (keeps_position, keeps_orientation) == (space.name == "pdm", space.name != "fcm")
    if space.name == "fcm":
        assert_congruent(rotated, unchanged)


@pytest.mark.slow
@pytest.mark.parametrize("space_type", [gj.DifferentialCoordinates, gj.FundamentalCoordinates])
def test_atlas_component_poses_do_not_depend_on_initial_reference(space_type, joints):
    shapes = apply_random_poses(joints.vertices)
    a, b = (gj.fit_atlas(space_type(gj.Mesh(shapes[i], joints.faces)), shapes) for i in (0, 5))
    assert max(a.steps, b.steps) < 6
    assert measure_relative_gap(a.value.centred, np.asarray(b.value.centred)) < 1e-4


@pytest.mark.slow
def test_commands_take_a_column_per_structure_in_any_order(joints, tmp_path, capsys):
    for name, cohort in gj.split_structures(joints).items():
        for i, mesh in enumerate(cohort):
            gj.write_mesh(tmp_path / f"{name}{i}.ply", mesh)

    def write_table(*names):
        rows = [
            [f"{name}{i}.ply" for name in names] + [g]
            for i, g in enumerate(joints.columns["group"])
        ]
        header = [f"File_{name.title()}" for name in names] + ["group"]
        (tmp_path / "t.csv").write_text("\n".join(map(",".join, [header, *rows])))
        return str(tmp_path / "t.csv")

    output_directory, groups = (
        tmp_path / "out",
        ["--group=group", "--healthy=healthy", "--diseased=diseased"],
    )
    assert (
        main(
            [
                "fit",
                write_table("femur", "ring"),
                *groups,
                "--space=dcm",
                f"--out={output_directory}",
            ]
        )
        == 0
    )
    assert (
        main(
            [
                "score",
                str(output_directory),
                write_table("ring", "femur"),
                f"--out={tmp_path / 's.csv'}",
            ]
        )
        == 0
    )
    model = gj.fit_model(gj.DifferentialCoordinates(joints[0]), joints)
    bscore = gj.fit_bscore(model.space, joints, joints.columns["group"] == "diseased")
    expected = bscore.score(joints)
    for path in output_directory / "scores.csv", tmp_path / "s.csv":
        assert_bscores_close(
            np.loadtxt(path, delimiter=",", skiprows=1, usecols=3), expected, bscore
        )
    swapped = gj.read_cohort(tmp_path / "t.csv")
    assert_bscores_close(gj.load(output_directory / "bscore.npz").score(swapped), expected, bscore)
    assert_within_rounding(
        gj.read_mesh(output_directory / "mean_ring.ply").vertices,
        model.mean_shape[60:],
        measure_diagonal(model.mean_shape),
    )

    assert (
        main(["score", str(output_directory), write_table("ring"), f"--out={tmp_path / 's.csv'}"])
        == 1
    )
    assert "needs the columns file_femur, file_ring" in capsys.readouterr().err

    assert main(["fit", write_table("femur"), "--space=pdm", f"--out={output_directory}"]) == 0
    names = {"mean.ply", "model.npz", "report.html", "run.json", "scores.csv"}
    assert {path.name for path in output_directory.iterdir()} == names
    assert (
        main(["score", str(output_directory), write_table("ring"), f"--out={tmp_path / 's.csv'}"])
        == 1
    )
    assert "needs the columns file_femur, but" in capsys.readouterr().err
