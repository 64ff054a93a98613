"""Public data sets, against values from an independent float64 implementation."""

import csv
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.cli import main
from tests.helpers.oracle import Surface, apply_random_poses, measure_diagonal, measure_relative_gap

pytestmark = [pytest.mark.optimised, pytest.mark.slow]


@pytest.fixture(scope="module")
def condyles(data):
    return gj.read_cohort(data / "condyles/subjects.csv")


@pytest.fixture(scope="module")
def expected(data):
    return json.loads((data / "condyles/expected.json").read_text())


@pytest.mark.parametrize(
    ("space_type", "dtype"),
    [("pdm", np.float64), ("fcm", np.float64), *((x, np.float32) for x in ("dcm", "fcm", "glm"))],
    indirect=True,
)
def test_condyle_statistics_match_expected_values(space_type, dtype, condyles, expected):
    space = space_type(condyles[0])
    expected = expected[space.name]
    rtol, atol = (1e-4, 1e-3) if dtype == np.float32 else (1e-6, 1e-6)

    pair = [
        space.encode(condyles.vertices[condyles.names.index(f"condyle_{i}.vtk")]) for i in (2, 3)
    ]
    assert_allclose(space.manifold.dist(*pair), expected["distance_2_3"], rtol)
    if "omega" in space.metric:
        weighted = space.with_metric(omega=2.5).manifold
        assert_allclose(weighted.dist(*pair), expected["distance_2_3_omega_2.5"], rtol)

    model = gj.fit_model(space, condyles, atlas=False)
    assert_allclose(model.variances[:5], expected["variances"], rtol)

    if space.name == "glm":
        return
    diseased, older = condyles.columns["group"] == "OA", condyles.columns["age"].astype(float) >= 40
    for key, strata in ("bscores", None), ("bscores_by_age_40", older):
        scores = gj.fit_bscore(space, condyles, diseased, strata).score(condyles, strata)
        assert_allclose(scores, expected[key], rtol=0, atol=atol)

    if space.name == "fcm":
        surface = Surface(condyles.vertices[0], condyles.faces)
        energy, _ = surface.compute_fcm_energy(
            surface.compute_fcm_mean(condyles.vertices), model.mean_shape
        )
        assert_allclose(energy, expected["mean_reconstruction_energy"], rtol=1e-3)


def test_ventricle_with_two_components_round_trips(data):
    with np.load(data / "heart/right_ventricle.npz") as heart:
        frames = gj.Cohort(heart["vertices"], heart["faces"])
    a, b = (gj.fit_model(gj.DifferentialCoordinates(frames[i]), frames) for i in (0, 10))
    assert measure_relative_gap(a.mean_shape, np.asarray(b.mean_shape)) < 1e-4
    decoded, components = (
        np.asarray(a.shape(a.scores(frames))[7]),
        np.asarray(a.space.poisson.component_masks),
    )
    assert len(components) == 2
    assert (
        max(
            measure_relative_gap(decoded[component], frames.vertices[7, component])
            for component in components
        )
        < 1e-4
    )


def test_far_extrapolation_is_invariant_to_face_order(condyles):
    """The point is so inconsistent that each spanning tree would give another local minimum."""
    results = []
    for faces in condyles.faces, np.random.default_rng(0).permutation(condyles.faces):
        space = gj.FundamentalCoordinates(gj.Mesh(condyles.vertices[0], faces))
        ends = map(space.encode, condyles.vertices[-2:])
        results.append(np.asarray(space.decode(space.manifold.geodesic(*ends, 5.0))))
    assert measure_relative_gap(*results) < 2e-4


def test_round_trip_at_knee_size_with_a_sliver(space_type, data):
    with np.load(data / "distal_tibia.npz") as archive:
        mesh = gj.Mesh(archive["vertices"], archive["faces"])
    size = measure_diagonal(mesh.vertices)
    bent = mesh.vertices + 0.03 * size * np.sin(5 * mesh.vertices[:, ::-1] / size)
    shapes = apply_random_poses(np.stack([mesh.vertices, bent])).astype(np.float32)
    space = space_type(mesh)
    for decoded, shape in zip(space.decode(space.encode(shapes)), shapes, strict=True):
        assert measure_relative_gap(decoded, shape) < 1e-4


def test_fit_and_score_commands(data, condyles, tmp_path):
    table, output_directory = str(data / "condyles/subjects.csv"), tmp_path / "model"
    groups = ["--group", "group", "--healthy", "control", "--diseased", "OA"]
    assert main(["fit", table, *groups, "--out", str(output_directory)]) == 0
    assert main(["score", str(output_directory), table, "--out", str(tmp_path / "scores.csv")]) == 0

    rows, rescored_rows = (
        [*csv.DictReader((p / "scores.csv").read_text().splitlines())]
        for p in (output_directory, tmp_path)
    )
    assert np.isfinite([float(row.pop("bscore_heldout")) for row in rows]).all()
    assert rows == rescored_rows
    assert tuple(row["file"] for row in rows) == condyles.names
    healthy = [float(row["bscore"]) for row in rows if row["group"] == "control"]
    assert_allclose([np.mean(healthy), np.std(healthy)], [0, 1], atol=0.01)
