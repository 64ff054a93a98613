"""Model evaluation, against refitting and decoding every sample."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.mesh.operators.shell_energy import ShellEnergies
from tests.helpers.marks import mark_slow
from tests.helpers.oracle import compute_rms_distance


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_shell_energy_matrix_matches_pairwise_energies(femurs, unit):
    cohort = gj.Cohort((unit * femurs.vertices).astype("f4"), femurs.faces)
    result = ShellEnergies(cohort[0], cohort[:5]).compute_matrix(cohort.vertices[5:])
    assert_allclose(result.T, [gj.shell_energy(mesh, cohort[5:]) for mesh in cohort[:5]], rtol=1e-3)


@pytest.mark.parametrize("space_type", [gj.PointDistribution, mark_slow(gj.FundamentalCoordinates)])
def test_evaluation_agrees_with_refitting_and_with_decoding_every_sample(femurs, space_type):
    model = gj.fit_model(space_type(femurs[0]), femurs)
    result = gj.evaluate(model.space, femurs, [1, 6], n_samples=300, atlas=False)
    assert_allclose(
        result.compactness, np.array(model.variances).cumsum()[[0, 5]] / model.total_variance, 1e-4
    )

    for i, k in enumerate(result.modes):
        errors = []
        for row, mesh in enumerate(femurs):
            others = gj.fit_model(model.space, femurs, atlas=False, weights=np.arange(12) != row)
            shape = np.array(others.shape(others.scores(mesh) * (np.arange(11) < k)))
            errors.append(
                [compute_rms_distance(shape, mesh.vertices), gj.shell_energy(mesh, shape)]
            )
        assert_allclose(
            [curve[i] for curve in result.generalisation.values()], np.mean(errors, axis=0), 2e-3
        )

    normals = np.random.default_rng(0).normal(size=(300, 6))
    samples = np.array(model.shape(normals * model.pca.deviations[:6]))
    distances = [
        min(compute_rms_distance(sample, shape) for shape in femurs.vertices) for sample in samples
    ]
    energies = np.array([gj.shell_energy(mesh, samples) for mesh in femurs])
    assert_allclose(result.specificity["distance"][1], np.mean(distances), rtol=0.02)
    assert_allclose(result.specificity["energy"][1], energies.min(axis=0).mean(), rtol=0.02)
    assert (
        np.abs(result.nearest[1] - np.bincount(energies.argmin(axis=0), minlength=12)).sum() <= 10
    )
    assert (result.nearest.sum(axis=1).tolist(), result.failed) == ([300, 300], 0)
