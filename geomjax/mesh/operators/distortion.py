"""The distortion of a map from a surface into the plane."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from geomjax._core.dtypes import safe_sqrt
from geomjax._core.module import Module
from geomjax.mesh.operators.deformation_gradient import Cells


class Distortion(Module):
    """The distortion of each triangle by flattening, as `Chart.distortion` returns it.

    Args:
        triangles: The consistently oriented triangles of the surface.
        flat: The (3, V) flattened vertices, with z = 0.

    Attributes:
        stretches: (F, 2) largest and smallest principal stretches. The second is negative where the
            triangle is flipped.
        areas: (F,) areas on the surface.

    Examples:
        >>> mesh = gj.datasets.femur_cohort(12, 150)[0]
        >>> chart = gj.Chart(mesh)
        >>> distortion = chart.distortion(mesh, chart.flat)
        >>> distortion.stretches.shape == (len(mesh.faces), 2)
        True
    """

    stretches: Float[Array, "*N F 2"]
    areas: Float[Array, "*N F"]

    def __init__(self, triangles: Cells, flat: Float[Array, "3 V"]):
        g = triangles.compute_gradient(flat)
        conformal = 0.5 * safe_sqrt((g.a.x + g.b.y) ** 2 + (g.a.y - g.b.x) ** 2)
        shear = 0.5 * safe_sqrt((g.a.x - g.b.y) ** 2 + (g.a.y + g.b.x) ** 2)
        self.stretches = jnp.stack([conformal + shear, conformal - shear], axis=-1)
        self.areas = triangles.measure

    @property
    def strains(self) -> Float[Array, "*N F"]:
        """The root mean square of each triangle's two relative changes in length."""
        return safe_sqrt(jnp.mean((self.stretches - 1) ** 2, axis=-1))

    @property
    def mean_strain(self) -> Float[Array, "*N"]:
        """The area-weighted root mean square of `strains`."""
        return safe_sqrt(jnp.average(self.strains**2, axis=-1, weights=self.areas))

    @property
    def area_ratios(self) -> Float[Array, "*N F"]:
        """Each triangle's flattened area divided by its area on the surface."""
        return jnp.prod(self.stretches, axis=-1)

    @property
    def folded(self) -> Bool[Array, "*N F"]:
        """Whether each triangle is flipped in the plane."""
        return self.stretches[..., 1] < 0

    @property
    def folded_share(self) -> Float[Array, "*N"]:
        """The fraction of the surface area that is flipped in the plane."""
        return jnp.sum(self.areas * self.folded, axis=-1) / jnp.sum(self.areas, axis=-1)
