"""Longitudinal trajectories with planted rates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.rounding import assert_within_rounding
from tests.helpers.samples import SPHERE, compute_shortest_rotation, follow_great_circle


def test_rates_are_compared_after_transport(x64, rng):
    """Each person moves along a vector that is parallel to their group's at the pole."""
    pole, persons = np.array([0.0, 0, 1]), np.repeat(np.arange(12), [2, 3, 4] * 4)
    offsets = 0.6 * rng.normal(size=(12, 3)) * [1, 1, 0]
    centres = follow_great_circle(pole, offsets - offsets.mean(axis=0))
    is_fast = np.arange(12) % 2 == 1
    rates = np.outer(0.02 + 0.02 * is_fast, [1, 0, 0]) + 0.002 * rng.normal(size=(12, 3)) * [
        1,
        1,
        0,
    ]
    local_rates = [
        compute_shortest_rotation(pole, c) @ v for c, v in zip(centres, rates, strict=True)
    ]
    times = rng.uniform(40, 60, len(persons))
    centred_times = times - (np.bincount(persons, times) / np.bincount(persons))[persons]
    points = follow_great_circle(
        centres[persons], centred_times[:, None] * np.array(local_rates)[persons]
    )

    order = rng.permutation(len(persons))
    solution = gj.fit_trajectories(SPHERE, points[order], times[order], persons[order])
    fit = solution.value
    assert solution.converged
    assert_within_rounding(fit.rates, rates[list(fit.persons)], 1)
    assert_within_rounding(fit[0].predict(times[order[0]]), points[order[0]])
    result = fit.compare(is_fast[persons[order]], permutations=999)
    assert_allclose(
        result.distance, np.linalg.norm(rates[is_fast].mean(0) - rates[~is_fast].mean(0))
    )
    assert result.goodall.p_value < 0.01
    with pytest.raises(gj.InputError, match="changes group"):
        fit.compare(np.arange(len(persons)) % 2)
    with pytest.raises(gj.InputError, match="one distinct time: 0"):
        gj.fit_trajectories(SPHERE, points[1:], times[1:], persons[1:])
