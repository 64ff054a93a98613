"""Figures of the results of analyses."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from geomjax._core.validation import host_only
from geomjax.analysis import Changes, Classification, Evaluation, Grades, MetricChoice, Risk
from geomjax.analysis.metric_choice import COMPACT_MODES
from geomjax.viz import cohorts
from geomjax.viz.style import (
    Figure,
    create_axis,
    create_band,
    create_figure,
    create_grid,
    create_line,
    escape_text,
    get_colour,
)

_MEASURES = {"distance": "distance", "energy": "shell energy"}


@host_only()
def evaluation(results: Mapping[str, Evaluation]) -> Figure:
    """Plot generalisation, specificity, compactness, and how evenly samples cover the shapes.

    Args:
        results: Results of `evaluate`, by the name of their curve.

    Returns:
        A Plotly figure.

    Raises:
        InputError: If an argument is traced.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> space = gj.PointDistribution(cohort[0])
        >>> result = gj.evaluate(space, cohort, [1, 2], n_samples=10)
        >>> gj.viz.evaluation({"PDM": result}).data[0].name
        'PDM'
    """
    numbered = [(i, name, result) for i, (name, result) in enumerate(results.items())]
    first = numbered[0][2]
    modes = create_axis("modes", type="log", tickvals=first.modes.tolist())

    def create_panel(title: str, curves: list[Any], **options: Any) -> tuple[list[Any], dict, dict]:
        lines = [create_line(result.modes, curves[i], name, i) for i, name, result in numbered]
        return lines, modes, create_axis(title, **options)

    panels = []
    for key in first.specificity:
        for measure in "generalisation", "specificity":
            curves = [getattr(result, measure)[key] for result in results.values()]
            panels.append(create_panel(f"{measure}, {_MEASURES[key]}", curves))
    curves = [result.compactness for result in results.values()]
    panels.append(create_panel("compactness", curves, tickformat=".0%"))
    ranked = [
        create_line(np.arange(len(result.rows)) + 1, -np.sort(-result.nearest[-1]), name, index)
        for index, name, result in numbered
    ]
    count_axis = create_axis(f"times nearest, with {first.modes[-1]} modes")
    panels.append((ranked, create_axis("training shapes, ranked"), count_axis))
    return create_grid(panels, 2)


@host_only()
def classification(results: Mapping[str, Classification]) -> Figure:
    """Plot the accuracy over the training fraction, with its 95% interval.

    Args:
        results: Results of `classify`, by the name of their curve.

    Returns:
        A Plotly figure.

    Raises:
        InputError: If an argument is traced.

    Examples:
        >>> scores, diseased = np.sin(np.arange(20.0)), np.arange(20) % 2 == 0
        >>> result = gj.classify(scores[:, None], diseased, repeats=2)
        >>> gj.viz.classification({"PDM": result}).data[1].name
        'PDM'
    """
    traces = []
    for i, (name, result) in enumerate(results.items()):
        value, low, high = np.transpose(result.estimates)
        traces += [
            create_band(result.shares, low, high, i),
            create_line(result.shares, value, name, i),
        ]
    return create_figure(
        traces,
        xaxis=create_axis("training fraction", tickformat=".0%"),
        yaxis=_create_accuracy_axis(),
    )


@host_only()
def metric_choice(result: MetricChoice) -> Figure:
    """Plot the accuracy and the compactness over ω, or over ν with a curve for each τ and κ.

    Args:
        result: The result of `choose_metric`.

    Returns:
        A Plotly figure.

    Raises:
        InputError: If an argument is traced.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(24, 150)
        >>> diseased = cohort.columns["group"] == "diseased"
        >>> space = gj.DifferentialCoordinates(cohort[0])
        >>> result = gj.choose_metric(space, cohort, diseased, n_modes=2)
        >>> gj.viz.metric_choice(result).layout.xaxis.title.text
        'omega'
    """
    parameter_name = "nu" if "nu" in result.candidates[0] else next(iter(result.candidates[0]))
    curve_names = [
        ", ".join(f"{k} {v:g}" for k, v in c.items() if k != parameter_name)
        for c in result.candidates
    ]
    accuracy, compactness = [], []
    for i, name in enumerate(dict.fromkeys(curve_names)):
        rows = [j for j, curve_name in enumerate(curve_names) if curve_name == name]
        x = [result.candidates[j][parameter_name] for j in rows]
        value, low, high = np.transpose(result.accuracies)[:, rows]
        accuracy += [
            create_band(x, low, high, i),
            create_line(x, value, name, i, showlegend=bool(name)),
        ]
        compactness.append(create_line(x, result.compactness[rows], name, i))
    parameter_axis = create_axis(
        parameter_name, type="log", tickvals=sorted({c[parameter_name] for c in result.candidates})
    )
    compactness_axis = create_axis(f"variance in {COMPACT_MODES} modes", tickformat=".0%")
    return create_grid(
        [
            (accuracy, parameter_axis, _create_accuracy_axis()),
            (compactness, parameter_axis, compactness_axis),
        ],
        2,
    )


@host_only()
def risk(results: Mapping[str, Risk]) -> Figure:
    """Plot the risk over the score with its 95% interval, and the risks of each outcome.

    Args:
        results: Results of `fit_risk`, by the name of their curve.

    Returns:
        A Plotly figure.

    Raises:
        InputError: If an argument is traced.

    Examples:
        >>> scores, diseased = np.sin(np.arange(20.0)), np.arange(20) % 2 == 0
        >>> gj.viz.risk({"B-score": gj.fit_risk(scores, diseased)}).data[1].name
        'B-score'
    """
    curves, boxes = [], []
    for i, (name, result) in enumerate(results.items()):
        x = np.linspace(result.scores.min(), result.scores.max(), 100)
        value, low, high = result.at(x)
        curves += [create_band(x, low, high, i), create_line(x, value, name, i)]
        boxes.append(
            {
                "type": "box",
                "x": np.where(result.outcome, "with the outcome", "without"),
                "y": result.at(result.scores)[0],
                "boxpoints": False,
                "marker": {"color": get_colour(i)},
                "name": escape_text(name),
                "legendgroup": str(i),
                "offsetgroup": str(i),
            }
        )
    fraction_axis = create_axis("risk", tickformat=".0%", range=[0, 1.02])
    panels = [
        (curves, create_axis("held-out B-score", zeroline=False), fraction_axis),
        (boxes, create_axis("", categoryorder="category descending"), fraction_axis),
    ]
    return create_grid(panels, 2).update_layout(boxmode="group")


@host_only()
def grades(result: Grades) -> Figure:
    """Plot the distribution of the score, stacked by grade, with equally weighted grades.

    Args:
        result: The result of `by_grade`.

    Returns:
        A Plotly figure.

    Raises:
        InputError: If an argument is traced.

    Examples:
        >>> result = gj.by_grade(np.arange(12.0), np.repeat([0, 1, 2], 4))
        >>> len(gj.viz.grades(result).data)
        3
    """
    bin_centres = (result.edges[1:] + result.edges[:-1]) / 2
    bars = [
        {
            "type": "bar",
            "x": bin_centres,
            "y": fractions,
            "name": escape_text(label),
            "marker": {"color": get_colour(i)},
        }
        for i, (label, fractions) in enumerate(zip(result.labels, result.shares, strict=True))
    ]
    fraction_axis = create_axis("fraction, with equally weighted grades", tickformat=".0%")
    return create_figure(
        bars,
        barmode="stack",
        bargap=0.03,
        xaxis=create_axis("held-out B-score", zeroline=False),
        yaxis=fraction_axis,
    )


@host_only()
def changes(result: Changes, labels: Any = None, names: Any = None) -> Figure:
    """Plot the change in each series of visits, grouped by its label at the first visit.

    Args:
        result: The result of `geomjax.changes`.
        labels: (N,) labels of all rows.
        names: (N,) names of all rows, which appear on hover.

    Returns:
        A Plotly figure.

    Raises:
        InputError: If an argument is traced.

    Examples:
        >>> result = gj.changes(np.arange(6.0) ** 2, np.repeat([1, 2, 3], 2), [0, 1] * 3)
        >>> gj.viz.changes(result).layout.xaxis.ticktext
        ('all (n = 3)',)
    """
    labels, names = (None if x is None else np.asarray(x)[result.first] for x in (labels, names))
    return cohorts.groups(result.change, labels, names, "change from first to last visit")


def _create_accuracy_axis() -> dict[str, Any]:
    return create_axis("balanced accuracy", tickformat=".0%", hoverformat=".1%")
