"""The learned region term: the log odds that each voxel of a grid lies outside the shape."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from geomjax._core.module import Module
from geomjax.images import Image
from geomjax.images.interpolation import interpolate_grid, transform_points
from geomjax.images.pyramid import ImagePyramid
from geomjax.registration.transforms import SimilarityTransform
from geomjax.segmentation.boundary import Boundary
from geomjax.segmentation.network import PatchNetwork, train_network
from geomjax.segmentation.patches import Patch, build_grid, draw_distortion, read_features
from geomjax.segmentation.similarities import build_small_rotation
from geomjax.segmentation.training_set import TrainingSet

# Lengths are in model units, in which the shape's root mean square radius is 1.
_BLOCK_SIZE = 5  # voxels along each axis that one patch classifies
_BAND_MARGIN = 0.1  # around the voxels on which the training shapes disagree
_POSITION_SPREAD = 0.05  # of the error in a patch's position on the shape, in training
_ANGLE_SPREAD, _LOG_SCALE_SPREAD = 0.1, 0.07
_WIDTH = 192
_STEP_COUNTS = {2: 2500, 3: 6000}  # by dimension
_CERTAIN_LOG_ODDS = 6.0  # of the voxels outside the band


class RegionTerm(Module):
    """A network that classifies overlapping blocks of voxels, given their position on the shape.

    Attributes:
        network: From a patch to the log odds of the block at its centre.
        mean: The mean signed distance map, on the grid in the model frame.
        boundary: The template's connectivity.
        template: Its (V, d) vertices.
        coarse_centres: (P, d) grid indices of blocks that cover the band with little overlap.
        fine_centres: Those of blocks with more overlap, whose average is more accurate.
    """

    network: PatchNetwork
    mean: Image
    boundary: Boundary
    template: Float[Array, "V d"]
    coarse_centres: Array
    fine_centres: Array

    @classmethod
    def train(
        cls,
        training_set: TrainingSet,
        boundary: Boundary,
        mean: Image,
        maps: np.ndarray,
        key: Array,
    ) -> Self:
        """Learn from the (N, *grid) distance `maps` of the training shapes."""
        margin = max(_BAND_MARGIN, 2 * mean.spacing[0])
        band = np.argwhere((maps.min(axis=0) < margin) & (maps.max(axis=0) > -margin))
        template = jnp.asarray(training_set.template.vertices)
        mean = jax.tree.map(jnp.float32, mean)
        examples = _Examples(
            training_set.pyramids,
            training_set.poses,
            jnp.float32(maps.reshape(-1, 1)),
            jnp.float32(band),
            mean,
            boundary,
            template,
        )
        network = train_network(
            _draw_block,
            _compute_loss,
            jax.device_put(examples),
            key,
            output_count=_BLOCK_SIZE**mean.dimension,
            width=_WIDTH,
            step_count=training_set.scale_steps(_STEP_COUNTS[mean.dimension]),
        )
        centres = (jnp.int32(np.unique(band // n * n + n // 2, axis=0)) for n in (4, 2))
        return cls(network, mean, boundary, template, *centres)

    def compute_log_odds(
        self, pyramid: ImagePyramid, pose: SimilarityTransform, centres: Array
    ) -> Float[Array, "*grid"]:
        """Classify the voxels of the grid, which `pose` maps into the image."""
        points, grid_shape = self.mean.to_world(centres), self.mean.grid_shape
        step = self.mean.spacing[0] * pose.scale
        axes = pose.scale * pose.rotation @ self.mean.affine[:-1, :-1]
        features = jax.vmap(lambda x: read_features(pyramid, Patch(x, axes, step)))(
            pose.apply(points)
        )
        features = jnp.column_stack([features, _describe_depth(self.mean, points)])
        outputs = self.network(features, self.boundary.locate_points(points, self.template))
        offsets = build_grid([_BLOCK_SIZE] * len(grid_shape))
        weights = np.prod(1 - np.abs(offsets) / (_BLOCK_SIZE / 2 + 0.5), axis=1)
        indices = tuple(jnp.unstack(centres[:, None] + offsets.astype(np.int32), axis=-1))

        def accumulate(values: Array) -> Array:
            voxels = jnp.zeros(grid_shape, outputs.dtype).at[indices]
            return voxels.add(weights * values, mode="drop", wrap_negative_indices=False)

        sums, totals = accumulate(outputs), accumulate(jnp.ones_like(outputs))
        default = _CERTAIN_LOG_ODDS * jnp.sign(self.mean.voxels)
        return jnp.where(totals > 0, sums / totals, default)


class _Examples(NamedTuple):
    pyramids: ImagePyramid
    poses: SimilarityTransform
    maps: Array
    band: Array
    mean: Image
    boundary: Boundary
    template: Array


def _describe_depth(mean: Image, points: Array) -> Array:
    return 2 * jnp.tanh(mean.sample(points) / (2 * _BAND_MARGIN))


def _draw_block(examples: _Examples, key: Array) -> tuple[Array, Array, Array]:
    mean, keys = examples.mean, jax.random.split(key, 4)
    dimension, counts = mean.dimension, [len(examples.poses.scale), len(examples.band)]
    uniform = jax.random.uniform(keys[0], (2 + dimension,), jnp.float32)
    normal = jax.random.normal(keys[1], (2 * dimension + 1,), jnp.float32)
    index, row = (uniform[:2] * jnp.array(counts)).astype(int)
    pose = jax.tree.map(lambda leaf: leaf[index], examples.poses)
    rotation = build_small_rotation(_ANGLE_SPREAD * normal[dimension : 3 * dimension - 3])
    zoom = jnp.exp(_LOG_SCALE_SPREAD * normal[-1])
    frame = zoom * rotation @ draw_distortion(keys[2], dimension)  # along the grid's axes
    indices = examples.band[row] + uniform[2:] - 0.5
    centre, spacing = mean.to_world(indices), mean.spacing[0]

    axes = pose.scale * pose.rotation @ mean.affine[:-1, :-1] @ frame
    patch = Patch(pose.apply(centre[None])[0], axes, zoom * spacing * pose.scale)
    assumed = (centre + _POSITION_SPREAD * normal[:dimension])[None]
    features = read_features(examples.pyramids.select(index), patch, keys[3])
    block = transform_points(jnp.c_[frame, indices], build_grid([_BLOCK_SIZE] * dimension))
    distances = interpolate_grid(examples.maps, index * mean.voxels.size, mean.grid_shape, block)
    return (
        jnp.r_[features, _describe_depth(mean, assumed)],
        examples.boundary.locate_points(assumed, examples.template)[0],
        jnp.clip(0.5 + distances[:, 0] / spacing, 0, 1),
    )


def _compute_loss(log_odds: Array, outside_fractions: Array) -> Array:
    """The cross-entropy."""
    return jnp.mean(jax.nn.softplus(log_odds) - outside_fractions * log_odds)
