"""Learned appearance: from the patch at a vertex to its displacement, with an uncertainty."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from geomjax._core.module import Module
from geomjax.images.pyramid import ImagePyramid
from geomjax.registration.transforms import SimilarityTransform
from geomjax.segmentation.boundary import Boundary
from geomjax.segmentation.network import PatchNetwork, train_network
from geomjax.segmentation.training_set import TrainingSet
from geomjax.segmentation.vertex_patches import (
    VertexExamples,
    draw_vertex_patch,
    read_vertex_patches,
)

_WIDTH = 192
_MAX_LOG_DEVIATION = 3.0  # in both directions, relative to the spread


class PointPredictor(Module):
    """The appearance model of one level. Lengths are in model units.

    Attributes:
        network: From a patch to the displacement and its log deviations, in the vertex's frame.
        spread: The typical displacement in training, along each axis.
        step: The distance between the samples of a patch.
    """

    network: PatchNetwork
    spread: Array
    step: Array

    @classmethod
    def train(
        cls,
        training_set: TrainingSet,
        boundary: Boundary,
        spread: float,
        step: float,
        step_count: int,
        key: Array,
    ) -> Self:
        """Learn from patches at random offsets from the training vertices."""
        examples = VertexExamples.collect(training_set, boundary, spread, step)
        network = train_network(
            draw_vertex_patch,
            _compute_loss,
            examples,
            key,
            output_count=2 * examples.vertices.shape[-1],
            width=_WIDTH,
            step_count=training_set.scale_steps(step_count),
        )
        return cls(network, examples.spread, examples.step)

    def predict(
        self,
        pyramid: ImagePyramid,
        pose: SimilarityTransform,
        vertices: Float[Array, "V d"],
        frames: Float[Array, "V d d"],
        contexts: Float[Array, "V A"],
    ) -> tuple[Float[Array, "V d"], Float[Array, "V d"]]:
        """Return the targets of `vertices` in the model frame, and deviations along `frames`."""
        features = read_vertex_patches(pyramid, pose, vertices, frames, self.step)
        displacements, log_deviations = _split_outputs(self.network(features, contexts))
        targets = vertices + self.spread * jnp.sum(frames * displacements[:, None], axis=-1)
        return targets, self.spread * jnp.exp(log_deviations)


def _split_outputs(outputs: Array) -> tuple[Array, Array]:
    displacements, raw_deviations = jnp.split(outputs, 2, axis=-1)
    return displacements, _MAX_LOG_DEVIATION * jnp.tanh(raw_deviations / _MAX_LOG_DEVIATION)


def _compute_loss(output: Array, displacement: Array) -> Array:
    """The negative log likelihood of a Laplace distribution, which tolerates label errors."""
    prediction, log_deviations = _split_outputs(output)
    return jnp.sum(jnp.abs(prediction - displacement) * jnp.exp(-log_deviations) + log_deviations)
