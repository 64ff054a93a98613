"""The colours, layout and text escaping that all figures share."""

import html
from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from typing import Any

import numpy as np

from geomjax._core.values import natural_sort_key
from geomjax.errors import InputError

type Figure = Any  # plotly.graph_objects.Figure
type Trace = dict[str, Any]

# Okabe and Ito's palette, which is distinguishable with colour vision deficiency.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#666666"


def get_colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def escape_text(text: object) -> str:
    """Escape user text. Plotly interprets tags, and formulas between dollars, in every string."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def format_names(names: Iterable[object] | None, count: int) -> np.ndarray:
    """Return escaped `names`, or numbered default names for `count` subjects."""
    names = (f"shape {index}" for index in range(count)) if names is None else names
    return np.array([*map(escape_text, names)], object)


def group_by_label(labels: Any, count: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each label as escaped text, with its rows."""
    texts = np.full(count, "all") if labels is None else np.asarray(labels).astype(str)
    if texts.shape != (count,):
        raise InputError(f"labels must have shape ({count},), got {texts.shape}.")
    for label in sorted(set(texts.tolist()), key=natural_sort_key):
        yield escape_text(label or "no label"), np.flatnonzero(texts == label)


def create_axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": title}, "automargin": True, "gridcolor": "#e8e8e8", **options}


def create_figure(traces: Sequence[Trace], frames: Sequence[Any] = (), **layout: Any) -> Figure:
    from plotly.graph_objects import Figure

    common = {
        "template": "none",
        "height": 400,
        "margin": {"l": 60, "r": 20, "t": 40, "b": 50},
        "font": {"family": "system-ui, sans-serif", "size": 13},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        "hovermode": "closest",
    }
    return Figure(list(traces), common | layout, list(frames))


def create_grid(panels: Sequence[tuple[Sequence[Trace], dict, dict]], columns: int) -> Figure:
    """Arrange panels, each of traces and two axes. The legend shows the first one's traces."""
    traces, layout = [], dict[str, Any]()
    for number, (panel_traces, x_axis, y_axis) in enumerate(panels, 1):
        suffix = str(number) if number > 1 else ""
        options: Trace = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
        if number > 1:
            options["showlegend"] = False
        traces += [trace | options for trace in panel_traces]
        layout |= {f"xaxis{suffix}": x_axis, f"yaxis{suffix}": y_axis}
    rows = ceil(len(panels) / columns)
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "xgap": 0.25, "ygap": 0.25}
    return create_figure(traces, grid=grid, height=60 + 340 * rows, **layout)


def create_line(x: Any, y: Any, name: str, index: int, **options: Any) -> Trace:
    """Return the curve with number `index`, which selects its colour and legend group."""
    style_options = {
        "name": escape_text(name),
        "legendgroup": str(index),
        "line": {"color": get_colour(index)},
    }
    return {"type": "scatter", "x": x, "y": y, **style_options, **options}


def create_band(x: Any, low: Any, high: Any, index: int) -> Trace:
    """Return the interval around the curve with number `index`."""
    outline = np.append(x, np.flip(x)), np.append(low, np.flip(high))
    style = {"fill": "toself", "fillcolor": get_colour(index), "opacity": 0.15, "mode": "none"}
    return create_line(*outline, "", index, showlegend=False, hoverinfo="skip", **style)
