"""The poses of surfaces relative to a template, from any initial pose and without correspondence.

Rigid ICP runs from many rotations of the principal axes. The best results are then scored after a
quadratic deformation of the template: two subjects can differ more in length and curvature than
an elongated structure differs from itself when it is rotated about its long axis. Both stages run
on the device, for all surfaces at once.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from geomjax.batching import get_item, map_items
from geomjax.events import mute_events
from geomjax.registration.icp import (
    IcpLoss,
    IcpSurface,
    build_starts,
    list_cube_rotations,
    run_icp,
)
from geomjax.registration.lddmm.momenta import downcast_leaves, stack_leaves
from geomjax.registration.pose_scoring import (
    DAMPING_PER_POINT,
    PoseScore,
    ScreeningInput,
    score_pose,
    screen_rotations,
)
from geomjax.registration.samples import PrincipalFrame, SampleArrays, SurfaceSamples
from geomjax.registration.transforms import SimilarityTransform, build_rotation

_TEMPLATE_POINT_COUNT, _TARGET_POINT_COUNT = 512, 128  # samples in the rigid stage
_MAX_CANDIDATE_COUNT = 6  # rigid results that are scored
_MAX_CANDIDATE_ERROR_RATIO = 2  # to the best rigid result
_AXIAL_ROTATION_COUNT = 12  # initial rotations about one principal axis
_ELONGATION_RATIO = 0.3  # second over first principal deviation; under it, a shape is elongated
_MIN_DISTINCT_ANGLE = np.radians(20)  # closer rotations are one candidate
_MIN_DISTINCT_OVERLAP = 0.05  # unless their overlaps differ by this area fraction
# Multiplies the error of rotations within 60° of the input pose, to break near-ties.
INPUT_POSE_DISCOUNT = 0.85
_MAX_STRETCH = 2  # bound on the affine part's singular values and their inverses
_REFINEMENT_ITERATIONS = 10


class PoseCandidate(NamedTuple):
    """An affine map from a template's normalised coordinates onto a surface.

    Attributes:
        transform: The similarity transform, which is applied last.
        stretch: The (3, 3) linear part, which multiplies row vectors from the right.
        error: The residual distance after a quadratic deformation, in the template's radii.
        overlaps: The fractions of the template and of the surface within the other's cuts.
    """

    transform: SimilarityTransform
    stretch: np.ndarray
    error: float
    overlaps: np.ndarray

    @property
    def rotation(self) -> np.ndarray:
        return self.transform.rotation

    @property
    def is_near_input_pose(self) -> bool:
        """Whether the rotation is under 60°."""
        return bool(np.trace(self.rotation) > 2)

    @property
    def cost(self) -> float:
        """The error, discounted near the input pose."""
        return self.error * (INPUT_POSE_DISCOUNT if self.is_near_input_pose else 1)

    def to_template(self, points: np.ndarray) -> np.ndarray:
        return self.transform.apply_inverse(points) @ np.linalg.inv(self.stretch)

    def from_template(self, points: np.ndarray) -> np.ndarray:
        return self.transform.apply(points @ self.stretch)


class Window(NamedTuple):
    """The samples of a part of a surface, and their frame, in its normalised coordinates."""

    points: np.ndarray
    normals: np.ndarray
    frame: PrincipalFrame

    @classmethod
    def from_samples(
        cls, samples: SurfaceSamples, mask: np.ndarray | slice = slice(None)
    ) -> Window:
        points = samples.points[mask]
        return cls(points, samples.normals[mask], PrincipalFrame.from_points(points))

    def subsample(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` points in the window's own normalised coordinates, and their normals."""
        indices = np.arange(count) * len(self.points) // count
        return self.frame.normalise(self.points[indices]), self.normals[indices]


type WindowPair = tuple[Window, Window]  # of the template, and of the target


def find_poses(
    template: SurfaceSamples,
    targets: Sequence[SurfaceSamples],
    guides: Sequence[SimilarityTransform | None] | None = None,
    list_window_pairs: Callable[[SurfaceSamples], list[WindowPair]] | None = None,
) -> list[list[PoseCandidate]]:
    """Return for each target the distinct poses of `template` on it, in ascending cost.

    Args:
        template: The template's samples.
        targets: The samples of each surface.
        guides: For each surface, None or an approximate transform from its coordinates to the
            template's normalised ones, which replaces the search.
        list_window_pairs: If given, the surfaces are partial, and this function proposes parts of
            the template and of a target that may correspond.
    """
    is_partial, whole = list_window_pairs is not None, Window.from_samples(template)
    list_pairs = list_window_pairs or (lambda target: [(whole, Window.from_samples(target))])
    guides = guides or [None] * len(targets)
    pairs = [[] if guide else list_pairs(x) for x, guide in zip(targets, guides, strict=True)]
    screenings = map_groups(screen_rotations, None, [[*map(_prepare_pair, x)] for x in pairs])
    items = []
    for target, guide, pair, screening in zip(targets, guides, pairs, screenings, strict=True):
        starts = (
            [guide.compose(target.frame.denormalisation)]
            if guide
            else _select_starts(pair, screening)
        )
        arrays = target.get_arrays(is_partial)
        items.append([(arrays, start) for start in starts])
    scores = map_groups(score_pose, template.get_arrays(is_partial), items)
    return [_list_distinct_poses(*pair) for pair in zip(targets, scores, strict=True)]


def refine_alignment(
    template: SurfaceSamples, target: SurfaceSamples, pose: PoseCandidate, with_scale: bool
) -> SimilarityTransform:
    """Return the transform of `target` onto `template`, in their surfaces' coordinates.

    If `with_scale`, its scale is the ratio of their radii.
    """
    start = pose.transform.invert().compose(target.frame.denormalisation)
    scale = 1.0 if with_scale else target.frame.radius / template.frame.radius
    item = target.points, start._replace(scale=scale)
    [[transform]] = map_groups(_refine_rigidly, template.get_arrays(False), [[item]])
    transform = transform._replace(scale=scale).compose(target.frame.denormalisation.invert())
    return template.frame.denormalisation.compose(transform)


def map_groups(
    function: Callable[[Any, Any], Any], shared: Any, groups: Sequence[Sequence[Any]]
) -> list[list[Any]]:
    """Run `function(shared, item)` in float32 on all items of all `groups`, as one batch."""
    if not (items := [item for group in groups for item in group]):
        return [[] for _ in groups]
    batch = stack_leaves(downcast_leaves(items))
    with mute_events():  # items are not subjects
        results = map_items(function, shared, batch, is_expensive=True)
    results = jax.tree.map(lambda x: np.asarray(x, float), results)
    rows = (get_item(results, i) for i in range(len(items)))
    return [[*islice(rows, len(group))] for group in groups]


@jax.default_matmul_precision("highest")
def _refine_rigidly(template: SampleArrays, item: tuple[Array, SimilarityTransform]) -> Any:
    points, start = item
    surface, loss = IcpSurface(*template[:2]), IcpLoss(damping=DAMPING_PER_POINT * len(points))
    result = run_icp(points, surface, get_item(start, None), loss, _REFINEMENT_ITERATIONS)
    return get_item(result.transform, 0)


@cache
def _list_start_rotations() -> np.ndarray:
    """Return the cube's rotations, and those about the shortest and the longest principal axis."""
    axial = [_list_axial_rotations(axis, _AXIAL_ROTATION_COUNT) for axis in (0, 2)]
    rotations = np.vstack([list_cube_rotations(), *axial])
    keys = rotations.round(6) + 0  # adding 0 turns -0.0 into 0.0
    return rotations[np.unique(keys, axis=0, return_index=True)[1]]


def _list_axial_rotations(axis: int, count: int) -> np.ndarray:
    """Return `count` evenly spaced rotations about axis 0 or 2, for both of its directions."""
    rotations = build_rotation(np.outer(np.arange(count) * 2 * np.pi / count, np.eye(3)[axis]))
    return np.vstack([rotations, rotations * [-1, 1, -1]])


def _prepare_pair(pair: WindowPair) -> ScreeningInput:
    template, target = pair
    starts = build_starts(target.frame.axes, template.frame.axes, _list_start_rotations())
    samples = *template.subsample(_TEMPLATE_POINT_COUNT), *target.subsample(_TARGET_POINT_COUNT)
    return ScreeningInput(*samples, starts.rotation)


def _select_starts(
    pairs: list[WindowPair], screenings: list[tuple[SimilarityTransform, np.ndarray]]
) -> list[SimilarityTransform]:
    """Return the best distinct results of the screening, as transforms of the whole target."""

    def convert_transform(pair: WindowPair, transform: SimilarityTransform) -> SimilarityTransform:
        to_template, to_target = (window.frame.denormalisation for window in pair)
        return to_template.compose(transform).compose(to_target.invert())

    errors = np.nan_to_num([errors for _, errors in screenings], nan=np.inf)
    order = np.dstack(np.unravel_index(errors.argsort(axis=None), errors.shape))[0].tolist()
    input_pose = [int(errors[:, 0].argmin()), 0]
    starts: list[tuple[int, SimilarityTransform]] = []
    for k, i in input_pose, *order:
        is_poor = errors[k, i] > _MAX_CANDIDATE_ERROR_RATIO * errors.min()
        if is_poor or len(starts) == _MAX_CANDIDATE_COUNT + len(pairs) - 1:
            continue
        transform = get_item(screenings[k][0], i)
        if not any(j == k and _are_close(transform.rotation, x.rotation) for j, x in starts):
            starts.append((k, transform))
    template, target = pairs[k := order[0][0]]
    if template.frame.deviations[1] < _ELONGATION_RATIO * template.frame.deviations[2]:
        # Rigid ICP would align the curvature of the long axis, whose direction varies by subject.
        axial = _list_axial_rotations(2, _AXIAL_ROTATION_COUNT // 2)
        unscreened = build_starts(target.frame.axes, template.frame.axes, axial).rotation[1:]
        starts += [(k, SimilarityTransform(rotation, np.zeros(3))) for rotation in unscreened]
    return [convert_transform(pairs[k], transform) for k, transform in starts]


def _list_distinct_poses(target: SurfaceSamples, scores: list[PoseScore]) -> list[PoseCandidate]:
    poses = []
    for transform, linear_map, error, overlaps in scores:
        if not np.isfinite(error + linear_map.sum()):  # the surfaces do not overlap
            transform, linear_map = SimilarityTransform(np.eye(3), np.zeros(3)), np.eye(3)
            error, overlaps = np.inf, np.zeros(2)
        left, singular_values, right = np.linalg.svd(linear_map)
        stretch = left * np.clip(singular_values, 1 / _MAX_STRETCH, _MAX_STRETCH) @ right
        transform = target.frame.denormalisation.compose(transform.invert())
        poses.append(PoseCandidate(transform, stretch, float(error), overlaps))
    poses.sort(key=lambda pose: pose.cost)

    def is_duplicate(pose: PoseCandidate, other: PoseCandidate) -> bool:
        has_same_overlap = np.abs(pose.overlaps - other.overlaps).max() < _MIN_DISTINCT_OVERLAP
        return has_same_overlap and _are_close(pose.rotation, other.rotation)

    return [
        pose
        for i, pose in enumerate(poses)
        if not any(is_duplicate(pose, better) for better in poses[:i])
    ]


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare two rotations by tr(AᵀB) = 1 + 2 cos θ."""
    return np.sum(first * second) > 1 + 2 * np.cos(_MIN_DISTINCT_ANGLE)
