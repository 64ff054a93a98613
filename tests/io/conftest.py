"""Landmark configurations for the readers."""

import numpy as np
import pytest

from tests.helpers.landmark_tables import IDS, NAMES


@pytest.fixture
def skull_shapes():
    rng = np.random.default_rng(0)
    return (rng.uniform(20, 120, (5, 3)) + rng.normal(size=(4, 5, 3))).round(4)


@pytest.fixture(params=[2, 3])
def table_shapes(request):
    rng = np.random.default_rng(0)
    size = len(IDS), len(NAMES), request.param
    return (rng.uniform(20, 120, size[1:]) + rng.normal(size=size)).round(4)
