"""Linear discriminant analysis of any number of groups, with cross-validation."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from geomjax._core.blas import limit_blas_threads
from geomjax._core.validation import host_only, validate_integer
from geomjax.analysis.classification import estimate_accuracy_interval
from geomjax.analysis.intervals import Estimate
from geomjax.errors import InputError
from geomjax.manifolds import Manifold, Point
from geomjax.stats.canonical_variates import select_mode_count
from geomjax.stats.inference.coordinates import (
    compute_column_scales,
    compute_coordinates,
    compute_singular_pairs,
    validate_descriptors,
)
from geomjax.stats.inference.duplicates import merge_duplicates
from geomjax.stats.inference.hypotheses import validate_groups
from geomjax.stats.inference.persons import assign_folds
from geomjax.stats.mean import find_mean_or_raise
from geomjax.stats.samples import validate_batch


class Discrimination(NamedTuple):
    """The predictions for N subjects in G groups, each by a classifier fitted without its person.

    Attributes:
        labels: The G labels, in sorted order.
        predicted: The (N,) most probable labels.
        probabilities: The (N, G) posterior probabilities, for equal prior probabilities.
        confusion: The (G, G) numbers of subjects, by true group and then by predicted group.
        accuracy: The mean of the groups' sensitivities, so that chance is 1 / G.
        folds: The (N,) fold of each subject.

    Examples:
        >>> points = np.random.default_rng(0).normal([[0, 0], [20, 0], [0, 20]] * 10)
        >>> gj.analysis.cross_validate_discriminant(None, points, [*"abc"] * 10).confusion.tolist()
        [[10, 0, 0], [0, 10, 0], [0, 0, 10]]
    """

    labels: tuple[Any, ...]
    predicted: np.ndarray
    probabilities: Float[np.ndarray, "N G"]
    confusion: Int[np.ndarray, "G G"]
    accuracy: Estimate
    folds: Int[np.ndarray, " N"]


@host_only()
def cross_validate_discriminant(
    manifold: Manifold | None,
    points: Point,
    groups: ArrayLike,
    *,
    persons: Any = None,
    n_modes: int | None = None,
    n_folds: int = 10,
    seed: int = 0,
) -> Discrimination:
    """Cross-validate scikit-learn's linear discriminant analysis on principal components.

    The mean, the standardisation of descriptors and the components are fitted to each training set.

    Args:
        manifold: The manifold of the points, or None for descriptors, which are standardised.
        points: A batch of N points, or (N, K) descriptors.
        groups: (N,) labels with at least two distinct values.
        persons: (N,) identifiers. A person's rows share a fold, as do near-identical rows.
        n_modes: The number of principal components, as for `stats.compute_canonical_variates`.
        n_folds: The number of folds, which are stratified by group. With N or more, each person is
            held out alone.
        seed: The seed of the folds.

    Returns:
        A `Discrimination`.

    Raises:
        InputError: If a training set lacks a group, or an option is out of range.
        ConvergenceError: If a mean does not converge.

    Examples:
        >>> points = np.random.default_rng(0).normal(size=(20, 2)) + [[0, 0], [9, 0]] * 10
        >>> gj.analysis.cross_validate_discriminant(None, points, [*"ab"] * 10).accuracy.value
        1.0
    """
    validate_integer("n_folds", n_folds, 2)
    if manifold is None:
        points = validate_descriptors(points)
    else:
        mean = find_mean_or_raise(manifold, points := validate_batch(points))

    def compute_features(is_training: np.ndarray | None) -> np.ndarray:
        if manifold is None:
            return points * compute_column_scales(
                points if is_training is None else points[is_training]
            )
        if is_training is None:
            return compute_coordinates(manifold, mean, points)
        fold_mean = find_mean_or_raise(manifold, points, is_training, start=mean)
        return compute_coordinates(manifold, fold_mean, points, is_training)

    person = merge_duplicates(compute_features(None), persons)
    labels, group_index = validate_groups(groups, len(person))
    [folds] = assign_folds(group_index, person, n_folds, seed, 1)
    for index, label in enumerate(labels):
        if len(np.unique(folds[group_index == index])) < 2:
            raise InputError(f"The group {label} has too few persons to train and to test.")
    probabilities = np.empty((len(person), len(labels)))
    with limit_blas_threads():
        for fold in np.unique(folds):
            features = compute_features(is_training := folds != fold)
            probabilities[~is_training] = _predict_fold(features, group_index, is_training, n_modes)

    predicted, confusion = probabilities.argmax(axis=1), np.zeros((len(labels),) * 2, int)
    np.add.at(confusion, (group_index, predicted), 1)
    sensitivities = confusion.diagonal() / confusion.sum(axis=1)
    accuracy = estimate_accuracy_interval(sensitivities.mean(), group_index, person)
    predicted_labels = np.array(labels)[predicted]
    return Discrimination(labels, predicted_labels, probabilities, confusion, accuracy, folds)


def _predict_fold(
    features: np.ndarray, group_index: np.ndarray, is_training: np.ndarray, n_modes: int | None
) -> np.ndarray:
    """Return the probabilities of the other rows than `is_training`."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    centred, targets = features - features[is_training].mean(axis=0), group_index[is_training]
    axes = compute_singular_pairs(centred[is_training])[0]
    components = centred @ axes[: select_mode_count(n_modes, len(axes), targets)].T
    group_count = targets.max() + 1
    classifier = LinearDiscriminantAnalysis(priors=np.full(group_count, 1 / group_count))
    return classifier.fit(components[is_training], targets).predict_proba(components[~is_training])
