"""Fixtures of the statistics tests."""

import jax.numpy as jnp
import pytest

from tests.helpers.samples import KENDALL


@pytest.fixture
def base(rng):
    return KENDALL.from_matrix(jnp.asarray(rng.normal(size=(8, 3))))
