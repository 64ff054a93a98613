"""Samples and closed forms on the sphere, SO(3) and Kendall's shape space."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize
from scipy.spatial.transform import Rotation

import geomjax as gj

SPHERE, KENDALL = gj.Sphere(3), gj.KendallManifold(8, 3)


def normalise(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def compute_angles(a, b):
    return 2 * np.arctan2(np.linalg.norm(a - b, axis=-1), np.linalg.norm(a + b, axis=-1))


def follow_great_circle(p, v):
    speed = np.linalg.norm(v, axis=-1, keepdims=True)
    return np.cos(speed) * p + np.sinc(speed / np.pi) * v


def sample_spherical_cap(n=40, seed=0):
    """Points spread widely over the sphere, with a trend in t."""
    rng = np.random.default_rng(seed)
    t = rng.uniform(-1, 1, n)
    return normalise([0, 0, 1] + np.outer(t, [1, 0.3, 0]) + 0.3 * rng.normal(size=(n, 3))), t


def minimise_with_scipy(function, start):
    return optimize.minimize(function, start, method="BFGS", jac="3-point", options={"gtol": 1e-10})


@jax.jit
def compute_exponentials(manifold, centres, vectors):
    return jax.vmap(manifold.exp)(centres, vectors)


def generate_points_around(p, vectors):
    return compute_exponentials(KENDALL, jnp.broadcast_to(p, (len(vectors), *p.shape)), vectors)


def compute_shortest_rotation(start, end):
    return Rotation.align_vectors(end, start)[0].as_matrix()


def build_rotations(vectors):
    return jax.vmap(gj.SO3().from_matrix)(gj.so3_exp(vectors))
