"""Procrustes analysis and the landmark spaces, against closed forms, SciPy and R."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import orthogonal_procrustes
from scipy.spatial import procrustes as scipy_procrustes
from scipy.spatial.transform import Rotation

import geomjax as gj
from tests.helpers.rounding import assert_bscores_close, assert_within_rounding

KINDS = "riemannian", "full", "partial", "size-and-shape"
# From R's `shapes` 1.2.8: the four distances, that of the sexes' means, and the two F ratios.
FROM_R = {
    "gorilla": (
        [0.064394899, 0.064350403, 0.064383773, 15.7262],
        0.058664073,
        22.238293,
        26.452326,
    ),
    "macaque": ([0.12186475, 0.12156334, 0.12178936, 16.505295], 0.053537641, 2.3810466, 1.6514927),
}
# The F ratios when R's `procGPA` has the tolerances 1e-13, and not its default 1e-5.
CONVERGED_R = {"gorilla": [22.2382921, 26.45233633], "macaque": [2.381044983, 1.651494281]}
CUBE = np.indices((2, 2, 2)).reshape(3, -1).T * 1.0
TETRAHEDRON = CUBE[CUBE.sum(axis=1) % 2 == 0]
TRIANGLE = np.array([[np.cos(a), np.sin(a)] for a in 2 * np.pi * np.arange(3) / 3])


def sample_landmarks(n, d, spread=0.1, seed=0):
    """Eight landmarks about one mean, each set with a random pose and size."""
    rng = np.random.default_rng(seed)
    shapes = rng.normal(size=(8, d)) + spread * rng.normal(size=(n, 8, d))
    rotations = np.linalg.qr(rng.normal(size=(n, d, d)))[0]
    rotations[:, 0] *= np.linalg.det(rotations)[:, None]
    return rng.uniform(1, 2, (n, 1, 1)) * shapes @ rotations + 10 * rng.normal(size=(n, 1, d))


def compute_complex_preshapes(shapes):
    z = shapes @ [1, 1j]
    z -= z.mean(axis=1, keepdims=True)
    return z / np.linalg.norm(z, axis=1, keepdims=True)


@pytest.mark.parametrize("animal", FROM_R)
def test_distances_and_tests_match_r(x64, data, animal):
    distances, between, goodall, hotelling = FROM_R[animal]
    with np.load(data / f"landmarks/{animal}_skulls.npz") as skulls:
        shapes, sex = skulls["landmarks"], skulls["sex"]
    actual = [gj.procrustes_distance(shapes[0], shapes[1], kind) for kind in KINDS]
    assert_allclose(actual, distances, rtol=5e-8)
    means = (gj.generalised_procrustes(shapes[sex == label]).value.mean for label in "fm")
    assert_allclose(gj.procrustes_distance(*means), between, atol=1e-9, rtol=0)

    space = gj.Kendall(*shapes.shape[1:])
    manifold, points = space.manifold, space.encode(shapes)
    comparison = gj.compare_groups(manifold, points, sex, permutations=99)
    statistics = comparison.goodall.statistic, comparison.hotelling.statistic
    assert_allclose(statistics, [goodall, hotelling], rtol=1e-5)
    assert comparison.hotelling.degrees[0] == manifold.intrinsic_dim
    # R takes its logarithms at the full Procrustes mean, and not at the Fréchet mean.
    pole = space.encode(gj.generalised_procrustes(shapes).value.mean)
    logs = jax.vmap(lambda q: manifold.log(pole, q))(points)
    tangent_comparison = gj.compare_groups(gj.Euclidean(manifold.dim), logs, sex, permutations=99)
    statistics = tangent_comparison.goodall.statistic, tangent_comparison.hotelling.statistic
    assert_allclose(statistics, CONVERGED_R[animal], rtol=2e-9)


def test_salamander_variance_fractions_match_published_values(x64, data):
    published = [0.45640, 0.18799, 0.18199, 0.09545]
    shapes = np.load(data / "landmarks/salamander_heads.npz")["landmarks"]
    model = gj.fit_model(gj.Kendall(11, 2), shapes)
    assert_allclose(model.variances[:4] / model.total_variance, published, atol=5e-5, rtol=0)
    # geomorph projects on the tangent plane, which shortens a logarithm by sin(ρ)/ρ.
    logs = np.asarray(model.pca.tangents(model.space.encode(shapes)))
    projected = logs * np.sinc(np.linalg.norm(logs, axis=1, keepdims=True) / np.pi)
    variances = np.linalg.svdvals(projected - projected.mean(axis=0)) ** 2
    assert_allclose(variances[:4] / variances.sum(), published, atol=5e-6, rtol=0)


def test_planar_shapes_are_complex_lines(x64):
    shapes = sample_landmarks(12, 2, 0.5)
    z = compute_complex_preshapes(shapes)
    angles = np.arccos(np.minimum(np.abs(z @ z.conj().T), 1)) * (1 - np.eye(12))
    space = gj.Kendall(8, 2)
    assert_within_rounding(
        gj.pairwise_distances(space.manifold, space.encode(shapes)), angles, multiple=32
    )
    assert_allclose(gj.procrustes_distance(shapes[1:], shapes[0], "full"), np.sin(angles[0, 1:]))

    actual = gj.generalised_procrustes(shapes)  # its mean is the leading eigenvector
    leading = np.linalg.eigh(z.T @ z.conj())[1][:, -1]
    assert actual.converged
    assert_within_rounding(abs(np.vdot(leading, actual.value.mean @ np.array([1, 1j]))), 1)
    errors = np.linalg.norm(actual.value.aligned - actual.value.mean, axis=(1, 2))
    assert_within_rounding(errors, np.sqrt(1 - np.abs(z @ leading.conj()) ** 2), 1)
    assert_allclose(actual.value.sizes, np.sqrt(8 * shapes.var(axis=1).sum(axis=1)))


def test_rigid_superimposition_averages_to_its_mean(x64):
    mean, aligned, _ = gj.generalised_procrustes(sample_landmarks(12, 3), scale=False).value
    assert_within_rounding(aligned.mean(axis=0), mean)


@pytest.mark.parametrize("d", [2, 3])
def test_alignment_reflects_only_with_reflect_option(x64, d):
    shape, target = sample_landmarks(2, d)
    mirrored = shape * np.array([-1, 1, 1])[:d]
    assert_allclose(np.linalg.det(gj.procrustes(mirrored, target).rotation), 1)
    fit = gj.procrustes(mirrored, target, scale=True, reflect=True)
    rotation, _ = orthogonal_procrustes(mirrored - mirrored.mean(0), target - target.mean(0))
    assert_within_rounding(fit.rotation, rotation.T)
    assert_allclose(fit.vertices, fit.scale * mirrored @ fit.rotation.T + fit.translation)
    distance = gj.procrustes_distance(mirrored, target, "full", reflect=True)
    assert_allclose(distance**2, scipy_procrustes(mirrored, target)[2])
    assert gj.procrustes_distance(mirrored, target, "full") > 2 * distance


LINE = np.outer([0, 1, 3, 4], [1.0, 2, 2])
SQUARE = CUBE[:4]


@pytest.mark.parametrize(
    ("first", "second", "cosine"),
    [
        (CUBE, Rotation.from_rotvec([0.3, 2, 1]).apply(CUBE), 1),
        (SQUARE, SQUARE * [1, -1, 1], 1),  # a planar shape is a rotation of its mirror image
        (SQUARE, SQUARE * [1, 1, 2], 3 / np.sqrt(10)),
        (TETRAHEDRON, -TETRAHEDRON, 1 / 3),
        (TRIANGLE, TRIANGLE[::-1], 0),
        (LINE, np.outer([0, 2, 2, 4], [0.0, 1, 0]), 8 / np.sqrt(80)),
    ],
    ids=["cube", "square", "rectangle", "mirrored tetrahedron", "mirrored triangle", "lines"],
)
def test_symmetric_and_flat_shapes_have_finite_gradients(dtype, first, second, cosine):
    distance, gradient = compute_distance_and_gradient(first.astype(dtype), second.astype(dtype))
    assert_within_rounding(np.cos(distance), cosine, 1)
    assert np.abs(gradient).max() < 100


@jax.jit
@jax.value_and_grad
def compute_distance_and_gradient(first, second):
    return gj.procrustes_distance(first, second)


@pytest.mark.parametrize("shape", [CUBE, SQUARE], ids=["symmetric", "planar"])
def test_gradient_of_an_alignment(x64, shape):
    rng = np.random.default_rng(0)
    probe, change = rng.normal(size=(2, *shape.shape))
    compute_loss = jax.jit(lambda x: jnp.sum(probe * gj.procrustes(x, shape, scale=True).vertices))
    gradient = (compute_loss(shape + 1e-6 * change) - compute_loss(shape - 1e-6 * change)) / 2e-6
    assert_allclose(np.vdot(jax.grad(compute_loss)(shape), change), gradient, rtol=1e-7)


@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize("kind", [gj.Kendall, gj.SizeAndShape])
def test_models_of_landmarks(kind, d, tmp_path):
    shapes = sample_landmarks(24, d)
    space, distance = kind(8, d), "riemannian" if kind is gj.Kendall else "size-and-shape"
    size = 1 if kind is gj.Kendall else gj.centroid_size(shapes)
    assert_allclose(gj.centroid_size(space.decode(space.encode(shapes))), size, rtol=1e-5)

    model = gj.fit_model(space, shapes)
    assert len(model.variances) == space.manifold.intrinsic_dim
    to_mean = gj.procrustes_distance(shapes, model.mean_shape, distance)
    assert_allclose(model.total_variance, np.mean(to_mean**2), rtol=1e-4)
    assert_allclose(gj.centroid_size(model.mean_shape), gj.centroid_size(shapes).mean(), rtol=0.02)
    gj.save(tmp_path / "model.npz", model)
    reconstructed = gj.load(tmp_path / "model.npz").shape(model.scores(shapes))
    assert_within_rounding(gj.procrustes_distance(reconstructed, shapes, distance), 0, np.max(size))

    other = gj.fit_model(space, 1e-6 * shapes[::-1], atlas=False)  # in another order and unit
    unit = 1 if kind is gj.Kendall else 1e-12
    assert_allclose(other.variances[:5], unit * model.variances[:5], rtol=1e-3)


def test_bscore_of_a_geodesic_is_its_time(x64):
    space, (p, q) = gj.Kendall(8, 3), sample_landmarks(2, 3, 0.3)
    times, manifold = np.array([-0.1, 0.1, 0.9, 1.1]), space.manifold
    path = space.decode(
        jax.vmap(lambda t: manifold.geodesic(space.encode(p), space.encode(q), t))(times)
    )
    bscore = gj.fit_bscore(space, path, times > 0.5)
    assert_bscores_close(bscore.score(path), times / 0.1, bscore)


def test_fit_model_reports_collapsed_specimen():
    shapes = sample_landmarks(24, 2)
    shapes[0] = 1
    with pytest.raises(gj.BadSubjects, match="shape 0: all its landmarks lie at one point"):
        gj.fit_model(gj.Kendall(8, 2), shapes)


@pytest.mark.parametrize(
    "call",
    [
        lambda: gj.Kendall(2, 2),
        lambda: gj.Kendall(8, 4),
        lambda: gj.Kendall(8),
        lambda: gj.Sphere(1),
        lambda: gj.procrustes(CUBE, SQUARE),
        lambda: gj.procrustes_distance(CUBE, CUBE, "euclidean"),
        lambda: gj.generalised_procrustes(CUBE),
    ],
)
def test_landmark_functions_reject_invalid_input(call):
    with pytest.raises(gj.InputError):
        call()
