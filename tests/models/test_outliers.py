"""Outlier detection on planted damage."""

import numpy as np

import geomjax as gj


def test_failed_segmentations_are_outliers_in_training_and_later():
    cohort = gj.datasets.femur_cohort(80, 150)
    shapes = cohort.vertices.copy()
    for row in 7, 70:
        shapes[row, 40] += 12
    model = gj.fit_model(gj.FundamentalCoordinates(cohort[0]), shapes[:60])
    assert np.flatnonzero(gj.outlyingness(model, shapes[:60], shapes) > 4).tolist() == [7, 70]


def test_spike_and_swap_in_condyles_are_the_only_outliers(data):
    cohort = gj.read_cohort(data / "condyles/subjects.csv")
    shapes = np.array(cohort.vertices)
    shapes[1, 500, 2] += 40
    shapes[2, [100, 700]] = shapes[2, [700, 100]]
    model = gj.fit_model(gj.PointDistribution(cohort[0]), shapes)
    assert np.flatnonzero(gj.outlyingness(model, shapes) > 4).tolist() == [1, 2]
