"""Probability atlases, also conditional on neighbouring structures (Okada et al., 2015)."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from geomjax._core.blas import limit_blas_threads
from geomjax._core.module import Module
from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.images import Image
from geomjax.images.grids import build_covering_grid, resample_image
from geomjax.images.regions import Region, get_labels
from geomjax.manifolds import Euclidean
from geomjax.registration.transforms import SimilarityTransform
from geomjax.spaces.level_set import LevelSet, map_rows
from geomjax.stats import TangentPCA, tangent_pca

_MIN_CONDITIONAL_COUNT = 5  # images
_MARGIN = 0.25  # of the grid, relative to the root mean square radius of the labelled voxels
_MAX_VOXEL_COUNT = 2**17
_PENALTIES = np.geomspace(1e-3, 1e3, 13)  # of the ridge regression, relative to the total variance
_MIN_DEVIATION = 0.3  # voxels; the uncertainty of a boundary that is known only on a grid


class NeighbourRegression(Module):
    """The prediction of distance maps from those of the neighbours, with a model of its error.

    Attributes:
        neighbours: The PCA of the neighbours' (G, *grid) maps.
        mean: The mean (L, *grid) maps of the predicted structures.
        slopes: Their (K, L, *grid) change per unit score of the neighbours.
        errors: The PCA of the leave-one-out prediction errors.
        deviations: The (L, *grid) root mean square of these errors.
    """

    neighbours: TangentPCA
    mean: Array
    slopes: Array
    errors: TangentPCA
    deviations: Array


class ProbabilityAtlas(Module):
    """The probability of each label in a common frame, as `fit_probability_atlas` returns it.

    Attributes:
        probabilities: The fraction of the aligned training images with each label, as channels.
        labels: The label of each channel.
        given: The labels of the neighbours that define the frame and the condition, if any.
        frame: The space that aligns a label image to the atlas.
        regression: The conditional model, or None without `given`.

    Examples:
        >>> label_images = gj.datasets.generate_phantoms(10).label_images
        >>> atlas = gj.segmentation.fit_probability_atlas(label_images)
        >>> atlas.labels, atlas.probabilities.channel_count
        ((1, 2), 2)
    """

    probabilities: Image
    labels: tuple[int, ...] = eqx.field(static=True)
    given: tuple[int, ...] = eqx.field(static=True)
    frame: LevelSet
    regression: NeighbourRegression | None

    @host_only()
    def predict(self, label_image: Image, *, conditional: bool = True) -> Image:
        """Return the probabilities in a new subject.

        Args:
            label_image: The subject's segmentation. If the atlas has `given` labels, only those are
                read. Otherwise all its labels are used to align the atlas.
            conditional: Whether to use the shapes of the `given` structures, or only their pose.

        Returns:
            An image on the grid of `label_image`, with one channel for each of `labels`. It is zero
            within the `given` structures.

        Raises:
            InputError: If `label_image` is invalid, or lacks a `given` label.
        """
        from scipy.special import ndtr  # slow to import

        grid, model = self.probabilities, self.regression
        pose = self.frame.align(_select_region(label_image, self.given or self.labels))
        neighbours = _compute_maps(label_image, self.given, pose, grid)
        if conditional and model is not None:
            scores = model.neighbours.scores(jnp.asarray(neighbours))
            maps = np.asarray(model.mean + jnp.tensordot(scores, model.slopes, 1))
            grid = grid.with_voxels(np.moveaxis(ndtr(-maps / np.asarray(model.deviations)), 0, -1))
        values = resample_image(grid, pose.apply_inverse(label_image.compute_grid_points()), 0.0)
        values *= ~np.isin(get_labels(label_image), self.given)[..., None]
        return label_image.with_voxels(values / values.sum(axis=-1, keepdims=True).clip(1))


@host_only()
def fit_probability_atlas(
    label_images: Sequence[Image],
    labels: Sequence[int] | None = None,
    *,
    given: Sequence[int] = (),
    scale: str = "keep",
) -> ProbabilityAtlas:
    """Align label images, and estimate the probability of each label at each position.

    With `given`, the images are aligned on those neighbouring structures. A ridge regression then
    predicts the signed distance maps of the other structures from the neighbours' maps. Its penalty
    and its Gaussian error are estimated by leaving out one image at a time.

    Args:
        label_images: Label images in two or three dimensions, in any poses but of one side.
        labels: The labels to model. The default is every label that is not `given`.
        given: The labels that will be known in a new subject. This requires at least five images,
            and every label in each.
        scale: "keep", or "remove" to align by similarity transforms instead of rigid ones.

    Returns:
        The `ProbabilityAtlas`.

    Raises:
        BadSubjects: If an image is not a label image, or lacks a label that is required.
        InputError: If there are too few images, or `labels` is empty, unknown or `given`.

    Examples:
        >>> label_images = gj.datasets.generate_phantoms(10).label_images
        >>> atlas = gj.segmentation.fit_probability_atlas(label_images[1:], given=[1])
        >>> atlas.labels, atlas.predict(label_images[0]).channel_count
        ((2,), 1)
    """
    images, given = label_images, tuple(np.ravel(given).tolist())
    min_count = _MIN_CONDITIONAL_COUNT if given else 1
    if isinstance(images, Image) or len(images) < min_count:
        raise InputError(f"label_images must be a sequence of at least {min_count} images.")
    values = map_rows(lambda row: np.unique(get_labels(images[row])), images).values()
    known = sorted({int(label) for array in values for label in array} - {0, *given})
    labels = tuple(known if labels is None else np.ravel(labels).tolist())
    if not labels or not set(labels) <= set(known) or len(set(labels)) < len(labels):
        raise InputError(f"labels must be distinct labels from {known}, got {list(labels)}.")

    anchors = map_rows(lambda row: _select_region(images[row], given or labels), images)
    frame = LevelSet([region.mask for region in anchors.values()], scale=scale, allow="mirrored")
    poses = map_rows(lambda row: frame.align(anchors[row]), images)
    regions = (_select_region(image, given + labels) for image in images)
    aligned = (poses[row].apply_inverse(region.points) for row, region in enumerate(regions))
    bounds = np.array([[x.min(axis=0), x.max(axis=0), x.std(axis=0)] for x in aligned])
    spacing = frame.reference.spacing[0]
    margin = _MARGIN * np.linalg.norm(bounds[:, 2].mean(axis=0)) + 2 * spacing
    grid = build_covering_grid(np.vstack([*bounds[:, :2]]), margin, spacing, _MAX_VOXEL_COUNT)

    counts, points = np.zeros((*grid.grid_shape, len(labels))), grid.compute_grid_points()
    for image, pose in zip(images, poses.values(), strict=True):
        for channel, label in enumerate(labels):
            if (get_labels(image) == label).any():
                arguments = pose.apply(points), grid.spacing[0] * pose.scale
                counts[..., channel] += _select_region(image, [label]).sample_occupancy(*arguments)
    probabilities, regression = grid.with_voxels(np.float32(counts / len(images))), None
    if given:
        maps = map_rows(lambda i: _compute_maps(images[i], given + labels, poses[i], grid), images)
        inputs, outputs = np.split(np.stack([*maps.values()]), [len(given)], axis=1)
        regression = _fit_regression(inputs, outputs, grid.spacing[0])
    return ProbabilityAtlas(probabilities, labels, given, frame, regression)


def _select_region(image: Image, labels: Sequence[int]) -> Region:
    if not (mask := np.isin(get_labels(image), labels)).any():
        raise InputError(f"The label image has no voxel with a label in {list(labels)}.")
    return Region(image.with_voxels(mask))


def _compute_maps(
    image: Image, labels: Sequence[int], pose: SimilarityTransform, grid: Image
) -> np.ndarray:
    arguments = grid, pose.apply(grid.compute_grid_points()), grid.spacing[0] * pose.scale
    regions = (_select_region(image, [label]) for label in labels)
    return np.array([region.compute_distance_map(*arguments).voxels for region in regions])


def _fit_regression(
    inputs: Float[np.ndarray, "N G *grid"], outputs: Float[np.ndarray, "N L *grid"], spacing: float
) -> NeighbourRegression:
    neighbours = tangent_pca(Euclidean(*inputs.shape[1:]), inputs)
    scores, count = np.asarray(neighbours.scores(inputs), float), len(inputs)
    mean = outputs.mean(axis=0)
    centred = (outputs - mean).reshape(count, -1)
    total_variance = max(float(neighbours.total_variance), 1e-6 * spacing**2)

    def build_operators(penalty: float) -> tuple[Any, Any]:
        """Return the matrices from `centred` to the slopes, and to the leave-one-out errors."""
        gain = scores.T / (np.sum(scores**2, axis=0) + penalty * total_variance)[:, None]
        residual = np.eye(count) - scores @ gain - 1 / count
        return gain, residual / np.diag(residual)[:, None]

    with limit_blas_threads():
        # Only the errors near the boundaries affect the probabilities.
        near = centred[:, ((outputs.min(axis=0) < spacing) & (outputs.max(axis=0) > 0)).ravel()]
        gram = near @ near.T
        gain, to_errors = min(
            map(build_operators, _PENALTIES), key=lambda pair: np.sum(pair[1] @ gram * pair[1])
        )
        slopes, errors = (np.float32(x) @ centred for x in (gain, to_errors))
    errors = errors.reshape(outputs.shape)
    deviations = np.sqrt(np.mean(errors**2, axis=0) + (_MIN_DEVIATION * spacing) ** 2)
    return NeighbourRegression(
        neighbours,
        jnp.asarray(mean),
        jnp.asarray(slopes.reshape(-1, *mean.shape)),
        tangent_pca(Euclidean(*mean.shape), errors),
        jnp.float32(deviations),
    )
