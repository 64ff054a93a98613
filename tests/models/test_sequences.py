"""Sequences along modes, geodesics and the disease direction."""

import numpy as np

import geomjax as gj
from tests.helpers.oracle import compute_rms_distance
from tests.helpers.rounding import assert_bscores_close, assert_scores_close


def test_sequence_shapes_have_the_stated_scores(femurs, diseased):
    model = gj.fit_model(gj.PointDistribution(femurs[0]), femurs)
    mode_scores = model.scores(gj.mode_sequence(model, 1).vertices)[:, 1]
    assert_scores_close(mode_scores, np.arange(-3, 4) * model.pca.deviations[1], model)
    bscore = gj.fit_bscore(model.space, femurs, diseased, femurs.columns["sex"])
    shapes = gj.disease_sequence(bscore, stratum="M")
    assert_bscores_close(bscore.score(shapes.vertices, "M"), shapes.positions, bscore)
    end_shapes = gj.geodesic_sequence(model.space, femurs[1], femurs[2]).vertices[[0, -1]]
    assert (
        max(map(compute_rms_distance, end_shapes.astype(float), femurs.vertices[1:3], strict=True))
        < 1e-3
    )
