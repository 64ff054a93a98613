"""The linear maps between surfaces and their coefficients. They are batched and differentiable.

NumPy operands are processed on the host in float64, and traced ones on the device.
"""

from functools import lru_cache
from math import isqrt
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.options import DEFAULT_SPHARM_DEGREE
from geomjax._core.spherical_harmonics import (
    MAX_DEGREE,
    convert_to_directions,
    evaluate_basis,
    list_degrees_and_orders,
)
from geomjax._core.validation import is_traced
from geomjax.batching.modes import as_array, get_array_module
from geomjax.descriptors.spharm.spherical_map import SphericalMap, locate_directions
from geomjax.errors import InputError

_MIN_LATITUDE_COUNT = 48  # of the quadrature of a mesh, which has detail of any degree


class Quadrature:
    """A Gauss-Legendre grid. It projects exactly if all degrees are under `latitude_count`.

    Attributes:
        directions: The (P, 3) unit vectors of the grid, latitude by latitude.
    """

    def __init__(self, degree: int, latitude_count: int):
        heights, weights = np.polynomial.legendre.leggauss(latitude_count)
        longitudes = np.pi / latitude_count * np.arange(2 * latitude_count)
        grid = np.meshgrid(heights, longitudes, indexing="ij")
        self.directions = convert_to_directions(*map(np.ravel, grid))
        degrees, orders = list_degrees_and_orders(degree)
        meridian = evaluate_basis(self.directions[:: len(longitudes)], degree)
        self._legendre = meridian[degrees * (degrees + 1) + np.abs(orders)] * weights
        angles = np.arange(degree + 1)[:, None] * longitudes
        self._fourier = np.vstack([np.sin(angles[:0:-1]), np.cos(angles)]) * longitudes[1]
        self._rows = degree + orders

    def project(self, values: Any) -> Any:
        """Return the (..., K, C) coefficients of (..., P, C) values at `directions`."""
        *batch_shape, _, column_count = values.shape
        values = values.reshape(*batch_shape, -1, self._fourier.shape[1], column_count)
        spectra = _contract("mp,...tpi->...mti", self._fourier, values)
        return _contract("kt,...kti->...ki", self._legendre, spectra[..., self._rows, :, :])


get_quadrature = lru_cache(8)(Quadrature)


def compute_spharm_coefficients(
    vertices: Float[ArrayLike, "*batch V 3"],
    spherical_map: SphericalMap,
    degree: int = DEFAULT_SPHARM_DEGREE,
) -> Float[ArrayLike, "*batch K 3"]:
    """Expand surfaces in spherical harmonics, over one fixed map to the sphere.

    The coefficients are the integrals of the piecewise linear coordinates against the orthonormal
    basis. They are linear in `vertices`, and can be traced by `jit`, `vmap` and `grad`.

    Args:
        vertices: (..., V, 3) vertices in correspondence with `spherical_map.mesh`.
        spherical_map: A converged map. It must not be traced.
        degree: The maximum degree, from 1 to 60.

    Returns:
        The (..., K, 3) coefficients, where K = (`degree` + 1)².

    Raises:
        InputError: If `degree` or the shape of `vertices` is invalid, or `spherical_map` is traced
            or has flipped triangles.

    Examples:
        >>> mesh = gj.descriptors.Spharm(np.eye(4, 3, -1)).to_mesh()
        >>> sphere = gj.descriptors.compute_spherical_map(mesh).value
        >>> batch = np.stack([mesh.vertices, 2 * mesh.vertices])
        >>> gj.descriptors.compute_spharm_coefficients(batch, sphere, 3).shape
        (2, 16, 3)
    """
    validate_degree(degree)
    if is_traced(spherical_map):
        raise InputError("spherical_map must not be traced. Use it as a closure variable.")
    points = as_array(vertices, float)
    if points.shape[-2:] != (expected := spherical_map.directions.shape):
        raise InputError(
            f"vertices must have shape (..., {expected[0]}, 3), as spherical_map.mesh has, "
            f"got {points.shape}."
        )
    quadrature = get_quadrature(degree, max(2 * (degree + 1), _MIN_LATITUDE_COUNT))
    corners, weights = locate_directions(spherical_map, quadrature.directions)
    return quadrature.project(_contract("pc,...pci->...pi", weights, points[..., corners, :]))


def evaluate_spharm(
    coefficients: Float[ArrayLike, "*batch K 3"], directions: Float[ArrayLike, "P 3"]
) -> Float[ArrayLike, "*batch P 3"]:
    """Evaluate expansions on the sphere. Both arguments can be traced.

    Args:
        coefficients: (..., K, 3) coefficients.
        directions: (P, 3) nonzero vectors, whose lengths are ignored.

    Returns:
        The (..., P, 3) points of the surfaces.

    Raises:
        InputError: If K is not a square of at least 4, or either shape is invalid.

    Examples:
        >>> sphere = np.sqrt(4 * np.pi / 3) * np.array([[0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0]])
        >>> gj.descriptors.evaluate_spharm(sphere, [[3.0, 0, 4]]).round(6).tolist()
        [[0.6, 0.0, 0.8]]
    """
    array, vectors = as_array(coefficients, float), as_array(directions, float)
    if vectors.ndim != 2 or vectors.shape[1] != 3:
        raise InputError(f"directions must have shape (P, 3), got {vectors.shape}.")
    xp = get_array_module(vectors)
    vectors = vectors / xp.linalg.norm(vectors, axis=1, keepdims=True)
    return _contract("kp,...ki->...pi", evaluate_basis(vectors, get_degree(array), xp), array)


def compute_spharm_power(
    coefficients: Float[ArrayLike, "*batch K 3"],
) -> Float[ArrayLike, "*batch degrees"]:
    """Compute the power of each degree, which no rotation of the surface or of the sphere changes.

    Args:
        coefficients: (..., K, 3) coefficients. They can be traced.

    Returns:
        The (..., degree + 1) mean squared lengths of each degree's terms over the sphere. Entry 0
        is the squared distance of the centroid from the origin. The others do not depend on the
        position, and add up to the mean squared radius.

    Raises:
        InputError: If K is not a square of at least 4, or the shape is invalid.

    Examples:
        >>> unit_sphere = np.sqrt(4 * np.pi / 3) * np.eye(4, 3, -1)
        >>> gj.descriptors.compute_spharm_power(unit_sphere).round(6).tolist()
        [0.0, 1.0]
    """
    array = as_array(coefficients, float)
    degrees = list_degrees_and_orders(get_degree(array))[0]
    weights = np.eye(degrees[-1] + 1)[degrees] / (4 * np.pi)
    return _contract("kl,...k->...l", weights, (array**2).sum(axis=-1))


def rotate_parameters(coefficients: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Return the (N, K, C) coefficients of u ↦ x(R u), for N expansions x and rotations R."""
    degree = isqrt(coefficients.shape[-2]) - 1
    quadrature = get_quadrature(degree, degree + 1)
    directions = (quadrature.directions @ rotations.mT).reshape(-1, 3)
    basis = evaluate_basis(directions, degree).T.reshape(len(rotations), -1, (degree + 1) ** 2)
    return quadrature.project(basis @ coefficients)


def get_degree(coefficients: Any) -> int:
    """Return the maximum degree of (..., K, 3) coefficients, after checking their shape."""
    shape = coefficients.shape
    if len(shape) < 2 or shape[-1] != 3 or shape[-2] < 4 or isqrt(shape[-2]) ** 2 != shape[-2]:
        raise InputError(
            f"coefficients must have shape (..., (degree + 1)², 3) with degree >= 1, got {shape}."
        )
    return isqrt(shape[-2]) - 1


def validate_degree(degree: int) -> None:
    if not isinstance(degree, int | np.integer) or not 1 <= degree <= MAX_DEGREE:
        raise InputError(f"degree must be an integer from 1 to {MAX_DEGREE}, got {degree!r}.")


def _contract(subscripts: str, first: Any, second: Any) -> Any:
    if is_traced((first, second)):
        return jnp.einsum(subscripts, first, second, precision="highest")
    return np.einsum(subscripts, first, second, optimize=True)
