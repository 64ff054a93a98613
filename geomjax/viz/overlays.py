"""A shape over its image."""

import base64
import io
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from geomjax._core.validation import host_only
from geomjax.errors import InputError
from geomjax.images import Image
from geomjax.images.vertex_values import sample_on_host
from geomjax.mesh import Mesh
from geomjax.mesh.topology import extract_surface
from geomjax.viz.style import Figure, Trace, create_figure, escape_text, get_colour

_PIXEL_COUNT = 320  # along the longer side of a panel
_MARGINS = {2: 1.0, 3: 0.25}  # around the shape, in its longest extents, by dimension
_GAP = 0.03  # between panels, in their heights
_WINDOW = 0.005, 0.995  # the quantiles that are black and white
_MASK_OPACITY = 0.3
_SHAPE_COLOUR = "#ffd92f"
# The world axes that point right and down in each view, as a radiologist sees LPS coordinates.
_VIEWS: dict[int, list[np.ndarray]] = {
    2: [np.eye(2)],
    3: [np.eye(3)[:2], np.array([[1, 0, 0], [0, 0, -1]]), np.array([[0, 1, 0], [0, 0, -1]])],
}


class _Panel(NamedTuple):
    """A plane through `origin`, whose pixel (0, 0) is at `corner` in the (2, d) `axes`."""

    axes: np.ndarray
    origin: np.ndarray
    corner: np.ndarray
    size: np.ndarray
    step: float

    def compute_points(self) -> np.ndarray:
        offsets = self.corner + self.step * np.indices(self.size.tolist()).T
        return self.origin + offsets @ self.axes

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        return ((points - self.origin) @ self.axes.T - self.corner) / self.step


@host_only()
def overlay(image: Image, mesh: Mesh, mask: Image | None = None) -> Figure:
    """Plot a shape over its image: a picture, or three slices through the shape's centre.

    Args:
        image: The image. The slices of a volume are axial, coronal and sagittal.
        mesh: A surface, whose contours are drawn, or landmarks, in the image's world coordinates.
        mask: A label image, whose labels are tinted.

    Returns:
        A Plotly figure, whose size does not depend on that of the image.

    Raises:
        InputError: If the dimensions differ, a vertex is not finite, or an argument is traced.

    Examples:
        >>> figure = gj.viz.overlay(gj.images.Image(np.eye(8)), gj.Mesh([[2, 2], [5, 3]]))
        >>> [trace.type for trace in figure.data]
        ['image', 'scatter']
    """
    vertices = np.asarray(mesh.vertices, float)
    if vertices.shape[1] != image.dimension or not np.isfinite(vertices).all():
        raise InputError(f"mesh must have finite vertices in {image.dimension}D, like the image.")
    panels = [*_create_panels(image, vertices)]
    samples = [sample_on_host(image, panel.compute_points()) for panel in panels]
    finite = np.concatenate([x[np.isfinite(x)] for x in samples])
    window = np.quantile(finite, _WINDOW) if len(finite) else np.zeros(2)
    height, left, traces = max(panel.size[1] for panel in panels), 0.0, []
    for panel, values in zip(panels, samples, strict=True):
        offset = np.array([left, (height - panel.size[1]) / 2])
        labels = sample_on_host(mask, panel.compute_points(), order=0) if mask else None
        source = _encode_picture(values, window, labels)
        traces.append({"type": "image", "source": source, "x0": offset[0], "y0": offset[1]})
        traces.append(_draw_shape(mesh, vertices, panel, offset))
        left += panel.size[0] + _GAP * height
    return create_figure(
        [{"hoverinfo": "skip"} | trace for trace in traces],
        height=330 if image.dimension == 2 else 240,
        margin={"l": 0, "r": 0, "t": 28, "b": 0},  # room for the toolbar
        showlegend=False,
        xaxis={"visible": False, "range": [0, left - _GAP * height], "constrain": "domain"},
        yaxis={"visible": False, "range": [height, 0], "constrain": "domain", "scaleanchor": "x"},
    )


def _create_panels(image: Image, vertices: np.ndarray) -> Iterator[_Panel]:
    """Cover the surroundings of the shape, as far as the image or the shape reaches."""
    corners = image.to_world([*product(*((-0.5, size - 0.5) for size in image.grid_shape))])
    origin, extent = vertices.mean(axis=0), np.ptp(vertices, axis=0).max()
    margin = _MARGINS[image.dimension] * (extent or np.ptp(corners, axis=0).max())
    covered = np.vstack([corners, vertices])
    lower = np.maximum(vertices.min(axis=0) - margin, covered.min(axis=0))
    upper = np.minimum(vertices.max(axis=0) + margin, covered.max(axis=0))
    step = (upper - lower).max() / _PIXEL_COUNT
    if image.dimension == 3:  # the centroid of several structures may lie between them
        nearest = vertices[np.linalg.norm(vertices - origin, axis=1).argmin()]
        origin = vertices[np.linalg.norm(vertices - nearest, axis=1) <= extent / 4].mean(axis=0)
    for axes in _VIEWS[image.dimension]:
        bounds = (np.array([lower, upper]) - origin) @ axes.T
        size = np.maximum(np.ptp(bounds, axis=0) / step, 1).round().astype(int)
        yield _Panel(axes, origin, bounds.min(axis=0) + step / 2, size, step)


def _encode_picture(values: np.ndarray, window: np.ndarray, labels: np.ndarray | None) -> str:
    from PIL import Image as Picture
    from PIL import ImageColor

    values = np.atleast_3d(np.nan_to_num((values - window[0]) / (np.ptp(window) or 1)))
    colours = 255 * (values if values.shape[-1] == 3 else values[..., [0, 0, 0]]).clip(0, 1)
    labels = np.zeros(values.shape[:2]) if labels is None else labels
    for label in np.unique(labels[labels > 0]):
        tint = np.array(ImageColor.getrgb(get_colour(int(label) - 1)))
        colours[labels == label] += _MASK_OPACITY * (tint - colours[labels == label])
    Picture.fromarray(colours.astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _draw_shape(mesh: Mesh, vertices: np.ndarray, panel: _Panel, offset: np.ndarray) -> Trace:
    """Return the landmarks' projections, or the segments in which the plane cuts the triangles."""
    if not len(mesh.faces):
        x, y = (panel.to_pixels(vertices) + offset).astype(np.float32).T
        labels = [*map(escape_text, mesh.landmark_labels or range(1, len(vertices) + 1))]
        marker = {"color": _SHAPE_COLOUR, "size": 5, "line": {"color": "black", "width": 0.5}}
        style = {"mode": "markers", "marker": marker, "text": labels, "hoverinfo": "text"}
        return {"type": "scatter", "x": x, "y": y, **style}
    starts = extract_surface(vertices, np.asarray(mesh.faces))
    heights, ends = (vertices - panel.origin) @ np.cross(*panel.axes), np.roll(starts, 1, axis=1)
    is_cut = (heights[starts] > 0) != (heights[ends] > 0)  # two sides of a triangle, or none
    a, b = starts[is_cut], ends[is_cut]
    fractions = (heights[a] / (heights[a] - heights[b]))[:, None]
    points = panel.to_pixels(vertices[a] + fractions * (vertices[b] - vertices[a])) + offset
    segments = np.pad(points.reshape(-1, 2, 2), [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
    x, y = segments.reshape(-1, 2).astype(np.float32).T
    line = {"color": _SHAPE_COLOUR, "width": 1.2}
    return {"type": "scatter", "x": x, "y": y, "mode": "lines", "line": line}
