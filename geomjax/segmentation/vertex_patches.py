"""Patches in the frames of a shape's vertices, in a search and as random training examples."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from geomjax._core.compilation import CachedProgram
from geomjax.images.pyramid import ImagePyramid
from geomjax.registration.transforms import SimilarityTransform
from geomjax.segmentation.boundary import Boundary
from geomjax.segmentation.patches import Patch, draw_distortion, read_features
from geomjax.segmentation.similarities import build_small_rotation
from geomjax.segmentation.training_set import TrainingSet

_LOG_SCALE_SPREAD = 0.1
_LANDMARK_ANGLE_SPREAD, _NORMAL_ANGLE_SPREAD = 0.1, 0.2  # radians


class VertexExamples(NamedTuple):
    """The training vertices with their frames and contexts. Lengths are in model units.

    Attributes:
        spread: The typical offset of a patch from its vertex, along each axis.
        step: The distance between the samples of a patch.
        angle_spread: The typical rotation of a patch from its vertex's frame.
    """

    pyramids: ImagePyramid
    poses: SimilarityTransform
    vertices: Float[Array, "N V d"]
    frames: Float[Array, "N V d d"]
    contexts: Float[Array, "V A"]
    spread: Array
    step: Array
    angle_spread: Array

    @classmethod
    def collect(
        cls, training_set: TrainingSet, boundary: Boundary, spread: float, step: float
    ) -> Self:
        aligned, template = training_set.aligned, training_set.template.vertices
        angle_spread = _NORMAL_ANGLE_SPREAD if len(boundary.cells) else _LANDMARK_ANGLE_SPREAD
        arrays = jnp.asarray(aligned), *_describe_vertices(boundary, aligned, template)
        lengths = map(jnp.float32, (spread, step, angle_spread))
        return jax.device_put(cls(training_set.pyramids, training_set.poses, *arrays, *lengths))


def draw_vertex_patch(examples: VertexExamples, key: Array) -> tuple[Array, Array, Array]:
    """Return a patch's features, its context, and its offset to the vertex, in spreads."""
    image_count, vertex_count, dimension = examples.vertices.shape
    keys = jax.random.split(key, 4)
    uniform = jax.random.uniform(keys[0], (3,))
    normal = jax.random.normal(keys[1], (2 * dimension + 1,))
    index, vertex = (uniform[:2] * jnp.array([image_count, vertex_count])).astype(int)
    pose = jax.tree.map(lambda leaf: leaf[index], examples.poses)
    # Small offsets teach precision, and large ones widen the capture range.
    offset = (0.2 + 1.4 * uniform[2]) * normal[:dimension]
    angles = examples.angle_spread * normal[dimension : 3 * dimension - 3]
    zoom = jnp.exp(_LOG_SCALE_SPREAD * normal[-1])
    frame = zoom * examples.frames[index, vertex] @ build_small_rotation(angles)
    frame = frame @ draw_distortion(keys[2], dimension)
    centre = examples.vertices[index, vertex] - examples.spread * frame @ offset
    step = examples.step * pose.scale
    patch = Patch(pose.apply(centre[None])[0], step * pose.rotation @ frame, zoom * step)
    features = read_features(examples.pyramids.select(index), patch, keys[3])
    return features, examples.contexts[vertex], offset


def read_vertex_patches(
    pyramid: ImagePyramid,
    pose: SimilarityTransform,
    vertices: Float[Array, "V d"],
    frames: Float[Array, "V d d"],
    step: Array,
) -> Float[Array, "V F"]:
    """Return the features at `vertices`. They, `frames` and `step` are in the model frame."""
    step = step * pose.scale
    return jax.vmap(lambda centre, axes: read_features(pyramid, Patch(centre, axes, step)))(
        pose.apply(vertices), step * pose.rotation @ frames
    )


@CachedProgram
def _describe_vertices(boundary: Boundary, shapes: Array, template: Array) -> tuple[Array, Array]:
    return jax.vmap(boundary.compute_frames)(shapes), boundary.locate_points(template, template)
