"""Configurations of landmarks, up to rotation: Kendall's shape space, and size-and-shape space.

Both are quotients. A rotated configuration represents the same point. Tangent vectors are
horizontal: they neither translate nor rotate the configuration at which they are based.
"""

from abc import abstractmethod
from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import legendre

from geomjax._core.dtypes import matmul
from geomjax._core.fusion import materialise
from geomjax._core.nan_masking import nan_unless
from geomjax.errors import InputError
from geomjax.linalg.procrustes import compute_centroid, fit_rotation, solve_angular_velocity
from geomjax.linalg.series import select_by_precision
from geomjax.manifolds.base import Embedded, Manifold
from geomjax.manifolds.euclidean import Euclidean
from geomjax.manifolds.sphere import Sphere, compute_arc, compute_cos_and_sinc
from geomjax.solvers import dense


class Configurations(Embedded):
    """The quotient of centred (axes, landmarks) arrays by rotations, or by reflections too."""

    n_landmarks: int = eqx.field(static=True)
    n_axes: int = eqx.field(static=True)
    reflect: bool = eqx.field(static=True)

    def __init__(self, n_landmarks: int, dim: int, reflect: bool = False):
        if dim not in (2, 3) or n_landmarks < 3:
            raise InputError(
                "A shape needs at least 3 landmarks in 2 or 3 dimensions, "
                f"got n_landmarks={n_landmarks} and dim={dim}."
            )
        self.n_landmarks, self.n_axes, self.reflect = int(n_landmarks), int(dim), reflect

    @property
    @abstractmethod
    def _total_space(self) -> Manifold:
        """The manifold of which this is the quotient."""

    @abstractmethod
    def _compute_path_coefficients(self, squared_speed: Array, t: Array) -> tuple[Array, Array]:
        """The a and b with exp(p, t u) = a p + b u."""

    @property
    def dim(self) -> int:
        return self.n_axes * self.n_landmarks

    @property
    def intrinsic_dim(self) -> int:
        return self._total_space.intrinsic_dim - self.n_axes * (self.n_axes + 1) // 2

    def from_matrix(self, landmarks: Array) -> Array:
        """Convert (V, d) `landmarks` to a point."""
        self._validate_single(object, (self.n_landmarks, self.n_axes), landmarks)
        return landmarks.T - compute_centroid(landmarks.T)

    def to_matrix(self, p: Array) -> Array:
        """Convert the point `p` to (V, d) landmarks."""
        return p.T

    def to_tangent(self, p: Array, v: Array) -> Array:
        v = self._total_space.to_tangent(p, v).reshape(p.shape)
        v = v - compute_centroid(v)
        return jnp.ravel(v - matmul(solve_angular_velocity(matmul(p, p.T), matmul(v, p.T)), p))

    @jax.jit
    def exp(self, p: Array, v: Array) -> Array:
        self._validate_single(object, (self.n_axes, self.n_landmarks), p)
        return self._total_space.exp(p, self.to_tangent(p, v))

    @jax.jit
    def log(self, p: Array, q: Array) -> Array:
        return self.log_and_square(p, q)[0]

    def squared_dist(self, p: Array, q: Array) -> Array:
        return self.log_and_square(p, q)[1]

    @jax.jit
    def transport(self, p: Array, q: Array, v: Array) -> Array:
        """Transport `v` from `p` to `q`. It is NaN near collinear shapes, which are singular."""
        rotation = fit_rotation(q, p, self.reflect)
        end = matmul(rotation, q)
        u = self._total_space.log(p, end).reshape(p.shape)
        tolerance = jnp.finfo(v.dtype).eps ** 0.5 * jnp.sum(v * v)
        v = self.to_tangent(p, v)
        correction = self._compute_transport_correction(p, u, v.reshape(p.shape))
        transported = self._total_space.transport(p, end, v) + correction.ravel()
        is_accurate = jnp.abs(jnp.sum(transported * transported) - jnp.sum(v * v)) <= tolerance
        return nan_unless(is_accurate, matmul(rotation.T, transported.reshape(p.shape)).ravel())

    def _compute_chord(self, p: Array, q: Array) -> Array:
        """Return the vector from `p` to the optimally rotated `q`."""
        self._validate_single(object, (self.n_axes, self.n_landmarks), p, q)
        return matmul(materialise(fit_rotation(q, p, self.reflect)), q) - p

    def _compute_transport_correction(self, p: Array, u: Array, v: Array) -> Array:
        """∫ A(t) X(t) dt: the term that keeps v horizontal along X(t) = exp(p, t u) on [0, 1].

        With V = v + ∫ A X, the skew A(t) must make V X'ᵀ + A X Xᵀ symmetric. That is a linear
        integral equation in two or three unknowns, solved at Gauss's nodes for spectral accuracy.
        """
        nodes, weights, integrals = (
            x.astype(p.dtype) for x in _build_gauss_rule(select_by_precision(p, 16, 32))
        )
        skews, ends = _build_skew_basis(self.n_axes).astype(p.dtype), jnp.stack([p, u])
        path = jax.vmap(lambda t: jnp.stack(self._compute_path_coefficients(jnp.sum(u * u), t)))
        x, dx = jax.jvp(path, [nodes], [np.ones_like(nodes)])

        def contract(subscripts: str, *factors: Array | np.ndarray) -> Array:
            return jnp.einsum(subscripts, *factors, precision="highest")

        rotated = contract("ixy,ayk->iaxk", skews, ends)
        gram = contract("iaxk,jbxk->iajb", rotated, rotated)
        diagonal = contract("ts,ta,sb,iajb->tisj", np.diag(np.ones_like(nodes)), x, x, gram)
        history = contract("ts,ta,sb,iajb->tisj", integrals, dx, x, gram)
        rhs = -contract("ta,iaxk,xk->ti", dx, rotated, v)
        matrix = (diagonal + history).reshape(rhs.size, rhs.size)
        # For collinear landmarks, the rotation about their line is undetermined. Make it zero.
        regulariser = jnp.finfo(p.dtype).eps * jnp.sum(p * p) * jnp.eye(rhs.size, dtype=p.dtype)
        rates = dense.solve(matrix + regulariser, rhs.ravel()).reshape(rhs.shape)
        return contract("t,ti,ta,iaxk->xk", weights, rates, x, rotated)


class KendallManifold(Configurations):
    """Kendall's shape space. A point is a centred (d, V) array of unit norm.

    The distance is the angle between two points after the optimal rotation, at most π/2.
    See Dryden and Mardia, Statistical Shape Analysis (2016).

    Args:
        n_landmarks: The number V of landmarks, at least 3.
        dim: The number d of coordinates, 2 or 3.
        reflect: Whether a mirror image is the same point.

    Raises:
        InputError: If `n_landmarks` or `dim` is out of range.

    Examples:
        >>> gj.KendallManifold(n_landmarks=3, dim=2).intrinsic_dim
        2
    """

    @property
    def _total_space(self) -> Sphere:
        return Sphere(self.n_axes, self.n_landmarks)

    def _compute_path_coefficients(self, squared_speed: Array, t: Array) -> tuple[Array, Array]:
        cos, sinc = compute_cos_and_sinc(squared_speed * t * t)
        return cos, sinc * t

    def from_matrix(self, landmarks: Array) -> Array:
        centred = super().from_matrix(landmarks)
        centred = centred / jax.lax.stop_gradient(jnp.max(jnp.abs(centred)))  # avoids overflow
        return centred / jnp.linalg.norm(centred)

    def log_and_square(self, p: Array, q: Array) -> tuple[Array, Array]:
        chord = self._compute_chord(p, q)
        sine2 = materialise(jnp.sum(chord * chord)) / 4
        return compute_arc(p, chord, sine2, 1 - sine2)


class SizeAndShapeManifold(Configurations):
    """The space of shapes with their size. A point is a centred (d, V) array.

    The distance is the Euclidean distance after the optimal rotation.
    See Dryden and Mardia, Statistical Shape Analysis (2016).

    Args:
        n_landmarks: The number V of landmarks, at least 3.
        dim: The number d of coordinates, 2 or 3.
        reflect: Whether a mirror image is the same point.

    Raises:
        InputError: If `n_landmarks` or `dim` is out of range.

    Examples:
        >>> gj.SizeAndShapeManifold(n_landmarks=3, dim=2).intrinsic_dim
        3
    """

    @property
    def _total_space(self) -> Euclidean:
        return Euclidean(self.n_axes, self.n_landmarks)

    def _compute_path_coefficients(self, squared_speed: Array, t: Array) -> tuple[Array, Array]:
        return jnp.ones_like(t), t

    def log_and_square(self, p: Array, q: Array) -> tuple[Array, Array]:
        chord = self._compute_chord(p, q)
        return chord.ravel(), jnp.sum(chord * chord)


def _build_skew_basis(n: int) -> np.ndarray:
    rows, columns = np.triu_indices(n, 1)
    upper = np.eye(n)[rows, :, None] * np.eye(n)[columns, None, :]
    return upper - upper.mT


@cache
def _build_gauss_rule(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """On [0, 1]: the nodes, their weights, and the matrix that integrates up to each node."""
    nodes, weights = legendre.leggauss(n)
    coefficients = np.linalg.inv(legendre.legvander(nodes, n - 1))
    integrals = legendre.legvander(nodes, n) @ legendre.legint(coefficients, lbnd=-1)
    return (nodes + 1) / 2, weights / 2, integrals / 2
