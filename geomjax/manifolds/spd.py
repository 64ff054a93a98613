"""Positive definite matrices under three metrics, which share one point type."""

from math import sqrt

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from geomjax._core.fusion import materialise, stack, unstack
from geomjax.errors import InputError
from geomjax.linalg import spd
from geomjax.linalg.algebra import Sym2, Sym3
from geomjax.manifolds.base import Flat, Manifold, Point, evaluate_parabola, with_derivative


class PositiveDefinite(Manifold):
    """Positive definite n x n matrices, n = 2 or 3. A point is the logarithm of its matrix.

    A tangent vector lists the diagonal of a symmetric matrix, then √2 times the entries above it.
    """

    n: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        if self.n not in (2, 3):
            raise InputError(f"n must be the matrix size 2 or 3, got {self.n}.")

    @property
    def dim(self) -> int:
        return self.n * (self.n + 1) // 2

    @jax.jit
    def from_matrix(self, matrix: Array) -> Sym2 | Sym3:
        """Convert an (n, n) positive definite `matrix` to a point."""
        self._validate_single(object, (self.n, self.n), matrix)
        return spd.log(spd.symmetrise(matrix))

    @jax.jit
    def to_matrix(self, p: Point) -> Array:
        """Convert the point `p` to an (n, n) positive definite matrix."""
        self._validate_single(self._point_type, (), p)
        return spd.exp(p).to_array()

    def squared_rounding_scale(self, p: Point) -> Array:
        return 1 + p.dot(p)

    @property
    def _scales(self) -> list[float]:
        return [1.0] * self.n + [sqrt(2)] * (self.dim - self.n)

    @property
    def _point_type(self) -> type:
        return Sym2 if self.n == 2 else Sym3

    def _build_matrix(self, v: Array) -> Point:
        return self._point_type(
            *(x * (1 / s) for x, s in zip(unstack(v), self._scales, strict=True))
        )

    def _build_vector(self, s: Point) -> Array:
        return jnp.stack(
            [x * scale for x, scale in zip(jax.tree.leaves(s), self._scales, strict=True)]
        )


class SPD(PositiveDefinite, Flat):
    """Positive definite matrices with the log-Euclidean metric d(P, Q) = |log Q - log P|.

    See Arsigny et al., Magnetic Resonance in Medicine 56 (2006).

    Attributes:
        n: The matrix size, 2 or 3. Use `from_matrix` and `to_matrix` to convert points.

    Examples:
        >>> manifold = gj.SPD(2)
        >>> p, q = manifold.from_matrix(jnp.eye(2)), manifold.from_matrix(np.e * jnp.eye(2))
        >>> round(float(manifold.squared_dist(p, q)), 4)
        2.0
    """

    def exp(self, p: Point, v: Array) -> Point:
        self._validate_single(self._point_type, (), p)
        return p + self._build_matrix(v)

    def log(self, p: Point, q: Point) -> Array:
        self._validate_single(self._point_type, (), p, q)
        return self._build_vector(q - p)

    def distance_along(self, p: Point, v: Array, q: Point) -> Partial:
        self._validate_single(self._point_type, (), p, q)
        s = self._build_matrix(v)
        return Partial(evaluate_parabola, *materialise((s.dot(s), s.dot(q - p))))

    def squared_dist(self, p: Point, q: Point) -> Array:
        self._validate_single(self._point_type, (), p, q)
        return (q - p).dot(q - p)


class AffineInvariantSPD(PositiveDefinite):
    """Positive definite matrices with the metric d(P, Q) = |log(P^-½ Q P^-½)|.

    The tangent vector V at P represents the velocity P^½ V P^½.

    Attributes:
        n: The matrix size, 2 or 3. Use `from_matrix` and `to_matrix` to convert points.

    Examples:
        >>> manifold = gj.AffineInvariantSPD(2)
        >>> p, q = manifold.from_matrix(jnp.eye(2)), manifold.from_matrix(np.e * jnp.eye(2))
        >>> round(float(manifold.squared_dist(p, q)), 4)
        2.0
    """

    @jax.jit
    def exp(self, p: Point, v: Array) -> Point:
        self._validate_single(self._point_type, (), p)
        return spd.log(_apply_congruence(p, _exp(self._build_matrix(v))))

    @jax.jit
    def log(self, p: Point, q: Point) -> Array:
        return self._build_vector(spd.log(self._compute_relative(p, q)))

    @jax.jit
    def transport(self, p: Point, q: Point, v: Array) -> Array:
        halfway = _apply_congruence(spd.log(self._compute_relative(p, q)), self._build_matrix(v))
        return self._build_vector(_apply_congruence(q * -1, _apply_congruence(p, halfway)))

    def distance_along(self, p: Point, v: Array, q: Point) -> Partial:
        return with_derivative(_compute_slope, self._build_matrix(v), self._compute_relative(p, q))

    def _compute_relative(self, p: Point, q: Point) -> Point:
        self._validate_single(self._point_type, (), p, q)
        return _apply_congruence(p * -1, _exp(q))


def _exp(s: Point) -> Point:
    return materialise(spd.exp(s))


def _apply_congruence(log_factor: Point, s: Point) -> Point:
    """B^½ S B^½, where `log_factor` is log B."""
    return materialise(_exp(log_factor * 0.5).sandwich(s))


def _compute_slope(velocity: Point, relative: Point, t: Array) -> Array:
    return -velocity.dot(spd.log(_apply_congruence(velocity * -t, relative)))


class LogCholeskySPD(PositiveDefinite, Flat):
    """Positive definite matrices with the log-Cholesky metric.

    With P = L Lᵀ and L lower triangular, the Euclidean coordinates are the logarithms of L's
    diagonal, then the entries below it. The metric depends on the order and direction of the axes.
    See Lin, SIAM Journal on Matrix Analysis and Applications 40 (2019).

    Attributes:
        n: The matrix size, 2 or 3. Use `from_matrix` and `to_matrix` to convert points.

    Examples:
        >>> manifold = gj.LogCholeskySPD(2)
        >>> p, q = manifold.from_matrix(jnp.eye(2)), manifold.from_matrix(np.e * jnp.eye(2))
        >>> round(float(manifold.squared_dist(p, q)), 4)
        0.5
    """

    @jax.jit
    def exp(self, p: Point, v: Array) -> Point:
        x = unstack(self._compute_coordinates(p) + v)
        lower = {
            (i, j): jnp.exp(x[k]) if i == j else x[k] for k, (i, j) in enumerate(self._entries)
        }
        entries = (sum(lower[i, k] * lower[j, k] for k in range(j + 1)) for i, j in self._entries)
        return spd.log(materialise(self._point_type(*entries)))

    @jax.jit
    def log(self, p: Point, q: Point) -> Array:
        return self._compute_coordinates(q) - self._compute_coordinates(p)

    def squared_rounding_scale(self, p: Point) -> Array:
        return super().squared_rounding_scale(p) + sum(jax.tree.leaves(spd.exp(p))[: self.n])

    @property
    def _entries(self) -> list[tuple[int, int]]:
        """Row and column in the lower triangle, in the order of a point's fields."""
        return [(i, i) for i in range(self.n)] + [(i, j) for i in range(self.n) for j in range(i)]

    def _compute_coordinates(self, p: Point) -> Array:
        self._validate_single(self._point_type, (), p)
        matrix = dict(zip(self._entries, jax.tree.leaves(_exp(p)), strict=True))
        lower: dict[tuple[int, int], Array] = {}
        for i, j in sorted(matrix):
            remainder = matrix[i, j] - sum(lower[i, k] * lower[j, k] for k in range(j))
            lower[i, j] = jnp.sqrt(remainder) if i == j else remainder / lower[j, j]
        return stack([jnp.log(lower[i, j]) if i == j else lower[i, j] for i, j in self._entries])


SPD_METRICS: dict[str, type[PositiveDefinite]] = {
    "log-euclidean": SPD,
    "affine-invariant": AffineInvariantSPD,
    "log-cholesky": LogCholeskySPD,
}
