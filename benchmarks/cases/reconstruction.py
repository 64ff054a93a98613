"""Leave-one-out studies of `reconstruct_shape`, and its speed. Distances are in millimetres."""

from functools import partial

import numpy as np
from harness import register_case

import geomjax as gj
from cases.cohorts import get_data_path
from cases.correspondence import deform_mesh, read_tibia

REMOVED_FRACTIONS = 0.3, 0.6  # of the area
# In radii of the sphere with the bone's area: the noise of a cloud, the length of its streaks, and
# the mean error of the vertices from which a pose is wrong.
NOISE, STREAK_LENGTH, WRONG_POSE_ERROR = 0.02, 0.5, 0.3


def generate_long_bones(count, rng, ring_count=75, ring_size=28):
    """Return closed femurs, about 430 mm long, that vary in length, bow, twist and detail."""
    from scipy.spatial.transform import Rotation

    rows = np.linspace(0, 1, ring_count + 2)[1:-1]
    t = np.repeat(0.5 * rows + 0.25 * (1 - np.cos(np.pi * rows)), ring_size)
    t = np.append(0.5 - 0.5 * np.sign(0.5 - t) * np.abs(1 - 2 * t) ** 0.9, [0, 1])
    angle = np.append(np.tile(np.arange(ring_size) * 2 * np.pi / ring_size, ring_count), [0, 0])
    a = np.arange((ring_count - 1) * ring_size)
    b, ring = a - a % ring_size + (a + 1) % ring_size, np.arange(ring_size)
    last, poles = len(t) - 2 - ring_size, np.full(ring_size, len(t) - 2)
    faces = np.hstack([
        [a, b, b + ring_size], [a, b + ring_size, a + ring_size],
        [poles, np.roll(ring, -1), ring], [poles + 1, last + ring, last + np.roll(ring, -1)],
    ]).T  # fmt: skip

    def compute_bump(height, width, direction, spread):
        return np.exp(-(((t - height) / width) ** 2) + (np.cos(angle - direction) - 1) / spread**2)

    # The height, width, direction, angular spread and size of the condyles, head and trochanters.
    features = np.array([
        (0.05, 0.08, -0.7, 0.6, 24), (0.05, 0.07, 3.9, 0.55, 20), (0.07, 0.06, 2.0, 0.4, 9),
        (0.96, 0.05, 0.25, 0.55, 36), (0.92, 0.05, 3.4, 0.6, 15), (0.84, 0.025, -0.9, 0.35, 10),
        (0.5, 0.25, -1.57, 0.35, 3), (0.04, 0.14, 0, 99, 9), (0.95, 0.12, 0, 99, 4),
    ])  # fmt: skip
    closure = np.sqrt(1 - (1 - np.minimum(np.minimum(t, 1 - t) / 0.04, 1)) ** 2)
    shapes = []
    for _ in range(count):
        jitter = [0.004, 0.003, 0.06, 0.02, 1] * rng.normal(size=features.shape)
        radius = 13 * rng.lognormal(sigma=0.06)
        radius += sum(row[4] * compute_bump(*row[:4]) for row in features + jitter)
        twisted = angle + rng.normal(scale=0.14) * (t - 0.5)
        bow = rng.normal([0, 12], [2, 3]) * np.sin(np.pi * t)[:, None]
        section = (closure * radius)[:, None] * np.column_stack([np.cos(twisted), np.sin(twisted)])
        shape = np.column_stack([section + bow, 430 * rng.lognormal(sigma=0.025) * t])
        frequencies = np.geomspace(0.01, 0.25, 60)  # radians per millimetre
        waves = Rotation.random(60, rng).apply([1, 0, 0]).T * frequencies
        amplitudes = 0.012 / np.sqrt(frequencies[:, None]) * rng.normal(size=(60, 3)) * 2
        shape += np.sin(shape @ waves + rng.uniform(0, 2 * np.pi, 60)) @ amplitudes
        shapes.append(shape * rng.lognormal(sigma=0.05))
    return gj.Cohort(np.array(shapes), faces)


def to_surface(mesh):
    from geomjax.mesh.processing.surface import Surface

    return Surface(mesh.vertices, mesh.faces)


def cut_surface(surface, direction, removed_fraction):
    """Remove that fraction of the area, with a plane perpendicular to `direction`."""
    from geomjax.mesh.processing.clipping import clip_surface

    heights = surface.centres @ direction
    level = np.quantile(heights, removed_fraction, weights=surface.areas, method="inverted_cdf")
    return clip_surface(surface, surface.vertices @ direction - level)


def measure_surface_distances(first, second):
    """Return the distances of each surface's vertices from the other."""
    from geomjax.mesh.processing.closest_point import ClosestPointQuery

    pairs = (first, second), (second, first)
    return [ClosestPointQuery(b).compute_distances(a.vertices) for a, b in pairs]


def load_tali(context):
    """Return the registered tali, and the raw surfaces from which the scans are cut."""
    paths = sorted(get_data_path("tali").glob("*.ply"))[: context.choose(None, 6)]
    raw = [to_surface(gj.read_surface(path)) for path in paths]
    raw = [x.reflect_x() if path.name[0] == "L" else x for x, path in zip(raw, paths, strict=True)]
    meshes = [gj.Mesh(x.vertices, x.faces) for x in raw]
    return gj.register(meshes, n_vertices=context.choose(None, 300)).cohort, raw


def load_long_bones(context):
    return generate_long_bones(27, np.random.default_rng(2), *context.choose((), (30, 12))), None


def load_distal_femurs(context):
    return gj.datasets.femur_cohort(27, context.choose(2000, 150), seed=2), None


def load_distal_tibiae(context):
    base, rng = gj.remesh(read_tibia(), context.choose(2500, 300)), np.random.default_rng(2)
    return gj.Cohort(
        np.array([deform_mesh(base, rng).vertices for _ in range(27)]), base.faces
    ), None


def create_scans(surface, is_long, rng):
    """Return a cut mesh, a corrupted cloud of another cut, and scans that must be rejected."""
    axis, unit = (
        np.linalg.eigh(np.cov(surface.vertices.T))[1][:, 2],
        np.sqrt(surface.area / 4 / np.pi),
    )

    def cut_randomly():
        direction = rng.normal(size=3)
        if is_long:  # across the shaft, and somewhat obliquely
            direction = rng.choice([-1, 1]) * axis + 0.1 * direction
        return cut_surface(surface, direction, rng.uniform(*REMOVED_FRACTIONS))

    points = cut_randomly().sample_points(3000)[0] + NOISE * unit * rng.normal(size=(3000, 3))
    stray = points.mean(axis=0) + np.ptp(points, axis=0) * rng.uniform(-0.8, 0.8, (450, 3))
    rays = np.repeat(rng.normal(size=(6, 3)), 50, axis=0) * rng.uniform(0, STREAK_LENGTH, (300, 1))
    surfaces = {"mesh": cut_randomly(), "mirrored": cut_randomly().reflect_x()}
    if is_long:
        surfaces["shaft"] = cut_surface(
            cut_surface(surface, axis, 0.33), -axis, rng.uniform(0.5, 0.75)
        )
    scans = {name: gj.Mesh(x.vertices, x.faces) for name, x in surfaces.items()}
    return scans | {"cloud": np.vstack([points, stray, rng.choice(points) + unit * rays])}


def measure_leave_one_out(load, tolerance, is_long, context):
    """`tolerance` is on the mean surface distance, over the diagonal of the principal box."""
    from scipy.spatial.transform import Rotation

    (cohort, raw), rng, rows = load(context), np.random.default_rng(0), {}
    space = context.choose(gj.FundamentalCoordinates, gj.PointDistribution)
    for index in range(context.choose(len(cohort), 1)):
        training = cohort[np.delete(np.arange(len(cohort)), index)]
        model = gj.fit_model(space(training[0]), training)
        surface = raw[index] if raw else to_surface(cohort[index])
        rotation, shift = Rotation.random(rng=rng), 100 * rng.normal(size=3)
        truth = rotation.apply(np.array(cohort.vertices[index], float)) + shift
        surface = surface.with_vertices(rotation.apply(surface.vertices) + shift)
        diagonal = np.linalg.norm(np.ptp(truth @ np.linalg.eigh(np.cov(truth.T))[1], axis=0))
        scans = create_scans(surface, is_long, rng)
        solutions = gj.models.reconstruct_shapes(model, scans.values())
        for name, solution in zip(scans, solutions, strict=True):
            rows.setdefault(name, [])
            if solution.converged:
                shape = solution.value
                result = to_surface(gj.Mesh(shape.vertices, cohort.faces))
                forward, backward = measure_surface_distances(result, surface)
                errors = np.linalg.norm(shape.vertices - truth, axis=1)
                rows[name].append([
                    (forward.mean() + backward.mean()) / 2 / diagonal,
                    errors.mean() > WRONG_POSE_ERROR * np.sqrt(surface.area / 4 / np.pi),
                    np.mean(errors <= shape.uncertainty),
                    np.mean(forward <= shape.surface_uncertainty * (1 + 1e-6)),
                ])  # fmt: skip

    results = {f"{name}_accepted": len(values) for name, values in rows.items()}
    for name in filter(rows.get, ["mesh", "cloud"]):
        distances, is_wrong, coverage, surface_coverage = np.transpose(rows[name])
        results |= {
            f"{name}_recovered": np.sum(distances < tolerance),
            f"{name}_wrong_poses": is_wrong.sum(),
            f"{name}_mean_distance_percent": 100 * distances.mean(),
            f"{name}_max_distance_percent": 100 * distances.max(),
            f"{name}_coverage": coverage.mean(),
            f"{name}_surface_coverage": surface_coverage.mean(),
        }
    return results


def time_talus(scan_count, context):
    """Time the reconstruction of half a talus with an FCM model of the others."""
    (cohort, raw), rng = load_tali(context), np.random.default_rng(0)
    space = context.choose(gj.FundamentalCoordinates, gj.PointDistribution)
    model = gj.fit_model(space(cohort[1]), cohort[1:])
    cuts = [cut_surface(raw[0], rng.normal(size=3), 0.5) for _ in range(scan_count)]
    scans = [gj.Mesh(cut.vertices, cut.faces) for cut in cuts]
    timings, solutions = context.time_call(
        lambda: [*gj.models.reconstruct_shapes(model, scans)], scan_count, repeats=3
    )
    return timings | {"accepted": sum(bool(solution.converged) for solution in solutions)}


register = partial(register_case, group="reconstruction")
for name, arguments in {
    "tali": (load_tali, 0.02, False),
    "long_bones": (load_long_bones, 0.01, True),
    "distal_femurs": (load_distal_femurs, 0.01, False),
    "distal_tibiae": (load_distal_tibiae, 0.01, False),
}.items():
    run = partial(measure_leave_one_out, *arguments)
    register(f"reconstruction/{name}", run, needs_data=name in ("tali", "distal_tibiae"))
register("reconstruction/time_one", partial(time_talus, 1), needs_data=True)
register("reconstruction/time_batch", partial(time_talus, 16), needs_data=True)
