"""Small changes of a pose in two or three dimensions, as vectors."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from geomjax.registration.transforms import SimilarityTransform, build_rotation


def count_pose_parameters(dimension: int) -> int:
    """Return the length of a pose vector: the translation, the log scale and the rotation."""
    return dimension + 1 + dimension * (dimension - 1) // 2


def build_similarity(parameters: Array) -> SimilarityTransform:
    """Return the transform of one pose vector."""
    dimension = 2 if len(parameters) == count_pose_parameters(2) else 3
    rotation = build_small_rotation(parameters[dimension + 1 :])
    return SimilarityTransform(rotation, parameters[:dimension], jnp.exp(parameters[dimension]))


def build_small_rotation(angles: Any) -> Array:
    """Return the matrix of one angle in the plane, or of a rotation vector in space."""
    if len(angles) == 3:
        return build_rotation(angles)
    cosine, sine = jnp.cos(angles[0]), jnp.sin(angles[0])
    return jnp.array([[cosine, -sine], [sine, cosine]])
