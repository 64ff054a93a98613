"""Every public function, at two sizes and in both precisions.

Each entry takes the inputs and returns the `partial` to time. Its preparation is not timed.
"""

from functools import cached_property, lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from harness import register_case
from inputs import KERNEL_WIDTH, SIZES, Inputs

import geomjax as gj
from cases.cohorts import SPACES
from cases.machine import (
    count_bytes,
    measure_bandwidth,
    measure_dispatch_seconds,
    measure_flop_rate,
)

PERMUTATION_COUNT = 9999  # The default of the permutation tests.


class FittedInputs(Inputs):
    """The inputs, and the geomjax objects that are built from them on first use."""

    @cached_property
    def cohort(self):
        return gj.Cohort(self.vertices, self.faces)

    @cached_property
    def spaces(self):
        return {name: space_type(self.cohort[0]) for name, space_type in SPACES.items()}

    @cached_property
    def model(self):
        return gj.fit_model(self.spaces["fcm"], self.cohort, 10)

    @cached_property
    def pdm_model(self):
        return gj.fit_model(self.spaces["pdm"], self.cohort, 10)

    @cached_property
    def bscore(self):
        return gj.fit_bscore(self.model.space, self.cohort, self.diseased)

    @cached_property
    def kendall(self):
        return gj.Kendall(*self.landmarks.shape[1:])

    @cached_property
    def kendall_sample(self):
        return self.kendall.manifold, self.kendall.encode(self.landmarks)

    @cached_property
    def pca(self):
        return gj.tangent_pca(*self.kendall_sample)

    @cached_property
    def surfaces(self):
        return [gj.Mesh(*scan) for scan in self.scans]

    @cached_property
    def deformation(self):
        points = self.vertices[0, :: len(self.vertices[0]) // 200]
        return gj.Deformation(points, 0.1 * np.resize(self.vectors, points.shape), 5.0)

    @cached_property
    def image(self):
        """A volume with a voxel for each coordinate of the cohort."""
        side = round(self.vertices.size ** (1 / 3))
        return gj.images.Image(np.resize(self.vertices, (side, side, side)))

    def write_file(self, name, write, value):
        write(self.directory / name, value)
        return self.directory / name

    def write_cohort(self):
        directory = self.directory / f"cohort-{len(self.cohort)}"
        for index, mesh in enumerate(self.cohort):
            gj.write_mesh(directory / f"{index}.ply", mesh)
        return directory


get_fitted_inputs = lru_cache(maxsize=1)(FittedInputs)


def prepare_on_device(function, attribute):
    return lambda data: partial(function, jax.device_put(getattr(data, attribute)))


def prepare_geodesic_operations(manifold, attribute):
    """Prepare a logarithm, an exponential and a transport from each point to the previous one."""

    def apply(start, end):
        tangent = manifold.log(start, end)
        return manifold.exp(start, tangent), manifold.transport(start, end, tangent)

    def prepare(data):
        starts = jnp.asarray(getattr(data, attribute))
        if starts.ndim == 3:
            starts = jax.vmap(manifold.from_matrix)(starts)
        ends = jax.tree.map(lambda leaf: jnp.roll(leaf, 1, 0), starts)
        return partial(jax.jit(jax.vmap(apply)), starts, ends)

    return prepare


def prepare_cg(data):
    def apply_shifted_laplacian(vector):
        return 2.1 * vector - jnp.roll(vector, 1) - jnp.roll(vector, -1)

    solve = jax.jit(partial(gj.cg, apply_shifted_laplacian))
    return partial(solve, jnp.asarray(data.vectors[:, 0]))


def prepare_distance(function):
    return lambda data: partial(function, *data.surfaces[:2], 5.0)


def create_space_cases(name):
    def prepare_decode(data):
        space = data.spaces[name]
        mean = gj.frechet_mean(space.manifold, space.encode(data.vertices)).value
        return partial(space.decode, mean)

    return {
        f"construct.{name}": lambda data: partial(SPACES[name], data.cohort[0]),
        f"encode.{name}.single": lambda data: partial(data.spaces[name].encode, data.vertices[1]),
        f"encode.{name}": lambda data: partial(data.spaces[name].encode, data.vertices),
        f"decode.{name}": prepare_decode,
        f"fit_model.{name}": lambda data: partial(gj.fit_model, data.spaces[name], data.vertices),
    }


def mask_vertices(data):
    return np.where(data.vertices[1, :, :1] > 15, np.nan, data.vertices[1])


def serialise_figure(create_figure, *arguments):
    return create_figure(*arguments).to_json()


JAX_FUNCTIONS = {
    "polar": prepare_on_device(gj.polar, "matrices"),
    "so3_exp": prepare_on_device(gj.so3_exp, "vectors"),
    "so3_log": prepare_on_device(gj.so3_log, "rotations"),
    "spd_exp": prepare_on_device(gj.spd_exp, "spd_matrices"),
    "spd_log": prepare_on_device(gj.spd_log, "spd_matrices"),
    "gl_exp": prepare_on_device(gj.gl_exp, "matrices"),
    "gl_log": prepare_on_device(gj.gl_log, "matrices"),
    "cg": prepare_cg,
    "SO3.log_exp_transport": prepare_geodesic_operations(gj.SO3(), "rotations"),
    "SPD.log_exp_transport": prepare_geodesic_operations(gj.SPD(3), "spd_matrices"),
    "AffineInvariantSPD.log_exp_transport": prepare_geodesic_operations(
        gj.AffineInvariantSPD(3), "spd_matrices"
    ),
    "LogCholeskySPD.log_exp_transport": prepare_geodesic_operations(
        gj.LogCholeskySPD(3), "spd_matrices"
    ),
    "GL3.log_exp_transport": prepare_geodesic_operations(gj.GL3(), "matrices"),
    "Sphere.log_exp_transport": prepare_geodesic_operations(gj.Sphere(3), "unit_vectors"),
    "KendallManifold.log_exp_transport": lambda data: prepare_geodesic_operations(
        data.kendall.manifold, "landmarks"
    )(data),
    **{name: case for space in SPACES for name, case in create_space_cases(space).items()},
    "with_reference": lambda data: partial(data.spaces["fcm"].with_reference, data.vertices[1]),
    "fit_atlas": lambda data: partial(gj.fit_atlas, data.spaces["fcm"], data.vertices),
    "balanced_omega": lambda data: partial(gj.balanced_omega, data.spaces["fcm"], data.vertices),
    "scores.single": lambda data: partial(data.model.scores, data.vertices[1]),
    "scores": lambda data: partial(data.model.scores, data.vertices),
    "shape": lambda data: partial(data.model.shape, data.model.scores(data.vertices[1])),
    "sample": lambda data: partial(data.model.sample, jax.random.key(0), 5),
    "fit_bscore": lambda data: partial(
        gj.fit_bscore, data.model.space, data.vertices, data.diseased
    ),
    "score.single": lambda data: partial(data.bscore.score, data.vertices[1]),
    "score": lambda data: partial(data.bscore.score, data.vertices),
    "score.gradient": lambda data: partial(jax.jit(jax.grad(data.bscore.score)), data.vertices[1]),
    "heldout_bscores": lambda data: partial(
        gj.heldout_bscores, data.model.space, data.vertices, data.diseased
    ),
    "group_dependent_rows": lambda data: partial(gj.group_dependent_rows, data.vertices),
    "outlyingness": lambda data: partial(gj.outlyingness, data.model, data.vertices),
    "mode_sequence": lambda data: partial(gj.mode_sequence, data.model, 0),
    "disease_sequence": lambda data: partial(gj.disease_sequence, data.bscore),
    "geodesic_sequence": lambda data: partial(
        gj.geodesic_sequence, data.model.space, *data.vertices[:2]
    ),
    "evaluate": lambda data: partial(gj.evaluate, data.spaces["dcm"], data.vertices, [1, 5]),
    "choose_metric": lambda data: partial(
        gj.choose_metric, data.model.space, data.vertices, data.diseased
    ),
    "vertex_map": lambda data: partial(
        gj.vertex_map, data.model.space, data.vertices, data.diseased
    ),
    "fit_landmarks.fit_shape": lambda data: partial(
        gj.fit_landmarks, data.model, np.arange(0, 400, 20), data.vertices[1, :400:20]
    ),
    "fit_points": lambda data: partial(gj.fit_points, data.pdm_model, data.vertices[1, ::7]),
    "complete": lambda data: partial(gj.complete, data.pdm_model, mask_vertices(data)),
    "add_smooth_covariance": lambda data: partial(gj.add_smooth_covariance, data.pdm_model),
    "damp_covariance": lambda data: partial(gj.damp_covariance, data.pdm_model),
    "flatten": lambda data: partial(gj.flatten, data.cohort[0]),
    "shell_energy": lambda data: partial(gj.shell_energy, data.cohort[0], data.vertices),
    "load": lambda data: partial(gj.load, data.write_file("model.npz", gj.save, data.model)),
    "save": lambda data: partial(gj.save, data.directory / "model.npz", data.model),
    "encode.kendall": lambda data: partial(data.kendall.encode, data.landmarks),
    "centroid_size": lambda data: partial(gj.centroid_size, data.landmarks),
    "procrustes": lambda data: partial(gj.procrustes, data.landmarks, data.landmarks[0]),
    "procrustes_distance": lambda data: partial(
        gj.procrustes_distance, data.landmarks, data.landmarks[0]
    ),
    "generalised_procrustes": lambda data: partial(gj.generalised_procrustes, data.landmarks),
    "frechet_mean": lambda data: partial(gj.frechet_mean, *data.kendall_sample),
    "geometric_median": lambda data: partial(gj.geometric_median, *data.kendall_sample),
    "tangent_pca": lambda data: partial(gj.tangent_pca, *data.kendall_sample),
    "principal_geodesics": lambda data: partial(gj.principal_geodesics, *data.kendall_sample, 2),
    "probabilistic_pca": lambda data: partial(gj.probabilistic_pca, data.pca),
    "project_to_geodesic": lambda data: partial(
        gj.project_to_geodesic,
        data.pca.manifold,
        data.pca.mean,
        data.pca.modes[0],
        data.kendall_sample[1][0],
    ),
    "pairwise_distances": lambda data: partial(
        gj.pairwise_distances, *data.kendall_sample, data.kendall_sample[1][:37]
    ),
    "geodesic_regression": lambda data: partial(
        gj.geodesic_regression, *data.kendall_sample, data.ages
    ),
    "fit_trajectories": lambda data: partial(
        gj.fit_trajectories, *data.kendall_sample, data.ages, data.persons
    ),
    "partial_least_squares": lambda data: partial(
        gj.partial_least_squares, *data.kendall_sample, data.scores
    ),
    "compare_groups": lambda data: partial(gj.compare_groups, *data.kendall_sample, data.groups),
    "regression_test": lambda data: partial(gj.regression_test, *data.kendall_sample, data.ages),
    "covariation_test": lambda data: partial(
        gj.covariation_test, *data.kendall_sample, data.scores
    ),
    "gaussian_sum": lambda data: partial(gj.gaussian_sum, *data.kernel_arguments, KERNEL_WIDTH),
    "varifold_distance": prepare_distance(gj.varifold_distance),
    "current_distance": prepare_distance(gj.current_distance),
    "Deformation": lambda data: partial(data.deformation, data.vertices[0]),
    "Deformation.inverse": lambda data: partial(data.deformation.inverse, data.vertices[0]),
}

# These have one precision: NumPy's float64, or float32 where a deformation is fitted.
FIXED_PRECISION_FUNCTIONS = {
    "match": lambda data: partial(gj.match, *data.surfaces[:2]),
    "fit_deformation_atlas": lambda data: partial(gj.fit_deformation_atlas, data.cohort[:13]),
    "register": lambda data: partial(gj.register, data.surfaces),
    "remesh": lambda data: partial(gj.remesh, data.cohort[0], len(data.vertices[0])),
    "align_surface": lambda data: partial(gj.align_surface, *data.surfaces[:2]),
    "surface_distance": lambda data: partial(gj.surface_distance, *data.surfaces[:2]),
    "classify": lambda data: partial(gj.classify, data.scores, data.groups),
    "fit_mixture": lambda data: partial(gj.fit_mixture, data.scores[:, :2], 2),
    "sammon": lambda data: partial(gj.sammon, data.scores),
    "separation": lambda data: partial(gj.separation, data.scores[:, 0], data.groups),
    "fit_risk": lambda data: partial(gj.fit_risk, data.scores[:, 0], data.groups),
    "by_grade": lambda data: partial(gj.by_grade, data.scores[:, 0], data.grades),
    "changes": lambda data: partial(gj.changes, data.scores[:, 0], data.persons, data.ages),
    "design_matrix": lambda data: partial(
        gj.design_matrix, {"a": data.ages, "b": data.grades.astype("U")}
    ),
    "join_structures": lambda data: partial(
        gj.join_structures, {"a": data.cohort, "b": data.cohort}
    ),
    "split_structures": lambda data: partial(
        gj.split_structures, gj.join_structures({"a": data.cohort, "b": data.cohort})
    ),
    "read_image": lambda data: partial(
        gj.read_image, data.write_file("a.nii.gz", gj.write_image, data.image)
    ),
    "write_image": lambda data: partial(gj.write_image, data.directory / "b.nii.gz", data.image),
    "read_mesh": lambda data: partial(
        gj.read_mesh, data.write_file("a.ply", gj.write_mesh, data.cohort[0])
    ),
    "read_surface": lambda data: partial(
        gj.read_surface, data.write_file("a.ply", gj.write_mesh, data.cohort[0])
    ),
    "read_cohort": lambda data: partial(gj.read_cohort, data.write_cohort()),
    "write_mesh": lambda data: partial(gj.write_mesh, data.directory / "b.ply", data.cohort[0]),
    "viz.shape": lambda data: partial(serialise_figure, gj.viz.shape, data.cohort[0]),
    "viz.scatter": lambda data: partial(serialise_figure, gj.viz.scatter, data.scores),
    "datasets.femur_cohort": lambda data: partial(
        gj.datasets.femur_cohort, *data.vertices.shape[:2]
    ),
}


def count_permutation_flops(data, column_count=1):
    rank = min(data.landmarks[0].size, len(data.landmarks))
    return 2 * PERMUTATION_COUNT * column_count * len(data.landmarks) * rank


def count_face_pairs(data):
    return (len(data.scans[0][1]) + len(data.scans[1][1])) ** 2 / 2


def count_deformation_flops(data):
    return 24 * 10 * len(data.deformation.momenta) * len(data.vertices[0])


# For the functions whose arithmetic takes longer than their memory traffic.
FLOP_COUNTS = {
    "vertex_map": lambda data: 2 * PERMUTATION_COUNT * data.vertices.size,
    "compare_groups": count_permutation_flops,
    "regression_test": count_permutation_flops,
    "covariation_test": partial(count_permutation_flops, column_count=10),
    "varifold_distance": lambda data: 30 * count_face_pairs(data),
    "current_distance": lambda data: 24 * count_face_pairs(data),
    "Deformation": count_deformation_flops,
    "Deformation.inverse": count_deformation_flops,
}


def time_function(name, prepare, context):
    """Time a function. Its lower bound is one dispatch, one pass over its data, and its flops."""
    data = get_fitted_inputs(context.size, context.dtype, context.directory)
    smoke = context.settings.smoke
    call = prepare(data)
    if not smoke:
        jax.clear_caches()  # The first call compiles every program that it uses.
    timings, result = context.time_call(call, repeats=context.choose(1, 0), min_seconds=0.2)
    if isinstance(result, gj.Solution):
        assert np.all(result.converged), f"{name} did not converge"
    bound_seconds = measure_dispatch_seconds()
    bound_seconds += count_bytes((call.args, result)) / measure_bandwidth(smoke)
    if name in FLOP_COUNTS:
        bound_seconds += FLOP_COUNTS[name](data) / measure_flop_rate(smoke)
    return timings | {"lower_bound_seconds": bound_seconds}


for name, prepare in (JAX_FUNCTIONS | FIXED_PRECISION_FUNCTIONS).items():
    for size in SIZES:
        for dtype in ["float32", "float64"] if name in JAX_FUNCTIONS else ["float32"]:
            run = partial(time_function, name, prepare)
            register_case(f"functions/{name}", run, size=size, dtype=dtype, group="functions")
