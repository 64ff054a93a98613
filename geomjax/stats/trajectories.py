"""The longitudinal model: one geodesic for each person."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geomjax._core.annotations import ArrayLike
from geomjax._core.dtypes import get_float_dtype
from geomjax._core.module import Module
from geomjax._core.validation import is_traced
from geomjax.batching import count_items, get_item, load_batch, map_items
from geomjax.errors import InputError
from geomjax.manifolds import Euclidean, Manifold, Point
from geomjax.solvers import Solution
from geomjax.stats.covariates import as_numbers, factorise_labels
from geomjax.stats.inference.hypotheses import GroupComparison, compare_groups
from geomjax.stats.inference.persons import index_persons
from geomjax.stats.mean import frechet_mean
from geomjax.stats.regression import Regression, geodesic_regression
from geomjax.stats.samples import validate_batch


class Trajectories(Module):
    """The geodesics of P persons, in order of first appearance.

    Attributes:
        geodesics: A batch of regressions on time. `trajectories[i]` is one of them.
        mean: The mean of the persons' points at their mean times.
        rates: (P, dim) changes per unit of time, transported to `mean`.
        persons: The label of each person.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [2.0, 1.0], [4.0, 0.0], [6.0, 1.0]])
        >>> solution = gj.fit_trajectories(gj.Euclidean(2), points, [0, 1, 0, 2], list("aabb"))
        >>> solution.value.persons
        ('a', 'b')
    """

    geodesics: Regression
    mean: Point
    rates: Float[Array, "P dim"]
    persons: tuple[Any, ...] = eqx.field(static=True)
    _person_of_row: np.ndarray

    def __len__(self) -> int:
        return len(self.persons)

    def __getitem__(self, i: int) -> Regression:
        fields = get_item(_get_person_fields(self.geodesics), range(len(self))[i])
        return Regression(self.geodesics.manifold, **fields, scalar=True)

    def compare(self, groups: ArrayLike, **options: Any) -> GroupComparison:
        """Test whether two groups have the same mean rate.

        Args:
            groups: A group label for each person, or for each row.
            **options: The options of `compare_groups`. `equal_spread` is False by default, because
                a shorter follow-up gives a noisier rate.

        Returns:
            A `GroupComparison` of the rates.

        Raises:
            InputError: If a person's rows belong to different groups.
        """
        labels, index = factorise_labels(groups, "group")
        if len(index) == len(person := np.asarray(self._person_of_row)):
            row_groups, index = index, index[np.unique(person, return_index=True)[1]]
            if (is_changed := row_groups != index[person]).any():
                raise InputError(
                    f"Person {self.persons[person[is_changed.argmax()]]} changes group between "
                    "visits. Give all of their rows one group, such as that of the first visit."
                )
        tangents = _TangentSpace(self.rates.shape[1], self.geodesics.manifold.intrinsic_dim)
        options = {"equal_spread": False} | options
        return compare_groups(tangents, self.rates, [labels[i] for i in index], **options)


class _TangentSpace(Euclidean):
    """Vectors that span only `rank` dimensions."""

    rank: int = eqx.field(static=True)

    def __init__(self, dim: int, rank: int):
        self.shape, self.rank = (dim,), rank

    @property
    def intrinsic_dim(self) -> int:
        return self.rank


def fit_trajectories(
    manifold: Manifold,
    points: Point,
    times: Float[ArrayLike, " N"],
    persons: Any,
    *,
    max_steps: int = 200,
) -> Solution[Trajectories]:
    """Fit one geodesic over time to the points of each person.

    Args:
        manifold: The manifold of the points.
        points: A batch of N points, which is loaded into memory.
        times: (N,) times.
        persons: (N,) labels.
        max_steps: The maximum number of iterations per person.

    Returns:
        A `Solution` whose value is `Trajectories`, with the report of the worst fit.

    Raises:
        InputError: If a time is traced or not finite, or a person has only one distinct time.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [2.0, 1.0], [4.0, 0.0], [6.0, 1.0]])
        >>> solution = gj.fit_trajectories(gj.Euclidean(2), points, [0, 1, 0, 2], list("aabb"))
        >>> np.round(solution.value_or_raise().rates[:, 0], 3).tolist()
        [2.0, 1.0]
    """
    points = validate_batch(points)
    person, times = index_persons(persons, count_items(points)), as_numbers(times)
    if is_traced(times) or times.shape != person.shape or not np.isfinite(times).all():
        raise InputError(f"Expected a concrete, finite time for each of {len(person)} points.")
    visits = np.split(np.argsort(person, kind="stable"), np.bincount(person).cumsum()[:-1])
    names = tuple(np.asarray(persons, object)[[rows[0] for rows in visits]].tolist())
    if single_visit_names := [
        str(names[i]) for i, rows in enumerate(visits) if not np.ptp(times[rows])
    ]:
        raise InputError(
            f"These persons have only one distinct time: {', '.join(single_visit_names)}. "
            "Exclude them."
        )

    max_visit_count, points = max(map(len, visits)), load_batch(points)
    rows = np.array([np.resize(indices, max_visit_count) for indices in visits])
    weights = np.array(
        [np.arange(max_visit_count) < len(indices) for indices in visits], get_float_dtype(points)
    )
    starts = times[rows[:, :1]]
    samples = get_item(points, rows), (times[rows] - starts).astype(weights.dtype), weights
    solution = map_items(_fit_person, (manifold, max_steps), samples)
    geodesics = Regression(manifold, **solution.value, scalar=True)
    geodesics = replace(geodesics, centre=geodesics.centre + starts)
    mean, tangents = frechet_mean(manifold, geodesics.point), geodesics.velocities[:, 0]
    rates = map_items(_transport_velocity, (manifold, mean.value), (geodesics.point, tangents))
    return Solution(
        Trajectories(geodesics, mean.value, rates, names, person),
        solution.converged.all() & mean.converged & jnp.isfinite(rates).all(),
        solution.steps.max(),
        solution.residual.max(),
    )


def _fit_person(shared: tuple[Manifold, int], visits: tuple[Point, Array, Array]) -> Solution:
    solution = geodesic_regression(shared[0], *visits, max_steps=shared[1])
    return solution.with_value(_get_person_fields(solution.value))


def _get_person_fields(fit: Regression) -> dict[str, Any]:
    """Return the fields of a regression that differ between persons."""
    names = "point", "velocities", "centre", "residual_variance", "total_variance"
    return {name: getattr(fit, name) for name in names}


def _transport_velocity(base: tuple[Manifold, Point], tangent: tuple[Point, Array]) -> Array:
    return base[0].transport(tangent[0], base[1], tangent[1])
