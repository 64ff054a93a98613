"""Planar outlines with any number of points: Fourier descriptors and correspondence."""

from geomjax.descriptors.outlines.alignment import align_elliptic_fourier
from geomjax.descriptors.outlines.correspondence import match_outlines
from geomjax.descriptors.outlines.fourier import (
    compute_elliptic_fourier,
    compute_open_fourier,
    invert_elliptic_fourier,
)
from geomjax.descriptors.outlines.masks import extract_outlines
from geomjax.descriptors.outlines.polygons import resample_outline

__all__ = [
    "align_elliptic_fourier",
    "compute_elliptic_fourier",
    "compute_open_fourier",
    "extract_outlines",
    "invert_elliptic_fourier",
    "match_outlines",
    "resample_outline",
]
