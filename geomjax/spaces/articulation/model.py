"""The relative poses that go with a shape, and how far a subject's are from those."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from geomjax._core.dtypes import matmul
from geomjax._core.varying_axes import unify_varying_axes
from geomjax.linalg.procrustes import align, compute_centroid
from geomjax.linalg.rigid_motions import RigidMotion
from geomjax.spaces.articulation.bodies import (
    compute_twists,
    create_identities,
    exponentiate_twists,
    express_at_origin,
    express_at_pivots,
    move_bodies,
    select_motions,
    split_motions,
)
from geomjax.spaces.articulation.gaps import ContactPairs, Contacts

type EncodedPose = Literal["none", "orientation", "all"]  # what a point holds of relative poses

_KEY_PREFIX = "articulation_"


class Skeleton(NamedTuple):
    """A tree of E joints between C bodies, each with the pose of a child relative to its parent.

    A pose is a twist (ω, u) at the joint's pivot, from the reference's pose, with u in `length`s.

    Attributes:
        reference: (3, V) centred coordinates.
        masks: (C, V) vertices of each body.
        joints: (E, 2) parent and child. The root is body 0, and parents precede their children.
        pivots: (E, 3) centres of the joints.
        length: The root mean square radius of a body.
        probes: (P,) vertices whose displacements describe a shape.
    """

    reference: Array
    masks: Array
    joints: Array
    pivots: Array
    length: Array
    probes: Array

    def decompose(self, coordinates: Array) -> tuple[Array, Array, Array]:
        """Return the bodies in the reference's poses, (3 P,) displacements and (E, 6) twists."""
        aligned, motions = split_motions(coordinates, self.reference, self.masks)
        parents, children = (select_motions(motions, bodies) for bodies in self.joints.T)
        poses = express_at_pivots(children.relative_to(parents), self.pivots, self.length)
        displacements = (aligned - self.reference)[:, self.probes] / self.length
        return aligned, displacements.ravel(), compute_twists(poses)

    def compose(self, aligned: Array, twists: Array) -> Array:
        """Invert `decompose`, up to a rigid motion of the whole shape."""

        def add_child(motions: RigidMotion, joint: tuple[Array, RigidMotion]) -> tuple[Any, None]:
            (parent, child), pose = joint
            motion = select_motions(motions, parent) @ pose
            return jax.tree.map(lambda x, y: x.at[child].set(y), motions, motion), None

        poses = express_at_origin(exponentiate_twists(twists), self.pivots, self.length)
        root = unify_varying_axes(create_identities(len(self.masks), aligned.dtype), poses)
        motions, _ = lax.scan(add_child, root, (self.joints, poses))
        return move_bodies(motions, aligned, self.masks)


class PoseRegression(NamedTuple):
    """The twist of each joint as an affine function of the displacements, with its residuals.

    Attributes:
        slopes: (E, 6, 3 P) coefficients.
        intercepts: (E, 6) twists at the reference.
        couplings: (E, 3, 3) slopes of the residual's linear part on its angular part.
        precisions: (E, 6, 6) inverse covariances of the residuals.
        centres: (E,) typical Mahalanobis distances of subjects that the regression has not seen.
        spreads: (E,) their robust standard deviations.
    """

    slopes: Array
    intercepts: Array
    couplings: Array
    precisions: Array
    centres: Array
    spreads: Array

    def predict(self, displacements: Array) -> Array:
        return self.intercepts + matmul(self.slopes, displacements)


class Articulation(NamedTuple):
    """What a model has learned of the relative poses. `contacts` is None if none are enforced."""

    skeleton: Skeleton
    regression: PoseRegression
    contacts: Contacts | None

    def predict_poses(self, coordinates: Array, keeps_orientations: bool) -> Array:
        """Move the bodies of (3, V) `coordinates` to the poses that go with their shapes."""
        centroid = compute_centroid(coordinates)
        aligned, displacements, given = self.skeleton.decompose(coordinates - centroid)
        twists = self.regression.predict(displacements)
        if keeps_orientations:
            shifts = matmul(self.regression.couplings, (given - twists)[:, :3, None])[..., 0]
            twists = jnp.hstack([given[:, :3], twists[:, 3:] + shifts])
        return align(self.skeleton.compose(aligned, twists), coordinates - centroid) + centroid

    def compute_outlyingness(self, coordinates: Array) -> Array:
        """Return the largest robust z-score of a joint's distance from its predicted pose."""
        regression = self.regression
        _, displacements, twists = self.skeleton.decompose(
            coordinates - compute_centroid(coordinates)
        )
        residuals = (twists - regression.predict(displacements))[..., None]
        squares = matmul(residuals.mT, matmul(regression.precisions, residuals))[:, 0, 0]
        return jnp.max((transform_distances(squares) - regression.centres) / regression.spreads)

    def to_arrays(self) -> dict[str, Array]:
        """Return the entries of a model file."""
        arrays = self.skeleton._asdict() | self.regression._asdict()
        if self.contacts:
            arrays |= self.contacts._asdict()
            arrays |= arrays.pop("pairs")._asdict()
        return {_KEY_PREFIX + name: array for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Articulation | None:
        """Invert `to_arrays`. Return None if `arrays` has no such entries."""

        def read_arrays(names: tuple[str, ...]) -> list[Array]:
            loaded = (arrays[_KEY_PREFIX + name] for name in names)
            return [jax.device_put(x.astype(float) if x.dtype.kind == "f" else x) for x in loaded]

        if f"{_KEY_PREFIX}joints" not in arrays:
            return None
        contacts = None
        if f"{_KEY_PREFIX}margins" in arrays:
            pairs = ContactPairs(*read_arrays(ContactPairs._fields))
            contacts = Contacts(pairs, *read_arrays(Contacts._fields[1:]))
        skeleton = Skeleton(*read_arrays(Skeleton._fields))
        return cls(skeleton, PoseRegression(*read_arrays(PoseRegression._fields)), contacts)


def transform_distances(squares: Any) -> Any:
    """Take the root of Mahalanobis distances, whose distribution is then nearly symmetric."""
    return abs(squares) ** 0.25
