"""Morphomatics 4.2. For the headline's matrix functions, the peer is LAPACK through its JAX."""

import os
from functools import partial

import numpy as np
from harness import register_peer
from inputs import COMPARED_MODE_COUNT, generate_matrices, load_knees, time_kendall_statistic

# With only as many threads as cores, its compiled code can deadlock.
PEER = register_peer("morphomatics", environment={"PJRT_NPROC": str(max(8, os.cpu_count()))})
SPACE_CLASSES = {
    "fcm": "FundamentalCoords",
    "dcm": "DifferentialCoords",
    "glm": "GLpCoords",
    "pdm": "PointDistributionModel",
}
# It processes one shape at a time, so this many shapes give its time per shape.
HEADLINE_SHAPE_COUNT = 8
FUNCTION_SHAPE_COUNT = 4


def get_manifold_class(name):
    from morphomatics import manifold

    return getattr(manifold, SPACE_CLASSES.get(name, name))


def create_surface(vertices, faces):
    from morphomatics.geom import Surface

    return Surface(vertices.copy(), faces)


def create_space(name, vertices, faces):
    return get_manifold_class(name)(create_surface(vertices[0], faces))


def encode_shapes(space, vertices):
    return [space.to_coords(shape) for shape in vertices]


def compute_mean(space, vertices):
    import jax.numpy as jnp
    from morphomatics.stats import ExponentialBarycenter

    points = jnp.stack(encode_shapes(space, vertices))
    return ExponentialBarycenter.compute(getattr(space, "M", space), points)


def fit_model(name, vertices, faces):
    from morphomatics.stats import StatisticalShapeModel

    model = StatisticalShapeModel(get_manifold_class(name))
    model.construct([create_surface(shape, faces) for shape in vertices])
    return model.modes


# The headline and study suites


def time_encode(name, context):
    vertices, faces, _ = load_knees(context)
    shapes = vertices[1 : 1 + HEADLINE_SHAPE_COUNT]
    call = partial(encode_shapes, create_space(name, vertices, faces), shapes)
    return context.time_call(call, len(shapes), repeats=5)[0]


def time_glm_log(context):
    vertices, faces, _ = load_knees(context)
    space = create_space("glm", vertices, faces)
    call = partial(space.M.connec.log, *encode_shapes(space, vertices[1:3]))
    return context.time_call(call, repeats=1)[0]


def time_bscore(context):
    import jax

    @jax.jit
    def project(manifold, origin, direction, point):
        """Its projection onto a geodesic, compiled and limited to the three steps it needs."""
        projection, parameter = origin, 0.0
        for _ in range(3):
            residual = manifold.connec.log(projection, point)
            step = manifold.metric.inner(projection, direction, residual)
            projection = manifold.connec.exp(projection, step * direction)
            parameter += step
        return parameter

    vertices, faces, diseased = load_knees(context)
    space = create_space("fcm", vertices, faces)
    origin = compute_mean(space, vertices[~diseased])
    direction = space.M.connec.log(origin, compute_mean(space, vertices[diseased]))
    direction /= space.M.metric.norm(origin, direction)
    shapes = vertices[1 : 1 + HEADLINE_SHAPE_COUNT]

    def score():
        return [project(space.M, origin, direction, space.to_coords(shape)) for shape in shapes]

    return context.time_call(score, len(shapes), repeats=5)[0]


def time_dcm_decode(context):
    vertices, faces, _ = load_knees(context)
    space = create_space("dcm", vertices, faces)
    points = encode_shapes(space, vertices[1 : 1 + HEADLINE_SHAPE_COUNT])
    return context.time_call(lambda: list(map(space.from_coords, points)), len(points))[0]


def time_fcm_decode(context):
    vertices, faces, _ = load_knees(context)
    space = create_space("fcm", vertices, faces)
    call = partial(space.from_coords, compute_mean(space, vertices))
    return context.time_call(call, repeats=5)[0]


def time_model(context, repeats=1):
    vertices, faces, _ = load_knees(context)
    return context.time_call(partial(fit_model, "fcm", vertices, faces), repeats=repeats)[0]


def estimate_study(context):
    """Extrapolate the compiled times per shape, to fit and to score, to the whole study."""
    fit_seconds = time_model(context)["compiled_seconds"] / len(load_knees(context)[0])
    per_shape_seconds = fit_seconds + time_bscore(context)["compiled_seconds"]
    return {
        "compiled_seconds": per_shape_seconds * context.settings.subject_count,
        "per_shape_seconds": per_shape_seconds,
    }


def time_matrix_function(symmetric, context):
    import jax
    import jax.numpy as jnp

    from peers.numerical import apply_spectral, decompose_polar

    function = partial(apply_spectral, jnp, jnp.log) if symmetric else partial(decompose_polar, jnp)
    matrices = jax.device_put(generate_matrices(context, symmetric))
    return context.time_call(partial(jax.jit(function), matrices), len(matrices), repeats=49)[0]


for name in "fcm", "dcm", "glm":
    PEER.register(f"headline/encode.{name}", partial(time_encode, name))
PEER.register("headline/log.glm", time_glm_log)
PEER.register("headline/bscore", time_bscore)
PEER.register("headline/decode.dcm", time_dcm_decode)
PEER.register("headline/decode.fcm*", time_fcm_decode)  # it decodes a batch one by one
PEER.register("headline/model", time_model)
PEER.register("headline/process", partial(time_model, repeats=0))
PEER.register("headline/polar", partial(time_matrix_function, False))
PEER.register("headline/spd_log", partial(time_matrix_function, True))
PEER.register("study/fit", estimate_study)

# Kendall's space


def create_kendall_sample(landmarks):
    import jax

    manifold = get_manifold_class("Kendall")(landmarks.shape[1:])
    return manifold, jax.vmap(manifold.to_coords)(landmarks)


def create_statistics(landmarks, times):
    import jax.numpy as jnp
    from morphomatics import stats

    sample, times = create_kendall_sample(landmarks), jnp.asarray(times)
    return {
        "mean": lambda: stats.ExponentialBarycenter.compute(*sample),
        "pca": lambda: stats.PrincipalGeodesicAnalysis(*sample).variances[:COMPARED_MODE_COUNT],
        "median": lambda: stats.GeometricMedian.compute(*sample),
        "regression": lambda: stats.RiemannianRegression(*sample, times).trend.control_points[0],
    }


def prepare_statistic(statistic, data):
    return create_statistics(data.landmarks, data.ages)[statistic]


def prepare_kendall_encode(data):
    import jax

    manifold, _ = create_kendall_sample(data.landmarks)
    return partial(jax.jit(jax.vmap(manifold.to_coords)), data.landmarks)


def prepare_pairwise_distances(data):
    import jax

    manifold, points = create_kendall_sample(data.landmarks)
    compute_distances = jax.vmap(jax.vmap(manifold.metric.dist, (None, 0)), (0, None))
    return partial(jax.jit(compute_distances), points, points[:37])


for name in "mean", "pca", "median", "regression", "process.*":
    PEER.register(
        f"landmarks/{name}", partial(time_kendall_statistic, create_statistics=create_statistics)
    )
PEER.register_function("frechet_mean", partial(prepare_statistic, "mean"))
PEER.register_function("tangent_pca", partial(prepare_statistic, "pca"))
PEER.register_function("geometric_median", partial(prepare_statistic, "median"))
PEER.register_function("geodesic_regression", partial(prepare_statistic, "regression"))
PEER.register_function("encode.kendall", prepare_kendall_encode)
PEER.register_function("pairwise_distances", prepare_pairwise_distances)

# The rest of the functions suite


def prepare_geodesic_operations(create_sample, data):
    import jax

    manifold, points = create_sample(data)

    def apply(start, end):
        tangent = manifold.connec.log(start, end)
        return manifold.connec.exp(start, tangent), manifold.connec.transp(start, end, tangent)

    return partial(jax.jit(jax.vmap(apply)), *jax.device_put((points, np.roll(points, 1, 0))))


def prepare_construction(name, data):
    return partial(create_space, name, data.vertices, data.faces)


def prepare_single_encode(name, data):
    return partial(create_space(name, data.vertices, data.faces).to_coords, data.vertices[1])


def prepare_encode(name, data):
    space = create_space(name, data.vertices, data.faces)
    shapes = data.vertices[:FUNCTION_SHAPE_COUNT]
    return partial(encode_shapes, space, shapes), len(shapes) / len(data.vertices)


def prepare_decode(name, data):
    space = create_space(name, data.vertices, data.faces)
    if name == "glm":
        return partial(space.from_coords, space.to_coords(data.vertices[1]))
    return partial(space.from_coords, compute_mean(space, data.vertices[:FUNCTION_SHAPE_COUNT]))


def prepare_model(name, data):
    return partial(fit_model, name, data.vertices, data.faces)


def prepare_reference_update(data):
    return partial(create_space("fcm", data.vertices, data.faces).update_ref_geom, data.vertices[1])


def flatten_reference(data):
    space = create_space("fcm", data.vertices, data.faces)
    return space.from_coords(space.flatCoords(space.ref_coords))


for name, create_sample in {
    "SO3": lambda data: (get_manifold_class("SO3")(), data.rotations),
    "SPD": lambda data: (get_manifold_class("SPD")(3), data.spd_matrices),
    "AffineInvariantSPD": lambda data: (
        get_manifold_class("SPD")(3, "AffineInvariant"),
        data.spd_matrices,
    ),
    "Sphere": lambda data: (get_manifold_class("Sphere")(), data.unit_vectors),
    "KendallManifold": lambda data: create_kendall_sample(data.landmarks),
}.items():
    PEER.register_function(
        f"{name}.log_exp_transport", partial(prepare_geodesic_operations, create_sample)
    )
for name in SPACE_CLASSES:
    PEER.register_function(f"construct.{name}", partial(prepare_construction, name))
    PEER.register_function(f"encode.{name}.single", partial(prepare_single_encode, name))
    PEER.register_function(f"encode.{name}", partial(prepare_encode, name))
    PEER.register_function(f"decode.{name}", partial(prepare_decode, name))
    if name != "glm":  # Its GLM mean is too slow: one logarithm of a large shape takes 17 s.
        PEER.register_function(f"fit_model.{name}", partial(prepare_model, name))
PEER.register_function("with_reference", prepare_reference_update)
PEER.register_function("flatten", lambda data: partial(flatten_reference, data))
