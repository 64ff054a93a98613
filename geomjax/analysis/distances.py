"""Errors between generated and training shapes, by measures independent of the shape space."""

import numpy as np
from jax import Array

from geomjax._core.dtypes import cast
from geomjax.batching import map_items
from geomjax.mesh import Cohort, Mesh
from geomjax.mesh.operators.shell_energy import ShellEnergies
from geomjax.mesh.topology import get_cell_name
from geomjax.models import ShapeModel
from geomjax.spaces import Shapes, ShapeSpace


class Distances:
    """Measures errors. A result has a row for each of `names` and a column for each input shape."""

    def __init__(self, model: ShapeModel, cohort: Cohort):
        space = self._space = model.shape_space
        mean = np.asarray(model.mean_shape)
        self._mean = mean - mean.mean(axis=0)
        self._used_count = len(mean) if space.used is None else int(np.sum(space.used))
        self._training = self._align_to_mean(cohort.stored)
        self._offsets = (self._training - self._mean).reshape(len(cohort), -1)
        self._squares = np.square(self._offsets).sum(axis=1)
        self._shells, self.names = None, ["distance"]
        if get_cell_name(cohort.faces) == "triangles":
            self._shells = ShellEnergies(Mesh(self._mean, cohort.faces), self._training)
            self.names.append("energy")

    def __len__(self) -> int:
        return len(self._training)

    def measure_to_rows(self, shapes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the error from each shape to the training shape at its index in `rows`."""
        targets = self._training[rows]
        aligned = np.asarray(map_items(_align_pair, self._space, (shapes, targets)))
        errors = [np.sqrt(np.square(aligned - targets).sum(axis=(1, 2)) / self._used_count)]
        return np.array(
            errors + ([self._shells.compute_pairs(targets, aligned)] if self._shells else []), float
        )

    def measure_to_nearest(self, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the smallest errors, and the nearest index by the last measure (-1 on failure).

        All shapes are aligned to the mean, which equals pairwise alignment to first order.
        """
        shapes = self._align_to_mean(shapes)
        offsets = (shapes - self._mean).reshape(len(shapes), -1)
        squares = (
            np.square(offsets).sum(axis=1)[:, None] + self._squares - 2 * offsets @ self._offsets.T
        )
        tables = [np.sqrt(np.maximum(squares, 0) / self._used_count)]
        if self._shells:
            tables.append(np.maximum(np.asarray(self._shells.compute_matrix(shapes)), 0))
        minima = np.min(tables, axis=2).astype(float)
        return minima, np.where(np.isfinite(minima).all(axis=0), tables[-1].argmin(axis=1), -1)

    def _align_to_mean(self, shapes: Shapes) -> np.ndarray:
        return np.asarray(map_items(_align_one, (self._space, self._mean), shapes))


def _align_one(shared: tuple[ShapeSpace, Array], vertices: Array) -> Array:
    space, target = cast(shared, vertices.dtype)
    return space.superimpose(space.move_unused_to_centroid(vertices).T, target.T).T


def _align_pair(space: ShapeSpace, pair: tuple[Array, Array]) -> Array:
    return _align_one((space, pair[1]), pair[0])
