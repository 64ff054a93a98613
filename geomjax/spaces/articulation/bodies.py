"""The rigid motions of the bodies of a shape, and their poses relative to each other."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax._core.dtypes import matmul
from geomjax.linalg.algebra import Mat3, Vec3
from geomjax.linalg.procrustes import compute_centroid, fit_rotation
from geomjax.linalg.rigid_motions import RigidMotion
from geomjax.linalg.rotations import Rotation
from geomjax.mesh.mesh import Structures
from geomjax.sparse.graph import find_components


def find_bodies(vertex_count: int, faces: np.ndarray, structures: Structures) -> np.ndarray:
    """Return the (C, V) masks of a mesh's connected components, or of structures of landmarks."""
    if not len(faces):
        counts = [count for _, count in structures] or [vertex_count]
        return np.repeat(np.eye(len(counts), dtype=bool), counts, axis=1)
    edges = np.stack([faces[:, :-1].ravel(), faces[:, 1:].ravel()])
    labels, _ = find_components(edges, vertex_count)
    return np.unique(labels[faces[:, 0]])[:, None] == labels


def compute_body_centroids(coordinates: Array, masks: Array) -> Array:
    """Return the (C, d) centroid of each body of (d, V) `coordinates`."""
    return jax.vmap(lambda mask: compute_centroid(coordinates, mask)[:, 0])(masks)


def compute_body_radii(coordinates: Array, masks: Array) -> Array:
    """Return the (C,) root mean square distance of each body's vertices from its centroid."""
    offsets = coordinates - compute_body_centroids(coordinates, masks)[..., None]
    return jnp.sqrt(jnp.mean(jnp.sum(offsets * offsets, axis=1), axis=1, where=masks))


def fit_motions(coordinates: Array, target: Array, masks: Array) -> RigidMotion:
    """Return the C motions that best map the bodies of (3, V) `coordinates` to `target`."""

    def fit_motion(mask: Array) -> RigidMotion:
        start, end = compute_centroid(coordinates, mask), compute_centroid(target, mask)
        matrix = fit_rotation(coordinates - start, (target - end) * mask)
        translation = Vec3.from_array((end - matmul(matrix, start))[:, 0])
        return RigidMotion(Rotation.from_matrix(Mat3.from_array(matrix)), translation)

    return jax.vmap(fit_motion)(masks)


def move_bodies(motions: RigidMotion, coordinates: Array, masks: Array) -> Array:
    """Apply one of the C `motions` to each body of (3, V) `coordinates`. Other vertices stay."""
    leaves, structure = jax.tree.flatten(motions)
    by_vertex = jnp.unstack(matmul(jnp.stack(leaves), masks.astype(coordinates.dtype)))
    return jax.tree.unflatten(structure, by_vertex).apply(Vec3.from_array(coordinates)).to_array()


def split_motions(coordinates: Array, reference: Array, masks: Array) -> tuple[Array, RigidMotion]:
    """Return the bodies in the poses of `reference`, and the motions that move them back."""
    to_reference = fit_motions(coordinates, reference, masks)
    motions = create_identities(len(masks), coordinates.dtype).relative_to(to_reference)
    return move_bodies(to_reference, coordinates, masks), motions


def select_motions(motions: RigidMotion, index: Array | int | slice) -> RigidMotion:
    return jax.tree.map(lambda leaf: leaf[index], motions)


def create_identities(count: int, dtype: jnp.dtype) -> RigidMotion:
    zeros = Vec3(*[jnp.zeros(count, dtype)] * 3)
    return RigidMotion(Rotation(jnp.ones(count, dtype), zeros), zeros)


def express_at_pivots(motions: RigidMotion, pivots: Array, length: Array) -> RigidMotion:
    """Return E `motions` in frames whose origins are the (E, 3) `pivots`, in units of `length`."""
    origins = Vec3.from_array(pivots.T)
    return RigidMotion(motions.rotation, (motions.apply(origins) - origins) / length)


def express_at_origin(motions: RigidMotion, pivots: Array, length: Array) -> RigidMotion:
    """Invert `express_at_pivots`."""
    scaled = RigidMotion(motions.rotation, motions.translation * length)
    return express_at_pivots(scaled, -pivots, jnp.ones_like(length))


def measure_root_poses(
    coordinates: Array, reference: Array, masks: Array
) -> tuple[Array, RigidMotion]:
    """Return the bodies in the poses of `reference`, and their C - 1 poses relative to the first.

    A pose's frame lies midway between the two centroids, and its unit is the bodies' radius.
    """
    coordinates = coordinates - compute_centroid(coordinates)
    aligned, motions = split_motions(coordinates, reference, masks)
    relative = select_motions(motions, slice(1, None)).relative_to(select_motions(motions, 0))
    return aligned, express_at_pivots(relative, *_get_root_frames(reference, masks))


def apply_root_poses(aligned: Array, poses: RigidMotion, reference: Array, masks: Array) -> Array:
    """Invert `measure_root_poses`, up to a rigid motion of the whole shape."""
    motions = express_at_origin(poses, *_get_root_frames(reference, masks))
    return move_bodies(motions, aligned, masks[1:])


def _get_root_frames(reference: Array, masks: Array) -> tuple[Array, Array]:
    centroids, radii = (
        compute_body_centroids(reference, masks),
        compute_body_radii(reference, masks),
    )
    length = jnp.sqrt(jnp.average(radii * radii, weights=masks.sum(axis=1).astype(radii.dtype)))
    return (centroids[0] + centroids[1:]) / 2, length


def exponentiate_twists(twists: Array) -> RigidMotion:
    """Return the motions of (..., 6) twists, which list the angular part first."""
    entries = jnp.unstack(twists, axis=-1)
    return RigidMotion.exp(Vec3(*entries[:3]), Vec3(*entries[3:]))


def compute_twists(motions: RigidMotion) -> Array:
    """Invert `exponentiate_twists`."""
    return jnp.stack(jax.tree.leaves(motions.log()), axis=-1)
