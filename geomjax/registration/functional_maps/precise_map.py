"""Deblurring (Ezuz and Ben-Chen, 2017): points within the target's triangles, from a matrix."""

import numpy as np

from geomjax.mesh.processing.closest_point import ClosestPoints, minimise_over_triangles
from geomjax.registration.functional_maps.basis import SpectralBasis
from geomjax.registration.functional_maps.zoomout import find_nearest_rows

_BLOCK_SIZE = 512  # queries whose candidate triangles are held at once


def locate_points(queries: np.ndarray, target: SpectralBasis) -> ClosestPoints:
    """Project spectral coordinates onto the triangles around their nearest vertices."""
    surface, functions = target.surface, target.functions[:, : queries.shape[1]]
    used = np.flatnonzero(target.masses)
    nearest = used[find_nearest_rows(queries, functions[used])]
    candidates = surface.incidence.tocsr()[nearest]
    faces, starts = candidates.indices, candidates.indptr[:-1]
    rows = np.repeat(np.arange(len(queries)), np.diff(candidates.indptr))

    def compute_products(start: int) -> np.ndarray:
        span = slice(start, start + _BLOCK_SIZE)
        origin, u, v = functions[surface.faces[faces[span]].T]
        p, u, v = queries[rows[span]] - origin, u - origin, v - origin
        pairs = (p, u), (p, v), (p, p), (u, u), (u, v), (v, v)
        return np.array([np.vecdot(a, b) for a, b in pairs])

    products = np.hstack([*map(compute_products, range(0, len(faces), _BLOCK_SIZE))])
    distances, s, t = minimise_over_triangles(*products.astype(float))
    best = np.lexsort((distances, rows))[starts]
    weights = np.column_stack([1 - s[best] - t[best], s[best], t[best]])
    points = np.einsum("pc,pci->pi", weights, surface.corners[faces[best]])
    return ClosestPoints(points, faces[best], weights)
