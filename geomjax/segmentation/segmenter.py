"""A trained segmenter: the pose search, a method's fit, the quality check and the mask."""

from collections.abc import Iterable, Iterator
from itertools import cycle, repeat
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from geomjax._core.module import Module
from geomjax._core.validation import host_only
from geomjax.batching import map_in_threads
from geomjax.batching.executor import compile_for_one_core, get_local_devices
from geomjax.errors import InputError
from geomjax.images import Image
from geomjax.images.pyramid import ImagePyramid, build_pyramid
from geomjax.images.rasterisation import rasterise_boundary
from geomjax.mesh import Mesh
from geomjax.registration.transforms import SimilarityTransform, fit_similarity
from geomjax.segmentation.boundary import Boundary
from geomjax.segmentation.detector import Detector, SearchRange
from geomjax.segmentation.labels import VoxelLabeller
from geomjax.segmentation.quality import QualityCheck
from geomjax.segmentation.search import SearchResult, ShapeSearch
from geomjax.segmentation.training_set import measure_extent

_LANDMARK_RADIUS = 0.2  # model units; the expected distance of a posed mean from given landmarks


class Segmentation(NamedTuple):
    """The shape that a `Segmenter` found in one image.

    Attributes:
        vertices: (V, d) world coordinates, in correspondence with the segmenter's template. They
            are NaN if no fit could be attempted.
        mask: A label image on the input's grid. None for landmarks and open surfaces, and if no
            fit could be attempted.
        cause: None for a good fit, and otherwise the reason to reject it.
        metrics: `confidence`, the mean probability that a vertex is in its right position;
            `local_confidence`, that mean over the worst quarter; and `inside_fraction`, the
            fraction of the vertices within the image.

    Examples:
        >>> gj.segmentation.Segmentation(np.zeros((3, 2)), None, None, {}).cause is None
        True
    """

    vertices: Float[np.ndarray, "V d"]
    mask: Image | None
    cause: str | None
    metrics: dict[str, float]


class _Fit(NamedTuple):
    result: SearchResult
    pose: SimilarityTransform
    metrics: dict[str, float]
    cause: str | None


class Segmenter(Module):
    """A model that finds one kind of shape in images, as `train_segmenter` returns it.

    Attributes:
        template: The mean shape, whose vertex order and triangles all results share. It is
            centred, with a root mean square radius of 1.
        boundary: Its connectivity.
        detector: The pose search.
        search: The method's fit from a pose.
        check: The test of a fit.
        labeller: The classifier of the voxels inside the shape, or None if it encloses none.
        channel_count: The number of channels of the training images.
        resolution: Their voxel size, relative to the template.

    Examples:
        >>> phantoms = gj.datasets.generate_phantoms(21)
        >>> segmenter = gj.segmentation.train_segmenter(
        ...     phantoms.images[1:], phantoms.landmarks[1:], effort=0.02
        ... )
        >>> segmenter.method, segmenter.segment(phantoms.images[0]).vertices.shape
        ('asm', (8, 2))
    """

    template: Mesh
    boundary: Boundary
    detector: Detector
    search: ShapeSearch
    check: QualityCheck
    labeller: VoxelLabeller | None
    channel_count: int = eqx.field(static=True)
    resolution: Array

    @property
    def method(self) -> str:
        """The name of the method: "asm", "aam" or "level-set"."""
        return self.search.name

    @property
    def dimension(self) -> int:
        """The number of spatial axes of the images: 2 or 3."""
        return self.template.vertices.shape[1]

    @property
    def labels(self) -> tuple[int, ...]:
        """The values in the masks, apart from the background of 0."""
        return self.labeller.labels if self.labeller else ()

    @host_only()
    def segment(self, image: Image, landmarks: ArrayLike | None = None) -> Segmentation:
        """Find the shape in an image, with no initial pose.

        Args:
            image: An image like the training images, of any size and intensity range.
            landmarks: The (V, d) world coordinates of vertices that are known, with NaN for the
                others. The result passes through them.

        Returns:
            The result. Check its `cause`: a poor fit is not an exception.

        Raises:
            InputError: If `image` is not an `Image`, or `landmarks` has the wrong shape.
        """
        if not isinstance(image, Image):
            raise InputError(f"image must be an Image, got {type(image).__name__}. Use read_image.")
        unknown = np.full(self.template.vertices.shape, np.nan, np.float32)
        known = unknown if landmarks is None else np.asarray(landmarks, np.float32)
        if known.shape != unknown.shape:
            raise InputError(f"landmarks must have shape {unknown.shape}, got {known.shape}.")
        if cause := self._describe_mismatch(image := jax.tree.map(np.asarray, image)):
            return Segmentation(unknown, None, cause, {})
        with jax.enable_x64(False):
            return self._segment_valid_image(image, known)

    def segment_all(
        self, images: Iterable[Image], landmarks: Iterable[ArrayLike | None] | None = None
    ) -> Iterator[Segmentation]:
        """Apply `segment` on all cores and local devices, with a few images in memory at a time.

        Args:
            images: The images, which may be loaded lazily.
            landmarks: The known vertices of each image, or None.

        Yields:
            The results, in the order of `images`.
        """
        devices = get_local_devices()
        with jax.enable_x64(False):  # arrays that are committed to a device dispatch more slowly
            replicas = [(x, jax.device_put(self, x if len(devices) > 1 else None)) for x in devices]

        def segment_on_device(arguments: tuple[Any, Any]) -> Segmentation:
            (image, known), (device, replica) = arguments
            with jax.default_device(device):
                return replica.segment(image, known)

        known = repeat(None) if landmarks is None else landmarks
        items = zip(images, known, strict=landmarks is not None)
        return map_in_threads(segment_on_device, zip(items, cycle(replicas)))

    def _describe_mismatch(self, image: Image) -> str | None:
        if image.dimension != self.dimension:
            return f"the image is {image.dimension}D, and the segmenter is for {self.dimension}D"
        if self.channel_count not in (1, image.channel_count):
            return (
                f"the image's channel count is {image.channel_count}, and the segmenter's is "
                f"{self.channel_count}"
            )
        if not np.fmax.reduce(image.voxels, None) > np.fmin.reduce(image.voxels, None):
            return "the image is constant"
        return None

    def _segment_valid_image(self, image: Image, landmarks: np.ndarray) -> Segmentation:
        if not (ranges := self.detector.list_search_ranges(image)):
            mismatch = (
                f"the image's extent is {measure_extent(image):.3g}, and the training images' is "
                f"about {float(self.detector.extents[1]):.3g}; check the voxel size in its header"
            )
            return Segmentation(landmarks * np.nan, None, mismatch, {})
        resolution = float(self.resolution) * min(x.min_scale for x in ranges)
        pyramid = build_pyramid(image.with_channel_count(self.channel_count), resolution)
        pyramid = pyramid._replace(buffer=jax.device_put(pyramid.buffer))
        result, pose, metrics, cause = self._find_best_fit(image, pyramid, ranges, landmarks)
        vertices, mask = np.asarray(result.vertices), None
        if self.labeller and np.isfinite(vertices).all():
            inside = image.with_voxels(self._find_interior(result, image))
            mask = self.labeller.label_voxels(inside, pyramid, pose, vertices, self.boundary)
        return Segmentation(vertices, mask, cause, metrics)

    def _find_best_fit(
        self, image: Image, pyramid: ImagePyramid, ranges: list[SearchRange], landmarks: np.ndarray
    ) -> _Fit:
        """Return the first decisive fit, or else the most confident one."""
        fits = []
        for limits in ranges:
            for candidates in self.detector.find_candidates(image, pyramid, limits, landmarks):
                fits.append(fit := self._fit_from_candidates(pyramid, candidates, landmarks))
                if not fit.cause and self.check.is_decisive(fit.metrics):
                    return fit
        return max(fits, key=lambda fit: (not fit.cause, np.nan_to_num(fit.metrics["confidence"])))

    def _fit_from_candidates(
        self, pyramid: ImagePyramid, candidates: SimilarityTransform, landmarks: np.ndarray
    ) -> _Fit:
        result, pose, values = jax.tree.map(
            np.asarray, _fit_shape(self, pyramid, candidates, landmarks)
        )
        metrics, cause = self.check.assess_fit(values)
        is_finite = np.isfinite(np.asarray(result.vertices)).all()
        return _Fit(result, pose, metrics, cause if is_finite else "the search did not converge")

    def _find_interior(self, result: SearchResult, image: Image) -> np.ndarray:
        if (field := result.field) is None:
            return rasterise_boundary(
                np.asarray(result.vertices), np.asarray(self.boundary.cells), image
            )
        from scipy.ndimage import affine_transform

        to_field = np.linalg.solve(field.affine, image.affine)
        values = affine_transform(field.voxels, to_field, 0, image.grid_shape, order=1, cval=1)
        return values < 0


@compile_for_one_core
def _fit_shape(
    segmenter: Segmenter, pyramid: ImagePyramid, candidates: SimilarityTransform, landmarks: Array
) -> tuple[SearchResult, SimilarityTransform, Array]:
    """Return the fit from the best of the `candidates`, its pose and its metrics."""
    template = jnp.asarray(segmenter.template.vertices)
    poses, logits = segmenter.detector.correct_poses(pyramid, candidates)
    offsets = (poses.apply_inverse(landmarks) - template) / _LANDMARK_RADIUS
    logits -= jnp.nan_to_num(jnp.nanmean(jnp.sum(offsets**2, axis=-1), axis=-1)) / 2
    start = jax.tree.map(lambda leaf: leaf[logits.argmax()], poses)
    result = segmenter.search.search(pyramid, start, landmarks)
    pose = fit_similarity(template, result.vertices, jnp.ones(len(template)), with_scale=True)
    aligned = pose.apply_inverse(result.vertices)
    metrics = segmenter.check.measure_fit(pyramid, pose, aligned, template, segmenter.boundary)
    return result, pose, metrics
