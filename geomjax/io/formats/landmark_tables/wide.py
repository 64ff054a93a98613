"""Tables with a row per specimen."""

from collections.abc import Mapping

import numpy as np

from geomjax.io.formats.points import create_specimen, measure_disparity
from geomjax.io.formats.raw_mesh import RawMesh

_MIN_RESIDUAL_RATIO = 4  # of squared Procrustes residuals, for one layout to exclude another
_MAX_CENTROID_OFFSET = 1e-4  # of the largest coordinate, in shapes that were centred


def list_specimens(
    points: np.ndarray,
    errors: Mapping[int, str],
    table: Mapping[str, list[str]],
    labels: tuple[str, ...],
) -> list[RawMesh]:
    """Return a specimen for each row of `points`, with its cells in `table` or its error."""
    return [
        create_specimen(
            errors.get(row) or shape, {name: cells[row] for name, cells in table.items()}
        )._replace(landmark_labels=() if row in errors else labels)
        for row, shape in enumerate(points)
    ]


def infer_landmarks(values: np.ndarray) -> np.ndarray:
    """Reshape (specimens, coordinates) `values` whose columns name no axes to landmarks.

    Only the right dimension and order make the specimens' differences in pose rigid motions, or
    put the centroids of aligned specimens at the origin.
    """
    count, width = values.shape
    dimensions = [dimension for dimension in (2, 3) if width % dimension == 0]
    if not dimensions:
        raise ValueError(f"its {width} coordinates in a row are not 2 or 3 for each landmark")
    interleaved = [values.reshape(count, -1, dimension) for dimension in dimensions]
    by_axis = [values.reshape(count, dimension, -1).swapaxes(1, 2) for dimension in dimensions]
    layouts = interleaved + by_axis
    is_complete = np.isfinite(values).all(axis=1)
    if is_complete.any():
        tolerance = _MAX_CENTROID_OFFSET * np.abs(values[is_complete]).max()
        centred = [x for x in layouts if np.abs(x[is_complete].mean(axis=1)).max() < tolerance]
        if len(centred) == 1:
            return centred[0]
    if is_complete.sum() > 1:
        complete = [shapes[is_complete] for shapes in layouts]
        residuals = [measure_disparity(x) * x[0].var(axis=0).sum() * len(x[0]) for x in complete]
        best, second = np.argsort(residuals)[:2]
        if residuals[second] > _MIN_RESIDUAL_RATIO * residuals[best]:
            return layouts[best]
    if len(dimensions) > 1:
        raise ValueError(
            f"its {width} coordinates in a row may be {width // 2} landmarks in 2D or "
            f"{width // 3} in 3D; name the columns x1, y1, x2, ... or x1, y1, z1, x2, ..."
        )
    return interleaved[0]
