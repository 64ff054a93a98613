"""Detection of mirror images among shapes in correspondence."""

import numpy as np

from geomjax.batching import LazyArray, map_in_threads
from geomjax.mesh.geometry import measure_cells
from geomjax.mesh.topology import find_edges, orient_faces
from geomjax.sparse.graph import find_components

_MIN_VARIANCE_RATIO = 1e-4  # smallest over largest principal variance; under it, a shape is flat
# Squared boundary length over area, above which a surface encloses no volume. It is 2π for a
# hemisphere and 4π for a disc.
_MAX_BOUNDARY_RATIO = 8
# An affine map determines the handedness only within these two limits.
_MIN_CORRELATION = 0.7  # product of the canonical correlations of the two shapes
_MAX_VOLUME_RATIO = 1.6  # between their inertia ellipsoids, at equal size
_MIN_ISOTROPY = 0.8  # a map's determinant over that of a similarity of the same norm
_SIZE_MARGIN = 1.15  # for the difference between a map's scale and the ratio of radii
_MAX_UNDETERMINED_FRACTION = 0.25  # of the shapes; above it, no handedness is reported


def compute_handedness(shapes: LazyArray, reference: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return for each shape 1 if it has the reference's handedness, -1 if mirrored, else 0.

    The handedness of a shape that encloses a volume is the sign of that volume, under any
    deformation. That of a shallow open surface or of landmarks is defined only if the shapes are
    nearly affine images of each other: otherwise the opposite curvature may be real variation.
    """
    fit = AffineFit(reference)
    handedness = shapes.map_blocks(
        lambda block: fit.measure(np.asarray(block))[0], mapper=map_in_threads
    )
    return discard_unreliable_handedness(resolve_handedness(handedness, shapes, reference, faces))


def resolve_handedness(
    handedness: np.ndarray, shapes: LazyArray, reference: np.ndarray, faces: np.ndarray
) -> np.ndarray:
    """Replace affine `handedness` values other than 1 by the sign of any enclosed volume."""
    unconfirmed, handedness = np.flatnonzero(handedness < 1), handedness.copy()
    if len(unconfirmed) and (enclosed := _EnclosedVolume.build(reference, faces)):
        volumes = enclosed.compute_volumes(reference)
        products = shapes[unconfirmed].apply_to_rows(
            lambda x: enclosed.compute_volumes(x) @ volumes
        )
        handedness[unconfirmed] = np.sign(np.nan_to_num(products))
    return handedness


def discard_unreliable_handedness(handedness: np.ndarray) -> np.ndarray:
    """Return zeros if so many values are undetermined that the others are not informative."""
    return handedness * (np.mean(handedness == 0) <= _MAX_UNDETERMINED_FRACTION)


def select_majority_handedness(handedness: np.ndarray) -> float:
    """Return the most common nonzero value; on a tie, the first one."""
    return float(np.sign(handedness.sum()) or handedness[np.argmax(handedness != 0)])


class AffineFit:
    """The least squares affine maps from a (V, d) `reference` to other shapes.

    Attributes:
        radius: The reference's root mean square distance from its centroid.
        is_flat: Whether the reference is too flat to have a handedness.
    """

    def __init__(self, reference: np.ndarray):
        centred = reference - reference.mean(axis=0, dtype=float)
        scatter = centred.T @ centred
        variances, size = np.linalg.eigvalsh(scatter), np.sqrt(scatter.trace()) or 1
        self.radius = np.sqrt(scatter.trace() / len(reference))
        self.is_flat = not variances[0] > _MIN_VARIANCE_RATIO * variances[-1]
        self._normalised, self._determinant = centred / size, np.prod(variances / size**2)
        self._inverse = np.linalg.pinv(centred, rtol=_MIN_VARIANCE_RATIO**0.5)
        self._rank = max(np.count_nonzero(variances > _MIN_VARIANCE_RATIO * variances[-1]), 1)

    def are_similar(
        self, shapes: np.ndarray, min_radius: float, max_radius: float, handedness: float
    ) -> bool:
        """Return whether all maps are nearly similarities of `handedness`, to a radius in range.

        A `handedness` of 0 accepts both. This sufficient condition is much cheaper than `measure`.
        """
        with np.errstate(all="ignore"):
            maps = self._inverse @ shapes
            scales = np.sqrt(np.einsum("nij,nij->n", maps, maps) / self._rank)
            radii = scales * self.radius
            is_similar = (radii > min_radius * _SIZE_MARGIN) & (radii < max_radius / _SIZE_MARGIN)
            if handedness and not self.is_flat:
                min_determinants = _MIN_ISOTROPY * scales ** shapes.shape[2]
                is_similar &= handedness * np.linalg.det(maps) > min_determinants
        return bool(is_similar.all())

    def measure(self, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the handedness and the radius of each of (N, V, d) shapes.

        The handedness is the sign of the map's determinant if the map fits along every axis and
        flattens none, and otherwise 0.
        """
        x = np.array(shapes.mT, float, order="C")
        with np.errstate(all="ignore"):
            x -= x.mean(axis=2, keepdims=True)
            scatter = np.einsum("niv,njv->nij", x, x)
            squares = np.einsum("nii->n", scatter)
            determinants = np.linalg.det(scatter / squares[:, None, None])
            cross_scatter = x @ self._normalised / np.sqrt(squares)[:, None, None]
            cross_determinants = np.linalg.det(cross_scatter)
            correlations = cross_determinants / np.sqrt(determinants * self._determinant)
            ratios = determinants / self._determinant
            volume_ratios = np.sqrt(np.maximum(ratios, self._determinant / determinants))
            is_determined = np.abs(correlations) > _MIN_CORRELATION
            is_determined &= volume_ratios < _MAX_VOLUME_RATIO
        handedness = np.where(is_determined & (not self.is_flat), np.sign(cross_determinants), 0)
        return handedness, np.sqrt(squares / x.shape[2])


class _EnclosedVolume:
    """Tetrahedra, or the cones from a centroid to the triangles of a nearly closed surface."""

    def __init__(self, cells: np.ndarray, components: np.ndarray):
        self.cells, self.components = np.asfortranarray(cells), components

    @classmethod
    def build(cls, vertices: np.ndarray, faces: np.ndarray) -> _EnclosedVolume | None:
        if faces.shape[1] == 4:
            return cls(faces, np.arange(len(faces)))
        if not len(faces):
            return None
        edges, edge_of_side = find_edges(faces)
        ends = vertices[edges[:, np.bincount(edge_of_side.ravel()) == 1]]
        perimeter = np.linalg.norm(ends[0] - ends[1], axis=1).sum()
        if perimeter**2 > _MAX_BOUNDARY_RATIO * measure_cells(vertices, faces)[0].sum():
            return None
        cones = np.column_stack([orient_faces(faces), np.full(len(faces), len(vertices))])
        return cls(cones, find_components(edges, len(vertices))[0][faces[:, 0]])

    def compute_volumes(self, vertices: np.ndarray) -> np.ndarray:
        """Return one signed volume per component, since their orientations may differ."""
        with_centroid = np.vstack([vertices, vertices.mean(axis=0, dtype=float)])
        return np.bincount(self.components, measure_cells(with_centroid, self.cells)[0])


def describe_mirror_error(others: str, can_allow: bool = True) -> str:
    """Return the predicate of a message about a mirror image of `others`."""
    allowance = "; if this is its real shape, pass allow='mirrored'" if can_allow else ""
    return (
        f"is a mirror image of {others}. To state each subject's true side, use "
        f"read_cohort(side=...){allowance}."
    )
