import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.descriptors.outlines import description_length, match_outlines
from tests.helpers.outlines import (
    compute_variances,
    create_blob,
    create_box_bump,
    load_outlines,
    measure_gap,
    randomise_outline,
    to_xy,
)


@pytest.mark.parametrize("method", ["fourier", "arc-length"])
def test_copies_in_any_pose_get_equal_shapes(method, rng):
    outlines = [randomise_outline(create_blob(), rng) for _ in range(6)]
    points = match_outlines(outlines, 90, method=method)
    assert compute_variances(points).sum() < 1e-12
    assert max(map(measure_gap, outlines, points, strict=True)) < 0.03
    later = match_outlines(outlines[2:4], method=method, template=points)
    assert_allclose(later, points[2:4], atol=2e-3)


@pytest.mark.parametrize("method", ["fourier", "arc-length"])
def test_reversed_open_outline_is_turned_back(method):
    arc = create_blob()[:35]
    points = match_outlines([arc, arc[::-1], arc], 40, method=method, closed=False)
    assert_allclose(points[1], points[0], atol=1e-10)
    assert_allclose(points[0, [0, -1]], arc[[0, -1]], atol=0.05)


def test_mean_of_noisy_circles_converges(rng):
    circle = to_xy(np.exp(2j * np.pi * np.arange(50) / 50))
    assert match_outlines(circle * rng.normal(1, 0.05, (200, 50, 1))).shape == (200, 128, 2)


def test_box_bump_has_one_mode_and_keeps_bump(rng):
    positions = np.linspace(0.45, 1.55, 24)
    outlines = [randomise_outline(create_box_bump(x), rng) for x in positions]
    initial = compute_variances(match_outlines(outlines, method="arc-length"))
    points = match_outlines(outlines, method="description-length")
    variances = compute_variances(points)
    assert initial[1:].sum() > 0.1 * initial.sum()
    assert variances[1:].sum() < 0.0034 * variances.sum()
    assert max(map(measure_gap, outlines, points, strict=True)) < 0.04  # the bump's radius is 0.25

    unseen = [randomise_outline(create_box_bump(x), rng) for x in (0.5, 1.37)]
    matched = match_outlines(unseen, method="description-length", template=points)
    variances = compute_variances(np.concatenate([points, matched]))
    assert variances[1:].sum() < 0.0034 * variances.sum()


def test_open_outlines_keep_their_ends_and_match_their_peaks():
    x = np.linspace(0, 2, 150)
    outlines = [to_xy(x + 0.3j * np.exp(-100 * (x - c) ** 2)) for c in np.linspace(0.6, 1.4, 8)]
    points = match_outlines(outlines, 64, method="description-length", closed=False)
    assert_allclose(points[:, [0, -1], 0], [[0, 2]] * 8, atol=1e-9)
    assert np.ptp(points[..., 1].argmax(axis=1)) <= 1
    assert (np.diff(points[..., 0]) > 0).all()


def test_description_length_reports_non_convergence(monkeypatch):
    monkeypatch.setattr(description_length, "_MAX_STEP_COUNT", 2)
    with pytest.raises(gj.ConvergenceError, match="The description length did not converge"):
        match_outlines([*map(create_box_bump, (0.5, 1, 1.2, 1.4))], method="description-length")


def test_hearts_keep_their_orientation(data):
    """They are all drawn upright. One has no tip, and least squares alone turns over a dozen."""
    points = match_outlines(load_outlines(data / "outlines/hearts.npz")) @ [1, 1j]
    points -= points.mean(axis=1, keepdims=True)
    assert np.sum(abs(np.angle(points @ points.mean(axis=0).conj())) > 1) <= 1
