"""Outlines as their elliptic Fourier coefficients, which need no correspondence."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from geomjax._core.options import DEFAULT_HARMONIC_COUNT, SCALE_MODES
from geomjax._core.validation import host_only
from geomjax.descriptors.outlines import align_elliptic_fourier, invert_elliptic_fourier
from geomjax.descriptors.outlines.alignment import find_mean_spectrum
from geomjax.descriptors.outlines.polygons import Outlines, stack_outlines
from geomjax.descriptors.outlines.series import compute_spectra, to_coefficients
from geomjax.errors import InputError
from geomjax.manifolds import Euclidean
from geomjax.mesh import Mesh
from geomjax.solvers import Solution
from geomjax.spaces.representation import Representation, SpaceState


class EllipticFourier(Representation):
    """Planar outlines as their Fourier coefficients, aligned to the mean by least squares.

    A shape is an outline with any number of points, or its (H, 4) coefficients. A point is the
    coefficients divided by √2, so that a distance is the root mean square distance between two
    outlines. `decode` returns coefficients, and `to_mesh` samples them as an outline.

    Args:
        outlines: The outlines whose mean becomes the reference: one, or several.
        n_harmonics: The number of harmonics, H.
        scale: "remove" to scale every outline to a root mean square radius of 1, or "keep".
        closed: Whether an edge joins each outline's last point to its first.

    Attributes:
        reference: The (H, 4) coefficients to which outlines are aligned.

    Raises:
        InputError: If an outline is not finite or has no length, or an option is invalid.
        ConvergenceError: If the mean does not converge.

    Examples:
        >>> triangles = [np.array([[0, 0], [4, 0], [x, 2]]) for x in (0.0, 0.5, 1.0)]
        >>> gj.spaces.EllipticFourier(triangles, 8).prepare(triangles).shape
        (3, 8, 4)
    """

    name: ClassVar[str] = "elliptic-fourier"

    reference: Array
    scale: str = eqx.field(static=True)
    closed: bool = eqx.field(static=True)

    @host_only()
    def __init__(
        self,
        outlines: Outlines,
        n_harmonics: int = DEFAULT_HARMONIC_COUNT,
        *,
        scale: str = "remove",
        closed: bool = True,
    ):
        if scale not in SCALE_MODES:
            raise InputError(f"scale must be 'keep' or 'remove', got {scale!r}.")
        spectra = compute_spectra(stack_outlines(outlines)[0], n_harmonics, closed)
        self.reference = jnp.asarray(to_coefficients(find_mean_spectrum(spectra, closed)), float)
        self.scale, self.closed = scale, bool(closed)

    @property
    def manifold(self) -> Euclidean:
        return Euclidean(*self.input_shape)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.reference.shape

    def prepare(self, vertices: Any) -> Array:
        """Return the coefficients of one outline or of several. This can be traced.

        Args:
            vertices: Outlines, as for `compute_elliptic_fourier`. Coefficients are returned as
                they are.

        Raises:
            InputError: If an outline is not finite or has no length, or an array has another shape.
        """
        vertices = getattr(vertices, "stored", vertices)
        first = vertices[0] if isinstance(vertices, Sequence) and len(vertices) else vertices
        if isinstance(first, Mesh) or np.shape(first)[-1:] == (2,):
            curves, is_batch = stack_outlines(vertices)
            spectra = compute_spectra(curves, len(self.reference), self.closed)
            vertices = to_coefficients(spectra if is_batch else spectra[0])
        return super().prepare(vertices)

    def encode_one(self, shape: Array) -> Array:
        aligned = jnp.asarray(align_elliptic_fourier(shape, self.reference, closed=self.closed))
        return aligned / (jnp.linalg.norm(aligned) if self.scale == "remove" else 2**0.5)

    def reconstruct_one(self, point: Array) -> Solution[Array]:
        return Solution.exact(point * 2**0.5)

    def to_mesh(self, shape: ArrayLike) -> Mesh:
        """Return 128 points on the outline that has the (H, 4) coefficients `shape`."""
        return Mesh(invert_elliptic_fourier(shape, closed=self.closed))

    def get_state(self) -> SpaceState:
        header = {"choices": {"scale": self.scale, "closed": self.closed}}
        return SpaceState(header, {"reference": self.reference})

    @classmethod
    def from_state(cls, state: SpaceState) -> Self:
        choices, reference = state.header["choices"], jnp.asarray(state.arrays["reference"], float)
        outline = invert_elliptic_fourier(reference, closed=choices["closed"])
        space = cls(outline, len(reference), scale=choices["scale"], closed=choices["closed"])
        return eqx.tree_at(lambda x: x.reference, space, reference)
