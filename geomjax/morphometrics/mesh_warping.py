"""Warping one specimen's surface to the shapes of a landmark model."""

import numpy as np
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.mesh import Mesh
from geomjax.mesh.correspondence import order_landmarks
from geomjax.mesh.processing.surface import build_kd_tree
from geomjax.models.sequences import ShapeSequence
from geomjax.morphometrics.splines import require_finite, warp_points

_MAX_LANDMARK_DISTANCE = 0.5  # median distance from the mesh's vertices, in its radii


@host_only("warp_points can be traced.")
def warp_mesh(
    mesh: Mesh,
    landmarks: Mesh | Float[ArrayLike, "L d"],
    target: Mesh | Float[ArrayLike, "L d"],
) -> Mesh:
    """Warp a specimen's mesh by the thin-plate spline from its landmarks to `target`.

    Args:
        mesh: The specimen's surface or tetrahedral mesh, or the points of a planar outline.
        landmarks: Its (L, d) landmarks, in the same coordinates.
        target: (L, d) landmarks, such as `model.mean_shape` or `model.to_mesh(scores)`. If both
            sets are meshes with labels, they are matched by label.

    Returns:
        The mesh in the coordinates of `target`, with its values. If `target` is a mirror image,
        the cells are reversed, so that they keep their orientation.

    Raises:
        InputError: If the landmarks are degenerate, do not correspond, or are far from `mesh`.

    Examples:
        >>> mesh = gj.datasets.femur_cohort(12, 150)[0]
        >>> landmarks = mesh.vertices[::15]
        >>> warped = gj.morphometrics.warp_mesh(mesh, landmarks, 2 * landmarks)
        >>> bool(np.allclose(warped.vertices, 2 * mesh.vertices, atol=1e-3))
        True
    """
    target = target if isinstance(target, Mesh) else Mesh(target)
    source, end = _match_landmarks(mesh, landmarks, target), np.asarray(target.vertices, float)
    require_finite("target", end)
    vertices = warp_points(mesh.vertices, source, end)
    faces = np.array(mesh.faces)
    if np.linalg.det((source - source.mean(axis=0)).T @ end) < 0:  # of the affine part
        faces[:, :2] = faces[:, [1, 0]]
    return Mesh(vertices, faces, mesh.values, mesh.structures, mesh.landmark_labels)


@host_only()
def warp_sequence(
    mesh: Mesh, landmarks: Mesh | Float[ArrayLike, "L d"], shapes: ShapeSequence
) -> ShapeSequence:
    """Warp a specimen's mesh to each landmark configuration of a sequence.

    Args:
        mesh: As in `warp_mesh`.
        landmarks: As in `warp_mesh`.
        shapes: A result of `mode_sequence`, `disease_sequence` or `geodesic_sequence`.

    Returns:
        The same sequence of warped meshes, for `viz.sequence` or `write_mesh`.

    Raises:
        InputError: As in `warp_mesh`, or if the shapes are not in correspondence.

    Examples:
        >>> mesh = gj.datasets.femur_cohort(12, 150)[0]
        >>> landmarks = mesh.vertices[::15]
        >>> shapes = gj.ShapeSequence(gj.Mesh(landmarks), np.ones(1), 2 * landmarks[None], "scale")
        >>> gj.morphometrics.warp_sequence(mesh, landmarks, shapes).vertices.shape
        (1, 150, 3)
    """
    if shapes.frames:
        raise InputError("shapes must be a sequence of landmarks in correspondence.")
    source = _match_landmarks(mesh, landmarks, shapes.mesh)
    vertices = np.asarray(warp_points(mesh.vertices, source, shapes.vertices))
    return ShapeSequence(
        warp_mesh(mesh, source, shapes.mesh), shapes.positions, vertices, shapes.unit
    )


def _match_landmarks(mesh: Mesh, landmarks: Mesh | ArrayLike, target: Mesh) -> np.ndarray:
    """Return `landmarks` in the order of `target`, after checking that they are near `mesh`."""
    if not isinstance(mesh, Mesh):
        raise InputError(f"mesh must be a Mesh, got {type(mesh).__name__}.")
    landmarks = landmarks if isinstance(landmarks, Mesh) else Mesh(landmarks)
    vertices, expected = np.asarray(mesh.vertices, float), target.vertices.shape
    if landmarks.vertices.shape != expected or vertices.shape[1] != expected[1]:
        raise InputError(
            f"The target has {expected[0]} landmarks in {expected[1]}D, but the specimen has "
            f"landmarks of shape {landmarks.vertices.shape} and vertices of shape {vertices.shape}."
        )
    ordered = order_landmarks(landmarks, target.landmark_labels, (), target.vertices)
    require_finite("landmarks", source := np.asarray(ordered, float))
    require_finite("mesh.vertices", vertices)
    distance = np.median(build_kd_tree(vertices).query(source)[0])
    if distance > _MAX_LANDMARK_DISTANCE * np.sqrt(vertices.var(axis=0).sum()):
        raise InputError(
            f"The landmarks are at a median distance of {distance:.3g} from the mesh. Both must be "
            "of one specimen, in the same coordinate system and unit."
        )
    return source
