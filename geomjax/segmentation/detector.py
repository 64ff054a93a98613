"""The pose search: a network rates windows all over an image, and corrects the best of them."""

from collections.abc import Iterator
from math import ceil, log
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from geomjax._core.module import Module
from geomjax.batching.executor import compile_for_one_core
from geomjax.images import Image
from geomjax.images.pyramid import ImagePyramid
from geomjax.registration.transforms import SimilarityTransform, build_rotation
from geomjax.segmentation.network import PatchNetwork, train_network
from geomjax.segmentation.patches import Patch, build_grid, draw_distortion, read_grid
from geomjax.segmentation.similarities import build_similarity, count_pose_parameters
from geomjax.segmentation.training_set import TrainingSet, measure_extent

# Lengths are in model units, in which the shape's root mean square radius is 1.
_SAMPLE_COUNTS = {2: 192, 3: 512}  # per window, by dimension
_WINDOW_MARGIN, _MIN_ASPECT_RATIO = 0.3, 0.65
_STRIDE, _SCALE_RATIO, _ANGLE_STEP = 0.6, 1.4, 0.5  # between adjacent windows
_SCALE_MARGIN, _WIDE_SCALE_MARGIN = 1.1, 1.8  # factors beyond the training range, and beyond that
_MAX_EXTENT_RATIO = 1.4  # beyond the training range; such a picture has been resized
_SCORE_WIDTH = 0.3  # the pose error at which the target score is exp(-1/2)
_CAPTURE_RADIUS = 0.7  # the pose error up to which corrections are learned
_MAX_WINDOW_COUNT = 10**7  # at the smallest scale
_LANDMARK_REACH = 0.5  # of a window beyond its corners; one without a given landmark is skipped
_CHUNK_SIZE, _BLOCK_SIZE = 64, 1024  # windows per network call, and per dispatch
_CANDIDATE_COUNT, _BATCH_SIZE = 32, 8  # poses that are kept, and that are corrected together
_CORRECTION_COUNT = 3
_CLUTTER_COUNT = 256  # random smooth windows, which stand for structures that training lacks
_WIDTHS, _STEP_COUNT = {2: 96, 3: 160}, 4000


class SearchRange(NamedTuple):
    """The poses of one search. A wide one has more rotations than the training poses."""

    min_scale: float
    max_scale: float
    is_wide: bool


class Detector(Module):
    """A network that rates a pose and predicts its error, with the range of the training poses.

    Attributes:
        network: From a window's samples to a logit and a pose vector.
        axes: (d, d) steps between the window's samples, as columns in the model frame.
        grid_shape: The window's number of samples along each of them.
        rotations: (R, d, d) rotations that cover those of the training poses.
        scales: The smallest and the largest training scale.
        extents: The smallest, the median and the largest extent of the training images.
    """

    network: PatchNetwork
    axes: Array
    grid_shape: tuple[int, ...] = eqx.field(static=True)
    rotations: Array
    scales: Array
    extents: Array

    @classmethod
    def train(cls, training_set: TrainingSet, key: Array) -> Self:
        """Learn from windows at random offsets from the training poses."""
        window = _Window.enclose(np.asarray(training_set.template.vertices))
        poses = training_set.poses
        network = train_network(
            _draw_window,
            _compute_loss,
            (window, training_set.pyramids, poses),
            key,
            output_count=1 + count_pose_parameters(len(window.axes)),
            width=_WIDTHS[len(window.axes)],
            step_count=training_set.scale_steps(_STEP_COUNT),
        )
        return cls(
            network,
            window.axes,
            window.grid_shape,
            jnp.asarray(_cover_rotations(poses.rotation)),
            jnp.float32(np.percentile(poses.scale, [0, 100])),
            jnp.float32(np.percentile(training_set.extents, [0, 50, 100])),
        )

    def list_search_ranges(self, image: Image) -> list[SearchRange]:
        """Return the ranges to try in turn. Without a unit, scales can follow the image's size."""
        lower, upper = np.asarray(self.scales) * [1 / _SCALE_MARGIN, _SCALE_MARGIN]
        smallest, median, largest = np.asarray(self.extents).tolist()
        extent, ratios = measure_extent(image), [1.0]
        is_usual = smallest / _MAX_EXTENT_RATIO <= extent <= largest * _MAX_EXTENT_RATIO
        if image.unit is None and not is_usual:
            ratios.insert(0, extent / median)
        ranges = [SearchRange(lower * ratio, upper * ratio, is_wide=False) for ratio in ratios]
        margin = _WIDE_SCALE_MARGIN if image.unit is None else _SCALE_MARGIN
        first = ranges[0]
        ranges.append(SearchRange(first.min_scale / margin, first.max_scale * margin, is_wide=True))
        sides = image.spacing * image.grid_shape
        return [
            x
            for x in ranges
            if x.min_scale <= extent
            and np.prod(sides / (_STRIDE * x.min_scale)) <= _MAX_WINDOW_COUNT
        ]

    def find_candidates(
        self, image: Image, pyramid: ImagePyramid, limits: SearchRange, landmarks: np.ndarray
    ) -> Iterator[SimilarityTransform]:
        """Yield batches of the best poses on a grid, in descending order of their rating."""
        rotations = (
            _widen_rotations(self.rotations) if limits.is_wide else np.asarray(self.rotations)
        )
        windows = _list_windows(image, limits.min_scale, limits.max_scale)
        if len(given := landmarks[np.isfinite(landmarks).all(axis=1)]):
            radius = np.linalg.norm(np.asarray(self.axes) @ self.grid_shape) / 2 + _LANDMARK_REACH
            distances = np.linalg.norm(windows[:, 1:] - given.mean(axis=0), axis=1) / windows[:, 0]
            windows = windows[distances <= max(radius, distances.min())]
        rotations, count = rotations.astype(np.float32), len(windows) * len(rotations)
        best: Any = None
        for start in range(0, count, _BLOCK_SIZE):
            indices = np.arange(start, start + _BLOCK_SIZE) % count
            rows = windows[indices % len(windows)]
            poses = SimilarityTransform(rotations[indices // len(windows)], rows[:, 1:], rows[:, 0])
            best = best or (
                jax.tree.map(lambda x: x[:_CANDIDATE_COUNT], poses),
                np.full(_CANDIDATE_COUNT, -np.inf, np.float32),
            )
            best = _update_best(self, pyramid, poses, min(count - start, _BLOCK_SIZE), best)
        ranked = [*map(np.asarray, best[0])]
        for start in range(0, min(count, _CANDIDATE_COUNT), _BATCH_SIZE):
            yield SimilarityTransform(*(leaf[start : start + _BATCH_SIZE] for leaf in ranked))

    def correct_poses(
        self, pyramid: ImagePyramid, poses: SimilarityTransform
    ) -> tuple[SimilarityTransform, Array]:
        """Return a batch of `poses` after the network's corrections, and their logits."""

        def correct(poses: SimilarityTransform, _: None) -> tuple[SimilarityTransform, Array]:
            outputs = self.evaluate_poses(pyramid, poses)
            errors = jax.vmap(build_similarity)(outputs[:, 1:])
            return poses.compose(errors.invert()), outputs[:, 0]

        poses, logits = lax.scan(correct, poses, length=_CORRECTION_COUNT)
        return poses, logits[-1]

    def evaluate_poses(self, pyramid: ImagePyramid, poses: SimilarityTransform) -> Array:
        """Return for each pose its logit, followed by the pose vector of its error."""
        window = _Window(self.axes, self.grid_shape)
        features = jax.vmap(window.read, (None, 0))(pyramid, poses)
        return self.network(features, jnp.ones((len(features), 1), features.dtype))


class _Window(Module):
    axes: Array
    grid_shape: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def enclose(cls, vertices: np.ndarray) -> Self:
        """Return a window along the principal axes of centred `vertices`."""
        axes = np.linalg.eigh(vertices.T @ vertices).eigenvectors
        sides = 2 * (np.abs(vertices @ axes).max(axis=0) + _WINDOW_MARGIN)
        sides = np.maximum(sides, _MIN_ASPECT_RATIO * sides.max())
        step = (sides.prod() / _SAMPLE_COUNTS[len(axes)]) ** (1 / len(axes))
        return cls(jnp.float32(step * axes), tuple(np.round(sides / step).astype(int).tolist()))

    def read(
        self, pyramid: ImagePyramid, pose: SimilarityTransform, key: Array | None = None
    ) -> Array:
        axes = pose.scale * pose.rotation @ self.axes
        patch = Patch(pose.translation, axes, pose.scale * jnp.linalg.norm(self.axes[0]))
        if key is not None:
            distortion_key, key = jax.random.split(key)
            patch = patch._replace(axes=draw_distortion(distortion_key, len(axes)) @ axes)
        return jnp.concatenate(read_grid(pyramid, patch, build_grid(self.grid_shape), key))


class _Target(NamedTuple):
    parameters: Array
    distance: Array


@compile_for_one_core
def _update_best(
    detector: Detector, pyramid: ImagePyramid, poses: SimilarityTransform, count: int, best: Any
) -> tuple[SimilarityTransform, Array]:
    """Merge the first `count` of `poses` into the `best` poses and their logits."""

    def merge_chunk(index: Array, best: Any) -> Any:
        start = index * _CHUNK_SIZE
        chunk = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, _CHUNK_SIZE), poses)
        logits = detector.evaluate_poses(pyramid, chunk)[:, 0]
        logits = jnp.where(start + jnp.arange(_CHUNK_SIZE) < count, logits, -jnp.inf)
        merged = jax.tree.map(lambda *x: jnp.concatenate(x), best, (chunk, logits))
        indices = lax.top_k(merged[1], _CANDIDATE_COUNT)[1]
        return jax.tree.map(lambda x: x[indices], merged)

    return lax.fori_loop(0, -(-count // _CHUNK_SIZE), merge_chunk, best)


def _draw_window(
    shared: tuple[_Window, ImagePyramid, SimilarityTransform], key: Array
) -> tuple[Array, Array, _Target]:
    window, pyramids, poses = shared
    keys, dimension = jax.random.split(key, 3), len(window.axes)
    uniform = jax.random.uniform(keys[0], (6,))
    index = (uniform[0] * len(poses.scale)).astype(int)
    # Most windows are within the capture radius. The others are anywhere, in any orientation.
    is_near, count = uniform[1] < 0.6, count_pose_parameters(dimension)
    kinds = np.repeat([0, 1, 2], [dimension, 1, count - dimension - 1])  # shift, scale, rotation
    near = jnp.array([0.25, 0.18, 0.18])[kinds] * 1.3 * uniform[2]
    far = jnp.array([1.5 * uniform[2], 0.5, jnp.where(uniform[1] > 0.9, 1.5, 0.25)])[kinds]
    parameters = jnp.where(is_near, near, far) * jax.random.normal(keys[1], (count,))
    pose = jax.tree.map(lambda leaf: leaf[index], poses).compose(build_similarity(parameters))
    features = window.read(pyramids.select(index), pose, keys[2])
    distance = jnp.linalg.norm(parameters)

    # Some windows show something else: the negative of the image, or random clutter.
    samples, is_clutter = features[:-2], (uniform[3] > 0.05) & (uniform[3] < 0.15)
    clutter = jnp.asarray(_generate_clutter(window.grid_shape))[
        (uniform[4:] * _CLUTTER_COUNT).astype(int)
    ]
    clutter = jnp.repeat(clutter.sum(axis=0) / 2**0.5, len(samples) // clutter.shape[1])
    samples = jnp.where(is_clutter, clutter, jnp.where(uniform[3] <= 0.05, -samples, samples))
    distance = jnp.where(uniform[3] < 0.15, 10 * _CAPTURE_RADIUS, distance)
    return jnp.r_[samples, features[-2:]], jnp.ones(1), _Target(parameters, distance)


def _generate_clutter(grid_shape: tuple[int, ...]) -> np.ndarray:
    """Return rows of standardised Gaussian noise on the grid, each with its own smoothness."""
    from scipy.ndimage import gaussian_filter

    rng = np.random.default_rng(0)
    widths = np.geomspace(0.3, 3, _CLUTTER_COUNT)
    rows = np.array([gaussian_filter(rng.normal(size=grid_shape), x).ravel() for x in widths])
    return np.float32((rows - rows.mean(axis=1, keepdims=True)) / rows.std(axis=1, keepdims=True))


def _compute_loss(output: Array, target: _Target) -> Array:
    score = jnp.exp(-0.5 * (target.distance / _SCORE_WIDTH) ** 2)
    cross_entropy = jax.nn.softplus(output[0]) - score * output[0]
    error = jnp.sqrt(jnp.sum((output[1:] - target.parameters) ** 2) + 1e-4)
    return cross_entropy + 3 * error * (target.distance < _CAPTURE_RADIUS)


def _cover_rotations(rotations: np.ndarray) -> np.ndarray:
    """Return the identity, and as many of `rotations` as bring all within the angle step."""
    selected = np.eye(rotations.shape[-1], dtype=np.float32)[None]
    while True:
        # For a small angle θ, the Frobenius distance is √2 θ.
        distances = np.linalg.norm(rotations[:, None] - selected, axis=(2, 3)).min(axis=1)
        if distances.max() <= 0.7 * np.sqrt(2) * _ANGLE_STEP:
            return selected
        selected = np.concatenate([selected, rotations[None, distances.argmax()]])


def _widen_rotations(rotations: Array) -> np.ndarray:
    """Return all angles in the plane. In space, add a step about each axis to `rotations`."""
    if rotations.shape[-1] == 2:
        vectors = np.arange(0, 2 * np.pi, _ANGLE_STEP)[:, None] * [0, 0, 1]
        return build_rotation(vectors)[:, :2, :2]
    steps = build_rotation(_ANGLE_STEP * np.r_[np.eye(3), -np.eye(3)])
    return np.concatenate([rotations, steps])


def _list_windows(image: Image, min_scale: float, max_scale: float) -> np.ndarray:
    """Return the rows (scale, centre) of grids that cover `image`, one grid per scale."""
    count = ceil(log(max_scale / min_scale, _SCALE_RATIO))
    scales = min_scale * (max_scale / min_scale) ** ((np.arange(count) + 0.5) / count)
    shape = np.array(image.grid_shape)
    grid_shapes = np.ceil(shape * image.spacing / (_STRIDE * scales[:, None])).astype(int)
    fractions = np.concatenate([build_grid(counts) / counts for counts in grid_shapes])
    centres = image.to_world((shape - 1) / 2 + fractions * shape)
    return np.column_stack([scales.repeat(grid_shapes.prod(axis=1)), centres]).astype(np.float32)
