"""The interface of the methods that fit a shape to an image, from an approximate pose."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple, Self

from jax import Array
from jaxtyping import Float

from geomjax._core.module import Module
from geomjax.images import Image
from geomjax.images.pyramid import ImagePyramid
from geomjax.registration.transforms import SimilarityTransform
from geomjax.segmentation.training_set import TrainingSet


class SearchResult(NamedTuple):
    """A shape in an image.

    Attributes:
        vertices: (V, d) world coordinates, in correspondence with the template.
        field: An image that is negative inside the shape, if that defines the mask.
    """

    vertices: Float[Array, "V d"]
    field: Image | None = None


class ShapeSearch(Module):
    """A segmentation method. `Segmenter` adds the pose search, the quality check and the mask."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def train(cls, training_set: TrainingSet, key: Array) -> Self:
        """Learn the appearance of the training shapes."""

    @abstractmethod
    def search(
        self, pyramid: ImagePyramid, pose: SimilarityTransform, landmarks: Float[Array, "V d"]
    ) -> SearchResult:
        """Fit the shape. This must be traceable.

        Args:
            pyramid: One image.
            pose: The approximate map from the model frame to world coordinates.
            landmarks: The known world coordinates of the vertices, with NaN for the unknown ones.
        """
