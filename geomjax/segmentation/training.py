"""`train_segmenter`, which learns to find a shape from images in which it is known."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geomjax._core.validation import host_only, validate_positive
from geomjax.batching import map_in_threads
from geomjax.errors import BadSubjects, InputError
from geomjax.events import ProgressEvent, emit_event
from geomjax.images import Image
from geomjax.mesh import Cohort, Mesh
from geomjax.segmentation.boundary import Boundary
from geomjax.segmentation.detector import Detector
from geomjax.segmentation.labels import VoxelLabeller
from geomjax.segmentation.methods import METHODS
from geomjax.segmentation.quality import QualityCheck
from geomjax.segmentation.segmenter import Segmenter
from geomjax.segmentation.training_set import TrainingSet, build_training_set
from geomjax.segmentation.training_shapes import TrainingShapes, find_training_shapes


@host_only()
def train_segmenter(
    images: Sequence[Image],
    shapes: Cohort | np.ndarray | Sequence[Image | Mesh],
    *,
    label_images: Sequence[Image] | None = None,
    method: str = "asm",
    space: str | None = None,
    names: Sequence[str] | None = None,
    effort: float = 1.0,
    seed: int = 0,
) -> Segmenter:
    """Learn to find a shape in images. See [Segmentation](../segmentation.md).

    Args:
        images: N images in 2D or 3D, with N ≥ 5. Each is accessed once, so they may load lazily.
        shapes: The shape in each image, in its world coordinates: label images or meshes, which
            are brought into correspondence; or a cohort, or (N, V, d) landmarks.
        label_images: For shapes in correspondence, the N label images that give the masks their
            labels. Planar shapes are then closed outlines.
        method: "asm" for an active shape model, "aam" for an active appearance model, or
            "level-set" for a model of signed distance maps.
        space: The name of the shape space of the prior, such as "fcm". By default "pdm".
        names: The N subject names that messages use.
        effort: The factor on the number of training steps. Less is quicker and less accurate.
        seed: The seed of the random training examples.

    Returns:
        The segmenter. A label image or mesh that cannot be brought into correspondence is left
        out, and named in a warning.

    Raises:
        InputError: If `method` or `space` is unknown or does not suit the shapes, or the lengths
            differ.
        BadSubjects: If a shape is incomplete, mirrored or outside its image.

    Examples:
        >>> phantoms = gj.datasets.generate_phantoms(21)
        >>> segmenter = gj.segmentation.train_segmenter(
        ...     phantoms.images[1:], phantoms.landmarks[1:], effort=0.2
        ... )
        >>> result = segmenter.segment(phantoms.images[0])
        >>> result.cause, bool(np.abs(result.vertices - phantoms.landmarks[0]).mean() < 1)
        (None, True)
    """
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, got {method!r}.")
    effort = float(validate_positive("effort", effort))
    for name, items in ("shapes", shapes), ("label_images", label_images), ("names", names):
        if items is not None and len(items) != len(images):
            raise InputError(
                f"{name} must have an entry for each of {len(images)} images, got {len(items)}."
            )
    cohort, label_images, is_outline, faults = _collect_shapes(shapes, label_images, names)
    if faults:
        warnings.warn(f"Some subjects are omitted. {' '.join(faults.values())}", stacklevel=3)
    rows = np.delete(np.arange(len(images)), list(faults))
    with jax.enable_x64(False):
        try:
            selected = (images[row] for row in rows.tolist())
            data = build_training_set(selected, cohort, label_images, is_outline, space or "pdm")
        except BadSubjects as error:
            raise error.remap_rows(rows) from None
        return _train_components(data._replace(effort=effort), method, jax.random.key(seed))


def _collect_shapes(
    shapes: Any, label_images: Sequence[Image] | None, names: Sequence[str] | None
) -> TrainingShapes:
    if isinstance(shapes, list | tuple) and not any(isinstance(x, Image | Mesh) for x in shapes):
        shapes = np.asarray(shapes)
    if isinstance(shapes, np.ndarray | jax.Array):
        shapes = Cohort(shapes)
    if not isinstance(shapes, Cohort):
        if label_images is not None:
            raise InputError("label_images must be None unless shapes is a cohort or an array.")
        return find_training_shapes(shapes, names)
    cohort = shapes[:]
    cohort.names = cohort.names if names is None else tuple(names)
    is_outline = label_images is not None and cohort.stored.shape[-1] == 2
    return TrainingShapes(cohort, label_images, is_outline, {})


def _train_components(data: TrainingSet, method: str, key: jax.Array) -> Segmenter:
    """Train the method, which may reject the shapes, and then the parts that all methods share."""
    boundary, keys = (
        Boundary.from_template(data.template, data.is_outline),
        jax.random.split(key, 4),
    )
    search = METHODS[method].train(data, keys[0])
    emit_event(ProgressEvent(len(data.vertices) / 2))
    tasks = [
        lambda: Detector.train(data, keys[1]),
        lambda: QualityCheck.train(data, boundary, keys[2]),
        lambda: VoxelLabeller.train(data, boundary, keys[3]) if boundary.is_closed() else None,
    ]
    detector, check, labeller = map_in_threads(lambda task: task(), tasks)
    emit_event(ProgressEvent(len(data.vertices) / 2))
    channel_count, resolution = data.pyramids.buffer.shape[1], jnp.float32(data.resolution)
    return Segmenter(
        data.template, boundary, detector, search, check, labeller, channel_count, resolution
    )
