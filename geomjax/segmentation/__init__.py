"""Models that find a shape in an image."""

from geomjax.segmentation.appearance_learning import LearnedAppearance, learn_appearance_model
from geomjax.segmentation.appearance_model import AppearanceModel, fit_appearance_model
from geomjax.segmentation.eigenimages import Eigenimages, fit_eigenimages
from geomjax.segmentation.probability_atlas import ProbabilityAtlas, fit_probability_atlas
from geomjax.segmentation.segmenter import Segmentation, Segmenter
from geomjax.segmentation.snake import evolve_snake
from geomjax.segmentation.training import train_segmenter

__all__ = [
    "AppearanceModel",
    "Eigenimages",
    "LearnedAppearance",
    "ProbabilityAtlas",
    "Segmentation",
    "Segmenter",
    "evolve_snake",
    "fit_appearance_model",
    "fit_eigenimages",
    "fit_probability_atlas",
    "learn_appearance_model",
    "train_segmenter",
]
