"""Uniform samples of a surface, in the normalised coordinates of the pose search."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.surface import Surface, compute_kd_order
from geomjax.registration.transforms import SimilarityTransform

SAMPLE_COUNT = 4096  # per surface
_LEAF_COUNT = 512  # of the k-d order; a strided subset of up to this size is uniform
_BOUNDARY_WIDTH = 1.5  # in sample spacings: samples this near to a boundary have a conormal


class PrincipalFrame(NamedTuple):
    """The position, size and orientation of a point set.

    Attributes:
        centre: The centroid.
        radius: The root mean square distance from it.
        axes: The principal axes in ascending order of variance, as the columns of a rotation.
        deviations: The standard deviations along those axes, in radii.
    """

    centre: np.ndarray
    radius: float
    axes: np.ndarray
    deviations: np.ndarray

    @classmethod
    def from_points(cls, points: np.ndarray) -> PrincipalFrame:
        variances, axes = np.linalg.eigh(np.cov(points.T))
        radius = float(np.sqrt(variances.sum()))
        deviations = np.sqrt(np.maximum(variances, 0)) / radius
        return cls(points.mean(axis=0), radius, axes * np.linalg.det(axes), deviations)

    @property
    def denormalisation(self) -> SimilarityTransform:
        """The transform from centred coordinates of unit radius to those of the points."""
        return SimilarityTransform(np.eye(3), self.centre, self.radius)

    def normalise(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre) / self.radius


class SampleArrays(NamedTuple):
    """(M, 3) points, unit normals and conormals, which are zero away from a cut."""

    points: Any
    normals: Any
    conormals: Any


class SurfaceSamples:
    """Uniform samples of a surface, centred and at unit radius, in k-d order.

    Attributes:
        surface: The surface, in its own coordinates.
        frame: The samples' frame in those coordinates.
    """

    def __init__(self, surface: Surface):
        points, normals = surface.sample_points(SAMPLE_COUNT)
        self.surface, self.frame = surface, PrincipalFrame.from_points(points)
        points = self.frame.normalise(points)
        order = compute_kd_order(points @ self.frame.axes, _LEAF_COUNT)
        self.points, self.normals = points[order], normals[order]

    def get_arrays(self, is_partial: bool) -> SampleArrays:
        """Return the samples in float32. Unless `is_partial`, a boundary is not a cut."""
        conormals = self._conormals if is_partial else np.zeros_like(self.points)
        return SampleArrays(*np.array([self.points, self.normals, conormals], np.float32))

    @cached_property
    def _conormals(self) -> np.ndarray:
        if not len(self.surface.boundary_edges):
            return np.zeros_like(self.points)
        points = self.frame.denormalisation.apply(self.points)
        closest, conormals = ClosestPointQuery(self.surface).find_boundary_points(points)
        max_distance = _BOUNDARY_WIDTH * np.sqrt(self.surface.area / SAMPLE_COUNT)
        return conormals * (np.linalg.norm(closest - points, axis=1) < max_distance)[:, None]
