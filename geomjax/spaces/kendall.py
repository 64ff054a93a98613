"""Shapes as configurations of landmarks, with or without their size."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from geomjax.errors import InputError
from geomjax.manifolds.kendall import Configurations, KendallManifold, SizeAndShapeManifold
from geomjax.mesh import Mesh
from geomjax.solvers import Solution
from geomjax.spaces.base import ShapeSpace


class LandmarkSpace(ShapeSpace):
    """A space in which each pair of shapes is aligned anew, so that no distance needs a reference.

    The reference only sets the pose of decoded shapes. If none is given, it is all zeros, and
    decoded shapes keep the pose of their points.
    """

    configurations: ClassVar[type[Configurations]]
    fixed_scale: ClassVar[str]

    def __init__(self, n_landmarks: int | Mesh, dim: int | None = None, *, pose: str | None = None):
        if pose == "remove":
            raise InputError(
                f"{type(self).__name__} requires pose='keep', because it aligns all landmarks "
                "together. Use PointDistribution to remove the relative poses."
            )
        if isinstance(n_landmarks, Mesh) and dim is None:
            reference = n_landmarks
        elif isinstance(n_landmarks, int | np.integer) and dim is not None:
            reference = Mesh(
                np.zeros((self.configurations(int(n_landmarks), dim).n_landmarks, dim))
            )
        else:
            raise InputError(
                "Expected a reference Mesh alone, or the integers n_landmarks and dim; got "
                f"n_landmarks={type(n_landmarks).__name__} and dim={dim}."
            )
        super().__init__(reference, pose=pose)
        _ = self.manifold  # validates the number of landmarks

    @property
    def manifold(self) -> Configurations:
        return self.configurations(len(self.centred), self.centred.shape[1])

    @property
    def keeps_size(self) -> bool:
        return self.fixed_scale == "keep"

    def describe_defect(self, shape: np.ndarray, is_reference: bool = False) -> str | None:
        if not is_reference and not np.ptp(shape, axis=0).any():
            return "all its landmarks lie at one point"
        return super().describe_defect(shape, is_reference)

    def encode_coordinates(self, coordinates: Array) -> Array:
        return self.manifold.from_matrix(coordinates.T)

    def reconstruct_coordinates(self, point: Array) -> Solution[Array]:
        target = jnp.where(jnp.any(self.centred != 0), self.centred.T, lax.stop_gradient(point))
        return Solution.exact(self.restore_pose(point, target))


class Kendall(LandmarkSpace):
    """Kendall's shape space: landmarks up to translation, rotation and scale.

    `Kendall(n_landmarks, dim)` decodes to unit centroid size. `Kendall(mesh)`, and the space of a
    fitted model, decode to the pose and size of their reference. See Kendall, Statistical
    Science (1989).

    Args:
        n_landmarks: The number of landmarks, or a reference `Mesh`.
        dim: The number of axes, 2 or 3. It must be None with a `Mesh`.
        pose: "keep" or None. The relative poses of structures are always a part of the point.

    Raises:
        InputError: If there are too few landmarks, or the arguments have neither form.

    Examples:
        >>> square = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        >>> space = gj.Kendall(4, 2)
        >>> round(float(space.manifold.dist(space.encode(square), space.encode(2 * square))), 2)
        0.0
    """

    name: ClassVar[str] = "kendall"
    fixed_scale: ClassVar[str] = "remove"
    configurations: ClassVar[type[Configurations]] = KendallManifold


class SizeAndShape(LandmarkSpace):
    """Landmarks up to translation and rotation: d is the Euclidean distance after a rigid fit.

    Args:
        n_landmarks: The number of landmarks, or a reference `Mesh`.
        dim: The number of axes, 2 or 3. It must be None with a `Mesh`.
        pose: "keep" or None. The relative poses of structures are always a part of the point.

    Raises:
        InputError: If there are too few landmarks, or the arguments have neither form.

    Examples:
        >>> square = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        >>> space = gj.SizeAndShape(4, 2)
        >>> round(float(space.manifold.dist(space.encode(square), space.encode(2 * square))), 2)
        1.41
    """

    name: ClassVar[str] = "size-and-shape"
    fixed_scale: ClassVar[str] = "keep"
    configurations: ClassVar[type[Configurations]] = SizeAndShapeManifold
