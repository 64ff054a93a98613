"""Quasi-isometric flattening: decoding fundamental coordinates with zero curvature."""

import typing

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from geomjax._core.dtypes import cast
from geomjax._core.module import Module
from geomjax._core.validation import is_traced
from geomjax.batching import map_items
from geomjax.errors import InputError
from geomjax.linalg.algebra import Sym2, Vec3
from geomjax.linalg.rotations import Rotation
from geomjax.mesh import Mesh
from geomjax.mesh.correspondence import Shapes
from geomjax.mesh.operators import conformal
from geomjax.mesh.operators.distortion import Distortion
from geomjax.mesh.operators.triangles import Triangles
from geomjax.mesh.topology import find_interior_edges, get_cell_name, orient_faces
from geomjax.solvers import Solution
from geomjax.spaces.fcm import FundamentalCoordinates
from geomjax.spaces.fcm_energy import Start, reconstruct_vertices
from geomjax.sparse.segment_sum import put_indices, take

_MAX_FOLDED_FRACTION = 0.02  # of the area; with more flipped triangles, flattening fails


def flatten(mesh: Mesh) -> Float[Array, "V 2"]:
    """Flatten an open surface with minimal strain (Ambellan's thesis, section 3.6.2).

    The vertex order is kept, so `mesh.faces` and per-vertex values still apply. A `Chart` also
    gives the distortion, and flattens under `jit`.

    Args:
        mesh: A triangle mesh with a boundary.

    Returns:
        (V, 2) positions, with the long axis along x and the connected components side by side.

    Raises:
        InputError: If `mesh` is closed or has no triangles, or over 2% of its area would be
            flipped.
        ConvergenceError: If the minimisation does not converge.

    Examples:
        >>> vertices = np.array([[0.0, 0, 0], [2, 0, 0], [0, 1, 0], [2, 1, 0.5]])
        >>> patch = gj.Mesh(vertices, np.array([[0, 1, 2], [1, 3, 2]]))
        >>> gj.flatten(patch).shape
        (4, 2)
    """
    return Chart(mesh).flat


class _Unfolding(Module):
    space: FundamentalCoordinates  # with consistently oriented triangles
    sides: Array  # the two triangle sides at each interior edge
    angles: Array  # the initial rotation of each triangle's frame

    def __init__(self, mesh: Mesh):
        faces = orient_faces(mesh.faces)
        self.space = FundamentalCoordinates(Mesh(mesh.vertices, faces, structures=mesh.structures))
        self.sides = put_indices(find_interior_edges(faces))
        boundary_loops = conformal.find_boundary_loops(
            faces, np.asarray(self.space.poisson.component_masks)
        )
        triangles = typing.cast(Triangles, self.space.cells)
        angles = conformal.compute_conformal_angles(
            np.asarray(self.space.centred), triangles, boundary_loops
        )
        self.angles = jnp.asarray(angles)


class Chart(Module):
    """The flattening of a surface, and of other surfaces in correspondence with it.

    Args:
        mesh: A concrete triangle mesh with a boundary.

    Attributes:
        flat: The (V, 2) positions of `mesh`, as `flatten` returns them.

    Raises:
        InputError: If `mesh` is closed or has no triangles, or over 2% of its area would be
            flipped.

    Examples:
        >>> vertices = np.array([[0.0, 0, 0], [2, 0, 0], [0, 1, 0], [2, 1, 0.5]])
        >>> patch = gj.Mesh(vertices, np.array([[0, 1, 2], [1, 3, 2]]))
        >>> chart = gj.Chart(patch)
        >>> bool(chart.distortion(patch, chart.flat).mean_strain < 1e-3)
        True
    """

    flat: Float[Array, "V 2"]
    _unfolding: _Unfolding

    def __init__(self, mesh: Mesh):
        if not isinstance(mesh, Mesh) or get_cell_name(mesh.faces) != "triangles":
            raise InputError("mesh must be a Mesh of triangles.")
        if is_traced(mesh):
            raise InputError(
                "mesh must be concrete. Under jit, build a Chart first and call its flatten method."
            )
        self._unfolding = _Unfolding(mesh)
        space = self._unfolding.space
        solution, distortion = _unfold(self._unfolding, space.centred)
        remedy = "If it is a tube, cut it open lengthwise; otherwise select a flatter patch."
        if (folded_fraction := float(distortion.folded_share)) > _MAX_FOLDED_FRACTION:
            raise InputError(
                f"When flattened, {folded_fraction:.0%} of the surface folds over. {remedy}"
            )
        flat = np.asarray(solution.value_or_raise("The flattening", remedy))[:2].T
        self.flat = jnp.asarray(
            conformal.arrange_components(flat, np.asarray(space.poisson.component_masks))
        )

    def flatten(self, shapes: Shapes) -> Array:
        """Return the (V, 2) or (N, V, 2) positions of `shapes`, aligned to `flat`, or NaN."""
        shapes = self._unfolding.space.prepare(shapes)
        return map_items(_flatten, self, shapes, batched=shapes.ndim == 3)

    def distortion(self, shapes: Shapes, flat: ArrayLike) -> Distortion:
        """Return the distortion from `shapes` to their (V, 2) or (N, V, 2) positions `flat`."""
        shapes, positions = self._unfolding.space.prepare(shapes), jnp.asarray(flat)
        if positions.shape != (expected := (*shapes.shape[:-1], 2)):
            raise InputError(f"Expected positions of shape {expected}, got {positions.shape}.")
        corners = self._unfolding.space.cells.corners
        return map_items(
            _compute_distortion, corners, (shapes, positions), batched=shapes.ndim == 3
        )


@jax.jit
def _unfold(unfolding: _Unfolding, vertices: Array) -> tuple[Solution[Array], Distortion]:
    """The (3, V) flat shape, in an arbitrary pose in the plane z = 0."""
    poisson, dual = unfolding.space.poisson.with_centred_reference(vertices), unfolding.space.dual
    triangles = typing.cast(Triangles, poisson.cells)
    # A corner's basis gradient is normal to the opposite side. Unfolded, the two are antiparallel.
    (xi, xj), (yi, yj) = take(
        (triangles.basis_gradient_x, triangles.basis_gradient_y), unfolding.sides
    )
    transitions = _rotate_about_z(jnp.arctan2(xi * yj - yi * xj, -xi * xj - yi * yj))
    start = Start(_rotate_about_z(unfolding.angles), vertices.T, jnp.asarray(True))
    unstretched = Sym2(*jnp.zeros((3, len(unfolding.angles)), vertices.dtype))
    solution = reconstruct_vertices(poisson, dual, transitions, unstretched, start)
    return solution, Distortion(triangles, solution.value)


def _flatten(chart: Chart, vertices: Array) -> Array:
    chart = cast(chart, vertices.dtype)
    solution, distortion = _unfold(chart._unfolding, vertices)
    x = chart._unfolding.space.restore_pose(solution.value, _embed_in_3d(chart.flat))
    return jnp.where(
        solution.converged & (distortion.folded_share <= _MAX_FOLDED_FRACTION), x[:2].T, jnp.nan
    )


def _compute_distortion(corners: Array, pair: tuple[Array, Array]) -> Distortion:
    return Distortion(Triangles(pair[0].T, corners), _embed_in_3d(pair[1]))


def _rotate_about_z(angle: Array) -> Rotation:
    return Rotation.exp(Vec3(jnp.zeros_like(angle), jnp.zeros_like(angle), angle))


def _embed_in_3d(flat: Array) -> Array:
    return jnp.pad(flat.T, [(0, 1), (0, 0)])
