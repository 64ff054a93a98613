"""The segmentation methods, by name."""

from geomjax.segmentation.active_appearance import ActiveAppearanceSearch
from geomjax.segmentation.active_shape import ActiveShapeSearch
from geomjax.segmentation.level_set import LevelSetSearch
from geomjax.segmentation.search import ShapeSearch

_SEARCH_TYPES: list[type[ShapeSearch]] = [
    ActiveShapeSearch,
    ActiveAppearanceSearch,
    LevelSetSearch,
]
METHODS = {search_type.name: search_type for search_type in _SEARCH_TYPES}
