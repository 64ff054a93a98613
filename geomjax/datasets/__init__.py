"""Synthetic cohorts. None is derived from a real subject."""

from geomjax.datasets.femur import KNEE_VERTICES, femur_cohort
from geomjax.datasets.figurines import generate_figurine
from geomjax.datasets.phantoms import Phantoms, generate_phantoms
from geomjax.datasets.pipes import pipe

__all__ = [
    "KNEE_VERTICES",
    "Phantoms",
    "femur_cohort",
    "generate_figurine",
    "generate_phantoms",
    "pipe",
]
