import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import geomjax as gj
from geomjax.analysis import cross_validate_discriminant


@pytest.mark.parametrize("manifold", [None, gj.Euclidean(6)], ids=["descriptors", "points"])
def test_predictions_match_scikit_learn_pipeline(manifold, rng):
    groups = np.repeat([0, 1, 2], [10, 20, 15])
    points = (rng.normal(size=(45, 6)) + np.eye(3, 6)[groups]) * np.arange(6, 0, -1)
    result = cross_validate_discriminant(manifold, points, groups, n_modes=3, n_folds=5)
    classifier = LinearDiscriminantAnalysis(priors=np.full(3, 1 / 3))
    pipeline = make_pipeline(StandardScaler(with_std=manifold is None), PCA(3), classifier)
    folds = PredefinedSplit(result.folds)
    expected = cross_val_predict(pipeline, points, groups, cv=folds, method="predict_proba")
    assert_allclose(result.probabilities, expected, atol=1e-4)
    assert (result.confusion == confusion_matrix(groups, expected.argmax(axis=1))).all()
    assert_allclose(result.accuracy.value, balanced_accuracy_score(groups, result.predicted))


def test_persons_stay_in_one_fold(rng):
    persons = np.arange(120) // 4
    points = rng.normal(size=(30, 40))[persons] + 0.7 * rng.normal(size=(120, 40))
    result = cross_validate_discriminant(None, points, persons % 3, persons=persons)
    assert not np.ptp(result.folds.reshape(30, 4), axis=1).any()
    assert result.accuracy.low < 1 / 3 < result.accuracy.high
    with pytest.raises(gj.InputError, match="The group True has too few persons"):
        cross_validate_discriminant(None, points, persons == 0, persons=persons)
