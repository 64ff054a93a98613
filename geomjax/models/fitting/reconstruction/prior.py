"""The distribution of unseen shapes: a model's modes, smooth residuals and relative poses.

Coordinates are centred, and in units of the mean shape's `measure_surface_radius`.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from geomjax._core.blas import limit_blas_threads
from geomjax._core.compilation import CachedProgram
from geomjax._core.dtypes import cast
from geomjax.errors import InputError
from geomjax.mesh.geometry import compute_radius
from geomjax.mesh.processing.surface import (
    Surface,
    build_kd_tree,
    normalise,
    project_to_tangent,
    sample_farthest_points,
)
from geomjax.mesh.topology import extract_surface
from geomjax.models.fitting.optimisation import centre_model, decode_probe_shapes, validate_model
from geomjax.models.fitting.plausibility import estimate_residual_deviation
from geomjax.models.fitting.pose_search import (
    MAX_DEVIATION,
    SEARCH_MODE_COUNT,
    SEARCH_SAMPLE_COUNT,
    SearchSurface,
)
from geomjax.models.fitting.surface_samples import BarycentricSamples
from geomjax.models.shape_model import ShapeModel
from geomjax.registration.icp import IcpSurface

ANY_STRUCTURE = -1  # the label of a point that may lie on any structure

_SAMPLE_COUNT = 8192  # of the surface, to which the fit matches points
_BASIS_SIZE = 160  # smooth functions, each of which displaces along three axes
_KERNEL_NODE_COUNT = 640  # vertices at which the residuals' kernel is decomposed
# The widths of that kernel's Gaussian terms, and their fractions of the variance. The last width
# is in root mean square radii, so that an elongated structure can bend.
_KERNEL_WIDTHS, _KERNEL_WEIGHTS = (0.2, 0.4, 0.8, 1.5), (0.15, 0.4, 0.3, 0.15)
_MIN_DEVIATION = 0.004  # of a residual's coordinate
# The likelihood needs a wide distribution, because its errors are correlated between points. They
# are detail that the basis cannot express, and matching errors of second order in the variation.
# Its min deviation is this multiple of the modes' variance, within these residual deviations.
_SECOND_ORDER_FACTOR, _NOISE_BOUNDS = 3.0, (0.9, 4.0)
# Of each structure's own pose: its rotation vector in radians, and its translation.
POSE_DEVIATIONS = np.repeat([0.08, 0.04], 3)
_BOUNDARY_WIDTH = 1.5  # in sample spacings; nearer samples stand for the boundary
_CONORMAL_RADIUS = 0.2  # of the neighbourhood that gives the boundary's outward direction


class LinearPrior(NamedTuple):
    """Displacements of the mean shape, each with a standard normal coefficient.

    Attributes:
        modes: (V, 3, K) displacements along the model's modes.
        basis: (V, B) smooth functions, which describe what the modes cannot.
        deviation: The standard deviation of that residual, per coordinate.
        min_noise: The minimum standard deviation of the likelihood.
        labels: The (V,) index of each vertex's structure.
        centroids: The (S, 3) centroids of the structures.
        samples: Points on the surface.
        conormals: Their `IcpSurface.conormals`.
    """

    modes: Any
    basis: Any
    deviation: Any
    min_noise: Any
    labels: Any
    centroids: Any
    samples: BarycentricSamples
    conormals: Any


class SearchTarget(NamedTuple):
    """The whole surface or one structure, for the pose search.

    Attributes:
        surface: Its samples.
        modes: The (V, 3, K) displacements of the vertices along the modes of `surface`.
        nearest_samples: The (V,) sample that is nearest to each vertex.
        is_open: Whether the surface has a boundary.
    """

    surface: SearchSurface
    modes: np.ndarray
    nearest_samples: np.ndarray
    is_open: bool


class ShapePrior:
    """Everything that is computed once for a model.

    Attributes:
        model: The model, centred at the origin.
        origin: The centroid of the original model's mean shape.
        unit: The length of 1 in the model's unit.
        mean: The surface of the mean shape.
        modes: The (V, 3, K) displacements per standard deviation.
        labels: The (V,) index of each vertex's structure.
        centroids: The (S, 3) centroids of the structures.
        deviation: `LinearPrior.deviation`.
        linear: The arrays for the device.
    """

    def __init__(self, model: ShapeModel):
        space = validate_model(model)
        if not len(space.faces):
            raise InputError("A model of landmarks has no surface. Use `fit_landmarks`.")
        self.model, self.dtype = centre_model(model), model.mean_shape.dtype
        self.origin = np.asarray(model.mean_shape, float).mean(axis=0)
        probes = np.asarray(decode_probe_shapes(self.model, len(model.variances)), float)
        if not np.isfinite(probes).all():
            raise InputError("The model's modes cannot be decoded. Fit it with fewer modes.")
        faces = extract_surface(probes[0], np.asarray(space.faces))
        self.unit = float(np.sqrt(Surface(probes[0], faces).area / (4 * np.pi)))
        probes = probes / self.unit
        self.mean, self.modes = Surface(probes[0], faces), np.moveaxis(probes[1:] - probes[0], 0, 2)
        counts = [count for _, count in space.structures] or [len(probes[0])]
        self.labels = np.repeat(np.arange(len(counts)), counts)

        deviation = _estimate_deviation(cast(probes, self.dtype))
        self.deviation = float(np.clip(deviation, _MIN_DEVIATION, MAX_DEVIATION))
        with limit_blas_threads():
            self._basis = self.deviation * _build_smooth_basis(self.mean, self.labels)
        self.centroids = np.array(
            [x.mean(axis=0) for x in np.split(probes[0], np.cumsum(counts)[:-1])]
        )
        samples, _, conormals = self._sample_surface(self.mean, _SAMPLE_COUNT)
        second_order = _SECOND_ORDER_FACTOR * np.sum(self.modes**2) / len(self.labels)
        self.linear = self.put(
            LinearPrior(
                self.modes,
                self._basis,
                np.array(self.deviation),
                np.clip(second_order, *np.multiply(_NOISE_BOUNDS, self.deviation)),
                self.labels,
                self.centroids,
                samples,
                conormals,
            )
        )
        self._targets: dict[int, SearchTarget] = {}

    def put[Tree](self, tree: Tree) -> Tree:
        """Put host arrays on the device, in the model's precision."""
        return jax.device_put(self.convert(tree))

    def convert[Tree](self, tree: Tree) -> Tree:
        """Convert the leaves to NumPy arrays of the model's precision."""
        dtypes: dict[str, Any] = {"f": self.dtype, "i": np.int32, "b": bool}
        return jax.tree.map(lambda x: np.asarray(x, dtypes[np.asarray(x).dtype.kind]), tree)

    def get_search_target(self, label: int) -> SearchTarget:
        """Return the structure `label`, or all for `ANY_STRUCTURE`. It is built on first use."""
        if label not in self._targets:
            self._targets[label] = self._build_search_target(label)
        return self._targets[label]

    def select_faces(self, label: int) -> np.ndarray:
        faces = self.mean.faces
        return faces if label == ANY_STRUCTURE else faces[self.labels[faces[:, 0]] == label]

    def _build_search_target(self, label: int) -> SearchTarget:
        surface = Surface(self.mean.vertices, self.select_faces(label))
        samples, points, conormals = self._sample_surface(surface, SEARCH_SAMPLE_COUNT)
        fields = [self.modes, *(self._basis[:, None] * axis[:, None] for axis in np.eye(3))]
        if label == ANY_STRUCTURE and len(self.centroids) > 1:
            fields += map(self._list_rigid_fields, range(len(self.centroids)))
        # The leading modes of the sum of all covariances.
        displacements = np.concatenate(fields, axis=2, dtype=np.float32)
        rows = displacements[samples.corners[::2, 0]].reshape(-1, displacements.shape[2])
        with limit_blas_threads():
            axes = np.linalg.eigh(rows.T @ rows)[1][:, : -SEARCH_MODE_COUNT - 1 : -1]
        modes = np.tensordot(displacements, axes, 1)
        normals = Surface(surface.vertices, samples.corners).normals
        icp = IcpSurface(points, normals, samples.interpolate(modes), None, conormals)
        radius = np.sqrt(surface.area / (4 * np.pi))
        search = _build_search_surface(*self.convert((icp, radius, self.deviation)))
        nearest_samples = build_kd_tree(points).query(surface.vertices)[1]
        return SearchTarget(search, modes, nearest_samples, bool(conormals.any()))

    def _list_rigid_fields(self, label: int) -> np.ndarray:
        """Return the (V, 3, 6) displacements per standard deviation of a structure's own pose."""
        offsets = self.mean.vertices - self.centroids[label]
        rotations = np.cross(np.eye(3), offsets[:, None]).mT
        fields = np.concatenate([rotations, np.broadcast_to(np.eye(3), rotations.shape)], axis=2)
        return fields * POSE_DEVIATIONS * (self.labels == label)[:, None, None]

    def _sample_surface(
        self, surface: Surface, count: int
    ) -> tuple[BarycentricSamples, np.ndarray, np.ndarray]:
        """Return `count` samples on the host, their positions and their conormals."""
        samples = BarycentricSamples.from_mesh(surface.vertices, surface.faces, count)
        points = samples.interpolate(surface.vertices)
        conormals, edges = np.zeros_like(points), surface.boundary_edges
        if not len(edges):
            return samples, points, conormals
        # A cut's edges are jagged, so the direction leads away from the nearby samples instead.
        fractions = np.linspace(0, 1, 4, endpoint=False)[:, None, None]
        start, end = surface.vertices[edges.T]
        boundary = (start + fractions * (end - start)).reshape(-1, 3)
        width = _BOUNDARY_WIDTH * np.sqrt(surface.area / count)
        distances, nearest = build_kd_tree(boundary).query(points, distance_upper_bound=width)
        indices = np.flatnonzero(np.isfinite(distances))
        origins = boundary[nearest[indices]]
        neighbours = build_kd_tree(points).query_ball_point(origins, _CONORMAL_RADIUS + width)
        outward = origins - np.reshape([points[x].mean(axis=0) for x in neighbours], (-1, 3))
        normals = Surface(surface.vertices, samples.corners[indices]).normals
        conormals[indices] = normalise(project_to_tangent(outward, normals))
        return samples, points, conormals


_estimate_deviation = CachedProgram(estimate_residual_deviation)


@CachedProgram
def _build_search_surface(samples: IcpSurface, radius: Array, deviation: Array) -> SearchSurface:
    return SearchSurface.from_samples(samples, radius, deviation)


def _build_smooth_basis(mean: Surface, labels: np.ndarray) -> np.ndarray:
    """Return the (V, B) leading eigenfunctions of a kernel of unit variance, by Nyström's method.

    Different structures are uncorrelated.
    """
    from scipy.spatial.distance import cdist  # slow to import

    used = np.unique(mean.faces)
    nodes = used[sample_farthest_points(mean.vertices[used], min(_KERNEL_NODE_COUNT, len(used)))]
    squares = cdist(mean.vertices, mean.vertices[nodes], "sqeuclidean").astype(np.float32)
    widths = *_KERNEL_WIDTHS[:-1], _KERNEL_WIDTHS[-1] * float(compute_radius(mean.vertices[used]))
    terms = zip(widths, _KERNEL_WEIGHTS, strict=True)
    kernel = sum(weight * np.exp(-np.minimum(squares / width**2, 30)) for width, weight in terms)
    kernel = kernel * (labels[:, None] == labels[nodes])
    values, vectors = np.linalg.eigh(kernel[nodes].astype(float))
    size = min(_BASIS_SIZE, len(nodes) // 2)
    return kernel @ (vectors[:, -size:] / np.sqrt(np.maximum(values[-size:], 1e-6 * values[-1])))
