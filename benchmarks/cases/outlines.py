"""Elliptic Fourier descriptors, and correspondence by description length."""

from functools import partial

import numpy as np
from harness import register_case
from outline_sets import HARMONIC_COUNT, load_outlines, time_descriptors

import geomjax as gj
from geomjax.descriptors.outlines import compute_elliptic_fourier, match_outlines, resample_outline

MOMOCS_COEFFICIENTS = [-143.1142910, 5.2925309, 22.9922936]  # a1 to a3 of the first bottle
BOX_BUMP_COUNT = 24


def count_flips(_, coefficients):
    """Count the minority in the sign of a1, and in that of the even harmonics' leading axis."""
    coefficients = np.array(coefficients)
    signs = np.sign(coefficients[:, 0, 0])
    even = coefficients[:, 1::2].reshape(len(signs), -1)
    signs = np.column_stack([signs, np.sign(even @ np.linalg.svd(even, full_matrices=False)[2][0])])
    return {"flipped": int(len(signs) - np.unique(signs, axis=0, return_counts=True)[1].max())}


def compare_with_momocs(context):
    """`correct` is by leave-one-out LDA on 8 principal components of all bottles."""
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.model_selection import LeaveOneOut, cross_val_score
    from sklearn.pipeline import make_pipeline

    outlines, groups = load_outlines("bottles")
    first = compute_elliptic_fourier(np.roll(outlines[0], 1, axis=0), 3, normalise=False)[:, 0]
    timings, coefficients = context.time_call(partial(compute_elliptic_fourier, outlines, 24))
    rows, classifier = coefficients.reshape(len(outlines), -1), LinearDiscriminantAnalysis()
    count_correct = partial(cross_val_score, y=groups, cv=LeaveOneOut())
    return timings | {
        "error": float(abs(first - MOMOCS_COEFFICIENTS).max()),
        "correct": int(count_correct(classifier, PCA(8).fit_transform(rows)).sum()),
        "correct_with_pca_in_folds": int(
            count_correct(make_pipeline(PCA(8), classifier), rows).sum()
        ),
    }


def generate_box_bumps():
    """Return boxes of 2 by 1 with a semicircular bump, each with a random start and rotation."""
    rng, outlines = np.random.default_rng(0), []
    for position in np.linspace(0.45, 1.55, BOX_BUMP_COUNT):
        bump = position + 1j + 0.25 * np.exp(1j * np.linspace(0, np.pi, 30))
        curve = np.roll([0, 2, 2 + 1j, *bump, 1j], rng.integers(34)) * np.exp(7j * rng.random())
        outlines.append(np.column_stack([curve.real, curve.imag]))
    return outlines


def measure_box_bump(method, context):
    """`gap` is the largest distance of an input from its result. A lost bump would give 0.25."""
    from scipy.spatial import KDTree

    outlines = generate_box_bumps()
    timings, points = context.time_call(partial(match_outlines, outlines, method=method), repeats=1)
    model = gj.fit_model(gj.Kendall(*points.shape[1:]), points)
    pairs = zip(resample_outline(outlines, 1000), resample_outline(points, 4000), strict=True)
    return timings | {
        "leakage_percent": float(100 * (1 - model.variances[0] / model.total_variance)),
        "gap": max(float(KDTree(result).query(source)[0].max()) for source, result in pairs),
    }


def prepare_descriptors(outlines):
    return partial(compute_elliptic_fourier, outlines, HARMONIC_COUNT)


for name in "mosquito_wings", "bottles":
    register_case(
        f"outlines/fourier.{name}",
        partial(time_descriptors, prepare=prepare_descriptors),
        group="outlines",
        assess=count_flips,
        goal="speedup 10, flipped 0",
        needs_data=True,
    )
register_case(
    "outlines/momocs", compare_with_momocs, group="outlines", goal="correct 36", needs_data=True
)
for method, goal in ("arc-length", ""), ("description-length", "leakage_percent 0.34"):
    register_case(
        f"outlines/box_bump.{method}",
        partial(measure_box_bump, method),
        group="outlines",
        goal=goal,
    )
