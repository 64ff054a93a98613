"""Small vectors and matrices with one field per component.

A batch then holds one contiguous array per component, which XLA turns into plain vector loops.
"""

from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from geomjax._core.fusion import stack, unstack


def register_pytree[Class: type[Any]](cls: Class) -> Class:
    """Register a dataclass with JAX.

    The tree structures of `register_dataclass` compare equal across classes with equally many
    fields, so `jit` can return a cached Sym2 for a Vec3.
    """
    names = [field.name for field in fields(cls)]
    keys, values = [jax.tree_util.GetAttrKey(name) for name in names], attrgetter(*names)
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda x: (zip(keys, values(x), strict=True), None),
        lambda _, children: cls(*children),
        lambda x: (values(x), None),
    )
    return cls


class Linear:
    """Sums and scalar multiples, field by field. Write the scalar on the right."""

    def __add__(self, other: Self) -> Self:
        return jax.tree.map(lambda a, b: a + b, self, other)

    def __sub__(self, other: Self) -> Self:
        return jax.tree.map(lambda a, b: a - b, self, other)

    def __mul__(self, scale: ArrayLike) -> Self:
        return jax.tree.map(lambda a: a * scale, self)

    def __truediv__(self, scale: ArrayLike) -> Self:
        return jax.tree.map(lambda a: a / scale, self)


@register_pytree
@dataclass(frozen=True)
class Vec3(Linear):
    """A vector in space."""

    x: Array
    y: Array
    z: Array

    @classmethod
    def from_array(cls, array: Array) -> Vec3:
        """Split the first axis, of length 3."""
        return cls(*unstack(array))

    def to_array(self) -> Array:
        return stack([self.x, self.y, self.z])

    def dot(self, other: Vec3) -> Array:
        return self.x * other.x + self.y * other.y + self.z * other.z

    def cross(self, other: Vec3) -> Vec3:
        a, b = self, other
        return Vec3(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x)


@register_pytree
@dataclass(frozen=True)
class Mat32(Linear):
    """A 3x2 matrix, by columns: a linear map from a plane into space."""

    a: Vec3
    b: Vec3

    def apply(self, x: Array, y: Array) -> Vec3:
        return self.a * x + self.b * y

    def __matmul__(self, s: Sym2) -> Mat32:
        return Mat32(self.apply(s.xx, s.xy), self.apply(s.xy, s.yy))

    def times_transpose(self, other: Mat32) -> Mat3:
        a, b = other.a, other.b
        return Mat3(self.apply(a.x, b.x), self.apply(a.y, b.y), self.apply(a.z, b.z))

    def dot(self, other: Mat32) -> Array:
        return self.a.dot(other.a) + self.b.dot(other.b)


@register_pytree
@dataclass(frozen=True)
class Mat3(Linear):
    """A 3x3 matrix, by columns."""

    a: Vec3
    b: Vec3
    c: Vec3

    @classmethod
    def from_array(cls, array: Array) -> Mat3:
        entries = unstack(array.reshape(9, *array.shape[2:]))
        return cls(*(Vec3(*entries[j::3]) for j in range(3)))

    def to_array(self) -> Array:
        return stack(jax.tree.leaves(self.transpose())).reshape(3, 3, *self.a.x.shape)

    def transpose(self) -> Mat3:
        a, b, c = self.a, self.b, self.c
        return Mat3(Vec3(a.x, b.x, c.x), Vec3(a.y, b.y, c.y), Vec3(a.z, b.z, c.z))

    def get_plane_columns(self) -> Mat32:
        """The first two columns."""
        return Mat32(self.a, self.b)

    def apply(self, v: Vec3) -> Vec3:
        return self.a * v.x + self.b * v.y + self.c * v.z

    @overload
    def __matmul__(self, m: Mat32) -> Mat32: ...
    @overload
    def __matmul__(self, m: Mat3) -> Mat3: ...
    def __matmul__(self, m: Mat32 | Mat3) -> Mat32 | Mat3:
        if isinstance(m, Mat32):
            return Mat32(self.apply(m.a), self.apply(m.b))
        return Mat3(self.apply(m.a), self.apply(m.b), self.apply(m.c))

    def trace(self) -> Array:
        return self.a.x + self.b.y + self.c.z

    def shift(self, amount: ArrayLike) -> Mat3:
        """self + amount · I."""
        a, b, c = self.a, self.b, self.c
        return Mat3(
            replace(a, x=a.x + amount), replace(b, y=b.y + amount), replace(c, z=c.z + amount)
        )

    def dot(self, other: Mat3) -> Array:
        return self.a.dot(other.a) + self.b.dot(other.b) + self.c.dot(other.c)

    def cofactors(self) -> Mat3:
        return Mat3(self.b.cross(self.c), self.c.cross(self.a), self.a.cross(self.b))

    def adjugate(self) -> Mat3:
        return self.cofactors().transpose()

    def det(self) -> Array:
        return self.a.dot(self.b.cross(self.c))

    def inverse(self) -> Mat3:
        return self.adjugate() * (1 / self.det())

    def symmetric_product(self, other: Mat3) -> Sym3:
        """selfᵀ other, where that is known to be symmetric."""
        s, o = self, other
        return Sym3(
            s.a.dot(o.a), s.b.dot(o.b), s.c.dot(o.c), s.a.dot(o.b), s.a.dot(o.c), s.b.dot(o.c)
        )


@register_pytree
@dataclass(frozen=True)
class Sym2(Linear):
    """A symmetric 2x2 matrix."""

    xx: Array
    yy: Array
    xy: Array

    @classmethod
    def from_array(cls, array: Array) -> Sym2:
        """The symmetric part of a matrix."""
        return cls(array[0, 0], array[1, 1], 0.5 * (array[0, 1] + array[1, 0]))

    def to_array(self) -> Array:
        return stack([self.xx, self.xy, self.xy, self.yy]).reshape(2, 2, *self.xx.shape)

    def dot(self, other: Sym2) -> Array:
        return self.xx * other.xx + self.yy * other.yy + 2 * self.xy * other.xy

    def sandwich(self, m: Sym2) -> Sym2:
        """self · m · self."""
        s = self
        ax, ay = m.xx * s.xx + m.xy * s.xy, m.xy * s.xx + m.yy * s.xy
        bx, by = m.xx * s.xy + m.xy * s.yy, m.xy * s.xy + m.yy * s.yy
        return Sym2(s.xx * ax + s.xy * ay, s.xy * bx + s.yy * by, s.xx * bx + s.xy * by)


@register_pytree
@dataclass(frozen=True)
class Sym3(Linear):
    """A symmetric 3x3 matrix."""

    xx: Array
    yy: Array
    zz: Array
    xy: Array
    xz: Array
    yz: Array

    @classmethod
    def from_array(cls, array: Array) -> Sym3:
        """The symmetric part of a matrix."""
        mixed = (0.5 * (array[i, j] + array[j, i]) for i, j in [(0, 1), (0, 2), (1, 2)])
        return cls(array[0, 0], array[1, 1], array[2, 2], *mixed)

    def to_array(self) -> Array:
        return self.to_mat3().to_array()

    def to_mat3(self) -> Mat3:
        s = self
        return Mat3(Vec3(s.xx, s.xy, s.xz), Vec3(s.xy, s.yy, s.yz), Vec3(s.xz, s.yz, s.zz))

    def trace(self) -> Array:
        return self.xx + self.yy + self.zz

    def shift(self, amount: ArrayLike) -> Sym3:
        """self + amount · I."""
        s = self
        return Sym3(s.xx + amount, s.yy + amount, s.zz + amount, s.xy, s.xz, s.yz)

    def dot(self, other: Sym3) -> Array:
        s, o = self, other
        diagonal = s.xx * o.xx + s.yy * o.yy + s.zz * o.zz
        return diagonal + 2 * (s.xy * o.xy + s.xz * o.xz + s.yz * o.yz)

    def sandwich(self, m: Sym3) -> Sym3:
        """self · m · self."""
        return self.to_mat3().symmetric_product(m.to_mat3() @ self.to_mat3())

    def adjugate(self) -> Sym3:
        s = self
        return Sym3(
            s.yy * s.zz - s.yz * s.yz,
            s.xx * s.zz - s.xz * s.xz,
            s.xx * s.yy - s.xy * s.xy,
            s.xz * s.yz - s.xy * s.zz,
            s.xy * s.yz - s.xz * s.yy,
            s.xy * s.xz - s.xx * s.yz,
        )

    def det(self) -> Array:
        return self.to_mat3().a.dot(self.adjugate().to_mat3().a)

    def inverse(self) -> Sym3:
        return self.adjugate() / self.det()


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` on every field."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
