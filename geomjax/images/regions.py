"""The region of a label image or of a closed mesh, in one form for both."""

from functools import cached_property
from typing import Self

import numpy as np

from geomjax.errors import InputError
from geomjax.images.distance_transform import compute_level_distance, get_scalar_voxels
from geomjax.images.grids import build_covering_grid, resample_image
from geomjax.images.image import Image
from geomjax.images.rasterisation import rasterise_boundary
from geomjax.mesh import Mesh
from geomjax.mesh.processing.surface import Surface
from geomjax.mesh.topology import extract_surface, orient_faces

_MESH_VOXEL_COUNT = {2: 2**16, 3: 2**19}  # of the grid on which a mesh is rasterised
_MAX_SAMPLE_COUNT = 2**16  # voxels from which the moments are computed


class Region:
    """A set of voxels, cropped, with one layer of background around it.

    Attributes:
        mask: The boolean image.
        is_rasterised: Whether the grid was chosen here, for a mesh.
    """

    def __init__(self, mask: Image, is_rasterised: bool = False):
        from scipy.ndimage import find_objects  # slow to import

        voxels = np.asarray(mask.voxels, bool)
        if not voxels.any():
            raise InputError("its region is empty")
        [box] = find_objects(voxels.view(np.uint8))
        affine = np.array(mask.affine, float)
        affine[:-1, -1] = mask.to_world(np.array([axis.start - 1 for axis in box]))
        self.mask, self.is_rasterised = Image(np.pad(voxels[box], 1), affine), is_rasterised

    @classmethod
    def from_shape(cls, shape: Image | Mesh) -> Self:
        """Take the labelled voxels of an image, or the interior of a surface or an outline."""
        if isinstance(shape, Image):
            return cls(shape.with_voxels(get_labels(shape) > 0))
        if not isinstance(shape, Mesh):
            raise InputError(f"it must be a label Image or a Mesh, got {type(shape).__name__}")
        cells, vertices = list_closed_cells(shape), np.asarray(shape.vertices, float)
        grid = build_covering_grid(vertices, 0, 0, _MESH_VOXEL_COUNT[vertices.shape[1]])
        return cls(grid.with_voxels(rasterise_boundary(vertices, cells, grid)), True)

    @cached_property
    def points(self) -> np.ndarray:
        """Evenly distributed (P, d) centres of its voxels."""
        indices = np.argwhere(self.mask.voxels)
        if len(indices) > _MAX_SAMPLE_COUNT:  # a regular stride could resonate with the grid
            indices = np.random.default_rng(0).permutation(indices)[:_MAX_SAMPLE_COUNT]
        return self.mask.to_world(indices)

    @cached_property
    def radius(self) -> float:
        """The root mean square distance of the region's points from their centroid."""
        return float(np.sqrt(self.points.var(axis=0).sum() + np.sum(self.mask.spacing**2) / 12))

    def sample_occupancy(self, points: np.ndarray, spacing: float) -> np.ndarray:
        """Return the fraction that is inside, around (..., d) `points` that are `spacing` apart."""
        level = self.mask
        while 2 * level.spacing.min() <= 1.2 * spacing:
            affine = np.array(level.affine)
            affine[:-1, -1] = level.to_world(np.full(level.dimension, -2))
            level = Image(np.pad(level.voxels, 2), affine).downsample()
        return resample_image(level, points, 0.0)

    def compute_distance_map(self, grid: Image, points: np.ndarray, spacing: float) -> Image:
        """Return the signed distances on `grid`, whose voxels lie at `points`, `spacing` apart."""
        field = 0.5 - self.sample_occupancy(points, spacing)
        if not (field < 0).any():
            raise InputError(f"its region is thinner than the grid's spacing of {spacing:.3g}")
        return compute_level_distance(grid.with_voxels(field))


def get_labels(image: Image) -> np.ndarray:
    """Return the (*grid) voxels of a label image, which must be non-negative integers."""
    voxels = get_scalar_voxels(image, "a label image")
    if voxels.min() < 0 or (voxels.dtype.kind == "f" and (voxels % 1).any()):
        raise InputError("a label image must hold non-negative integers, with 0 as background")
    return voxels


def list_closed_cells(mesh: Mesh) -> np.ndarray:
    """Return the (F, d) oriented triangles of a closed mesh, or the segments of its polygons."""
    vertices, faces = np.asarray(mesh.vertices, float), np.asarray(mesh.faces)
    if not (np.isfinite(vertices).all() and np.ptp(vertices, axis=0).all()):
        raise InputError("it has a coordinate that is not finite, or is flat")
    if vertices.shape[1] == 2:
        counts = [count for _, count in mesh.structures] or [len(vertices)]
        polygons = np.split(np.arange(len(vertices)), np.cumsum(counts)[:-1])
        return np.vstack([np.column_stack([x, np.roll(x, -1)]) for x in polygons])
    if not len(faces) or len(Surface(vertices, extract_surface(vertices, faces)).boundary_edges):
        raise InputError("it must be a closed surface, but it is open or has no faces")
    return orient_faces(faces) if faces.shape[1] == 3 else extract_surface(vertices, faces)
