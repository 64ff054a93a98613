"""The Laplace-Beltrami spectrum, and the descriptors that derive from it."""

from geomjax.descriptors.spectra.laplace_spectrum import LaplaceSpectrum, compute_laplace_spectrum
from geomjax.descriptors.spectra.shape_dna import compute_shape_dna
from geomjax.descriptors.spectra.signatures import (
    compute_heat_kernel_signature,
    compute_wave_kernel_signature,
)

__all__ = [
    "LaplaceSpectrum",
    "compute_heat_kernel_signature",
    "compute_laplace_spectrum",
    "compute_shape_dna",
    "compute_wave_kernel_signature",
]
