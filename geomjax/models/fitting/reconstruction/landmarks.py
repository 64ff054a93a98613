"""The landmarks of a scan, as positions of a model's vertices."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from geomjax.errors import InputError
from geomjax.mesh import Mesh
from geomjax.mesh.geometry import compute_radius
from geomjax.mesh.processing.surface import build_kd_tree
from geomjax.registration.icp import IcpLandmarks

type Landmarks = Mesh | Mapping[int | str, ArrayLike]

# Of a model's landmark from its nearest vertex, in root mean square radii of the mean shape.
_MAX_VERTEX_DISTANCE = 0.25


def resolve_landmarks(
    landmarks: Landmarks | None, model_landmarks: Mesh | None, mean_shape: np.ndarray
) -> IcpLandmarks:
    """Return the finite `landmarks` with their vertex indices.

    Landmarks without labels are matched to `model_landmarks` in order.
    """
    if landmarks is None:
        return IcpLandmarks(np.zeros((0, 3)), np.zeros(0, int), np.zeros(0))
    labels, positions = _list_landmarks(landmarks)
    if model_landmarks is None:
        vertices, keys = None, []
    else:
        vertices = locate_model_landmarks(model_landmarks, mean_shape)
        keys = [label.strip().casefold() for label in model_landmarks.landmark_labels]
    if vertices is not None and not (labels and keys):
        if len(positions) != len(vertices):
            raise InputError(
                f"Landmarks without labels are matched in order, but the scan has {len(positions)} "
                f"and the model {len(vertices)}."
            )
        indices = vertices
    elif vertices is not None:
        if unknown := [label for label in labels if label.strip().casefold() not in keys]:
            known = ", ".join(model_landmarks.landmark_labels if model_landmarks else ())
            raise InputError(f"The model has no landmark {unknown[0]!r}; it has {known}.")
        indices = vertices[[keys.index(label.strip().casefold()) for label in labels]]
    else:
        indices = parse_vertex_indices(labels or [""] * len(positions), len(mean_shape))
    is_finite = np.isfinite(positions).all(axis=1)
    return IcpLandmarks(positions[is_finite], indices[is_finite], np.ones(is_finite.sum()))


def locate_model_landmarks(model_landmarks: Mesh, mean_shape: np.ndarray) -> np.ndarray:
    """Return the vertex of `mean_shape` that is nearest to each of `model_landmarks`."""
    if not isinstance(model_landmarks, Mesh):
        raise InputError(f"model_landmarks must be a Mesh, got {type(model_landmarks).__name__}.")
    labels, positions = _list_landmarks(model_landmarks)
    if not np.isfinite(positions).all() or len({x.strip().casefold() for x in labels}) < len(
        labels
    ):
        raise InputError("The model's landmarks must have finite positions and distinct labels.")
    distances, indices = build_kd_tree(mean_shape).query(positions)
    if distances.max() > _MAX_VERTEX_DISTANCE * compute_radius(mean_shape):
        raise InputError(
            f"The model's landmark {distances.argmax() + 1} is {distances.max():.3g} from the mean "
            "shape. Place the landmarks on the mean shape, in its coordinates."
        )
    return indices


def _list_landmarks(landmarks: Landmarks) -> tuple[list[str], np.ndarray]:
    if isinstance(landmarks, Mesh):
        labels, rows = list(landmarks.landmark_labels), list(np.asarray(landmarks.vertices))
    elif isinstance(landmarks, Mapping):
        labels, rows = [*map(str, landmarks)], [*map(np.asarray, landmarks.values())]
    else:
        raise InputError(
            "landmarks must be a Mesh, or map vertex indices or labels to positions; got "
            f"{type(landmarks).__name__}."
        )
    if any(row.shape != (3,) or row.dtype.kind not in "fiu" for row in rows):
        raise InputError("Each landmark must have three coordinates.")
    return labels, np.array(rows, float).reshape(-1, 3)


def parse_vertex_indices(labels: list[str], vertex_count: int) -> np.ndarray:
    for label in labels:
        if not (label.strip().isdecimal() and int(label) < vertex_count):
            raise InputError(
                "The model has no landmarks, so each landmark's label must be a vertex index from "
                f"0 to {vertex_count - 1}; got {label!r}."
            )
    return np.array([*map(int, labels)], int)
