"""Raw meshes and point clouds, as samples of a bounded size."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from geomjax.errors import InputError
from geomjax.mesh import Mesh
from geomjax.mesh.mesh import Structures, as_coordinates
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.cuts import remove_caps
from geomjax.mesh.processing.repair import repair_surface
from geomjax.mesh.processing.surface import Surface, build_kd_tree
from geomjax.mesh.structures import normalise_structure_name
from geomjax.mesh.topology import extract_surface
from geomjax.models.fitting.reconstruction.clouds import estimate_normals, find_cap_points
from geomjax.models.fitting.reconstruction.prior import ANY_STRUCTURE

type Scan = Mesh | ArrayLike | Mapping[str, Mesh | ArrayLike | None]

MIN_POINT_COUNT = 20

_SAMPLE_COUNT = 8192


class ScanSamples:
    """One mesh or cloud.

    Attributes:
        label: The index of the structure that it shows, or `ANY_STRUCTURE`.
        points: Up to 8,192 of its points, in random order. Flat caps are left out.
        normals: Their unit normals. They are zero where a cloud has none.
        is_oriented: Whether the normals point to one side, as those of a repaired mesh do.
    """

    def __init__(self, scan: Mesh | ArrayLike, label: int, name: str):
        self.label, self._surface, self.is_oriented = label, None, False
        vertices = np.asarray(
            as_coordinates(scan.vertices if isinstance(scan, Mesh) else scan), float
        )
        if vertices.shape[1:] != (3,):
            raise InputError(f"{name} must be a Mesh or (P, 3) points, got {vertices.shape}.")
        rng = np.random.default_rng(0)
        if isinstance(scan, Mesh) and len(scan.faces):
            self._surface, self.is_oriented = _extract_anatomy(scan, name)
            points, normals = self._surface.sample_points(_SAMPLE_COUNT)
            order = rng.permutation(len(points))
            self.points, self.normals = points[order], normals[order]
            return
        self._cloud = vertices[np.isfinite(vertices).all(axis=1)]  # scanners mark gaps with NaN
        points = np.unique(rng.permutation(self._cloud)[: 2 * _SAMPLE_COUNT], axis=0)
        if len(points) < MIN_POINT_COUNT:
            raise InputError(
                f"{name} must have at least {MIN_POINT_COUNT} distinct finite points, "
                f"got {len(points)}."
            )
        points = rng.permutation(points)[:_SAMPLE_COUNT]
        normals, noise = estimate_normals(points)
        is_anatomy = ~find_cap_points(points, normals, noise)
        self.points, self.normals = points[is_anatomy], normals[is_anatomy]

    @property
    def is_mesh(self) -> bool:
        return self._surface is not None

    def compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the distances from (N, 3) `points` to the whole mesh, or to the nearest point."""
        if self._surface is None:
            return build_kd_tree(self._cloud).query(points)[0]
        # The local search can miss a corner of the boundary, for a point far from the mesh.
        corners = self._surface.vertices[np.unique(self._surface.faces)]
        distances = ClosestPointQuery(self._surface).compute_distances(points)
        return np.minimum(distances, build_kd_tree(corners).query(points)[0])


def sample_scan(scan: Scan, structures: Structures) -> list[ScanSamples]:
    """Validate `scan`, and return its parts in the order of the model's `structures`."""
    if not isinstance(scan, Mapping):
        return [ScanSamples(scan, ANY_STRUCTURE, "scan")]
    labels = {normalise_structure_name(name): i for i, (name, _) in enumerate(structures)}
    given = {name: part for name, part in scan.items() if part is not None}
    keys = [normalise_structure_name(str(name)) for name in given]
    if not keys or len(set(keys)) < len(keys) or not set(keys) <= labels.keys():
        raise InputError(
            f"scan must name some of the model's structures ({', '.join(labels) or 'none'}), "
            f"got {list(given)}."
        )
    pairs = zip(keys, given.items(), strict=True)
    parts = [ScanSamples(part, labels[key], f"scan[{name!r}]") for key, (name, part) in pairs]
    return sorted(parts, key=lambda part: part.label)


def _extract_anatomy(mesh: Mesh, name: str) -> tuple[Surface, bool]:
    """Return the surface without its caps, and whether it could be oriented."""
    vertices = np.asarray(mesh.vertices, float)
    if not np.isfinite(vertices).all():
        raise InputError(f"{name} has a vertex that is not finite. Repair it.")
    surface = Surface(vertices, extract_surface(vertices, np.asarray(mesh.faces)))
    if not surface.area > 0:
        raise InputError(f"{name} has no triangle with a nonzero area. Export it again.")
    with suppress(InputError):  # only the search for caps needs an oriented manifold
        repaired = repair_surface(mesh)
        if len((opened := remove_caps(repaired)).faces):
            return opened, True
    return surface, False
