"""Statistics on any manifold."""

from geomjax.stats.bezier import BezierSpline, fit_bezier_spline
from geomjax.stats.canonical_variates import CanonicalVariates, compute_canonical_variates
from geomjax.stats.covariates import DesignMatrix, design_matrix
from geomjax.stats.distances import pairwise_distances
from geomjax.stats.inference.hypotheses import (
    GroupComparison,
    Significance,
    compare_groups,
    covariation_test,
    regression_test,
)
from geomjax.stats.inference.multiple_groups import (
    Contrast,
    MultipleGroupComparison,
    compare_multiple_groups,
)
from geomjax.stats.mean import frechet_mean
from geomjax.stats.median import geometric_median
from geomjax.stats.pca.geodesics import PrincipalGeodesics, principal_geodesics
from geomjax.stats.pca.probabilistic import ProbabilisticPCA, probabilistic_pca
from geomjax.stats.pca.tangent import TangentPCA, tangent_pca
from geomjax.stats.pls import Covariation, partial_least_squares
from geomjax.stats.procrustes import (
    Alignment,
    Superimposition,
    centroid_size,
    generalised_procrustes,
    procrustes,
    procrustes_distance,
)
from geomjax.stats.projection import project_to_geodesic
from geomjax.stats.regression import Regression, geodesic_regression
from geomjax.stats.trajectories import Trajectories, fit_trajectories

__all__ = [
    "Alignment",
    "BezierSpline",
    "CanonicalVariates",
    "Contrast",
    "Covariation",
    "DesignMatrix",
    "GroupComparison",
    "MultipleGroupComparison",
    "PrincipalGeodesics",
    "ProbabilisticPCA",
    "Regression",
    "Significance",
    "Superimposition",
    "TangentPCA",
    "Trajectories",
    "centroid_size",
    "compare_groups",
    "compare_multiple_groups",
    "compute_canonical_variates",
    "covariation_test",
    "design_matrix",
    "fit_bezier_spline",
    "fit_trajectories",
    "frechet_mean",
    "generalised_procrustes",
    "geodesic_regression",
    "geometric_median",
    "pairwise_distances",
    "partial_least_squares",
    "principal_geodesics",
    "probabilistic_pca",
    "procrustes",
    "procrustes_distance",
    "project_to_geodesic",
    "regression_test",
    "tangent_pca",
]
