"""What a functional map needs to know of one surface."""

from functools import cached_property

import numpy as np

from geomjax.descriptors.spectra.laplace_spectrum import solve_spectra
from geomjax.errors import InputError
from geomjax.mesh import Mesh
from geomjax.mesh.processing.repair import label_components, orient_outwards
from geomjax.mesh.processing.surface import Surface
from geomjax.mesh.topology import orient_faces

SAMPLE_COUNT = 1024
MOMENT_SIZE = 20  # eigenfunctions after the constant, whose moments are compared
MIN_BASIS_SIZE = MOMENT_SIZE + 1
DEFAULT_BASIS_SIZE = 100

_MIN_VERTEX_COUNT = 100
_VERTICES_PER_FUNCTION = 10  # with fewer, an eigenfunction reflects the mesh and not the shape


class SpectralBasis:
    """The eigenfunctions of a connected surface that is scaled to unit area, in float32.

    Attributes:
        surface: The triangles, oriented outwards.
        functions: (V, k) eigenfunctions, without the constant.
        eigenvalues: (k,) values.
        masses: (V,) areas of the vertices.
    """

    def __init__(self, surface: Surface, size: int, name: str):
        validate_surface(surface, name)
        self.surface = orient_outwards(Surface(surface.vertices, orient_faces(surface.faces)))
        self.masses = (surface.incidence @ surface.areas / (3 * surface.area)).astype(np.float32)
        vertex_count = int(np.count_nonzero(self.masses))
        size = max(min(size, vertex_count // _VERTICES_PER_FUNCTION), MIN_BASIS_SIZE)
        vertices = (surface.vertices - surface.centroid) / np.sqrt(surface.area)
        [spectrum] = solve_spectra(
            Mesh(vertices.astype(np.float32), surface.faces), size, "neumann"
        )
        self.functions = np.ascontiguousarray(spectrum.eigenvectors[:, 1:])
        self.eigenvalues = np.asarray(spectrum.eigenvalues[1:])

    @cached_property
    def samples(self) -> np.ndarray:
        """Vertex indices, of which any leading part is spread evenly by area."""
        order = self._order_along_surface()
        cumulative = np.cumsum(self.masses[order], dtype=float)
        # Bit reversal visits the unit interval in ever finer regular steps.
        bits = np.arange(SAMPLE_COUNT.bit_length() - 1)
        fractions = (np.arange(SAMPLE_COUNT)[:, None] >> bits & 1) @ 0.5 ** (bits + 1)
        return order[cumulative.searchsorted((fractions + 0.5 / SAMPLE_COUNT) * cumulative[-1])]

    @cached_property
    def embedding(self) -> np.ndarray:
        """(V, k) coordinates whose distances are biharmonic, and so nearly geodesic."""
        coordinates = self.functions / self.eigenvalues
        return coordinates / np.linalg.norm(1 / self.eigenvalues)

    @cached_property
    def product_moments(self) -> np.ndarray:
        """∫ φₗ φᵢ φⱼ, which an isometry preserves."""
        functions = self.functions[:, :MOMENT_SIZE]
        return _sum_products(functions * self.masses[:, None], functions, functions)

    @cached_property
    def orientation_moments(self) -> np.ndarray:
        """∫ φₗ dφᵢ ∧ dφⱼ / √(λᵢ λⱼ), which a reflection negates."""
        a, b, c = self.functions[:, :MOMENT_SIZE][self.surface.faces.T]
        moments = _sum_products((a + b + c) / 6, b - a, c - a)
        lengths = np.sqrt(self.eigenvalues[:MOMENT_SIZE])
        return (moments - moments.mT) / np.outer(lengths, lengths)

    def _order_along_surface(self) -> np.ndarray:
        """Return the vertices in the leaf order of a k-d tree of the embedding."""
        from scipy.spatial import KDTree  # slow to import

        return KDTree(self.embedding[:, :MOMENT_SIZE], leafsize=4).indices


def validate_surface(surface: Surface, name: str) -> None:
    """Raise an `InputError` that starts with `name`, unless `surface` can have a basis."""
    if (count := len(np.unique(label_components(surface)))) > 1:
        raise InputError(
            f"{name} has {count} separate components, but a functional map needs one. "
            "Remove the fragments, or map each structure separately."
        )
    if len(np.unique(surface.faces)) < _MIN_VERTEX_COUNT:
        raise InputError(f"{name} needs at least {_MIN_VERTEX_COUNT} vertices. Remesh it.")


def _sum_products(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Return Σₙ aₙₗ bₙᵢ cₙⱼ."""
    return np.array([(b * column[:, None]).T @ c for column in a.T])
