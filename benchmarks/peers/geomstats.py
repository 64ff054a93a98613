"""geomstats 2.8 with its NumPy backend, which has no derivatives and so no regression."""

from functools import partial

import numpy as np
from harness import register_peer
from inputs import COMPARED_MODE_COUNT, time_kendall_statistic

PEER = register_peer("geomstats")


def create_calls(landmarks, times=None):
    from geomstats.geometry.euclidean import Euclidean
    from geomstats.geometry.pre_shape import PreShapeSpace
    from geomstats.learning.frechet_mean import FrechetMean
    from geomstats.learning.geometric_median import GeometricMedian
    from geomstats.learning.pca import TangentPCA

    preshapes = PreShapeSpace(*landmarks.shape[1:])
    preshapes.equip_with_group_action("rotations")
    preshapes.equip_with_quotient()
    manifold, points, count = preshapes.quotient, preshapes.projection(landmarks), len(landmarks)

    def compute_mean():
        return FrechetMean(manifold).fit(points).estimate_

    def compute_tangents():  # Flattened, because its TangentPCA takes no matrices.
        return manifold.metric.log(points, compute_mean()).reshape(count, -1)

    def compute_variances():
        tangents = compute_tangents()
        pca = TangentPCA(Euclidean(tangents.shape[1])).fit(tangents, base_point=0 * tangents[0])
        return pca.explained_variance_[:COMPARED_MODE_COUNT] * (count - 1) / count

    return {
        "mean": compute_mean,
        "pca": compute_variances,
        "median": lambda: GeometricMedian(manifold).fit(points).estimate_,
        "svd": lambda: np.linalg.svd(compute_tangents(), full_matrices=False),
        "encode": lambda: preshapes.projection(landmarks),
        "align": lambda: preshapes.fiber_bundle.align(points, points[0]),
        "distance": lambda: manifold.metric.dist(points, points[0]),
        "superimpose": lambda: preshapes.fiber_bundle.align(points, compute_mean()),
    }


def prepare_call(name, data):
    return create_calls(data.landmarks)[name]


for name in "mean", "pca", "median", "process.*":
    PEER.register(
        f"landmarks/{name}", partial(time_kendall_statistic, create_statistics=create_calls)
    )
for operation, name in {
    "encode.kendall": "encode",
    "procrustes": "align",
    "procrustes_distance": "distance",
    "generalised_procrustes": "superimpose",
    "frechet_mean": "mean",
    "geometric_median": "median",
    "tangent_pca": "svd",
}.items():
    PEER.register_function(operation, partial(prepare_call, name))
