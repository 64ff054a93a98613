"""Shapes together with per-vertex values, such as a cartilage thickness."""

from collections.abc import Mapping
from itertools import accumulate
from math import prod
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from geomjax._core.compilation import CachedProgram
from geomjax._core.nan_masking import nan_unless
from geomjax._core.validation import is_traced
from geomjax.batching.lazy_array import LazyArray, map_rows_lazily
from geomjax.batching.modes import as_array, get_array_module
from geomjax.errors import InputError
from geomjax.manifolds import Euclidean, Point, Product
from geomjax.manifolds.composite import append_factor, append_point, split_point
from geomjax.mesh import Cohort, Mesh
from geomjax.mesh.values import MAX_MISSING_FRACTION, describe_missing_values, get_values
from geomjax.solvers import Solution
from geomjax.spaces.base import ShapeSpace
from geomjax.spaces.registry import get_space_type
from geomjax.spaces.representation import Representation, SpaceState

# For each feature: its name, the shape of its value at one vertex, and its weight.
type FeatureLayout = tuple[tuple[str, tuple[int, ...], float], ...]


class FeatureSpace(Representation):
    """The product of a shape space and per-vertex values, as `fit_model(features=...)` builds it.

    d² = d²_shape + Σ s² (x - y)², over the vertices and the features' components. The scales s give
    each feature a stated fraction of the shape's variance: see [Values on the
    surface](../surface-values.md). A shape is a `Mesh` or `Cohort` with those values, or an array
    of shape (V, d + C) whose last columns are the values.

    Attributes:
        base: The space of the vertices.
        layout: For each feature, its name, the shape of its value at one vertex, and its weight.
        means: (V, C) values that replace missing ones.
        scales: (V, C) scales s. They are zero where a feature does not exist.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> cohort.values = {"thickness": np.random.default_rng(0).gamma(9, 0.2, (12, 150))}
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort, features=["thickness"])
        >>> model.space.feature_weights, model.space.encode(cohort)[-1].shape
        ({'thickness': 1.0}, (12, 150, 1))
    """

    base: ShapeSpace
    layout: FeatureLayout = eqx.field(static=True)
    means: Float[Array, "V C"]
    scales: Float[Array, "V C"]

    @property
    def name(self) -> str:  # ty: ignore[incompatible-property-override]
        return self.base.name

    @property
    def shape_space(self) -> ShapeSpace:
        return self.base

    @property
    def breaks_at_half_turns(self) -> bool:  # ty: ignore[incompatible-property-override]
        return self.base.breaks_at_half_turns

    @property
    def feature_weights(self) -> dict[str, float]:
        """Each feature's variance in the training shapes, as a multiple of that of the shape."""
        return {name: weight for name, _, weight in self.layout}

    @property
    def supports(self) -> dict[str, np.ndarray]:
        """The (V,) mask of the vertices at which each feature exists."""
        scales = np.asarray(self.scales)
        return {name: scales[:, columns.start] > 0 for name, columns in self.columns.items()}

    @property
    def columns(self) -> dict[str, slice]:
        """The columns of `means` that each feature occupies."""
        bounds = [*accumulate((prod(shape) for _, shape, _ in self.layout), initial=0)]
        return {name: slice(*bounds[i : i + 2]) for i, (name, _, _) in enumerate(self.layout)}

    @property
    @CachedProgram
    def manifold(self) -> Product:
        return append_factor(self.base.manifold, Euclidean(*self.means.shape))

    @property
    def input_shape(self) -> tuple[int, ...]:
        vertex_count, dimension = self.base.input_shape
        return vertex_count, dimension + self.means.shape[1]

    def with_shape_space(self, space: ShapeSpace) -> Self:
        return type(self)(space, self.layout, self.means, self.scales)

    def encode_one(self, shape: Array) -> Point:
        vertices, values = self._split_columns(shape)
        is_known, exists = jnp.isfinite(values), self.scales > 0
        is_valid = jnp.all(
            jnp.sum(exists & ~is_known, axis=0) <= MAX_MISSING_FRACTION * exists.sum(axis=0)
        )
        offsets = jnp.where(is_known, values, self.means) - self.means
        features = nan_unless(is_valid, offsets * self.scales)
        return append_point(self.base.manifold, self.base.encode_one(vertices), features)

    def reconstruct_one(self, point: Point) -> Solution[Array]:
        shape_point, features = split_point(self.base.manifold, point)
        solution = self.base.reconstruct_one(shape_point)
        return solution.with_value(jnp.hstack([solution.value, self.unscale_features(features)]))

    def unscale_features(self, features: Array) -> Array:
        """Return the (..., V, C) values of a point's last factor, or 0 where none exist."""
        return self.means + features / jnp.where(self.scales > 0, self.scales, jnp.inf)

    def name_values(self, values: Any) -> dict[str, Any]:
        """Split (..., V, C) `values` by feature, with NaN where one does not exist."""
        xp = get_array_module(values, self.scales)
        masked = xp.where(xp.asarray(self.scales) > 0, xp.asarray(values), np.nan)
        return {
            name: masked[..., self.columns[name]].reshape(*values.shape[:-1], *shape)
            for name, shape, _ in self.layout
        }

    def pose_shapes(self, shapes: Array) -> Array:
        if not self.base.articulation:
            return shapes
        vertices, values = self._split_columns(shapes)
        return jnp.concatenate([self.base.pose_shapes(vertices), values], axis=-1)

    def to_mesh(self, shape: ArrayLike) -> Mesh:
        vertices, values = self._split_columns(as_array(shape))
        base = self.base
        named = self.name_values(values)
        return Mesh(vertices, base.faces, named, base.structures, base.landmark_labels)

    def prepare(self, vertices: Any) -> Any:
        """Return the vertices with the features as further columns, in the vertices' precision."""
        if not isinstance(vertices, Mesh | Cohort):
            return self._prepare_array(vertices)
        coordinates, ordered = self.base.prepare(vertices), self.base.order_values(vertices)
        arrays = [coordinates]
        for name, shape, _ in self.layout:
            get_values(vertices, name)
            if ordered[name].shape[coordinates.ndim - 1 :] != shape:
                expected = (*coordinates.shape[:-1], *shape)
                raise InputError(
                    f"values[{name!r}] must have the shape {expected}, got {ordered[name].shape}."
                )
            arrays.append(ordered[name])
        return map_rows_lazily(_join_columns, arrays)

    def collect(self, shapes: Any) -> Cohort:
        prepared = self.prepare(shapes)
        if isinstance(shapes, Cohort):
            return self.base.collect(shapes)
        vertices, values = self._split_columns(as_array(prepared))
        cohort = self.base.collect(vertices)
        cohort.values = self.name_values(values)
        return cohort

    def is_in_domain(self, p: Point, q: Point) -> Array:
        return self.base.is_in_domain(*(split_point(self.base.manifold, x)[0] for x in (p, q)))

    def describe_defect(self, shape: np.ndarray, is_reference: bool = False) -> str | None:
        vertices, values = self._split_columns(shape)
        for name, support in self.supports.items():
            is_known = np.isfinite(values[support, self.columns[name]]).all(axis=1)
            if defect := describe_missing_values(name, 1 - is_known.mean()):
                return defect
        return self.base.describe_defect(vertices, is_reference)

    def get_state(self) -> SpaceState:
        header, arrays = self.base.get_state()
        features = [[name, list(shape), weight] for name, shape, weight in self.layout]
        return SpaceState(
            {**header, "surface_features": features},
            {**arrays, "feature_means": self.means, "feature_scales": self.scales},
        )

    @classmethod
    def from_state(cls, state: SpaceState) -> Self:
        base = get_space_type(state.header["space"]).from_state(state)
        layout = tuple(
            (name, tuple(shape), w) for name, shape, w in state.header["surface_features"]
        )
        shape = len(base.centred), sum(prod(shape) for _, shape, _ in layout)
        names = "feature_means", "feature_scales"
        arrays = [state.arrays[name].astype(base.centred.dtype).reshape(shape) for name in names]
        return cls(base, layout, *jax.device_put(arrays))

    def _prepare_array(self, shapes: Any) -> Any:
        shapes = shapes if isinstance(shapes, LazyArray | Array) else as_array(shapes)
        if shapes.ndim > 3 or shapes.shape[-2:] != self.input_shape:
            names = ", ".join(map(repr, self.feature_weights))
            raise InputError(
                f"This model has the features {names}, so it needs a Mesh or Cohort with those "
                f"values, or arrays of shape {self.input_shape} that end with them; got "
                f"{shapes.shape}."
            )
        dimension = self.base.input_shape[1]
        vertices = map_rows_lazily(lambda x: x[..., :dimension], [shapes])
        values = map_rows_lazily(lambda x: x[..., dimension:], [shapes])
        return map_rows_lazily(_join_columns, [self.base.prepare(vertices), values])

    def _split_columns(self, shapes: Any) -> tuple[Any, Any]:
        dimension = self.base.input_shape[1]
        return shapes[..., :dimension], shapes[..., dimension:]


def get_features(space: Representation) -> Mapping[str, float]:
    """Return the weight of each feature of `space`, which may have none."""
    return space.feature_weights if isinstance(space, FeatureSpace) else {}


def _join_columns(vertices: Any, *values: Any) -> Any:
    xp = jnp if is_traced((vertices, values)) else np
    columns = (x[..., None] if x.ndim < vertices.ndim else x for x in values)
    return xp.concatenate([vertices, *(x.astype(vertices.dtype) for x in columns)], axis=-1)
