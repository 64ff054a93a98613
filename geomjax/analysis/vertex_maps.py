"""A permutation test at each vertex, with family-wise error control."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from geomjax._core.dtypes import cast, matmul
from geomjax._core.fusion import materialise
from geomjax._core.options import DEFAULT_PERMUTATION_COUNT
from geomjax._core.validation import host_only
from geomjax.batching import LazyArray, map_chunks
from geomjax.errors import BadSubjects, InputError
from geomjax.mesh import Cohort
from geomjax.mesh.values import describe_features
from geomjax.models import fit_atlas
from geomjax.models.dependence import group_dependent_rows
from geomjax.models.input_checks import check_training_shapes
from geomjax.models.training import collect_shapes, explain_failures
from geomjax.spaces import Shapes, ShapeSpace
from geomjax.spaces.base import require_shape_space
from geomjax.stats.inference.permutations import (
    TIE_TOLERANCE,
    PermutedDesign,
    compute_p_values,
)

# Vertices and permutations per matrix product, so that its result stays in a core's cache.
_VERTEX_BLOCK_SIZE, _PERMUTATION_BLOCK_SIZE = 256, 128


class VertexMap(NamedTuple):
    """The result of a test at each of V vertices.

    Attributes:
        effects: (C, V, d) vertex displacements, or changes of a value, per unit of each covariate.
        statistics: (V,) values of Pillai's trace. For one covariate this is T²/(T² + residual
            degrees of freedom), with Hotelling's T².
        p_values: (V,) p-values corrected for the family-wise error rate: with probability at most
            α, any vertex whose aligned position is independent of the covariates has a value below
            α.
        p_uncorrected: (V,) p-values of the single vertices.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> space = gj.PointDistribution(cohort[0])
        >>> diseased = cohort.columns["group"] == "diseased"
        >>> result = gj.vertex_map(space, cohort, diseased, permutations=99)
        >>> result.effects.shape
        (1, 150, 3)
    """

    effects: Float[np.ndarray, "C V d"]
    statistics: Float[np.ndarray, " V"]
    p_values: Float[np.ndarray, " V"]
    p_uncorrected: Float[np.ndarray, " V"]


@host_only()
def vertex_map(
    space: ShapeSpace,
    shapes: Shapes,
    covariates: Any,
    *,
    nuisance: Any = None,
    persons: Any = None,
    equal_spread: bool = True,
    permutations: int = DEFAULT_PERMUTATION_COUNT,
    seed: int = 0,
) -> VertexMap:
    """Test the covariates at each vertex, corrected by each permutation's maximum statistic.

    Args:
        space: The shape space, which defines the alignment. Pass `model.space`, whose reference is
            the mean.
        shapes: A cohort, or (N, V, d) vertices.
        covariates: (N,) or (N, C) numbers, or a `DesignMatrix`. For two groups, pass booleans.
        nuisance: (N,) or (N, Z) covariates to adjust for.
        persons: (N,) identifiers of the persons, whose rows are not independent.
        equal_spread: If False, variances may differ between subjects, and the level is approximate.
        permutations: The number of random permutations.
        seed: The seed of the permutations.

    Returns:
        A `VertexMap`.

    Raises:
        BadSubjects: If some shapes are invalid.
        InputError: If a covariate is missing, constant or collinear with the others.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> space = gj.PointDistribution(cohort[0])
        >>> diseased = cohort.columns["group"] == "diseased"
        >>> result = gj.vertex_map(space, cohort, diseased, permutations=99)
        >>> bool(np.all(result.p_values >= result.p_uncorrected))
        True
    """
    space = require_shape_space(getattr(space, "shape_space", None) or space)
    cohort = collect_shapes(space, shapes)
    check_training_shapes(space, cohort)
    if not np.any(space.centred):
        space = fit_atlas(space, cohort).value_or_raise("The atlas", "Check the shapes.")
    aligned = np.subtract(np.asarray(space.superimposed(cohort)), np.asarray(space.centred)).mT
    if errors := explain_failures(space, cohort, aligned.sum(axis=(1, 2))):
        raise BadSubjects(errors)
    persons = group_dependent_rows(cohort, persons)
    design = PermutedDesign(
        aligned, covariates, nuisance, persons, equal_spread, permutations, seed
    )
    result, maxima = _test_vertices(aligned, design, permutations, np.abs(space.centred).max())
    return result._replace(p_values=compute_p_values(result.statistics, maxima))


@host_only()
def compute_value_maps(
    cohort: Cohort,
    names: Collection[str],
    covariates: Any,
    *,
    nuisance: Any = None,
    persons: Any = None,
    equal_spread: bool = True,
    permutations: int = DEFAULT_PERMUTATION_COUNT,
    seed: int = 0,
) -> dict[str, VertexMap]:
    """Test the covariates on per-vertex values, corrected over all vertices of all `names`.

    A subject's missing value is replaced by the mean at that vertex, which weakens an effect there.

    Args:
        cohort: The subjects, with their `values`.
        names: The values to test, such as ["thickness"].
        covariates: (N,) or (N, C) numbers, or a `DesignMatrix`. For two groups, pass booleans.
        nuisance: (N,) or (N, Z) covariates to adjust for.
        persons: (N,) identifiers of the persons, whose rows are not independent.
        equal_spread: If False, variances may differ between subjects, and the level is approximate.
        permutations: The number of random permutations.
        seed: The seed of the permutations.

    Returns:
        A `VertexMap` for each name. Its effects have a last axis for the value's components. All
        its fields are NaN at the vertices at which most subjects have no value.

    Raises:
        BadSubjects: If some subjects lack over a quarter of the values of one name.
        InputError: If no subject has the values, or they are constant, or a covariate is invalid.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> diseased = cohort.columns["group"] == "diseased"
        >>> thickness = np.random.default_rng(0).normal(2, 0.1, (12, 150))
        >>> thickness[diseased, :3] -= 1
        >>> cohort.values = {"thickness": thickness}
        >>> maps = gj.analysis.compute_value_maps(cohort, ["thickness"], diseased, permutations=999)
        >>> np.flatnonzero(maps["thickness"].p_values < 0.05).tolist()
        [0, 1, 2]
    """
    if not isinstance(cohort, Cohort):
        raise InputError(f"cohort must be a Cohort with values, got {type(cohort).__name__}.")
    statistics = describe_features(cohort, [names] if isinstance(names, str) else names)
    persons = group_dependent_rows(cohort, persons)
    dtype = jax.dtypes.canonicalize_dtype(float)
    results, maxima = {}, np.zeros(permutations)
    for name, (means, _, support) in statistics.items():
        offsets = LazyArray.from_array(cohort.values[name]).map_blocks(
            partial(_select_offsets, means, support), dtype
        )
        offsets = np.nan_to_num(offsets, False, 0, 0, 0).reshape(len(cohort), support.sum(), -1).mT
        # One seed gives all names the same permutations.
        design = PermutedDesign(
            offsets, covariates, nuisance, persons, equal_spread, permutations, seed
        )
        magnitude = np.abs(means[support]).max()
        results[name], own_maxima = _test_vertices(offsets, design, permutations, magnitude)
        maxima = np.maximum(maxima, own_maxima)

    def expand_result(result: VertexMap, support: np.ndarray) -> VertexMap:
        result = result._replace(p_values=compute_p_values(result.statistics, maxima))
        indices = np.maximum(support.cumsum() - 1, 0)
        effects = np.where(support[:, None], result.effects[:, indices], np.nan)
        return VertexMap(effects, *(np.where(support, x[indices], np.nan) for x in result[1:]))

    return {name: expand_result(results[name], statistics[name].support) for name in results}


def _select_offsets(means: np.ndarray, support: np.ndarray, block: Any) -> np.ndarray:
    return (np.asarray(block) - means)[:, support]


def _test_vertices(
    aligned: np.ndarray, design: PermutedDesign, permutations: int, magnitude: Any
) -> tuple[VertexMap, np.ndarray]:
    """Test (N, d, V) offsets from values of size `magnitude`, which are overwritten.

    Returns the map with uncorrected p-values only, and the maximum statistic of each permutation.
    """
    row_count, dimension, vertex_count = aligned.shape
    effects = design.estimator.astype(aligned.dtype) @ aligned.reshape(row_count, -1)
    effects = effects.reshape(-1, dimension, vertex_count)

    rows = np.concatenate([x.astype(aligned.dtype) for x in design.generate_permuted()])
    rows = np.pad(rows, [(0, -permutations % _PERMUTATION_BLOCK_SIZE), (0, 0), (0, 0)])
    rows = rows.reshape(-1, _PERMUTATION_BLOCK_SIZE, *rows.shape[1:]).swapaxes(1, 2)
    aligned *= design.scales[:, None, None].astype(aligned.dtype)
    block_size = min(_VERTEX_BLOCK_SIZE, vertex_count)
    blocks = np.pad(aligned, [(0, 0), (0, 0), (0, -vertex_count % block_size)])
    blocks = blocks.reshape(row_count, dimension, -1, block_size).transpose(2, 0, 1, 3)
    squared_rounding = row_count * (30 * np.finfo(aligned.dtype).eps * float(magnitude)) ** 2
    shared = cast(
        (design.nuisance, design.tested, rows, np.asarray(squared_rounding)), aligned.dtype
    )
    observed, exceedances, maxima = map(np.asarray, map_chunks(_test_blocks, shared, blocks, 1))

    observed, exceedances = observed.ravel()[:vertex_count], exceedances.ravel()[:vertex_count]
    p_values = (1 + np.minimum(exceedances, permutations)) / (1 + permutations)
    return VertexMap(effects.mT, observed, p_values, p_values), maxima.max(axis=0)[:permutations]


def _test_blocks(
    shared: tuple[Array, Array, Array, Array], blocks: Array
) -> tuple[Array, Array, Array]:
    return lax.map(lambda block: _test_block(*shared, block), blocks)


def _test_block(
    nuisance: Array, tested: Array, permuted: Array, squared_rounding: Array, block: Array
) -> tuple[Array, Array, Array]:
    """Return each vertex's statistic and exceedance count, and each permutation's maximum."""
    row_count, dimension, block_size = block.shape
    flat = block.reshape(row_count, -1)
    flat = flat - matmul(nuisance.T, matmul(nuisance, flat))
    whitened = materialise(
        _orthonormalise(flat.reshape(row_count, dimension, block_size), squared_rounding).reshape(
            row_count, -1
        )
    )

    def compute_statistics(rows: Array) -> Array:
        """Return the (B, block_size) statistics of (C, B, N) rows."""
        products = materialise(matmul(rows.reshape(-1, row_count), whitened)).reshape(
            len(rows), -1, dimension, block_size
        )
        squares = (products[c, :, i] ** 2 for c in range(len(rows)) for i in range(dimension))
        return materialise(sum(squares, jnp.zeros((), whitened.dtype)))

    [observed] = compute_statistics(tested[:, None])

    def count_exceedances(exceedances: Array, rows: Array) -> tuple[Array, Array]:
        values = compute_statistics(rows)
        return exceedances + (values >= observed * (1 - TIE_TOLERANCE)), values.max(axis=1)

    exceedances, maxima = lax.scan(
        count_exceedances, jnp.zeros((_PERMUTATION_BLOCK_SIZE, block_size), jnp.int32), permuted
    )
    return observed, exceedances.sum(axis=0), maxima.ravel()


def _orthonormalise(columns: Array, squared_rounding: Array) -> Array:
    """Apply Gram-Schmidt to each vertex's (N, d) coordinates. Rounding-level columns become 0."""
    basis: list[Array] = []
    for column in jnp.unstack(columns, axis=1):
        for previous in basis:
            column = column - previous * jnp.sum(previous * column, axis=0)
        squares = jnp.sum(column * column, axis=0)
        basis.append(column * jnp.where(squares > squared_rounding, lax.rsqrt(squares), 0))
    return jnp.stack(basis, axis=1)
