"""Reconstruction of unseen shapes from partial scans."""

import jax.numpy as jnp
import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.models import reconstruct_shape, reconstruct_shapes
from geomjax.models.fitting.reconstruction import stages
from geomjax.models.fitting.reconstruction.clouds import estimate_normals, find_cap_points
from tests.helpers.marks import mark_slow
from tests.helpers.oracle import measure_diagonal
from tests.helpers.scans import (
    apply_random_pose,
    cut_mesh,
    generate_chiral_shapes,
    measure_distances,
)
from tests.helpers.surfaces import sample_surface

SHAPES, FACES = generate_chiral_shapes(32)
TRAINING, UNSEEN = SHAPES[:12], SHAPES[12:]


def fit_training_model(space_type=gj.PointDistribution, **options):
    return gj.fit_model(space_type(gj.Mesh(TRAINING[0], FACES), **options), TRAINING)


@pytest.fixture(scope="module")
def model():
    return fit_training_model()


def scan_unseen_shape(index, removed_fraction=0.4):
    truth = apply_random_pose(UNSEEN[index], index)
    return truth, cut_mesh(truth, FACES, np.array([1, 0, 0]), removed_fraction)


def measure_error(vertices, truth):
    """Return the mean distance between corresponding vertices, relative to the diagonal."""
    return np.linalg.norm(vertices - truth, axis=1).mean() / measure_diagonal(truth)


def test_unseen_shapes_are_recovered_with_calibrated_uncertainty(model):
    truths, scans = zip(*map(scan_unseen_shape, range(6)), strict=True)
    is_covered, is_surface_covered = [], []
    for truth, solution in zip(truths, reconstruct_shapes(model, scans), strict=True):
        shape = solution.value_or_raise()
        distances = measure_distances(shape.vertices, truth, FACES)
        assert distances.mean() < 0.005 * measure_diagonal(truth)
        is_covered.append(np.linalg.norm(shape.vertices - truth, axis=1) < shape.uncertainty)
        is_surface_covered.append(distances <= shape.surface_uncertainty * 1.001)

    assert 0.88 < np.mean(is_covered) < 0.995
    assert 0.88 < np.mean(is_surface_covered) < 0.995
    scan = scans[-1]
    expected = measure_distances(shape.vertices, scan.vertices, scan.faces)
    assert_allclose(shape.distance, expected, atol=0.05)
    posed = np.asarray(model.shape(shape.scores)) @ shape.rotation.T + shape.translation
    assert measure_error(posed, truth) < 0.015
    # The result follows the scan more closely than the modes do.
    is_observed = measure_distances(truth, scan.vertices, scan.faces) < 1e-6
    assert (
        distances[is_observed].mean()
        < measure_distances(posed, truth, FACES)[is_observed].mean() / 2
    )
    assert shape.uncertainty[is_observed].mean() < shape.uncertainty[~is_observed].mean()


def test_noise_stray_points_and_streaks_are_tolerated(model, rng):
    truth, scan = scan_unseen_shape(0)
    points = sample_surface(scan.vertices, scan.faces, 2000) + rng.normal(scale=0.4, size=(2000, 3))
    stray = points.mean(axis=0) + rng.uniform(-70, 70, (300, 3))
    streaks = points[0] + np.repeat(rng.normal(size=(4, 3)), 50, 0) * rng.uniform(0, 20, (200, 1))
    cloud = np.vstack([points, stray, streaks, [np.nan] * 3])
    shape = reconstruct_shape(model, cloud).value_or_raise()
    assert measure_error(shape.vertices, truth) < 0.012
    assert 0.1 < shape.outlier_fraction < 0.25
    assert_allclose(shape.scan_distances[0], 0.4 * np.sqrt(2 / np.pi), rtol=0.25)


def test_long_capped_shaft_beyond_the_open_boundary_is_ignored(model):
    truth = UNSEEN[1]
    edges = trimesh.Trimesh(truth, FACES, process=False).edges
    boundary = edges[trimesh.grouping.group_rows(np.sort(edges), require_count=1)]
    loop, (a, b) = truth[boundary[:, 0]], boundary.T
    axis = np.linalg.svd(loop - loop.mean(axis=0))[2][2]
    axis *= np.sign(axis @ (loop.mean(axis=0) - truth.mean(axis=0)))
    end = loop.mean(axis=0) + 150 * axis
    vertices = np.vstack([truth, truth + np.outer((end - truth) @ axis, axis), end])
    added = np.hstack([[b, a, a + 150], [b, a + 150, b + 150], [b + 150, a + 150, 0 * a + 300]]).T
    shape = reconstruct_shape(model, gj.Mesh(vertices, np.vstack([FACES, added]))).value_or_raise()
    assert measure_error(shape.vertices, truth) < 0.01
    assert shape.outlier_fraction < 0.05


def test_implausible_scans_fail_with_their_cause(model):
    _, scan = scan_unseen_shape(2, 0.2)
    torus = trimesh.creation.torus(30, 12)
    cases = {
        "mirror image": scan.with_vertices(scan.vertices * [-1, 1, 1]),
        "check the structure": gj.Mesh(torus.vertices, torus.faces),
    }
    for cause, solution in zip(cases, reconstruct_shapes(model, cases.values()), strict=True):
        assert not solution.converged
        with pytest.raises(gj.ConvergenceError, match=cause):
            solution.value_or_raise()


@pytest.mark.slow
def test_small_patch_is_ambiguous_until_landmarks_are_given(model):
    truth = apply_random_pose(UNSEEN[3], 3)
    indices = np.linalg.norm(truth - truth[60], axis=1).argsort()[:9]
    patch = sample_surface(truth, FACES[np.isin(FACES, indices).all(axis=1)], 300)
    assert "ambiguous" in reconstruct_shape(model, patch).value.cause

    indices = [60, 5, 100, 140]
    by_index = reconstruct_shape(model, patch, landmarks={i: truth[i] for i in indices})
    assert measure_error(by_index.value_or_raise().vertices, truth) < 0.02
    wrong = dict(zip(indices, truth[[140, 100, 60, 5]], strict=True))
    assert not reconstruct_shape(model, gj.Mesh(truth, FACES), landmarks=wrong).converged


@pytest.mark.parametrize(
    ("space", "options", "unit"),
    [
        mark_slow("fcm", {}, 1),
        mark_slow("pdm", {"scale": "remove"}, 1e-3),
    ],
)
def test_other_spaces_recover_the_shape(space, options, unit):
    truth, scan = scan_unseen_shape(4)
    model = fit_training_model(gj.spaces.SPACES[space], **options)
    shape = reconstruct_shape(model, scan.with_vertices(unit * scan.vertices)).value_or_raise()
    assert measure_error(shape.vertices, unit * truth) < 0.012
    posed = shape.scale * np.asarray(model.shape(shape.scores)) @ shape.rotation.T
    assert measure_error(posed + shape.translation, unit * truth) < 0.02


def test_result_does_not_depend_on_the_unit(model):
    _, scan = scan_unseen_shape(5)
    expected = reconstruct_shape(model, scan).value
    in_metres = gj.fit_model(
        gj.PointDistribution(gj.Mesh(TRAINING[0] / 1e3, FACES)), TRAINING / 1e3
    )
    shape = reconstruct_shape(in_metres, scan.with_vertices(scan.vertices / 1e3)).value_or_raise()
    assert measure_error(1e3 * shape.vertices, expected.vertices) < 1e-3
    assert_allclose(1e3 * shape.uncertainty.mean(), expected.uncertainty.mean(), rtol=0.05)


@pytest.mark.slow
def test_each_structure_has_its_own_pose():
    def join_shapes(index):
        second = 0.8 * SHAPES[index][:, [1, 2, 0]] * [1.3, 1, 0.8] + np.array([90, 0, 0])
        return np.vstack([SHAPES[index], second])

    faces, structures = np.vstack([FACES, FACES + 150]), (("first", 150), ("second", 150))
    cohort = gj.Cohort(np.array([*map(join_shapes, range(12))]), faces, structures=structures)
    model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
    unmoved, truth = join_shapes(20), join_shapes(20)
    truth[150:] = Rotation.from_rotvec([0, 0.25, 0]).apply(truth[150:] - [90, 0, 0]) + np.array(
        [92, 0, 0]
    )
    unmoved, truth = apply_random_pose(unmoved, 0), apply_random_pose(truth, 0)
    first, second = (cut_mesh(x, FACES, np.array([0, 1, 0]), 0.3) for x in np.split(truth, 2))
    joined = gj.join_structures({"a": first, "b": second})
    scans, expected = [{"Second": second, "first": first}, joined, first], [truth, truth, unmoved]
    for solution, vertices in zip(reconstruct_shapes(model, scans), expected, strict=True):
        assert measure_error(solution.value_or_raise().vertices, vertices) < 0.01


def test_accelerator_batches_are_padded_and_keep_their_order(monkeypatch):
    monkeypatch.setattr(stages, "is_cpu_backend", lambda: False)
    monkeypatch.setattr(stages, "BATCH_SIZE", 2)
    items = [np.full(size, value, "f4") for value, size in enumerate([3, 5, 3, 3, 5])]
    results = stages.map_batch(jnp.multiply, np.float32(2), items)
    assert [result.tolist() for result in results] == [(2 * item).tolist() for item in items]


def test_invalid_input_is_rejected(model):
    points, named = UNSEEN[0], gj.Mesh(model.mean_shape[:2], landmark_labels="ab")
    for options, message in [
        ({"scan": points[:10]}, "at least 20 distinct finite points, got 10"),
        ({"scan": points[:, :2]}, r"must be a Mesh or \(P, 3\) points"),
        ({"scan": gj.Mesh(points * np.nan, FACES)}, "not finite"),
        ({"scan": {"tibia": points}}, "must name some of the model's structures"),
        ({"landmarks": {150: points[0]}}, "vertex index from 0 to 149; got '150'"),
        ({"landmarks": {0: points[0, :2]}}, "three coordinates"),
        ({"landmarks": points[:3]}, "landmarks must be a Mesh"),
        ({"landmarks": {"c": points[0]}, "model_landmarks": named}, "no landmark 'c'"),
        ({"landmarks": gj.Mesh(points[:3]), "model_landmarks": named}, "matched in order"),
        ({"landmarks": {}, "model_landmarks": gj.Mesh(points[:1] + 900)}, "from the mean shape"),
    ]:
        with pytest.raises(gj.InputError, match=message):
            reconstruct_shape(model, **{"scan": points} | options)
    with pytest.raises(gj.InputError, match="one entry for each scan"):
        next(reconstruct_shapes(model, [points], landmarks=[]))


def test_cap_of_a_cloud_is_found_and_a_dome_is_kept(rng):
    directions = rng.normal(size=(4000, 3))
    sphere = 20 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    for height in 8, 20:
        points = np.minimum(sphere, [20, 20, height]) + rng.normal(scale=0.05, size=sphere.shape)
        is_cap = find_cap_points(points, *estimate_normals(points))
        assert np.mean(is_cap == (sphere[:, 2] > height)) > 0.98
