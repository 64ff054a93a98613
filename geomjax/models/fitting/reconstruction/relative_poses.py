"""The prior of each structure's own pose, given which structures a scan shows.

A pose is a twist about the structure's centroid: a rotation vector and a translation.
"""

import numpy as np

from geomjax.models.fitting.reconstruction.prior import POSE_DEVIATIONS, ShapePrior
from geomjax.spaces.articulation.model import Articulation

_MIN_DEVIATION = 1e-3  # of a structure that the modes place, or that defines the common pose


def compute_pose_factors(prior: ShapePrior, point_counts: np.ndarray) -> np.ndarray:
    """Return the (S, 6, 6) Cholesky factors of the twists' covariances.

    The structure with the most points defines the common pose. Others that have points may move
    freely. The rest vary as much as the training poses do about the model's prediction.
    """
    space, anchor = prior.model.shape_space, int(point_counts.argmax())
    free = np.diag(2 * POSE_DEVIATIONS**2)
    covariances = np.zeros((len(point_counts), 6, 6))
    for label, count in enumerate(point_counts):
        if label == anchor or (not count and space.encoded_pose == "all"):
            continue
        if count or not space.articulation:
            covariances[label] = free
        else:
            covariances[label] = _sum_joint_covariances(prior, space.articulation, anchor, label)
    return np.linalg.cholesky(covariances + _MIN_DEVIATION**2 * np.eye(6))


def _sum_joint_covariances(
    prior: ShapePrior, articulation: Articulation, anchor: int, label: int
) -> np.ndarray:
    """Add the residual covariances of the joints between the structures `anchor` and `label`."""
    skeleton, masks = articulation.skeleton, np.asarray(articulation.skeleton.masks)
    paths: dict[int, set[int]] = {0: set()}  # from the root to each body
    for index, (parent, child) in enumerate(np.asarray(skeleton.joints).tolist()):
        paths[child] = paths[parent] | {index}
    first, second = (int(masks[:, prior.labels == x].sum(axis=1).argmax()) for x in (anchor, label))
    total = np.zeros((6, 6))
    for index in paths[first] ^ paths[second]:
        # A space that encodes orientations leaves only the translation open.
        start = 3 * (prior.model.shape_space.encoded_pose == "orientation")
        precision = np.asarray(articulation.regression.precisions, float)[index, start:, start:]
        lever = prior.centroids[label] - np.asarray(skeleton.pivots)[index] / prior.unit
        to_centroid = np.diag([1] * 3 + [float(skeleton.length) / prior.unit] * 3)
        to_centroid[3:, :3] = np.cross(np.eye(3), lever).T
        total += to_centroid[:, start:] @ np.linalg.solve(precision, to_centroid[:, start:].T)
    return total
