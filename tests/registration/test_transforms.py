"""The algebra of similarity transforms, and their least squares fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from geomjax.linalg.procrustes import fit_rotation_on_host
from geomjax.registration.transforms import SimilarityTransform, fit_similarity

ROTATIONS = Rotation.random(2, rng=0)
TRANSLATIONS = np.array([[1.0, 2, 3], [-2, 0, 1]])
POINTS = np.random.default_rng(0).normal(size=(9, 3))


@pytest.mark.parametrize("xp", [np, jnp])
def test_batched_transforms_compose_and_invert(xp):
    fields = ROTATIONS.as_matrix(), TRANSLATIONS, [2.0, 0.5]
    batch, points = SimilarityTransform(*map(xp.asarray, fields)), xp.asarray(POINTS)
    first, transformed = SimilarityTransform(*(field[0] for field in batch)), batch.apply(points)
    assert isinstance(transformed, xp.ndarray)
    assert_allclose(transformed[1], 0.5 * ROTATIONS[1].apply(POINTS) + TRANSLATIONS[1], atol=1e-5)
    assert_allclose(batch.apply_inverse(transformed), [POINTS] * 2, atol=1e-5)
    assert_allclose(batch.invert().apply(transformed), [POINTS] * 2, atol=1e-5)
    assert_allclose(batch.compose(first).apply(points), batch.apply(first.apply(points)), atol=1e-5)
    shifted = batch.shift_input(points[0]).apply(points)
    assert_allclose(shifted, batch.apply(points + points[0]), atol=1e-5)


def test_host_rotation_matches_scipy_and_never_reflects():
    points = POINTS - POINTS.mean(axis=0)
    targets = np.stack([ROTATIONS[0].apply(points), points * [-1, 1, 1]])
    expected = [Rotation.align_vectors(target, points)[0].as_matrix() for target in targets]
    assert_allclose(fit_rotation_on_host(points, targets), expected, atol=1e-12)


def test_similarity_fit_ignores_points_of_zero_weight():
    targets = 3 * ROTATIONS[0].apply(POINTS) + TRANSLATIONS[0]
    targets[0] += 100
    weights = (np.arange(len(POINTS)) > 0) * 1.0
    transform = jax.jit(fit_similarity, static_argnums=3)(POINTS, targets, weights, True)
    assert_allclose(transform.apply(POINTS)[1:], targets[1:], atol=1e-4)
