"""NumPy, SciPy, scikit-learn and statsmodels."""

from functools import partial

import numpy as np
from harness import register_peer


def decompose_polar(namespace, matrices):
    """Return the polar factors by SVD. `namespace` is `numpy` or `jax.numpy`."""
    left, values, right = namespace.linalg.svd(matrices)
    return left @ right, (right.swapaxes(1, 2) * values[:, None]) @ right


def apply_spectral(namespace, function, matrices):
    values, vectors = namespace.linalg.eigh(matrices)
    return (vectors * function(values)[:, None]) @ vectors.swapaxes(1, 2)


def compute_centroid_sizes(landmarks):
    return np.linalg.norm(landmarks - landmarks.mean(axis=1, keepdims=True), axis=(1, 2))


NUMPY = register_peer("numpy")
for operation, prepare in {
    "polar": lambda data: partial(decompose_polar, np, data.matrices),
    "spd_exp": lambda data: partial(apply_spectral, np, np.exp, data.spd_matrices),
    "spd_log": lambda data: partial(apply_spectral, np, np.log, data.spd_matrices),
    "centroid_size": lambda data: partial(compute_centroid_sizes, data.landmarks),
}.items():
    NUMPY.register_function(operation, prepare)


def prepare_scipy_call(operation, data):
    from scipy import linalg, sparse, stats
    from scipy.sparse.linalg import cg
    from scipy.spatial.transform import Rotation

    count, subset = len(data.vectors), data.matrices[:101]
    laplacian = sparse.diags_array(
        [2.1, -1, -1, -1, -1],
        offsets=[0, 1, -1, count - 1, 1 - count],
        shape=(count, count),
        dtype=data.dtype,
    )
    scores = data.scores[:, 0]
    return {
        "so3_exp": lambda: Rotation.from_rotvec(data.vectors).as_matrix(),
        "so3_log": lambda: Rotation.from_matrix(data.rotations).as_rotvec(),
        "gl_exp": partial(linalg.expm, data.matrices),
        "gl_log": (lambda: list(map(linalg.logm, subset)), len(subset) / count),
        "cg": partial(cg, laplacian.tocsr(), data.vectors[:, 0]),
        "separation": partial(stats.mannwhitneyu, scores[data.groups], scores[~data.groups]),
    }[operation]


SCIPY = register_peer("scipy")
for operation in "so3_exp", "so3_log", "gl_exp", "gl_log", "cg", "separation":
    SCIPY.register_function(operation, partial(prepare_scipy_call, operation))


def prepare_classification(data):
    from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
    from sklearn.svm import LinearSVC

    def classify():
        for fraction in np.arange(1, 10) / 10:
            splits = StratifiedShuffleSplit(10, train_size=fraction, random_state=0)
            cross_val_score(LinearSVC(), data.scores, data.groups, cv=splits)

    return classify, 10 / 200  # geomjax draws 200 splits.


def prepare_mixture(data):
    from sklearn.mixture import GaussianMixture

    mixture = GaussianMixture(2, tol=1e-5, max_iter=1000, n_init=5, random_state=0)
    return partial(mixture.fit, data.scores[:, :2])


SKLEARN = register_peer("scikit-learn")
SKLEARN.register_function("classify", prepare_classification)
SKLEARN.register_function("fit_mixture", prepare_mixture)


def prepare_logistic_regression(data):
    from statsmodels.api import Logit, add_constant

    return lambda: Logit(data.groups, add_constant(data.scores[:, 0])).fit(disp=0)


register_peer("statsmodels").register_function("fit_risk", prepare_logistic_regression)
