"""The voxels inside a closed surface or outline, by winding numbers along one grid axis."""

import numpy as np

from geomjax.images.image import Image

# Voxels. Irrational offsets keep the rays from meeting an edge or a vertex exactly.
_RAY_OFFSET = 1e-7 * np.sqrt([2, 3, 5])


def rasterise_boundary(vertices: np.ndarray, cells: np.ndarray, image: Image) -> np.ndarray:
    """Return whether each voxel centre of `image` is enclosed by (F, d) oriented `cells`."""
    indices = image.to_indices(np.asarray(vertices, float)) + _RAY_OFFSET[: image.dimension]
    grid_shape = np.array(image.grid_shape)
    start = np.ceil(indices.min(axis=0)).clip(0, grid_shape).astype(int)
    stop = np.ceil(indices.max(axis=0)).clip(0, grid_shape).astype(int)
    corners = indices[cells] - start
    owners, rays = _list_rays(corners[..., :-1], (stop - start)[:-1])

    # The signed volume that a ray forms with all corners but one is that corner's weight.
    corners = corners[owners]
    offsets = corners[..., :-1] - rays[:, None]
    if image.dimension == 2:
        weights = offsets[:, ::-1, 0] * [1, -1]
    else:
        first, second = np.roll(offsets, -1, axis=1), np.roll(offsets, -2, axis=1)
        weights = first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
    is_crossed = (weights > 0).all(axis=1) | (weights < 0).all(axis=1)
    weights, depths = weights[is_crossed], corners[is_crossed, :, -1]
    depths = np.ceil(np.sum(weights * depths, axis=1) / weights.sum(axis=1))

    box_shape = stop - start
    crossings = np.zeros((*box_shape[:-1], box_shape[-1] + 1), np.int8)
    positions = *rays[is_crossed].T, depths.clip(0, box_shape[-1]).astype(int)
    np.add.at(crossings, positions, np.sign(weights[:, 0]).astype(np.int8))
    mask = np.zeros(image.grid_shape, bool)
    box = tuple(slice(a, b) for a, b in zip(start, stop, strict=True))
    mask[box] = crossings.cumsum(axis=-1, dtype=np.int8)[..., :-1] != 0
    return mask


def _list_rays(corners: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the grid points in each cell's bounding box: the cells' indices, and the points."""
    lower = np.ceil(corners.min(axis=1)).clip(0, shape).astype(int)
    sizes = np.ceil(corners.max(axis=1)).clip(0, shape).astype(int) - lower
    counts = sizes.prod(axis=1)
    owners = np.arange(len(corners)).repeat(counts)
    ranks = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    offsets = np.column_stack(np.divmod(ranks, sizes[owners, -1]))
    return owners, lower[owners] + offsets[:, -len(shape) :]
