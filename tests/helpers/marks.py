"""Marks that assign parameter combinations to the quick or the slow tier."""

import pytest

in_every_space = pytest.mark.parametrize("space_type", ["pdm", "dcm", "fcm", "glm"], indirect=True)


def in_spaces(*names):
    """Select spaces, where another test checks the same property of the others."""
    return pytest.mark.parametrize("space_type", names, indirect=True)


def mark_optimised(values, is_optimised):
    """Mark the values that register surfaces, so that they share registration's programs."""
    return [pytest.param(x, marks=[pytest.mark.optimised] * is_optimised(x)) for x in values]


def mark_slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)
