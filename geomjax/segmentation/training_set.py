"""Images with their shapes, in the form that every segmentation method learns from."""

from collections.abc import Iterable, Sequence
from itertools import product
from math import ceil
from typing import Any, NamedTuple

import jax
import numpy as np

from geomjax.errors import BadSubjects, InputError
from geomjax.images import Image
from geomjax.images.interpolation import is_in_grid
from geomjax.images.pyramid import ImagePyramid, build_pyramids, compute_levels
from geomjax.linalg.procrustes import fit_rotation_on_host, project_to_rotation
from geomjax.mesh import Cohort, Mesh
from geomjax.models import ShapeModel, fit_model
from geomjax.registration.transforms import SimilarityTransform
from geomjax.spaces.registry import get_space_type
from geomjax.stats import generalised_procrustes

MIN_IMAGE_COUNT = 5
_MAX_MODE_COUNT = 40
_CONTEXT_RADIUS = 4.0  # model units of each image that are kept around its shape
_MIN_RESOLUTIONS = {2: 1 / 100, 3: 1 / 40}  # in model units, by dimension; limits the memory
_MIN_INSIDE_FRACTION = 0.5  # of a shape's vertices, within its image
_MIN_COLOUR_RATIO = 0.05  # of the spread between channels to that between voxels


class TrainingSet(NamedTuple):
    """N images with shapes in correspondence.

    In the model frame, the mean shape is centred, has a root mean square radius of 1, and has the
    shapes' mean orientation.

    Attributes:
        pyramids: The N normalised images, cropped around their shapes.
        vertices: (N, V, d) world coordinates.
        template: The mean shape, in the model frame.
        poses: The N maps from the model frame to world coordinates.
        aligned: (N, V, d) coordinates in the model frame.
        resolution: The typical voxel size, in model units.
        model: The shape model of `aligned`.
        label_images: The N label images, or None.
        is_outline: Whether the vertices form a closed polygon in the plane.
        extents: (N,) lengths of the uncropped images' longest sides.
        effort: The factor on the number of training steps.
    """

    pyramids: ImagePyramid
    vertices: np.ndarray
    template: Mesh
    poses: SimilarityTransform
    aligned: np.ndarray
    resolution: float
    model: ShapeModel
    label_images: Sequence[Image] | None
    is_outline: bool
    extents: np.ndarray
    effort: float = 1.0

    def scale_steps(self, step_count: int) -> int:
        """Return the number of training steps for a default of `step_count`."""
        return ceil(self.effort * step_count)

    def get_pose(self, index: Any) -> SimilarityTransform:
        """Return the pose of one subject. This is traceable."""
        return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[index], self.poses)


def build_training_set(
    images: Iterable[Image],
    cohort: Cohort,
    label_images: Sequence[Image] | None = None,
    is_outline: bool = False,
    space: str = "pdm",
) -> TrainingSet:
    """Align the shapes, fit their model in the registered `space`, and load each image once."""
    if len(cohort) < MIN_IMAGE_COUNT:
        raise InputError(f"Training needs at least {MIN_IMAGE_COUNT} images, got {len(cohort)}.")
    vertices = np.asarray(cohort.vertices, float)
    sizes = np.ptp(vertices, axis=1).max(axis=1)
    if errors := {
        row: f"{cohort.names[row]} has a missing coordinate, or all its points coincide."
        for row in np.flatnonzero(~(np.isfinite(sizes) & (sizes > 0))).tolist()
    }:
        raise BadSubjects(errors)
    mean, poses = _align_shapes(vertices)
    aligned = poses.apply_inverse(vertices).astype(np.float32)
    layout: dict[str, Any] = {
        "structures": cohort.structures,
        "landmark_labels": cohort.landmark_labels,
    }
    template = Mesh(mean.astype(np.float32), cohort.faces, None, **layout)
    representation = get_space_type(space)(template)
    mode_count = min(len(cohort) - 1, representation.manifold.intrinsic_dim, _MAX_MODE_COUNT)
    shapes = Cohort(aligned, cohort.faces, cohort.names, allow=cohort.allow, **layout)
    model = fit_model(representation, shapes, mode_count, atlas=False)

    pyramids, resolution, extents = _load_images(images, cohort.names, vertices, poses)
    return TrainingSet(
        jax.device_put(pyramids),
        vertices.astype(np.float32),
        template,
        jax.tree.map(np.float32, poses),
        aligned,
        resolution,
        model,
        label_images,
        is_outline,
        extents,
    )


def measure_extent(image: Image) -> float:
    """Return the length of the longest side of `image`."""
    return float(np.max(image.spacing * image.grid_shape))


def _align_shapes(vertices: np.ndarray) -> tuple[np.ndarray, SimilarityTransform]:
    """Return the mean shape in the model frame, and the pose of each shape."""
    centroids = vertices.mean(axis=1)
    centred = vertices - centroids[:, None]
    radii = np.sqrt(np.mean(np.sum(centred**2, axis=-1), axis=-1))
    mean = np.asarray(generalised_procrustes(centred).value_or_raise().mean, float)
    mean = mean * np.sqrt(len(mean))
    mean = mean @ project_to_rotation(fit_rotation_on_host(mean, centred).mean(axis=0)).T
    return mean, SimilarityTransform(fit_rotation_on_host(mean, centred), centroids, radii)


def _load_images(
    images: Iterable[Image], names: Sequence[str], vertices: np.ndarray, poses: SimilarityTransform
) -> tuple[ImagePyramid, float, np.ndarray]:
    """Return the pyramids, their resolution in model units, and the images' extents."""
    dimension = vertices.shape[-1]
    corners = _CONTEXT_RADIUS * np.array([*product((-1, 1), repeat=dimension)])
    min_resolution = _MIN_RESOLUTIONS[dimension]
    levels, resolutions, extents, errors = [], [], [], {}
    for row, image in enumerate(images):
        if cause := _describe_mismatch(image, vertices[row]):
            errors[row] = f"{names[row]} {cause}."
            continue
        crop = image.normalise().crop(poses.translation[row] + poses.scale[row] * corners)
        crop = crop.with_voxels(np.array(crop.voxels, np.float32))  # releases the whole image
        levels.append(compute_levels(crop, min_resolution * poses.scale[row]))
        resolutions.append(image.spacing.min() / poses.scale[row])
        extents.append(measure_extent(image))
    if errors:
        raise BadSubjects(errors)
    channel_counts = {x[0].channel_count if _has_colour(x[0]) else 1 for x in levels}
    channel_count = channel_counts.pop() if len(channel_counts) == 1 else 1
    levels = [[level.with_channel_count(channel_count) for level in x] for x in levels]
    resolution = max(float(np.median(resolutions)), min_resolution)
    return build_pyramids(levels), resolution, np.array(extents)


def _describe_mismatch(image: Image, vertices: np.ndarray) -> str | None:
    if not isinstance(image, Image):
        raise InputError(f"images must hold Image objects, got {type(image).__name__}.")
    if image.dimension != vertices.shape[1]:
        return f"has a {image.dimension}D image, but a {vertices.shape[1]}D shape"
    fraction = is_in_grid(image.grid_shape, [*image.to_indices(vertices).T]).mean()
    if fraction < _MIN_INSIDE_FRACTION:
        return (
            f"has {1 - fraction:.0%} of its shape outside its image; they must have the same "
            "coordinates, which are LPS millimetres for a volume and pixels for a picture"
        )
    return None if np.nanmax(image.voxels) > np.nanmin(image.voxels) else "has a constant image"


def _has_colour(image: Image) -> bool:
    voxels = image.voxels.reshape(-1, image.channel_count)
    return bool(voxels.std(axis=1).mean() > _MIN_COLOUR_RATIO * voxels.std())
