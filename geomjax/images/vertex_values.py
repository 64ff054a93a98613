"""Intensities at the vertices of a mesh."""

import numpy as np

from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.images.image import Image
from geomjax.images.interpolation import is_in_grid
from geomjax.mesh import Mesh


@host_only()
def sample_intensities(image: Image, mesh: Mesh, name: str = "intensity") -> Mesh:
    """Add an image's intensities to a mesh as per-vertex values, for a model's features.

    Args:
        image: A concrete image. Its values are not normalised.
        mesh: A mesh or landmarks, with (V, d) vertices in the image's world coordinates.
        name: The name of the values.

    Returns:
        A copy of `mesh` with (V,) values, or (V, C) for C channels. They are interpolated
        multilinearly, and are NaN outside the image.

    Raises:
        InputError: If the dimensions differ, or an argument is traced.

    Examples:
        >>> image = gj.images.Image(np.array([[0.0, 2.0], [4.0, 6.0]]))
        >>> mesh = gj.images.sample_intensities(image, gj.Mesh([[0.5, 0.0], [9.0, 9.0]]))
        >>> mesh.values["intensity"].tolist()
        [1.0, nan]
    """
    if (dimension := mesh.vertices.shape[1]) != image.dimension:
        raise InputError(f"image must be {dimension}D like the mesh, got {image.dimension}D.")
    values = mesh.values | {name: sample_on_host(image, np.asarray(mesh.vertices))}
    return Mesh(mesh.vertices, mesh.faces, values, mesh.structures, mesh.landmark_labels)


def sample_on_host(image: Image, points: np.ndarray, order: int = 1) -> np.ndarray:
    """Like `Image.sample`, with NaN outside. It compiles nothing for each size of image."""
    from scipy.ndimage import map_coordinates

    indices = np.moveaxis(np.asarray(image.to_indices(points)), -1, 0)
    channels = np.moveaxis(np.asarray(image.voxels).reshape(*image.grid_shape, -1), -1, 0)
    values = np.stack([map_coordinates(x, indices, "f4", order, "nearest") for x in channels], -1)
    values[~is_in_grid(image.grid_shape, [*indices])] = np.nan
    return values if image.voxels.ndim > image.dimension else values[..., 0]
