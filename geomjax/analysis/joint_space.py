"""The width and the congruence of the space between the structures of a joint."""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from geomjax._core.module import Module
from geomjax._core.validation import host_only
from geomjax.batching import map_in_threads
from geomjax.errors import InputError
from geomjax.mesh import Cohort, Mesh
from geomjax.mesh.operators.curvature import compute_curvature_tensors
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.repair import label_components
from geomjax.mesh.processing.surface import Surface, dot, normalise
from geomjax.mesh.topology import extract_surface, orient_faces

_MIN_FACING_COSINE = np.cos(np.radians(40))  # between a normal and the reversed one opposite it
# In root mean square radii of the smaller structure: how much wider than its narrowest point a
# joint space may be, and how wide that point may be.
_MAX_WIDTH_RANGE, _MAX_GAP = 0.3, 1.0
_CONTACT_FRACTION = 0.1  # of the vertices: the nearest ones show whether two surfaces face
_MIN_VOLUME = 1e-3  # over area^1.5; a flatter surface has no inside. A sphere has 0.094.
_BOUNDARY_TOLERANCE = 1e-6  # on barycentric coordinates


class JointSpace(Module):
    """Maps of a joint space, which are NaN off the articular area. A cohort adds a leading axis.

    Attributes:
        width: The (V,) distance to the facing structure, negative where they interpenetrate.
        congruence: The (V,) congruence index, in inverse units of length. It is 0 where the two
            surfaces have matching curvatures, and grows as they differ.
        facing: The (V,) index of the facing structure, or -1 off the articular area.

    Examples:
        >>> plate = gj.Mesh([[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0, 1, 2]])
        >>> lid = gj.Mesh(3 * plate.vertices + [-0.5, -0.5, 0.25], plate.faces)
        >>> gj.analysis.measure_joint_space(gj.join_structures({"a": plate, "b": lid})).facing
        array([ 1,  1,  1, -1, -1, -1])
    """

    width: Float[np.ndarray, "*N V"]
    congruence: Float[np.ndarray, "*N V"]
    facing: Int[np.ndarray, "*N V"]


class JointLayout:
    """The structures of a mesh, or its connected components if it has none.

    Attributes:
        members: The indices of each structure's surface vertices.
        faces: Each structure's consistently wound triangles, as indices into its `members`.
    """

    def __init__(self, mesh: Mesh):
        if not len(mesh.faces):
            raise InputError(
                "A joint space needs meshes of triangles or tetrahedra, got landmarks."
            )
        vertices = np.asarray(mesh.vertices, float)
        faces = orient_faces(extract_surface(vertices, np.asarray(mesh.faces)))
        ends = np.cumsum([count for _, count in mesh.structures], dtype=int)
        if len(ends):
            labels = np.searchsorted(ends, faces[:, 0], "right")
        else:
            labels = np.unique(label_components(Surface(vertices, faces)), return_inverse=True)[1]
        if not labels.max():
            raise InputError(
                "A joint space needs at least two structures, such as the columns file_tibia and "
                "file_talus of a table, or two connected components; got one."
            )
        tables = [
            np.unique(faces[labels == i], return_inverse=True) for i in range(labels.max() + 1)
        ]
        self.members = [members for members, _ in tables]
        self.faces = [inverse.reshape(-1, 3) for _, inverse in tables]


@host_only()
def measure_joint_space(shape: Mesh | Cohort) -> JointSpace:
    """Measure the width and the congruence of the joint space at each vertex.

    The width is the signed distance to the closest point of another structure. The congruence
    index is the root mean square of the principal curvatures of the two surfaces' difference
    (Ateshian, Rosenwasser and Mow, 1992): 1/r - 1/R for a ball of radius r in a socket of radius R.

    A vertex is articular if its normal opposes that of the closest point within 40°, and its width
    exceeds the joint's narrowest by at most 0.3 times the smaller structure's radius.

    Args:
        shape: A mesh or a cohort with several `structures`, or else several connected components,
            in their anatomical relative pose.

    Returns:
        A `JointSpace` with (V,) maps, or (N, V) maps for a cohort.

    Raises:
        InputError: If `shape` has no cells, only one structure, or a vertex that is not finite.

    Examples:
        >>> plate = gj.Mesh([[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0, 1, 2]])
        >>> lid = gj.Mesh(3 * plate.vertices + [-0.5, -0.5, 0.25], plate.faces)
        >>> gj.analysis.measure_joint_space(gj.join_structures({"a": plate, "b": lid})).width
        array([0.25, 0.25, 0.25,  nan,  nan,  nan])
    """
    if isinstance(shape, Mesh):
        _validate_vertices(shape, "shape")
        return _measure_mesh(JointLayout(shape), shape)
    if not isinstance(shape, Cohort) or not len(shape):
        raise InputError(f"shape must be a Mesh or a non-empty Cohort, got {shape!r:.40}.")
    maps = [(x.width, x.congruence, x.facing) for _, x in generate_joint_spaces(shape)]
    return JointSpace(*map(np.array, zip(*maps, strict=True)))


def generate_joint_spaces(cohort: Cohort) -> Iterator[tuple[Mesh, JointSpace]]:
    """Yield each subject with its maps. Only a few subjects are in memory at a time."""
    layout = JointLayout(_validate_vertices(cohort[0], cohort.names[0]))

    def measure_subject(index: int) -> tuple[Mesh, JointSpace]:
        mesh = _validate_vertices(cohort[index], cohort.names[index])
        return mesh, _measure_mesh(layout, mesh)

    return map_in_threads(measure_subject, range(len(cohort)))


class _Structure:
    """A surface whose normals point away from its centre, unless it is flat.

    `winding` is -1 if that reversed the given triangles, and otherwise 1.
    """

    def __init__(self, vertices: np.ndarray, faces: np.ndarray):
        surface = Surface(vertices, faces)
        offsets = surface.corners - surface.centroid
        volume = dot(offsets[:, 0], surface.area_normals).sum() / 3
        self.has_inside = abs(volume) > _MIN_VOLUME * surface.area**1.5
        self.winding = -1 if self.has_inside and volume < 0 else 1
        self.surface = Surface(vertices, faces[:, :: self.winding])
        self.radius = np.sqrt(np.average(dot(offsets, offsets).mean(axis=1), weights=surface.areas))
        self.is_interior = np.ones(len(vertices))
        self.is_interior[self.surface.boundary_edges] = 0

    @cached_property
    def query(self) -> ClosestPointQuery:
        return ClosestPointQuery(self.surface)


class _Opposites(NamedTuple):
    """For some vertices of a structure, the closest points in the interior of another one.

    `corners` and `weights` are those of the points' triangles, and `normals` are interpolated.
    """

    indices: np.ndarray
    corners: np.ndarray
    weights: np.ndarray
    normals: np.ndarray
    distances: np.ndarray
    cosines: np.ndarray


def _validate_vertices(mesh: Mesh, name: str) -> Mesh:
    if not np.isfinite(np.asarray(mesh.vertices)).all():
        raise InputError(f"{name} has a vertex that is not finite. Repair it.")
    return mesh


def _measure_mesh(layout: JointLayout, mesh: Mesh) -> JointSpace:
    vertices = np.asarray(mesh.vertices, float)
    pairs = zip(layout.members, layout.faces, strict=True)
    structures = [_Structure(vertices[members], faces) for members, faces in pairs]
    width, congruence = np.full((2, len(vertices)), np.nan)
    facing, nearest = np.full(len(vertices), -1), np.full(len(vertices), np.inf)
    for labels in combinations(range(len(structures)), 2):
        pair = [structures[label] for label in labels]
        radius = min(structure.radius for structure in pair)
        sides = [_find_opposites(pair[i], pair[1 - i], radius) for i in (0, 1)]
        if not sum(len(side.indices) for side in sides):
            continue
        signs = _orient_pair(pair, sides)
        widths = [signs[1] * sides[0].distances, signs[0] * sides[1].distances]
        masks = [-signs[0] * signs[1] * side.cosines > _MIN_FACING_COSINE for side in sides]
        gap = max(min(w[m].min(initial=np.inf) for w, m in zip(widths, masks, strict=True)), 0)
        limit = gap + _MAX_WIDTH_RANGE * radius if gap <= _MAX_GAP * radius else -np.inf
        for i, j in (0, 1), (1, 0):
            indices = layout.members[labels[i]][sides[i].indices]
            # A nearer structure hides a farther one, whether or not it faces the vertex.
            is_nearest = widths[i] < nearest[indices]
            nearest[indices[is_nearest]] = widths[i][is_nearest]
            width[indices[is_nearest]] = congruence[indices[is_nearest]] = np.nan
            facing[indices[is_nearest]] = -1
            if (mask := is_nearest & masks[i] & (widths[i] <= limit)).any():
                selected = _Opposites(*(array[mask] for array in sides[i]))
                width[indices[mask]], facing[indices[mask]] = widths[i][mask], labels[j]
                congruence[indices[mask]] = _compute_congruence(
                    pair[i].surface, pair[j].surface, selected, signs[0] * signs[1]
                )
    return JointSpace(width, congruence, facing)


def _find_opposites(source: _Structure, target: _Structure, radius: float) -> _Opposites:
    points, surface = source.surface.vertices, target.surface
    margin = (_MAX_GAP + _MAX_WIDTH_RANGE) * radius
    low, high = surface.vertices.min(axis=0) - margin, surface.vertices.max(axis=0) + margin
    indices = np.flatnonzero(((points >= low) & (points <= high)).all(axis=1))
    closest = target.query(points[indices])
    corners, offsets = surface.faces[closest.faces], points[indices] - closest.points
    normals = normalise(np.einsum("pc,pci->pi", closest.weights, surface.vertex_normals[corners]))
    distances = np.copysign(np.linalg.norm(offsets, axis=1), dot(offsets, normals))
    cosines = dot(normals, source.surface.vertex_normals[indices])
    is_on_boundary = (closest.weights.min(axis=1) < _BOUNDARY_TOLERANCE) & (
        dot(closest.weights, target.is_interior[corners]) < _BOUNDARY_TOLERANCE
    )
    arrays = indices, corners, closest.weights, normals, distances, cosines
    return _Opposites(*(array[~is_on_boundary] for array in arrays))


def _orient_pair(pair: list[_Structure], sides: list[_Opposites]) -> list[int]:
    """Return the factors that make the normals of both structures point out of their material.

    Normals that point away from the centre are wrong for an open socket, or a cavity around the
    other structure, and are arbitrary for a plate.
    """
    distances = np.abs(np.concatenate([side.distances for side in sides]))
    is_near = distances <= np.quantile(distances, _CONTACT_FRACTION)
    is_opposed = np.concatenate([side.cosines for side in sides])[is_near].mean() < 0

    is_open = [not structure.is_interior.all() for structure in pair]
    is_cavity = [not any(is_open) and (side.distances < 0).all() for side in sides[::-1]]
    is_curved = [structure.has_inside for structure in pair]
    # Of two open shells, either could be the socket, so only their given triangles can tell.
    given = tuple(x.winding for x in pair) if all(is_open + is_curved) else None

    def rank_signs(signs: tuple[int, int]) -> tuple[bool, ...]:
        flipped = [i for i in (0, 1) if signs[i] < 0]
        widths = np.concatenate([signs[1] * sides[0].distances, signs[0] * sides[1].distances])
        return (
            all(is_open[i] or is_cavity[i] for i in flipped),
            (signs[0] == signs[1]) == is_opposed,
            not any(is_curved[i] for i in flipped),
            len(flipped) < 2 or not any(is_curved),
            signs == given,
            np.median(widths) > 0,
        )

    return list(max([(1, 1), (1, -1), (-1, 1), (-1, -1)], key=rank_signs))


def _compute_congruence(
    source: Surface, target: Surface, opposites: _Opposites, sign: int
) -> np.ndarray:
    """Return |S₁ + S₂|/√2 for the shape operators S, whose sum has the relative curvatures.

    `sign` is -1 if one of the two surfaces has inward normals.
    """
    needed, inverse = np.unique(opposites.corners, return_inverse=True)
    tensors = compute_curvature_tensors(target, needed)[inverse.reshape(-1, 3)]
    tensors = np.einsum("pc,pcij->pij", opposites.weights, tensors)
    # The reflection that exchanges the opposing normals maps one tangent plane onto the other.
    axes = normalise(source.vertex_normals[opposites.indices] - sign * opposites.normals)
    reflections = np.eye(3) - 2 * axes[:, :, None] * axes[:, None]
    source_tensors = compute_curvature_tensors(source, opposites.indices)
    return np.linalg.norm(
        source_tensors + sign * reflections @ tensors @ reflections, axis=(1, 2)
    ) / np.sqrt(2)
