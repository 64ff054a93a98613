"""Similarity transforms, in the one convention that the library uses.

A rotation acts on column vectors, so points stored as rows map to `points @ rotation.T`. NumPy
operands are processed on the host in their own precision, and JAX operands on the device.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.dtypes import matmul
from geomjax.linalg.matrix_functions import so3_exp
from geomjax.linalg.procrustes import fit_rotation


class SimilarityTransform(NamedTuple):
    """The map x ↦ scale · rotation x + translation. Leading axes form a batch of transforms.

    Attributes:
        rotation: (..., d, d) proper rotation matrices.
        translation: (..., d) vectors.
        scale: A positive scalar, or (...) of them. It is 1 for a rigid transform.
    """

    rotation: Any
    translation: Any
    scale: Any = 1.0

    def apply(self, points: Any) -> Any:
        """Transform (..., P, d) points."""
        scaled = _expand_scale(self.scale) * self.rotate(points)
        return scaled + self.translation[..., None, :]

    def apply_inverse(self, points: Any) -> Any:
        """Transform (..., P, d) points by the inverse."""
        offsets = points - self.translation[..., None, :]
        return _multiply(offsets, self.rotation) / _expand_scale(self.scale)

    def rotate(self, vectors: Any) -> Any:
        """Apply only the rotation, as for (..., P, d) normals."""
        return _multiply(vectors, self.rotation.mT)

    def compose(self, inner: SimilarityTransform) -> SimilarityTransform:
        """Return the transform that applies `inner` and then this one."""
        rotation = _multiply(self.rotation, inner.rotation)
        translation = self.apply(inner.translation[..., None, :])[..., 0, :]
        return SimilarityTransform(rotation, translation, self.scale * inner.scale)

    def invert(self) -> SimilarityTransform:
        """Return the inverse transform."""
        translation = self.apply_inverse(0 * self.translation[..., None, :])[..., 0, :]
        return SimilarityTransform(self.rotation.mT, translation, 1 / self.scale)

    def shift_input(self, offset: Any) -> SimilarityTransform:
        """Return the transform x ↦ self(x + offset), for a (d,) `offset`."""
        return self._replace(translation=self.apply(offset[None])[..., 0, :])


def build_rotation(vectors: Any) -> Any:
    """Return the (..., 3, 3) matrices of (..., 3) rotation vectors."""
    if isinstance(vectors, Array):
        return so3_exp(vectors)
    from scipy.spatial.transform import Rotation  # slow to import

    return Rotation.from_rotvec(vectors).as_matrix()


def fit_similarity(
    points: Array, targets: Array, weights: Array, with_scale: bool
) -> SimilarityTransform:
    """Align (P, d) `points` to `targets` by weighted least squares, on the device.

    The scale is the ratio of their root mean square radii if `with_scale`, and otherwise 1.
    """
    weights = (weights / weights.sum())[:, None]
    centroid, target_centroid = (jnp.sum(weights * x, axis=0) for x in (points, targets))
    points, targets = points - centroid, targets - target_centroid
    rotation = fit_rotation(points.T, (weights * targets).T)
    scale = jnp.sqrt(jnp.sum(weights * targets**2) / jnp.sum(weights * points**2))
    scale = scale if with_scale else jnp.ones_like(scale)
    return SimilarityTransform(rotation, target_centroid, scale).shift_input(-centroid)


def _multiply(a: Any, b: Any) -> Any:
    return matmul(a, b) if isinstance(a, Array) or isinstance(b, Array) else a @ b


def _expand_scale(scale: Any) -> Any:
    return scale[..., None, None] if np.ndim(scale) else scale
