"""The geometry of landmarks: thin-plate splines, sliding semilandmarks and bilateral symmetry."""

from geomjax.morphometrics.grids import DeformationGrid, compute_deformation_grid
from geomjax.morphometrics.mesh_warping import warp_mesh, warp_sequence
from geomjax.morphometrics.sliding import slide_semilandmarks
from geomjax.morphometrics.splines import (
    PrincipalWarps,
    compute_bending_energy,
    compute_bending_energy_matrix,
    compute_principal_warps,
    warp_points,
)
from geomjax.morphometrics.symmetry import (
    SymmetryComponents,
    decompose_matching_symmetry,
    decompose_object_symmetry,
)
from geomjax.morphometrics.symmetry_anova import SymmetryAnova, compute_symmetry_anova

__all__ = [
    "DeformationGrid",
    "PrincipalWarps",
    "SymmetryAnova",
    "SymmetryComponents",
    "compute_bending_energy",
    "compute_bending_energy_matrix",
    "compute_deformation_grid",
    "compute_principal_warps",
    "compute_symmetry_anova",
    "decompose_matching_symmetry",
    "decompose_object_symmetry",
    "slide_semilandmarks",
    "warp_mesh",
    "warp_points",
    "warp_sequence",
]
