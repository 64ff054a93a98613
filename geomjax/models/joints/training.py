"""The articulation of a space, from a sample of the training shapes."""

from typing import Any

import jax
import numpy as np
from jax import Array

from geomjax._core.blas import limit_blas_threads
from geomjax._core.dtypes import cast
from geomjax._core.validation import is_traced
from geomjax.batching import LazyArray
from geomjax.batching.batches import call_jitted
from geomjax.batching.modes import enter_mode
from geomjax.errors import InputError
from geomjax.linalg.procrustes import compute_centroid
from geomjax.mesh import Cohort
from geomjax.mesh.processing.surface import sample_farthest_points
from geomjax.mesh.topology import extract_surface, orient_faces
from geomjax.models.joints.contacts import find_contacts
from geomjax.models.joints.regression import fit_pose_regression
from geomjax.models.joints.skeleton import build_skeleton
from geomjax.spaces import Representation, ShapeSpace
from geomjax.spaces.articulation.bodies import find_bodies
from geomjax.spaces.articulation.clearance import TOUCH_TOLERANCE
from geomjax.spaces.articulation.gaps import Contacts
from geomjax.spaces.articulation.model import Articulation, Skeleton
from geomjax.spaces.articulation.posing import measure_min_gaps
from geomjax.stats import samples

MAX_BODY_COUNT = 64  # a mesh with more components is fragmented, and keeps the reference's poses

_EXAMPLE_COUNT = 6  # subjects with the most different poses, which define the contact regions
_MARGIN_FRACTION = 0.5  # of the narrowest gap in training, so that no training shape is corrected
_MIN_MARGIN, _MAX_MARGIN = 3e-3, 0.05  # in radii of a body


def articulate_space[Space: Representation](
    space: Space, cohort: Cohort, weights: Any = None
) -> Space:
    """Return `space` with the articulation of `cohort`, if its shapes have several 3D bodies.

    This runs on the host, so under a transformation `space` is returned as it is.
    """
    shape_space = space.shape_space
    if shape_space is None or is_traced((space, cohort.stored, weights)):
        return space
    reference, faces = np.asarray(shape_space.centred, float), np.asarray(shape_space.faces)
    masks = find_bodies(len(reference), faces, shape_space.structures)
    if not 1 < len(masks) <= MAX_BODY_COUNT or reference.shape[1] != 3 or not reference.any():
        return space
    if not all(np.ptp(reference[mask], axis=0).any() for mask in masks):
        return space  # a single landmark has no orientation
    rows = samples.sample_rows(samples.validate_weights(weights, len(cohort)), samples.SAMPLE_SIZE)
    with limit_blas_threads(), enter_mode(rows):
        shapes = np.asarray(LazyArray.from_array(shape_space.prepare(cohort))[rows])
        articulation = _fit_articulation(shape_space.with_articulation(None), masks, shapes)
    return space.with_shape_space(shape_space.with_articulation(articulation))


def _fit_articulation(space: ShapeSpace, masks: np.ndarray, shapes: Any) -> Articulation:
    reference = np.asarray(space.centred, float)
    triangles = extract_surface(reference, np.asarray(space.faces))
    try:
        triangles = orient_faces(triangles) if len(triangles) else triangles
    except InputError:  # such a surface has no inside
        triangles = triangles[:0]
    skeleton, contact_slopes = build_skeleton(reference, triangles, masks)
    skeleton = _put_on_device(skeleton, space)
    # A sample is small, and one program for a single shape serves all cohorts.
    results = [call_jitted(_decompose_shape, (space, skeleton), shape) for shape in shapes]
    normalised, displacements, twists = (np.stack(x) for x in zip(*results, strict=True))
    displacements, twists = displacements.astype(float), twists.astype(float)
    regression, is_inlier = fit_pose_regression(displacements, twists, contact_slopes)
    contacts = None
    if len(triangles) and space.moves_bodies:
        rows = np.flatnonzero(is_inlier | ~is_inlier.any())
        extremes = sample_farthest_points(twists[rows].reshape(len(rows), -1), _EXAMPLE_COUNT)
        examples = normalised[np.unique(rows[extremes])]
        contacts = find_contacts(np.concatenate([reference[None], examples]), triangles, masks)
        contacts = contacts and _set_margins(space, skeleton, contacts, normalised[rows])
    return Articulation(skeleton, _put_on_device(regression, space), contacts)


def _set_margins(
    space: ShapeSpace, skeleton: Skeleton, contacts: Contacts, shapes: Any
) -> Contacts | None:
    """Keep the pairs of bodies that do not interpenetrate in most of the `shapes`."""
    pairs, shared = contacts.pairs, (_put_on_device(contacts, space), skeleton.length)
    gaps = np.array([call_jitted(measure_min_gaps, shared, shape) for shape in shapes], float)
    keys, masks = np.sort(pairs.bodies, axis=1), np.asarray(skeleton.masks)
    is_same_joint = (keys[:, None] == keys).all(axis=2)
    gaps = np.where(is_same_joint, gaps[:, None], np.inf).min(axis=2)  # over both directions
    is_clear = gaps > -TOUCH_TOLERANCE
    # Open surfaces that touch share a seam, which a margin would open.
    is_open = masks[:, contacts.corners[0, contacts.is_boundary]].any(axis=1)
    is_seam = is_open[keys].all(axis=1) & (np.median(gaps, axis=0) < TOUCH_TOLERANCE)
    if not (is_kept := (is_clear.mean(axis=0) > 0.5) & ~is_seam).any():
        return None
    min_gaps = np.where(is_clear, gaps, np.inf).min(axis=0)
    margins: Any = np.clip(_MARGIN_FRACTION * min_gaps, _MIN_MARGIN, _MAX_MARGIN)
    pairs = pairs._replace(margins=margins)
    return _put_on_device(contacts._replace(pairs=jax.tree.map(lambda x: x[is_kept], pairs)), space)


def _put_on_device[Tree](tree: Tree, space: ShapeSpace) -> Tree:
    dtypes: dict[str, Any] = {"f": space.centred.dtype, "i": np.int32, "u": np.int32, "b": bool}
    return jax.device_put(
        jax.tree.map(lambda x: np.asarray(x, dtypes[np.asarray(x).dtype.kind], order="C"), tree)
    )


def _normalise_shape(space: ShapeSpace, vertices: Array) -> Array:
    coordinates = space.match_size(space.move_unused_to_centroid(vertices).T, space.centred.T)
    return coordinates - compute_centroid(coordinates)


def _decompose_shape(shared: tuple[ShapeSpace, Skeleton], vertices: Array) -> tuple[Array, ...]:
    space, skeleton = cast(shared, vertices.dtype)
    coordinates = _normalise_shape(space, vertices)
    return coordinates.T, *skeleton.decompose(coordinates)[1:]


def compute_pose_outlyingness(space: ShapeSpace, vertices: Array) -> Array:
    """Return the z-score of one shape's relative poses. `space` must have an articulation."""
    space = cast(space, vertices.dtype)
    assert space.articulation
    return space.articulation.compute_outlyingness(_normalise_shape(space, vertices))
