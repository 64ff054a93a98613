"""The scikit-learn transformer."""

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import geomjax as gj
from tests.helpers.rounding import assert_scores_close, assert_within_rounding


def test_shape_scores_works_in_a_grid_search(femurs, diseased):
    step = gj.ShapeScores(gj.FundamentalCoordinates(femurs[0]), 4)
    pipeline = make_pipeline(step, StandardScaler(), SVC(kernel="linear"))
    search = GridSearchCV(pipeline, {"shapescores__omega": [1.0, 3.0]}, cv=2, error_score="raise")
    fitted = search.fit(femurs, diseased).best_estimator_[0]
    assert search.score(femurs, diseased) == 1

    model = gj.fit_model(step.space.with_metric(omega=fitted.omega), femurs, 4)
    scores = fitted.transform(femurs.vertices.reshape(12, -1))
    assert_scores_close(scores, model.scores(femurs), model)
    assert_within_rounding(fitted.inverse_transform(scores), model.shape(scores))
    with pytest.raises(gj.BadSubjects, match="shape 0"):
        fitted.transform(np.nan * femurs.vertices)
