"""Classification and metric selection, on planted effects."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import geomjax as gj


def test_classification_approaches_bayes_accuracy_and_direction():
    rng, is_diseased = np.random.default_rng(0), np.arange(1500) < 300
    scores = rng.normal(size=(1500, 3)) * [5, 1, 1] + is_diseased[:, None] * [2, 2, 0]
    result = gj.classify(scores, is_diseased, shares=[0.5], repeats=20)
    optimal_direction = np.array([2 / 25, 2, 0])
    assert abs(result.estimates[0].value - stats.norm.cdf(np.hypot(2 / 5, 2) / 2)) < 0.03
    assert result.direction @ optimal_direction / np.linalg.norm(optimal_direction) > 0.99
    assert_allclose(
        gj.classify(1e-6 * scores, is_diseased, shares=[0.5], repeats=20).accuracies,
        result.accuracies,
    )


def test_classification_of_noise_is_at_chance_with_grouped_persons():
    rng, persons = np.random.default_rng(0), np.arange(120) // 3
    scores, is_diseased = rng.normal(size=(40, 60))[persons], persons < 20
    options = {"shares": [0.8], "repeats": 30}
    estimate = gj.classify(scores, is_diseased, persons=persons, **options).estimates[0]
    assert estimate.low < 0.5 < estimate.high
    # Without `persons`, the copies are detected.
    assert gj.classify(scores, is_diseased, **options).estimates[0] == estimate


def test_choose_metric_selects_the_discriminative_omega():
    """The diseased are stretched by 1%, and all shapes have much larger random bending."""
    rng, is_diseased = np.random.default_rng(0), np.arange(40) % 2 == 1
    x, y = np.meshgrid(np.arange(8.0), np.arange(8.0))
    corner = np.arange(64).reshape(8, 8)[:-1, :-1].reshape(-1, 1)
    sheet = (corner + np.array([0, 1, 9, 0, 9, 8])).reshape(-1, 3)
    shapes = np.stack([x, y, 0 * x], axis=-1).reshape(64, 3) + rng.normal(size=(40, 64, 3)) * [
        0,
        0,
        0.05,
    ]
    shapes[is_diseased] *= 1.01
    space = gj.FundamentalCoordinates(gj.Mesh(shapes[0], sheet))
    result = gj.choose_metric(space, shapes, is_diseased, [{"omega": 1.0}, {"omega": 0.01}])
    assert result.best == 1
    assert result.accuracies[0].value < 0.75 < result.nested.low
