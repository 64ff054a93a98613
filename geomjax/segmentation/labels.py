"""The label of each voxel inside a fitted shape, from its patch and its position in the shape."""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.module import Module
from geomjax.batching.executor import compile_for_one_core
from geomjax.images import Image
from geomjax.images.pyramid import ImagePyramid
from geomjax.registration.transforms import SimilarityTransform
from geomjax.segmentation.boundary import Boundary
from geomjax.segmentation.network import PatchNetwork, train_network
from geomjax.segmentation.patches import Patch, draw_distortion, read_features
from geomjax.segmentation.training_set import TrainingSet
from geomjax.segmentation.vertex_patches import read_vertex_patches

_WIDTH, _STEP_COUNT = 96, 1500
_VOXELS_PER_IMAGE = 4000  # training examples
_POSITION_NOISE = 0.05  # model units; the error of a fitted shape
_CHUNK_SIZE = 512  # voxels


class VoxelLabeller(Module):
    """A classifier among the labels of the training images.

    Attributes:
        labels: The label values, in ascending order.
        network: From a patch to one logit per label. None if there is only one label.
        step: The distance between the samples of a patch, in model units.
    """

    labels: tuple[int, ...] = eqx.field(static=True)
    network: PatchNetwork | None
    step: Array

    @classmethod
    def train(cls, training_set: TrainingSet, boundary: Boundary, key: Array) -> Self:
        """Learn from the labelled voxels. Shapes without label images get the label 1."""
        step = jnp.float32(training_set.resolution)
        if training_set.label_images is None:
            return cls((1,), None, step)
        points, values = map(
            np.array, zip(*map(_sample_voxels, training_set.label_images), strict=True)
        )
        labels, classes = np.unique(values, return_inverse=True)
        if len(labels) == 1:
            return cls((int(labels[0]),), None, step)
        poses = training_set.poses
        points = poses.apply_inverse(points).astype(np.float32)
        examples = _Examples(
            training_set.pyramids, poses, boundary, training_set.aligned, points, classes, step
        )
        network = train_network(
            _draw_voxel,
            _compute_loss,
            jax.device_put(examples),
            key,
            output_count=len(labels),
            width=_WIDTH,
            step_count=training_set.scale_steps(_STEP_COUNT),
        )
        return cls(tuple(map(int, labels)), network, step)

    def label_voxels(
        self,
        mask: Image,
        pyramid: ImagePyramid,
        pose: SimilarityTransform,
        vertices: np.ndarray,
        boundary: Boundary,
    ) -> Image:
        """Return the label image of the boolean `mask` of a shape with world `vertices`."""
        labels = np.array(self.labels, np.min_scalar_type(self.labels[-1]))
        voxels = mask.voxels * labels[0]
        if self.network is None or not len(indices := np.argwhere(mask.voxels)):
            return mask.with_voxels(voxels)
        # Voxels that are much finer than those in training are classified in blocks.
        block = np.maximum(float(self.step) * float(pose.scale) // mask.spacing, 1).astype(int)
        keys, inverse = np.unique(
            np.ravel_multi_index((indices // block).T, mask.grid_shape), return_inverse=True
        )
        blocks = np.column_stack(np.unravel_index(keys, mask.grid_shape))
        points = mask.to_world(blocks * block + (block - 1) / 2).astype(np.float32)
        chunks = np.resize(points, (-(-len(points) // _CHUNK_SIZE), _CHUNK_SIZE, mask.dimension))
        classes = [_classify(self, pyramid, pose, vertices, boundary, chunk) for chunk in chunks]
        voxels[mask.voxels] = labels[np.concatenate(classes)[inverse]]
        return mask.with_voxels(voxels)


class _Examples(NamedTuple):
    pyramids: ImagePyramid
    poses: SimilarityTransform
    boundary: Boundary
    vertices: np.ndarray
    points: np.ndarray
    classes: np.ndarray
    step: Array


def _sample_voxels(image: Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the world coordinates and the values of evenly distributed labelled voxels."""
    voxels = np.asarray(image.voxels).reshape(image.grid_shape)
    indices = np.argwhere(voxels > 0)
    indices = indices[
        np.resize(np.random.default_rng(0).permutation(len(indices)), _VOXELS_PER_IMAGE)
    ]
    return image.to_world(indices), voxels[*indices.T].round().astype(int)


def _draw_voxel(examples: _Examples, key: Array) -> tuple[Array, Array, Array]:
    keys, dimension = jax.random.split(key, 4), examples.points.shape[-1]
    uniform = jax.random.uniform(keys[0], (2,))
    index, row = (uniform * jnp.array(examples.classes.shape)).astype(int)
    pose = jax.tree.map(lambda leaf: leaf[index], examples.poses)
    point, step = jnp.asarray(examples.points)[index, row][None], examples.step * pose.scale
    axes = step * pose.rotation @ draw_distortion(keys[1], dimension)
    patch = Patch(pose.apply(point)[0], axes, step)
    point += _POSITION_NOISE * jax.random.normal(keys[2], (dimension,))
    context = examples.boundary.locate_points(point, jnp.asarray(examples.vertices)[index])[0]
    features = read_features(examples.pyramids.select(index), patch, keys[3])
    return features, context, jnp.asarray(examples.classes)[index, row]


def _compute_loss(logits: Array, label_index: Array) -> Array:
    return jax.nn.logsumexp(logits) - logits[label_index]


@compile_for_one_core
def _classify(
    labeller: VoxelLabeller,
    pyramid: ImagePyramid,
    pose: SimilarityTransform,
    vertices: Array,
    boundary: Boundary,
    points: Array,
) -> Array:
    assert labeller.network
    points, vertices = pose.apply_inverse(points), pose.apply_inverse(vertices)
    frames = jnp.broadcast_to(jnp.eye(points.shape[1]), (*points.shape, points.shape[1]))
    features = read_vertex_patches(pyramid, pose, points, frames, labeller.step)
    return labeller.network(features, boundary.locate_points(points, vertices)).argmax(axis=1)
