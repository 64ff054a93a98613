"""The smoothed boundary of a mask. It needs no JAX, so the reader subprocess can compute it."""

from typing import Any

import numpy as np

from geomjax._core.vtk import create_vtk_object

_MIN_COMPONENT_FRACTION = 0.05  # of the largest component's voxel count; smaller ones are dropped
_BLUR_SIGMA = 0.7  # voxels; removes the staircase pattern before contouring
_PADDING = 4  # voxels around the mask, so that the blurred surface is closed
_MIN_CUT_VOXEL_COUNT = 9  # on one side of the image; a smaller contact is smoothed like a tip
_MAX_VOLUME_OFFSET = 0.2  # voxels along the normals, to restore the mask's volume
_SMOOTHING_ITERATIONS = 30  # of the windowed sinc filter
_SMOOTHING_PASS_BAND = 0.05  # from 0 to 2; a lower value smooths more


def extract_mask_surface(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices, as voxel indices, and the outward triangles around a 3D `mask`."""
    from scipy import ndimage

    grid_shape, (mask, outer_corner) = np.array(mask.shape), _crop_mask(mask)
    mask, inner_corner = _crop_mask(remove_fragments(mask))
    corner = outer_corner + inner_corner
    # Continue the structure beyond the image, so that smoothing does not round its cut.
    is_cut = np.column_stack([corner == 0, corner + mask.shape == grid_shape])
    section_sizes = [[mask.take(side, axis).sum() for side in (0, -1)] for axis in range(3)]
    is_cut &= np.array(section_sizes) >= _MIN_CUT_VOXEL_COUNT
    mask = np.pad(mask, _PADDING * is_cut, "edge")
    mask = ndimage.binary_fill_holes(np.pad(mask, _PADDING))
    points, faces = _extract_isosurface(mask)
    points = _restore_volume(points, faces, mask.sum()) + corner - _PADDING * (1 + is_cut[:, 0])
    return _clip_to_grid(points, faces, grid_shape, is_cut) if is_cut.any() else (points, faces)


def remove_fragments(mask: np.ndarray) -> np.ndarray:
    """Return `mask` without the components that are much smaller than its largest."""
    from scipy import ndimage

    components = ndimage.label(mask)[0]
    sizes = np.bincount(components[mask])
    return (sizes >= _MIN_COMPONENT_FRACTION * sizes.max())[components]


def smooth_mask(mask: np.ndarray) -> np.ndarray:
    """Return a field whose level 0.5 is the boundary of `mask`, without the staircase pattern."""
    from scipy.ndimage import gaussian_filter

    blurred = gaussian_filter(mask, _BLUR_SIGMA, output=np.float32)
    field = 2 * blurred - gaussian_filter(blurred, _BLUR_SIGMA)  # cancels the blur's shrinkage
    if not field.max() > 0.5:
        raise ValueError("it has only isolated voxels")
    return field


def _crop_mask(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask within its bounding box, and the box's first voxel."""
    from scipy.ndimage import find_objects

    [box] = find_objects(mask.view(np.uint8))
    return mask[box], np.array([axis_range.start for axis_range in box])


def _restore_volume(points: np.ndarray, faces: np.ndarray, volume: float) -> np.ndarray:
    """Offset `points` along their normals by the volume that smoothing removed, over the area."""
    a, b, c = points[faces.T]
    area_normals, normals = np.cross(b - a, c - a) / 2, np.zeros_like(points)
    np.add.at(normals, faces, area_normals[:, None])
    area = np.linalg.norm(area_normals, axis=1).sum()
    offset = (volume - np.sum(a * area_normals) / 3) / area
    lengths = np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-12)
    return points + np.clip(offset, -_MAX_VOLUME_OFFSET, _MAX_VOLUME_OFFSET) * normals / lengths


def _extract_isosurface(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Contour and smooth in voxel coordinates, where the staircase is equal on all axes."""
    from vtkmodules.util.numpy_support import numpy_to_vtk

    field = smooth_mask(mask)
    grid = create_vtk_object("CommonDataModel", "ImageData")
    grid.SetDimensions(*mask.shape)
    grid.GetPointData().SetScalars(numpy_to_vtk(field.ravel("F")))
    contour = create_vtk_object("FiltersCore", "FlyingEdges3D")
    contour.SetInputData(grid)
    contour.SetValue(0, 0.5)
    contour.ComputeNormalsOff()
    smoother = create_vtk_object("FiltersCore", "WindowedSincPolyDataFilter")
    smoother.SetInputConnection(contour.GetOutputPort())
    smoother.SetNumberOfIterations(_SMOOTHING_ITERATIONS)
    smoother.SetPassBand(_SMOOTHING_PASS_BAND)
    smoother.NormalizeCoordinatesOn()
    smoother.Update()
    return _convert_from_vtk(smoother.GetOutput())


def _clip_to_grid(
    points: np.ndarray, faces: np.ndarray, grid_shape: np.ndarray, is_cut: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Close the surface with flat caps, at the (3, 2) lower and upper sides where it `is_cut`."""
    from vtkmodules.util.numpy_support import numpy_to_vtk, numpy_to_vtkIdTypeArray

    vertices = create_vtk_object("CommonCore", "Points")
    vertices.SetData(numpy_to_vtk(points))
    cells = create_vtk_object("CommonDataModel", "CellArray")
    cells.SetData(3, numpy_to_vtkIdTypeArray(faces.astype(np.int64).ravel(), deep=True))
    surface = create_vtk_object("CommonDataModel", "PolyData")
    surface.SetPoints(vertices)
    surface.SetPolys(cells)
    planes = create_vtk_object("CommonDataModel", "PlaneCollection")
    for axis, side in np.argwhere(is_cut):
        plane = create_vtk_object("CommonDataModel", "Plane")
        plane.SetOrigin(*(side * grid_shape - 0.5))
        plane.SetNormal(*(np.eye(3)[axis] * (1 - 2 * side)))
        planes.AddItem(plane)
    clipper = create_vtk_object("FiltersGeneral", "ClipClosedSurface")
    clipper.SetInputData(surface)
    clipper.SetClippingPlanes(planes)
    clipper.Update()
    return _convert_from_vtk(clipper.GetOutput())


def _convert_from_vtk(result: Any) -> tuple[np.ndarray, np.ndarray]:
    from vtkmodules.util.numpy_support import vtk_to_numpy

    faces = vtk_to_numpy(result.GetPolys().GetConnectivityArray()).reshape(-1, 3)
    return vtk_to_numpy(result.GetPoints().GetData()).astype(float), faces.copy()
