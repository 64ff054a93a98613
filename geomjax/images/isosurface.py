"""The zero level of a field, as a mesh."""

import numpy as np

from geomjax._core.validation import host_only
from geomjax._core.vtk import create_vtk_object
from geomjax.errors import InputError
from geomjax.images.distance_transform import get_scalar_voxels
from geomjax.images.image import Image
from geomjax.mesh import Mesh

_MIN_MAGNITUDE = 1e-4  # of the largest; a voxel exactly on the level would give empty cells


@host_only()
def extract_zero_level(field: Image) -> Mesh:
    """Extract the boundary of the region in which a field is negative.

    The boundary is closed along the sides of the image, and may have several components.

    Args:
        field: An image with one channel, such as a signed distance map.

    Returns:
        In 3D, triangles with outward normals. In 2D, the points of closed polygons, in order: outer
        ones have a positive area, and holes a negative one. Several polygons are `structures`.

    Raises:
        InputError: If `field` has several channels, is not finite, or is nowhere negative.

    Examples:
        >>> radii = np.linalg.norm(np.indices((21, 21)) - 10, axis=0)
        >>> ring = gj.images.extract_zero_level(gj.images.Image(np.abs(radii - 6) - 2.5))
        >>> len(ring.structures)
        2
    """
    values = get_scalar_voxels(field, "field").astype(np.float32)
    if not (is_inside := values < 0).any():
        raise InputError(f"field must be negative somewhere, but its minimum is {values.min():g}.")
    magnitudes = np.maximum(np.abs(values) / np.abs(values).max(), _MIN_MAGNITUDE)
    padded = np.pad(magnitudes, 1, "edge")
    padded[np.pad(is_inside, 1)] *= -1
    is_mirrored = np.linalg.det(field.affine) < 0
    if field.dimension == 3:
        indices, faces = _contour_volume(padded)
        return Mesh(field.to_world(indices - 1), faces[:, ::-1] if is_mirrored else faces)

    from contourpy import contour_generator

    # With x as the row index, each line has the higher values on its left.
    lines = contour_generator(z=-padded.T, line_type="Separate").lines(0)
    polygons = [np.asarray(line)[:-1][:: -1 if is_mirrored else 1] - 1 for line in lines]
    structures = tuple((f"contour_{i + 1}", len(x)) for i, x in enumerate(polygons))
    return Mesh(field.to_world(np.vstack(polygons)), structures=structures * (len(polygons) > 1))


def _contour_volume(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy

    grid = create_vtk_object("CommonDataModel", "ImageData")
    grid.SetDimensions(*values.shape)
    grid.GetPointData().SetScalars(numpy_to_vtk(-values.ravel("F"), deep=True))
    contour = create_vtk_object("FiltersCore", "FlyingEdges3D")
    contour.SetInputData(grid)
    contour.SetValue(0, 0)
    contour.ComputeNormalsOff()
    contour.Update()
    surface = contour.GetOutput()
    faces = vtk_to_numpy(surface.GetPolys().GetConnectivityArray()).reshape(-1, 3)
    return vtk_to_numpy(surface.GetPoints().GetData()).astype(float), faces.copy()
