"""The relative poses of generated shapes, their clearance, and outliers in pose."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from geomjax.spaces.articulation.posing import pose_shapes
from tests.helpers.joints import count_crossings, displace_ball, generate_joints
from tests.helpers.marks import mark_slow
from tests.helpers.oracle import align_rigidly, compute_finite_difference
from tests.helpers.rounding import assert_congruent, assert_scores_close


@pytest.fixture(scope="module")
def joints():
    return generate_joints()


@pytest.fixture(scope="module")
def model(joints):
    """The fastest space whose scores are free of the relative pose."""
    return gj.fit_model(gj.PointDistribution(joints[0], pose="remove"), joints, 3)


def list_extreme_scores(model):
    """Each mode at ±3 SD, and the corners at which the first three all are."""
    count = len(model.variances)
    corners = np.pad(2 * np.indices((2, 2, 2)).reshape(3, -1).T - 1, [(0, 0), (0, count - 3)])
    return (
        3 * np.vstack([np.eye(count), -np.eye(count), corners]) * np.asarray(model.pca.deviations)
    )


def list_crossings(model, shapes):
    return [count_crossings(model.space.to_mesh(np.asarray(shape))) for shape in shapes]


def measure_errors(shapes, targets):
    pairs = zip(np.asarray(shapes, float), targets, strict=True)
    return np.array([np.linalg.norm(align_rigidly(x, y) - y, axis=1).mean() for x, y in pairs])


@pytest.mark.parametrize(
    ("name", "pose"),
    [("pdm", "remove"), mark_slow("fcm", None)],
)
def test_generated_shapes_do_not_interpenetrate(joints, name, pose):
    assert not any(map(count_crossings, joints))
    model = gj.fit_model(gj.spaces.SPACES[name](joints[0], pose=pose), joints, 3)
    scores = list_extreme_scores(model).astype(np.float32)
    assert any(list_crossings(model, (model.space.decode(model.pca.point(s)) for s in scores)))
    assert not any(list_crossings(model, [model.mean_shape, *map(model.shape, scores)]))
    assert not any(list_crossings(model, gj.mode_sequence(model, 0).vertices))
    assert_allclose(model.shape(0 * scores[0]), model.mean_shape, atol=0.02)


def test_shapes_take_the_pose_that_goes_with_their_scores():
    training, unseen = generate_joints(flexion=0), generate_joints(seed=1, flexion=0)
    model = gj.fit_model(gj.PointDistribution(training[0], pose="remove"), training, 3)
    scores = model.scores(unseen)
    assert measure_errors(model.space.decode(model.pca.point(scores)), unseen.vertices).mean() > 0.5
    assert measure_errors(model.shape(scores), unseen.vertices).max() < 0.15


def test_scores_are_free_of_the_pose(model, joints):
    scores = model.scores(joints)
    assert_scores_close(model.scores(displace_ball(joints, range(16), 9, 1)), scores, model)
    assert_scores_close(model.scores(model.shape(scores)), scores, model)


def test_clearance_corrects_a_wrong_prediction(model):
    articulation = model.space.articulation
    regression = articulation.regression._replace(slopes=0 * articulation.regression.slopes)
    space = model.space.with_articulation(articulation._replace(regression=regression))
    scores = list_extreme_scores(model)
    decoded, posed = (
        space.decode(model.pca.point(scores)),
        replace(model, space=space).shape(scores),
    )
    assert any(list_crossings(model, decoded))
    assert not any(list_crossings(model, posed))
    for rows in np.split(np.arange(len(model.mean_shape)), [space.structures[0][1]]):
        assert_congruent(posed[0][rows], np.asarray(decoded[0][rows]))


@pytest.mark.slow
def test_gradient_through_an_active_contact(model, joints, x64):
    pose = partial(pose_shapes, model.space.articulation, "all")
    shape, start = np.array(model.mean_shape, float), joints.structures[0][1]
    shape[start:] += 1.2 * (shape[0] - shape[start])
    before, after = list_crossings(model, [shape, pose(jnp.asarray(shape))])
    assert before > after == 0
    weights, direction = np.random.default_rng(0).normal(size=(2, *shape.shape))

    def compute_loss(vertices):
        return jnp.sum(weights * pose(vertices))

    derivative = np.sum(jax.jit(jax.grad(compute_loss))(shape) * direction)
    assert_allclose(
        derivative, compute_finite_difference(compute_loss, shape, direction), rtol=1e-3
    )
    assert abs(derivative - np.sum(weights * direction)) > 1


def test_inseparable_structures_warn(model):
    """With one side reversed, the socket must be both outside the ball and inside it."""
    articulation = model.space.articulation
    pairs = jax.tree.map(lambda x: np.stack([x[0], x[0]]), articulation.contacts.pairs)
    contacts = articulation.contacts._replace(pairs=pairs._replace(signs=np.float32([1, -1])))
    space = model.space.with_articulation(articulation._replace(contacts=contacts))
    with pytest.warns(UserWarning, match="interpenetrate"):
        space.decode_posed(model.pca.mean)


def test_encoded_orientations_are_kept(model, joints):
    """DCM and GLM decode each structure in its orientation, at the reference's centroid."""
    start, shape = joints.structures[0][1], joints.vertices[3].astype(np.float32)
    decoded = np.vstack([shape[:start], shape[start:] + 7])
    posed = np.asarray(pose_shapes(model.space.articulation, "orientation", decoded))
    assert measure_errors([posed], [shape]) < 0.1
    centred = [
        np.vstack([x - x.mean(axis=0) for x in np.split(v, [start])]) for v in (posed, shape)
    ]
    assert_congruent(*centred)


@pytest.mark.parametrize("displacement", [{"shift": 3}, {"shift": -3}, {"angle": 0.5}])
def test_dislocations_are_outliers(model, joints, displacement):
    unseen = generate_joints(seed=1)
    values = gj.outlyingness(model, joints, displace_ball(unseen, [2, 5], **displacement))
    assert np.flatnonzero(values > 4).tolist() == [2, 5]

    training = gj.Cohort(displace_ball(joints, [1, 7], **displacement), joints.faces)
    contaminated = gj.fit_model(model.space, training, 3)
    assert np.flatnonzero(gj.outlyingness(contaminated, training) > 4).tolist() == [1, 7]
    assert not any(list_crossings(model, contaminated.shape(list_extreme_scores(contaminated))))


def test_disease_sequence_has_valid_poses_without_a_model(joints):
    space = gj.PointDistribution(joints[0], pose="remove")
    bscore = gj.fit_bscore(space, joints, joints.columns["length"] > 40)
    shapes = gj.disease_sequence(bscore, [-3, 6])
    assert not any(map(count_crossings, shapes.meshes()))


def test_saved_model_generates_the_same_shapes(model, tmp_path):
    gj.save(tmp_path / "model.npz", model)
    scores = list_extreme_scores(model)
    assert_array_equal(gj.load(tmp_path / "model.npz").shape(scores), model.shape(scores))


def test_poses_do_not_depend_on_the_unit(model, joints):
    metres = gj.Cohort(joints.vertices / 1000, joints.faces, structures=joints.structures)
    small = gj.fit_model(gj.PointDistribution(metres[0], pose="remove"), metres, 3)
    scores = list_extreme_scores(model)
    assert_allclose(1000 * small.shape(scores / 1000), model.shape(scores), atol=5e-3)


@pytest.mark.parametrize("name", ["dcm", "fcm"])
def test_kept_poses_are_encoded_on_se3(joints, name):
    space_type, shape, start = gj.spaces.SPACES[name], joints.vertices[1], joints.structures[0][1]
    space, free = space_type(joints[1], pose="keep"), space_type(joints[1], pose="remove")
    shifted, twisted = (displace_ball(joints, [1], *motion)[1] for motion in [(4, 0), (2, 1)])
    assert_allclose(free.manifold.dist(free.encode(shape), free.encode(twisted)), 0, atol=2e-3)
    if name == "dcm":  # FCM shares this code, and its decoder is slow to compile
        assert_congruent(space.decode(space.encode(twisted)), twisted, multiple=256)

    # d² = 2 (θ² + |t|²/ρ²) times the weight of the stretches, for the bodies' radius ρ.
    squared_radius = sum(len(x) * x.var(axis=0).sum() for x in np.split(shape, [start])) / len(
        shape
    )
    a, b, c = shape[joints.faces].swapaxes(0, 1)
    weight = 1 if name == "fcm" else np.linalg.norm(np.cross(b - a, c - a), axis=1).sum() / 2
    distance = space.manifold.dist(space.encode(shape), space.encode(shifted))
    assert_allclose(distance**2, weight * 2 * 4**2 / squared_radius, rtol=1e-4)


def test_single_structures_have_no_articulation(femurs):
    model = gj.fit_model(gj.PointDistribution(femurs[0]), femurs)
    assert model.space.articulation is None
    assert isinstance(
        gj.DifferentialCoordinates(femurs[0], pose="keep").manifold.factors[-1].atom, gj.SPD
    )


def test_invalid_pose_options_are_rejected(joints):
    with pytest.raises(gj.InputError, match="pose must be 'remove', 'keep' or None, got 'free'"):
        gj.FundamentalCoordinates(joints[0], pose="free")
    with pytest.raises(gj.InputError, match="Use PointDistribution"):
        gj.Kendall(joints[0], pose="remove")
