"""The test of whether a fitted shape lies on the structure that the segmenter has learned."""

from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.compilation import CachedProgram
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

# A vertex is misplaced beyond the larger of these, in model units and in voxels.
_TOLERANCE, _VOXEL_TOLERANCE = 0.1, 2.5
_WIDTH, _STEP_COUNT = 128, 2500
_MAX_CHECKED_COUNT = 128  # vertices
_CORRUPTION_PROBABILITY = 0.1  # each of: an inverted, a rotated, a distant, another vertex's patch
# The least accepted value of each metric, as a fraction of its median over the training images.
_MIN_RATIOS = {"confidence": 0.75, "local_confidence": 0.3, "inside_fraction": 0.9}
_DECISIVE_RATIO = 0.9  # likewise, of the confidence; below it, another pose may fit better


class QualityCheck(Module):
    """A network that tells a vertex's own surroundings from other patches.

    Attributes:
        network: From a patch to the logit that it is centred on its vertex.
        step: The distance between the samples of a patch, in model units.
        typical_metrics: The median of each metric over the training shapes, in `_MIN_RATIOS`'
            order.
    """

    network: PatchNetwork
    step: Array
    typical_metrics: Array

    @classmethod
    def train(cls, training_set: TrainingSet, boundary: Boundary, key: Array) -> Self:
        """Learn from patches near the training vertices, and from wrong ones."""
        tolerance = max(_TOLERANCE, _VOXEL_TOLERANCE * training_set.resolution)
        step = max(training_set.resolution, tolerance / 3)
        examples = VertexExamples.collect(training_set, boundary, tolerance, step)
        network = train_network(
            _draw_example,
            _compute_loss,
            examples,
            key,
            output_count=1,
            width=_WIDTH,
            step_count=training_set.scale_steps(_STEP_COUNT),
        )
        check = cls(network, examples.step, jnp.ones(len(_MIN_RATIOS)))
        metrics = _measure_examples(check, examples, training_set.template.vertices, boundary)
        return cls(network, examples.step, jnp.asarray(np.median(metrics, axis=0)))

    def measure_fit(
        self,
        pyramid: ImagePyramid,
        pose: SimilarityTransform,
        aligned: Array,
        template: Array,
        boundary: Boundary,
    ) -> Array:
        """Return the metrics of a shape that is `aligned` to `template` in the model frame."""
        rows = np.linspace(0, len(aligned) - 1, min(len(aligned), _MAX_CHECKED_COUNT)).astype(int)
        frames = boundary.compute_frames(aligned)[rows]
        features = read_vertex_patches(pyramid, pose, aligned[rows], frames, self.step)
        logits = self.network(features, boundary.locate_points(template[rows], template))[:, 0]
        probabilities = jnp.sort(jax.nn.sigmoid(logits))
        worst_quarter = probabilities[: max(len(rows) // 4, 1)]
        inside_fraction = pyramid.contains(pose.apply(aligned)).mean(dtype=logits.dtype)
        return jnp.stack([probabilities.mean(), worst_quarter.mean(), inside_fraction])

    def is_decisive(self, metrics: Mapping[str, float]) -> bool:
        """Return whether a fit is so confident that no other pose needs to be tried."""
        return metrics["confidence"] >= _DECISIVE_RATIO * np.asarray(self.typical_metrics)[0]

    def assess_fit(self, metrics: np.ndarray) -> tuple[dict[str, float], str | None]:
        """Return the `metrics` by name, and the cause if they show a poor fit."""
        values, typical = (
            dict(zip(_MIN_RATIOS, np.asarray(x).tolist(), strict=True))
            for x in (metrics, self.typical_metrics)
        )
        return values, _describe_failure(values, typical)


def _describe_failure(values: Mapping[str, float], typical: Mapping[str, float]) -> str | None:
    limits = {name: ratio * typical[name] for name, ratio in _MIN_RATIOS.items()}
    causes = {
        "confidence": "the image does not look like the training images at the best fit",
        "inside_fraction": "part of the structure is outside the image",
        "local_confidence": "part of the fitted shape does not match the image",
    }
    for name, cause in causes.items():
        if not values[name] >= limits[name]:
            return f"{cause} ({name} is {values[name]:.2f}, and must be {limits[name]:.2f} or more)"
    return None


@CachedProgram
def _measure_examples(
    check: QualityCheck, examples: VertexExamples, template: Array, boundary: Boundary
) -> Array:
    def measure_example(item: tuple[Array, SimilarityTransform, Array]) -> Array:
        index, pose, aligned = item
        return check.measure_fit(examples.pyramids.select(index), pose, aligned, template, boundary)

    indices = jnp.arange(len(examples.vertices))
    return jax.lax.map(measure_example, (indices, examples.poses, examples.vertices))


def _draw_example(examples: VertexExamples, key: Array) -> tuple[Array, Array, Array]:
    key, choice_key = jax.random.split(key)
    uniform = jax.random.uniform(choice_key, (3,))
    choice = (uniform[0] / _CORRUPTION_PROBABILITY).astype(int)
    is_inverted, is_rotated, is_swapped, is_distant = (choice == i for i in range(4))
    # Half of the patches are near their vertices, which balances the classes.
    factor = jnp.where(is_distant, 8.0, jnp.where(uniform[1] < 0.5, 0.3, 1.2))
    varied = examples._replace(
        spread=factor * examples.spread,
        angle_spread=jnp.where(is_rotated, 3.0, examples.angle_spread),
    )
    features, context, offset = draw_vertex_patch(varied, key)
    other = examples.contexts[(uniform[2] * len(examples.contexts)).astype(int)]
    is_swapped &= context.argmax() != other.argmax()
    score = jax.nn.sigmoid(6 * (1 - factor * jnp.linalg.norm(offset)))
    score *= ~(is_inverted | is_rotated | is_swapped)
    return jnp.where(is_inverted, -features, features), jnp.where(is_swapped, other, context), score


def _compute_loss(output: Array, score: Array) -> Array:
    return jax.nn.softplus(output[0]) - score * output[0]
