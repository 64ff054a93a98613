"""The map from a grid around a template to an image, which is linear in a shape's vertices."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from geomjax._core.dtypes import matmul
from geomjax._core.fusion import materialise
from geomjax._core.module import Module
from geomjax.images import Image
from geomjax.images.pyramid import ImagePyramid
from geomjax.mesh.processing.surface import sample_farthest_points
from geomjax.registration.thin_plate_spline import compute_spline_weights
from geomjax.registration.transforms import SimilarityTransform, fit_similarity

_MAX_CONTROL_COUNT = 64
_NODE_STRIDE = 3  # voxels between evaluations of the spline, which is linear in between


class Warp(Module):
    """A thin-plate spline through evenly distributed vertices of a template.

    Attributes:
        control_indices: (C,) indices of these vertices.
        template: The (V, d) vertices in the model frame.
        weights: (*nodes, C) weights of the control points' displacements.
        interpolators: For each axis, the matrix from the nodes to the voxels.
        affine: The map from the grid's indices to the model frame.
    """

    control_indices: Int[Array, " C"]
    template: Float[Array, "V d"]
    weights: Array
    interpolators: tuple[Array, ...]
    affine: Array

    @classmethod
    def from_grid(cls, grid: Image, template: np.ndarray) -> Self:
        """Build the warp of `grid`, which is in the frame of the (V, d) `template`."""
        controls = select_control_points(template)
        nodes, interpolators = [], []
        for size in grid.grid_shape:
            nodes.append(np.linspace(0, size - 1, 2 + size // _NODE_STRIDE))
            rows = [np.interp(np.arange(size), nodes[-1], row) for row in np.eye(len(nodes[-1]))]
            interpolators.append(jnp.float32(np.transpose(rows)))
        points = grid.to_world(np.stack(np.meshgrid(*nodes, indexing="ij"), axis=-1))
        weights = compute_spline_weights(template[controls], points.reshape(-1, grid.dimension))
        return cls(
            jnp.int32(controls),
            jnp.float32(template),
            jnp.float32(weights.reshape(*points.shape[:-1], -1)),
            tuple(interpolators),
            jnp.float32(grid.affine),
        )

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return tuple(len(matrix) for matrix in self.interpolators)

    @property
    def spacing(self) -> Array:
        """The edge length of a voxel, in model units."""
        return jnp.abs(self.affine[:-1, 0]).max()

    def split_pose(self, vertices: Array) -> tuple[SimilarityTransform, Float[Array, "V d"]]:
        """Return the pose of (V, d) `vertices`, and their coordinates in the model frame."""
        weights = jnp.ones_like(self.template[:, 0])
        pose = fit_similarity(self.template, vertices, weights, with_scale=True)
        return pose, pose.apply_inverse(vertices)

    def interpolate(self, displacements: Float[Array, "V d"]) -> Float[Array, "*grid d"]:
        """Extend the displacements of the vertices to the grid."""
        field = jnp.moveaxis(matmul(self.weights, displacements[self.control_indices]), -1, 0)
        for matrix in self.interpolators:  # each product moves one axis to the end
            field = jnp.tensordot(field, matrix, (1, 1), precision="highest")
        return jnp.moveaxis(field, 0, -1)

    def sample_texture(
        self, pyramid: ImagePyramid, pose: SimilarityTransform, aligned: Float[Array, "V d"]
    ) -> Float[Array, "*grid C"]:
        """Return the shape-normalised image of the shape `pose.apply(aligned)`."""
        grid = Image(jnp.zeros(self.grid_shape), self.affine)
        points = grid.compute_grid_points() + self.interpolate(aligned - self.template)
        offsets = (points[..., axis, None] * x for axis, x in enumerate(pose.rotation.T))
        points = materialise(pose.translation + pose.scale * sum(offsets))
        return materialise(pyramid.sample(points, self.spacing * pose.scale))


def select_control_points(template: np.ndarray) -> np.ndarray:
    """Return the indices of the vertices that define a warp."""
    return sample_farthest_points(template, min(len(template), _MAX_CONTROL_COUNT))


def compute_smooth_modes(template: np.ndarray, width: float, count: int) -> np.ndarray:
    """Return (K, V, d) leading modes of a Gaussian process of unit variance and length `width`."""
    from scipy.spatial.distance import cdist  # slow to import

    controls = select_control_points(template)
    kernel = np.exp(-cdist(template, template[controls], "sqeuclidean") / (2 * width**2))
    values, vectors = np.linalg.eigh(kernel[controls])
    leading = np.flatnonzero(values > 1e-8 * values[-1])[::-1][:count]
    fields = kernel @ vectors[:, leading] / np.sqrt(values[leading])  # Nyström's extension
    return np.kron(fields, np.eye(template.shape[1])).T.reshape(-1, *template.shape)


def compute_affine_modes(template: np.ndarray) -> np.ndarray:
    """Return the (d² + d, V, d) displacements that generate the affine maps."""
    fields = np.column_stack([template, np.ones(len(template))])
    return np.kron(fields, np.eye(template.shape[1])).T.reshape(-1, *template.shape)
