"""Validation of poses, and their local parameters in an optimisation."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import matmul, safe_sqrt
from geomjax._core.validation import is_traced, validate_positive
from geomjax.batching.modes import as_array
from geomjax.errors import InputError
from geomjax.linalg.procrustes import project_to_rotation
from geomjax.registration.transforms import SimilarityTransform, build_rotation
from geomjax.spaces import ShapeSpace

# The public form of a `SimilarityTransform`: a rotation, a translation and optionally a scale.
type PoseLike = tuple[ArrayLike, ...]

_ORTHOGONALITY_TOLERANCE = 1e-2  # on the entries of RᵀR, which admits a rounded rotation


class PoseParametrisation(NamedTuple):
    """Dimensionless parameters for the transforms near `initial`, of shapes centred at the origin.

    They are a translation in units of `radius`, a rotation vector (one angle in 2D), and optionally
    the logarithm of a scale factor.
    """

    initial: SimilarityTransform
    radius: Array

    @classmethod
    def from_pose(cls, pose: SimilarityTransform, mean_shape: Array) -> PoseParametrisation:
        """Parametrise around a `pose` of the (V, d) `mean_shape`, which need not be centred."""
        initial = pose.shift_input(mean_shape.mean(axis=0))
        return cls(initial, pose.scale * compute_rms_radius(mean_shape))

    def build_transform(self, parameters: Array) -> SimilarityTransform:
        rotation, translation, scale = self.initial
        d = len(translation)
        shift, angles, log_scale = jnp.split(parameters, [d, d * (d + 1) // 2])
        increment = build_rotation(jnp.pad(angles, (3 - len(angles), 0)))[:d, :d]
        return SimilarityTransform(
            matmul(increment, rotation),
            translation + self.radius * shift,
            scale * jnp.exp(log_scale.sum()),
        )

    def apply_linear_model(self, probes: Array, unknowns: Array) -> Array:
        """Return the vertices for standard scores and pose parameters, linear between `probes`."""
        scores, parameters = jnp.split(unknowns, [len(probes) - 1])
        offsets = jnp.tensordot(scores, probes[1:] - probes[0], 1, precision="highest")
        return self.build_transform(parameters).apply(probes[0] + offsets)


def count_pose_parameters(space: ShapeSpace) -> int:
    """Return the number of parameters of a pose, which has a scale if `space` removes size."""
    d = space.centred.shape[1]
    return d * (d + 1) // 2 + (not space.keeps_size)


def compute_rms_length(vectors: Array) -> Array:
    return safe_sqrt(jnp.mean(jnp.sum(vectors**2, axis=-1)))


def compute_rms_radius(vertices: Array) -> Array:
    return compute_rms_length(vertices - vertices.mean(axis=0))


def validate_pose(pose: PoseLike | None, dimension: int) -> SimilarityTransform:
    """Convert `pose` to a transform, on the host unless it is traced. None is the identity."""
    d = dimension
    pose = (np.eye(d), np.zeros(d)) if pose is None else pose
    shapes = [np.shape(x) for x in pose] if isinstance(pose, tuple | list) else []
    if shapes not in ([(d, d), (d,)], [(d, d), (d,), ()]):
        raise InputError(
            f"pose must be a pair of a ({d}, {d}) rotation and a ({d},) translation, optionally "
            f"followed by a scale; got {shapes or type(pose).__name__}."
        )
    rotation, translation, scale = SimilarityTransform(*pose)
    rotation, translation = as_array(rotation, float), as_array(translation, float)
    if not is_traced(rotation):
        is_orthogonal = np.allclose(rotation.T @ rotation, np.eye(d), atol=_ORTHOGONALITY_TOLERANCE)
        if not is_orthogonal or np.linalg.det(rotation) < 0:
            raise InputError("pose[0] must be a rotation matrix, but it scales or mirrors.")
        rotation = project_to_rotation(rotation)
    return SimilarityTransform(rotation, translation, validate_positive("pose[2]", scale))
