"""The means of large cohorts, with a few factors on which the iteration converges slowly."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation as SciPyRotation

import geomjax as gj
from geomjax.batching import LazyBatch
from geomjax.events import ProgressEvent, subscribe
from geomjax.linalg.algebra import Vec3
from geomjax.linalg.rotations import Rotation
from geomjax.stats import cohort_means

POINT_COUNT, COPY_COUNT, DISPERSED = 4000, 40, [3, 17]


@pytest.fixture(scope="module")
def sample():
    """A manifold, its points, their rotations for SciPy, and the masks of two groups."""
    rng = np.random.default_rng(0)
    is_second = np.arange(POINT_COUNT) % 2 == 1
    vectors = 0.01 * (rng.normal(size=(POINT_COUNT, COPY_COUNT, 3)) + is_second[:, None, None])
    vectors[:, DISPERSED] = rng.uniform(-1.2, 1.2, (POINT_COUNT, 2, 3))
    rotations = SciPyRotation.from_rotvec(vectors)
    x, y, z, w = np.moveaxis(rotations.as_quat().astype("f4"), -1, 0)
    manifold = gj.Product([gj.Euclidean(3), gj.Power(gj.SO3(), rng.uniform(0.5, 1, COPY_COUNT))])
    points = vectors[:, 0].astype("f4"), Rotation(w, Vec3(x, y, z))
    return manifold, points, rotations, np.array([~is_second, is_second])


def assert_is_mean(mean, sample, mask, weights, atol=1e-5):
    """The weighted sum of SciPy's logarithms vanishes at the mean."""
    _, points, rotations, _ = sample
    base = SciPyRotation.from_quat(np.transpose(jax.tree.leaves(mean[1])), scalar_first=True)
    logarithms = (base.inv() * rotations[mask]).as_rotvec()
    assert_allclose(np.average(logarithms, axis=0, weights=weights[mask]), 0, atol=atol)
    assert_allclose(mean[0], np.average(points[0][mask], axis=0, weights=weights[mask]), atol=1e-6)


def test_group_means_take_two_passes_despite_dispersed_factors(sample):
    manifold, points, _, masks = sample
    weights, events = np.random.default_rng(1).integers(0, 3, POINT_COUNT) * 1.0, []
    with subscribe(events.append):
        means = cohort_means.find_group_means(manifold, points, masks, ["A", "B"], weights)
    for mean, mask in zip(means, masks, strict=True):
        assert_is_mean(mean, sample, mask, weights)
    assert [event.steps for event in events if not isinstance(event, ProgressEvent)] == [1, 1]


@pytest.mark.slow
def test_cohort_mean_from_a_poor_start_is_iterated_to_convergence(sample):
    manifold, points, _, _ = sample
    start = manifold.exp(jax.tree.map(lambda x: x[0], points), np.full(manifold.dim, 0.3, "f4"))
    batch = LazyBatch(lambda _, point: point, None, points)
    mean = cohort_means.find_cohort_mean(manifold, batch, None, start)
    assert_is_mean(mean, sample, np.ones(POINT_COUNT, bool), np.ones(POINT_COUNT), 3e-5)


@pytest.mark.slow
def test_fold_means_of_large_group_leave_out_their_fold(sample):
    manifold, points, _, masks = sample
    folds, weights = np.arange(POINT_COUNT) % 5, np.ones(POINT_COUNT)
    mean, *others = cohort_means.find_fold_means(manifold, points, masks[0], folds, "A", None)
    assert_is_mean(mean, sample, masks[0], weights, 3e-5)
    for fold, other in enumerate(others):
        # One step of about 0.01 leaves a tenth of that in the dispersed factors.
        assert_is_mean(other, sample, masks[0] & (folds != fold), weights, 3e-3)
