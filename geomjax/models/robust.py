"""Robust z-scores, which all outlier tests use."""

from typing import Any

import numpy as np

OUTLIER_THRESHOLD = 4.0  # of a z-score
MIN_TRAINING_SHAPES = 5  # fewer give no estimate of the distribution


def estimate_distribution(values: np.ndarray, min_spread: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the median along the first axis, and σ from the median absolute deviation."""
    centres = np.median(values, axis=0)
    return centres, np.maximum(1.4826 * np.median(np.abs(values - centres), axis=0), min_spread)
