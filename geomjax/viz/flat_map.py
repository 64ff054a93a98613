"""A flattened surface, coloured by values and by its distortion."""

from collections.abc import Mapping
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np

from geomjax.mesh.operators.distortion import Distortion

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURE_FORMATS = (".png", ".pdf", ".svg")

_MAX_COLUMNS = 3


def plot_flat_map(
    flat: np.ndarray, faces: np.ndarray, values: Mapping[str, np.ndarray], distortion: Distortion
) -> Figure:
    """Plot a panel for each of `values`, then the strain. Vectors show their length."""
    from matplotlib.figure import Figure
    from matplotlib.tri import Triangulation

    panels: list[tuple[str, str, np.ndarray, dict[str, Any]]] = []
    for name, array in values.items():
        numbers = np.linalg.norm(array, axis=1) if array.ndim == 2 else array
        panels.append((name, "length" if array.ndim == 2 else "", numbers[faces].mean(axis=1), {}))
    title = f"Strain: {float(distortion.mean_strain):.1%} root mean square"
    strains = 100 * np.asarray(distortion.strains)
    panels.append((title, "%", strains, {"cmap": "magma_r", "clim": (0, max(strains.max(), 1))}))

    column_count = min(len(panels), _MAX_COLUMNS)
    row_count = ceil(len(panels) / column_count)
    width, height = np.ptp(flat[faces].reshape(-1, 2), axis=0)
    size = 6 * column_count, (1.2 + 4.5 * np.clip(height / width, 0.2, 1.2)) * row_count
    figure = Figure(size, dpi=150, layout="constrained")
    mesh = Triangulation(flat[:, 0], flat[:, 1], faces)
    for i, (title, label, numbers, style) in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, i + 1, aspect="equal")
        colours = axes.tripcolor(mesh, facecolors=numbers, rasterized=True, **style)
        colours.set_cmap(colours.get_cmap().with_extremes(bad="lightgrey"))
        axes.set_title(title, parse_math=False)
        figure.colorbar(colours, ax=axes, label=label, shrink=0.8)
    return figure
