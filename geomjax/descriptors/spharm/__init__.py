"""Spherical harmonic (SPHARM) descriptions of closed surfaces of genus 0."""

from geomjax.descriptors.spharm.alignment import align_spharm
from geomjax.descriptors.spharm.expansion import Spharm, fit_spharm, sample_spharm
from geomjax.descriptors.spharm.spherical_map import SphericalMap, compute_spherical_map
from geomjax.descriptors.spharm.transform import (
    compute_spharm_coefficients,
    compute_spharm_power,
    evaluate_spharm,
)

__all__ = [
    "Spharm",
    "SphericalMap",
    "align_spharm",
    "compute_spharm_coefficients",
    "compute_spharm_power",
    "compute_spherical_map",
    "evaluate_spharm",
    "fit_spharm",
    "sample_spharm",
]
