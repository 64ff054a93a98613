"""The result of an image format's reader."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_MAX_TILT = 1e-4  # radians, of a single slice whose x and y coordinates are kept


class RawImage(NamedTuple):
    """An image with d = 2 or 3 spatial axes, in the dtype of its file.

    Attributes:
        layers: (L, *grid) voxels. The layers are channels, or those of a Slicer segmentation.
        affine: The (d, d + 1) map from indices to LPS, in millimetres if there is a `unit`.
        frame: The coordinate system that the file states.
        unit: The unit of length that the file states.
        geometry: The header fields that position the grid, as JSON values. A writer of the same
            format copies them. They never describe the patient.
        segment_fields: The header fields of a Slicer segmentation, or None for another image.
    """

    layers: np.ndarray
    affine: np.ndarray
    frame: str | None = None
    unit: str | None = None
    geometry: Mapping[str, Any] = {}
    segment_fields: Mapping[str, str] | None = None

    def drop_flat_axis(self) -> RawImage:
        """Return a single slice as a 2D image. Unless it is axial, only its spacing is kept."""
        if self.layers.ndim == 3 or 1 not in self.layers.shape[1:]:
            return self
        axis = max(axis for axis, size in enumerate(self.layers.shape[1:]) if size == 1)
        affine = np.delete(self.affine, axis, axis=1)
        spacing = np.linalg.norm(affine[:, :2], axis=0)
        is_axial = (np.abs(affine[2, :2]) <= _MAX_TILT * spacing).all()
        affine = affine[:2] if is_axial else np.eye(2, 3) * spacing[:, None]
        return self._replace(layers=self.layers.squeeze(1 + axis), affine=affine)
