import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.batching import get_item
from tests.helpers.marks import in_every_space
from tests.helpers.oracle import (
    Surface,
    align_rigidly,
    apply_random_poses,
    apply_symmetric_function,
    compute_spd_distance,
    measure_diagonal,
)
from tests.helpers.rounding import assert_congruent, assert_within_rounding, measure_magnitude


def compute_distance(space, a, b):
    return space.manifold.dist(space.encode(a), space.encode(b))


def assert_distance_close(actual, expected, space):
    """A distance is a difference of points, so its rounding error scales with their magnitude."""
    magnitude = measure_magnitude(space.manifold, space.encode(space.reference.vertices))
    assert_within_rounding(actual, expected, magnitude, multiple=4)


@in_every_space
def test_distances_match_numpy(space_type, dtype, femurs):
    space, (reference, a, b) = space_type(femurs[0]), femurs.vertices[:3]
    metric = dict(zip(space.metric, [2.5, 0.5, 4], strict=False))
    space = space.with_metric(**metric)
    expected = Surface(reference, femurs.faces).compute_distance(space.name, a, b, **metric)
    assert compute_distance(space, a, b).dtype == dtype
    assert_distance_close(compute_distance(space, a, b), expected, space)


@in_every_space
def test_decode_inverts_encode_in_the_references_pose(space_type, dtype, femurs):
    space, reference = space_type(femurs[0]), femurs.vertices[0]
    solution = space.reconstruct(space.encode(femurs))
    assert solution.converged.tolist() == [True] * len(femurs)
    expected = [align_rigidly(shape, reference) for shape in femurs.vertices]
    assert_within_rounding(solution.value, expected, measure_diagonal(reference), multiple=32)


def test_distance_is_pose_invariant_far_from_the_origin(space_type, femurs):
    expected = compute_distance(space_type(femurs[0]), *femurs.vertices[1:3])
    far = apply_random_poses(femurs.vertices, shift=1e8)
    space = space_type(gj.Mesh(far[0], femurs.faces))
    assert_distance_close(compute_distance(space, *far[1:3]), expected, space)
    assert_congruent(space.decode(space.encode(far))[1], far[1])


@pytest.mark.parametrize("unit", [1e-9, 1e-3, 1e6])
def test_distances_follow_the_unit_of_length(space_type, femurs, unit):
    expected = compute_distance(space_type(femurs[0]), *femurs.vertices[1:3])
    scaled = femurs.vertices * unit
    space = space_type(gj.Mesh(scaled[0], femurs.faces))
    factor = 1 if space.name == "fcm" else unit
    assert_distance_close(compute_distance(space, *scaled[1:3]), factor * float(expected), space)
    assert_congruent(space.decode(space.encode(scaled))[1], scaled[1])


def test_with_reference_equals_a_new_space_and_traces(space_type, femurs):
    moved, fresh = space_type(femurs[0]).with_reference(femurs.vertices[5]), space_type(femurs[5])
    expected = compute_distance(fresh, *femurs.vertices[1:3])
    assert_distance_close(compute_distance(moved, *femurs.vertices[1:3]), expected, fresh)
    actual, expected_shapes = (s.decode(s.encode(femurs)) for s in (moved, fresh))
    assert_within_rounding(
        actual, expected_shapes, measure_diagonal(femurs.vertices[5]), multiple=32
    )

    start = space_type(femurs[0])
    traced = jax.jit(lambda v: compute_distance(start.with_reference(v), *femurs.vertices[1:3]))
    assert_distance_close(traced(femurs.vertices[5]), expected, fresh)


@pytest.mark.slow
def test_float32_input_stays_float32_when_float64_is_enabled(space_type, x64, femurs):
    space = space_type(femurs[0])
    points = space.encode(femurs.vertices.astype("f4"))
    mean = gj.frechet_mean(space.manifold, points).value
    results = points, mean, space.manifold.log(mean, mean), jax.eval_shape(space.decode, mean)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(results)} == {"float32"}


def test_invalid_shape_gives_nan_only_for_its_row(space_type, femurs):
    space, shapes = space_type(femurs[0]), femurs.vertices.copy()
    a, b, c = femurs.faces[7]
    shapes[2, 40] = np.nan
    shapes[4, a] = shapes[4, b]
    shapes[6, a] = (shapes[6, b] + shapes[6, c]) / 2
    is_invalid = np.isin(range(len(shapes)), [2] if space.name == "pdm" else [2, 4, 6])
    points = space.encode(shapes)
    assert_allclose(space.reconstruct(points).converged, ~is_invalid)
    assert_allclose(np.isnan(space.decode(points)).all(axis=(1, 2)), is_invalid)
    assert_congruent(space.decode(points)[3], shapes[3])


def test_a_mirror_image_is_not_reflected_back(femurs):
    space, mirrored = gj.PointDistribution(femurs[0]), femurs.vertices[0] * [-1, 1, 1]
    expected = align_rigidly(mirrored, femurs.vertices[0])
    assert_within_rounding(space.decode(space.encode(mirrored)), expected)


def build_cone(n):
    """A cone: one vertex of valence n."""
    angle = np.arange(n) * 2 * np.pi / n
    boundary = np.column_stack([np.cos(angle), 0.7 * np.sin(angle), 0 * angle])
    return np.vstack([[0, 0, 1], boundary]), np.array(
        [[0, 1 + i, 1 + (i + 1) % n] for i in range(n)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("space_type", [gj.DifferentialCoordinates, gj.FundamentalCoordinates])
def test_round_trip_with_high_valence_mixed_orientation_components_and_unused_vertex(space_type):
    (cone, cone_faces), (small, small_faces) = build_cone(90), build_cone(4)
    reference = np.vstack([cone, small + 3, [9, 9, 9]])
    faces = np.vstack([cone_faces, small_faces + len(cone)])
    faces[::3] = faces[::3, ::-1]
    shape = reference * [1.2, 0.9, 1.1] + 0.1 * np.sin(reference[:, ::-1])
    space = space_type(gj.Mesh(reference, faces))
    decoded = np.asarray(space.decode(space.encode(shape)))
    for component in slice(0, 91), slice(91, 96):
        assert_congruent(decoded[component], shape[component])
    assert np.isfinite(decoded).all()


@pytest.mark.parametrize(
    ("faces", "message"),
    [
        ([[0, 1, 2], [0, 1, 3], [0, 1, 4]], "3 triangles share the edge between vertices 0 and 1"),
        ([[0, 1, 2], [0, 1, 3], [4, 5, 6]], "Triangle 2 shares no edge"),
        ([[0, 1, 2], [0, 1, 3], [3, 4, 5], [4, 5, 6]], "touch only at vertex 3"),
        ([[0, 1, 2], [0, 1, 1]], "triangle 1 has collapsed"),
        ([[0, 1, 7]], "mesh has 0 to 6"),
        ([[0, 1, 2, 3, 4]], r"shape \(F, 3\)"),
    ],
)
def test_space_rejects_invalid_references(faces, message):
    with pytest.raises(gj.InputError, match=message):
        gj.FundamentalCoordinates(gj.Mesh(np.random.default_rng(0).normal(size=(7, 3)), faces))


def test_space_methods_reject_invalid_arguments(femurs):
    space, other = gj.FundamentalCoordinates(femurs[0]), gj.DifferentialCoordinates(femurs[0])
    for call, message in [
        (lambda: space.encode(femurs.vertices[:, 1:]), "in correspondence"),
        (lambda: space.decode(get_item(other.encode(femurs), 0)), "point of this fcm space"),
        (lambda: space.decode(jnp.zeros((150, 3))), "point of this fcm space"),
        (lambda: space.with_metric(omega=0), "positive"),
        (lambda: gj.DifferentialCoordinates(femurs[0], stretch="flat"), "affine-invariant"),
        (lambda: space.with_metric(tau=1), "no parameter tau"),
        (lambda: space.with_reference(femurs.vertices[0] * np.nan), "not finite"),
        (lambda: gj.PointDistribution(femurs.vertices[0]), "must be a Mesh"),
    ]:
        with pytest.raises(gj.InputError, match=message):
            call()


@pytest.mark.parametrize("stretch", ["affine-invariant", "log-cholesky"])
def test_alternative_stretch_metrics_match_numpy(femurs, stretch):
    surface = Surface(femurs.vertices[0], femurs.faces)
    (p, s), (q, t) = map(surface.encode_dcm, femurs.vertices[1:3])
    # QR leaves the signs of each triangle's axes open, to which both metrics are invariant.
    s, t = (apply_symmetric_function(np.exp, logs) for logs in (s, t))
    squares = 3 * 2 * (p.inv() * q).magnitude() ** 2 + compute_spd_distance(stretch, s, t) ** 2
    space = gj.DifferentialCoordinates(femurs[0], omega=3, stretch=stretch)
    assert_allclose(
        compute_distance(space, *femurs.vertices[1:3]) ** 2, surface.area @ squares, 1e-5
    )
