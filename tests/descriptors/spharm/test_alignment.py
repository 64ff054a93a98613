import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.descriptors.spharm import align_spharm, fit_spharm, sample_spharm
from geomjax.descriptors.spharm.transform import rotate_parameters
from tests.helpers.closed_surfaces import build_bean


@pytest.fixture(scope="module")
def bean():
    return fit_spharm(build_bean(), 8).coefficients


@pytest.mark.parametrize("refine", [False, True])
def test_alignment_undoes_rotations_of_sphere_and_space(bean, refine):
    on_sphere, in_space = Rotation.random(16, rng=0).as_matrix().reshape(2, 8, 3, 3)
    copies = rotate_parameters(bean, on_sphere) @ in_space
    aligned = align_spharm(copies, refine=refine) @ in_space.mT
    assert_allclose(aligned, np.broadcast_to(aligned[0], aligned.shape), atol=1e-6)
    first_order = aligned[0, [3, 1, 2]]
    gram = first_order @ first_order.T
    assert_allclose(gram, np.diag(np.sort(np.diag(gram))), atol=1e-6)
    posed = align_spharm(copies, bean, remove_pose=True)
    assert_allclose(posed[:, 1:], np.broadcast_to(bean[1:], posed[:, 1:].shape), atol=1e-6)


def test_refinement_aligns_shapes_whose_ellipsoid_is_a_sphere(rng):
    shape = np.vstack([np.zeros(3), np.roll(np.eye(3), 1, axis=1), 0.05 * rng.normal(size=(21, 3))])
    copies = rotate_parameters(shape, Rotation.random(6, rng=1).as_matrix())
    copies += 1e-3 * rng.normal(size=copies.shape)
    assert np.abs(align_spharm(copies, shape) - shape).max() < 0.01
    assert np.abs(align_spharm(copies, shape, refine=False) - shape).max() > 0.1


def test_oriented_alignment_keeps_input_pose(rng):
    shape = np.zeros((9, 3))
    shape[[3, 1, 2]], shape[4:] = np.diag([1, 2, 3]), 0.01 * rng.normal(size=(5, 3))
    half_turn = np.diag([-1.0, -1, 1])
    [turned] = rotate_parameters(shape, half_turn[None]) @ half_turn
    subject = 0.6 * turned + 0.4 * shape  # 1.5 times as far from `shape` as from `turned`
    assert align_spharm([subject], shape)[0, 3, 0] < 0
    assert align_spharm([subject], shape, is_oriented=True)[0, 3, 0] > 0


def test_different_triangulations_give_corresponding_samples():
    expansions = [fit_spharm(build_bean(700 + 100 * i, seed=i), 10) for i in range(3)]
    cohort = sample_spharm(align_spharm(expansions, remove_pose=True), 200, "abc")
    assert cohort.names == ("a", "b", "c")
    assert np.linalg.norm(cohort.vertices - cohort.vertices[0], axis=2).mean(axis=1).max() < 0.05


def test_invalid_expansions_raise_error(bean):
    for expansions, message in [
        ([], "non-empty"),
        ([bean, bean[:9]], "one shape"),
        ([bean, np.nan * bean], r"expansions\[1\] has non-finite"),
        ([0 * bean], "single point"),
    ]:
        with pytest.raises(gj.InputError, match=message):
            align_spharm(expansions)
