"""An independent implementation in NumPy and SciPy, which gives the tests' expected values."""

from collections import defaultdict
from functools import partial

import jax
import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import logm
from scipy.spatial.transform import Rotation


def measure_diagonal(vertices):
    return np.linalg.norm(np.ptp(vertices, axis=0))


def compute_nearest_rotation(matrices):
    u, _, vt = np.linalg.svd(matrices)
    u[..., 2] *= np.linalg.det(u @ vt)[..., None]
    rotations = u @ vt  # orthonormal to about 15 ε, and to ε after one Newton-Schulz step
    return rotations + rotations @ (np.eye(3) - rotations.mT @ rotations) / 2


def align_rigidly(vertices, target):
    x, y = (v - v.mean(axis=0) for v in (np.asarray(vertices, float), np.asarray(target, float)))
    return x @ compute_nearest_rotation(x.T @ y) + np.mean(target, axis=0, dtype=float)


def measure_relative_gap(vertices, target):
    """The largest distance between corresponding vertices after alignment, over the diagonal."""
    return np.linalg.norm(
        align_rigidly(vertices, target) - target, axis=1
    ).max() / measure_diagonal(target)


def apply_random_poses(shapes, seed=0, shift=30):
    rng = np.random.default_rng(seed)
    rotations = Rotation.random(len(shapes), rng).as_matrix()
    return shapes @ rotations + shift * rng.normal(size=(len(shapes), 1, 3))


def apply_symmetric_function(f, matrices):
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * f(values)[..., None, :]) @ vectors.mT


def compute_spd_distance(metric, p, q):
    if metric == "affine-invariant":
        return np.linalg.norm(np.log(np.linalg.eigvals(np.linalg.solve(p, q)).real), axis=-1)
    a, b = np.linalg.cholesky([p, q])
    logs = np.log(np.linalg.diagonal(a) / np.linalg.diagonal(b))
    return np.sqrt(np.sum(np.tril(a - b, -1) ** 2, axis=(-2, -1)) + np.sum(logs**2, axis=-1))


def compute_gl_squared_norm(x, tau=1, nu=1, kappa=1):
    trace = np.linalg.trace(x)
    shear = (x + x.mT) / 2 - trace[..., None, None] / 3 * np.eye(3)
    squares = tau * shear**2 + nu * ((x - x.mT) / 2) ** 2
    return squares.sum(axis=(-2, -1)) + kappa * trace**2 / 3


class Surface:
    """A reference mesh, with each triangle's axes chosen by QR."""

    def __init__(self, vertices, faces):
        self.vertices, self.faces = np.asarray(vertices, float), faces
        flat = np.linalg.qr(self.compute_edges(self.vertices)).R
        self.inverse, self.area = np.linalg.inv(flat), np.abs(np.linalg.det(flat)) / 2
        faces_by_edge = defaultdict(list)
        for f, (a, b, c) in enumerate(faces.tolist()):
            for edge in (a, b), (b, c), (c, a):
                faces_by_edge[frozenset(edge)].append(f)
        self.pairs = np.array([pair for pair in faces_by_edge.values() if len(pair) == 2]).T

    def compute_edges(self, vertices):
        return (vertices[self.faces[:, 1:]] - vertices[self.faces[:, :1]]).mT

    def compute_gradients(self, vertices):
        return self.compute_edges(np.asarray(vertices, float)) @ self.inverse

    def encode_dcm(self, vertices):
        """Frames as SciPy rotations, and the logarithms of the stretches."""
        u, s, vt = np.linalg.svd(
            self.compute_gradients(align_rigidly(vertices, self.vertices)), False
        )
        plane = u @ vt
        frames = np.dstack([plane, np.cross(plane[..., 0], plane[..., 1])])
        return Rotation.from_matrix(frames), (vt.mT * np.log(s)[:, None]) @ vt

    def encode_fcm(self, vertices):
        frames, stretches = self.encode_dcm(vertices)
        return frames[self.pairs[0]].inv() * frames[self.pairs[1]], stretches

    def compute_normals(self, vertices):
        normals = np.cross(*self.compute_edges(vertices).transpose(2, 0, 1))
        return normals / np.linalg.norm(normals, axis=1, keepdims=True)

    def encode_glm(self, vertices):
        """The deformation gradients in the reference's world coordinates."""
        shapes = align_rigidly(vertices, self.vertices), self.vertices
        deformed, reference = (
            np.dstack([self.compute_edges(v), self.compute_normals(v)]) for v in shapes
        )
        return deformed @ np.linalg.inv(reference)

    def compute_shared_edges(self, vertices):
        """Return each interior edge vector, directed as in its first triangle."""
        first, second = self.faces[self.pairs]
        opposite = np.argmin([np.isin(a, b) for a, b in zip(first, second, strict=True)], axis=1)
        start, end = (first[range(len(opposite)), (opposite + k) % 3] for k in (1, 2))
        return vertices[end] - vertices[start]

    def compute_hinges(self, vertices):
        """Signed dihedral angles and lengths, for consistently oriented triangles."""
        edges, (a, b) = (
            self.compute_shared_edges(vertices),
            self.compute_normals(vertices)[self.pairs],
        )
        angles = np.arccos(np.vecdot(a, b).clip(-1, 1)) * np.sign(np.vecdot(np.cross(a, b), edges))
        return angles, np.linalg.norm(edges, axis=1)

    def encode_flattened(self):
        """Return the reference's fundamental coordinates with all dihedral angles set to zero."""
        frames, stretches = self.encode_dcm(self.vertices)
        angles, lengths = self.compute_hinges(self.vertices)
        unfolding = Rotation.from_rotvec(
            -(angles / lengths)[:, None] * self.compute_shared_edges(self.vertices)
        )
        return frames[self.pairs[0]].inv() * unfolding * frames[self.pairs[1]], stretches

    def compute_distance(self, name, a, b, **metric):
        if name == "pdm":
            return np.linalg.norm(align_rigidly(a, self.vertices) - align_rigidly(b, self.vertices))
        if name == "glm":
            logs = [logm(m) for m in np.linalg.inv(self.encode_glm(a)) @ self.encode_glm(b)]
            return np.sqrt(self.area @ compute_gl_squared_norm(np.array(logs), **metric))
        omega = metric["omega"]
        (p, s), (q, t) = map(getattr(self, f"encode_{name}"), (a, b))
        rotations, stretches = 2 * (p.inv() * q).magnitude() ** 2, ((s - t) ** 2).sum(axis=(1, 2))
        if name == "dcm":
            return np.sqrt(self.area @ (omega * rotations + stretches))
        rotations = np.average(rotations, weights=self.area[self.pairs].sum(axis=0))
        return np.sqrt(omega**3 * rotations + omega * np.average(stretches, weights=self.area))

    def compute_fcm_mean(self, shapes):
        rotations, stretches = zip(*map(self.encode_fcm, shapes), strict=True)
        mean = rotations[0]
        for _ in range(30):
            logs = [(mean.inv() * rotation).as_rotvec() for rotation in rotations]
            mean = mean * Rotation.from_rotvec(np.mean(logs, axis=0))
        return mean, np.mean(stretches, axis=0)

    def compute_fcm_energy(self, point, vertices):
        """The reconstruction energy over the reference's area, and its gradient."""
        sender, receiver = np.concatenate([self.pairs, self.pairs[::-1]], axis=1)
        rotations = np.concatenate([point[0].as_matrix(), point[0].inv().as_matrix()])
        predicted = rotations[:, :, :2] @ apply_symmetric_function(np.exp, point[1])[receiver]
        weight = (self.area / np.bincount(sender) / self.area.sum())[receiver, None, None]
        actual = self.compute_gradients(vertices)[receiver]
        moments = np.zeros((len(self.faces), 3, 3))
        np.add.at(moments, sender, weight * actual @ predicted.mT)
        residuals = actual - compute_nearest_rotation(moments)[sender] @ predicted

        forces = (2 * weight * residuals @ self.inverse[receiver].mT).mT
        gradient = np.zeros_like(self.vertices)
        np.add.at(gradient, self.faces[receiver, 1:], forces)
        np.add.at(gradient, self.faces[receiver, 0], -forces.sum(axis=1))
        return (weight * residuals**2).sum(), gradient


def compute_finite_difference(f, x, direction, step=1e-5):
    forward, backward = (np.asarray(f(x + h * direction)) for h in (step, -step))
    return (forward - backward) / (2 * step)


def compile_quickly(f):
    """`jax.jit` without LLVM's optimisations, which cost a test more time than they save."""
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})


def assert_derivatives(f, x, *fixed, step=1e-5, rtol=1e-5, twice=("forward", "reverse")):
    """Check f(*fixed, x) in both modes, and its Hessian in the modes `twice` over reverse."""
    rng = np.random.default_rng(0)
    direction = rng.normal(size=x.shape)
    weights = jax.tree.map(lambda y: rng.normal(size=y.shape), jax.eval_shape(f, *fixed, x))

    def compute_loss(fixed, x):
        return sum(jax.tree.leaves(jax.tree.map(jax.numpy.vdot, weights, f(*fixed, x))))

    @compile_quickly
    def compute_derivatives(fixed, x):
        if "forward" in twice:
            value_and_gradient = jax.value_and_grad(partial(compute_loss, fixed))
            (value, gradient), (derivative, hessian_product) = jax.jvp(
                value_and_gradient, [x], [direction]
            )
            return value, gradient, derivative, [hessian_product]
        value, linear = jax.linearize(partial(compute_loss, fixed), x)
        return value, *jax.linear_transpose(linear, x)(1.0), linear(direction), []

    def compute_reverse_derivative(fixed, x):
        return jax.numpy.vdot(jax.grad(compute_loss, 1)(fixed, x), direction)

    _, gradient, derivative, hessian_products = compute_derivatives(fixed, x)
    if "reverse" in twice:  # compiled separately, because compile time grows faster than size
        hessian_products.append(compile_quickly(jax.grad(compute_reverse_derivative, 1))(fixed, x))
    expected = compute_finite_difference(
        lambda x: compute_derivatives(fixed, x)[0], x, direction, step
    )
    assert_allclose([derivative, np.vdot(gradient, direction)], expected, rtol, equal_nan=False)
    expected = compute_finite_difference(
        lambda x: compute_derivatives(fixed, x)[1], x, direction, step
    )
    for hessian_product in hessian_products:
        assert_allclose(
            hessian_product, expected, rtol=0, atol=rtol * np.abs(expected).max(), equal_nan=False
        )


def corrupt_bytes(content, data):
    """A file's bytes after a few edits that Hypothesis draws."""
    content = content if isinstance(content, bytes) else content.encode()
    insertions = [b"", b"\n", b" ", b"-", b"0", b"99999999999", b"nan", b"\xff", b",", b"=", b'"']
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        end = start + data.draw(st.sampled_from([0, 1, 2, 9, len(content)]))
        content = content[:start] + data.draw(st.sampled_from(insertions)) + content[end:]
    return content


def twist_vertices(vertices, revolutions=1.25):
    """A long shape, twisted about its axis."""
    centred = vertices - vertices.mean(axis=0)
    axis = np.linalg.svd(centred, full_matrices=False)[2][0]
    along = centred @ axis
    angles = 2 * np.pi * revolutions * along / np.ptp(along)
    return Rotation.from_rotvec(angles[:, None] * axis).apply(centred)


def compute_rms_distance(a, b):
    """Return the root mean square distance between two shapes after rigid alignment."""
    return Rotation.align_vectors(a - a.mean(axis=0), b - b.mean(axis=0))[1] / len(a) ** 0.5


def perturb_space(space, x):
    """Return the space with the reference `x`, and a metric that also depends on `x`."""
    weights = {name: 1 + x[i, 0] ** 2 / 1000 for i, name in enumerate(space.metric)}
    return space.with_reference(x).with_metric(**weights)
