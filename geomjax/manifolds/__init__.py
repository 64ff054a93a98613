"""Manifolds with one interface."""

from geomjax.manifolds.base import Manifold, Point
from geomjax.manifolds.composite import Power, Product
from geomjax.manifolds.euclidean import Euclidean
from geomjax.manifolds.gl3 import GL3
from geomjax.manifolds.kendall import KendallManifold, SizeAndShapeManifold
from geomjax.manifolds.lie_group import LieGroup
from geomjax.manifolds.se3 import SE3
from geomjax.manifolds.so3 import SO3
from geomjax.manifolds.spd import SPD, SPD_METRICS, AffineInvariantSPD, LogCholeskySPD
from geomjax.manifolds.sphere import Sphere

__all__ = [
    "GL3",
    "SE3",
    "SO3",
    "SPD",
    "SPD_METRICS",
    "AffineInvariantSPD",
    "Euclidean",
    "KendallManifold",
    "LieGroup",
    "LogCholeskySPD",
    "Manifold",
    "Point",
    "Power",
    "Product",
    "SizeAndShapeManifold",
    "Sphere",
]
