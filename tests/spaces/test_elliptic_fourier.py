import numpy as np
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.descriptors.outlines import match_outlines
from tests.helpers.outlines import compute_variances, create_blob, randomise_outline


def test_model_of_raw_outlines_matches_procrustes_analysis_and_is_saved(rng, tmp_path):
    lobes = np.linspace(0.1, 0.3, 8)
    outlines = [randomise_outline(create_blob(50 + i, x), rng) for i, x in enumerate(lobes)]
    model = gj.fit_model(gj.spaces.EllipticFourier(outlines, 12), outlines, 2)
    expected = compute_variances(match_outlines(outlines, n_harmonics=12))[0]
    assert_allclose(model.variances[0], expected, rtol=2e-3)
    scores = np.asarray(model.scores(outlines))
    assert abs(np.corrcoef(scores[:, 0], lobes)[0, 1]) > 0.99

    gj.save(tmp_path / "model.npz", model)
    restored = gj.load(tmp_path / "model.npz")
    assert_allclose(
        restored.scores([randomise_outline(x, rng) for x in outlines]), scores, atol=1e-5
    )
    assert restored.to_mesh(scores[0]).vertices.shape == (128, 2)
