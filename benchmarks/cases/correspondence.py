"""The accuracy of `register`, with and without refinement. Distances are in millimetres."""

from functools import partial

import numpy as np
from harness import register_case

import geomjax as gj
from cases.cohorts import get_data_path
from geomjax.mesh.processing.clipping import clip_surface
from geomjax.mesh.processing.surface import Surface

LEADING_MODE_COUNT = 5
# The width, the amplitude (both relative to the root of the area) and the count of each bump type.
BUMPS = (0.25, 0.008, 12), (0.07, 0.005, 60)


def read_talus():
    return gj.read_surface(get_data_path("tali/R_03_talus.ply"))


def read_tibia():
    with np.load(get_data_path("distal_tibia.npz")) as tibia:
        return gj.Mesh(tibia["vertices"], tibia["faces"])


def deform_mesh(mesh, rng):
    """Stretch `mesh` by about 5% on each axis, add Gaussian bumps, and apply a random pose."""
    import trimesh
    from scipy.spatial.transform import Rotation

    surface = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    scale = np.sqrt(surface.area)
    vertices = np.asarray(surface.vertices - surface.centroid) * np.exp(0.05 * rng.normal(size=3))
    for width, amplitude, count in BUMPS:
        centres = rng.choice(vertices, count)
        displacements = amplitude * scale * rng.normal(size=(count, 3))
        vertices += np.asarray(gj.gaussian_sum(vertices, centres, displacements, width * scale))
    return mesh.with_vertices(Rotation.random(rng=rng).apply(vertices) + 100 * rng.normal(size=3))


def map_to_base(points, deformed, base):
    """Project `points` onto `deformed`, and return the same barycentric positions on `base`."""
    from trimesh.triangles import points_to_barycentric
    from vtkmodules.util.numpy_support import numpy_to_vtk, numpy_to_vtkIdTypeArray
    from vtkmodules.vtkCommonCore import reference, vtkPoints
    from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkPolyData, vtkStaticCellLocator

    vertices, cells, surface = vtkPoints(), vtkCellArray(), vtkPolyData()
    vertices.SetData(numpy_to_vtk(deformed.vertices, deep=True))
    cells.SetData(3, numpy_to_vtkIdTypeArray(base.faces.astype(np.int64).ravel(), deep=True))
    surface.SetPoints(vertices)
    surface.SetPolys(cells)
    locator = vtkStaticCellLocator()
    locator.SetDataSet(surface)
    locator.BuildLocator()

    closest_points, face_indices = [], []
    for point in np.asarray(points).tolist():
        closest, face_index = [0.0] * 3, reference(0)
        locator.FindClosestPoint(point, closest, face_index, reference(0), reference(0.0))
        closest_points.append(closest)
        face_indices.append(int(face_index))
    faces = base.faces[face_indices]
    weights = points_to_barycentric(deformed.vertices[faces], np.array(closest_points))
    return np.einsum("pc,pci->pi", weights, base.vertices[faces])


def measure_known_deformations(read_base, context):
    """The error is the mean distance, on the base, of a vertex's positions from their centroid."""
    base, rng = read_base(), np.random.default_rng(0)
    if context.settings.smoke:
        base = gj.remesh(base, 500)
    meshes = [deform_mesh(base, rng) for _ in range(context.choose(12, 4))]
    vertex_range = context.choose((5000, 8000), (500, 800))
    scans = [gj.remesh(mesh, int(rng.integers(*vertex_range))) for mesh in meshes]
    aligned = np.array([gj.procrustes(base.vertices, mesh.vertices).vertices for mesh in meshes])

    def compute_error(shapes):
        pairs = zip(shapes, meshes, strict=True)
        positions = np.array([map_to_base(points, mesh, base) for points, mesh in pairs])
        return np.linalg.norm(positions - positions.mean(axis=0), axis=2).mean()

    displacements = aligned - [mesh.vertices for mesh in meshes]
    return {
        "displacement": np.linalg.norm(displacements, axis=2).mean(),
        "rigid_error": compute_error(aligned),
        "register_error": compute_error(gj.register(scans).cohort.vertices),
        "refined_error": compute_error(gj.register(scans, refine=True).cohort.vertices),
    }


def measure_real_cohort(name, pattern, refine, context):
    paths = sorted(get_data_path(name).glob(pattern))[: context.choose(None, 4)]
    surfaces = [gj.read_surface(path) for path in paths]
    left = [path.name.startswith("L_") for path in paths]
    call = partial(gj.register, surfaces, left=left, refine=refine)
    timings, registration = context.time_call(call, repeats=context.choose(1, 0))
    cohort = registration.cohort
    model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
    evaluation = gj.evaluate(model.space, cohort, [context.choose(10, 1)], atlas=False)
    return timings | {
        "max_mean_distance": registration.distances.mean.max(),
        "max_95th_percentile": registration.distances.percentile_95.max(),
        "flipped_faces": registration.folds.sum(),
        "variance_per_vertex": model.total_variance / cohort.vertices.shape[1],
        "compactness": evaluation.compactness[0],
        "generalisation": evaluation.generalisation["distance"][0],
        "specificity": evaluation.specificity["distance"][0],
    }


def shorten_scan(mesh, length):
    """Remove the uppermost `length` millimetres."""
    surface = Surface(mesh.vertices, mesh.faces)
    heights = surface.vertices[:, 2]
    surface = clip_surface(surface, heights.max() - length - heights)
    return gj.Mesh(surface.vertices, surface.faces)


def measure_field_of_view(context):
    """Measure how the heights of the tibiae's cuts affect the leading scores of an FCM model."""
    paths = sorted(get_data_path("tibiae").glob("*.ply"))[: context.choose(None, 4)]
    scans, left = [*map(gj.read_surface, paths)], np.array([x.name[0] == "L" for x in paths])
    call = partial(gj.register, scans, left=left)
    timings, registration = context.time_call(call, repeats=0)
    rows = np.delete(np.arange(len(scans)), [*registration.omitted])
    heights = np.array([np.ptp(scans[row].vertices[:, 2]) for row in rows])
    cohort = registration.cohort
    model = gj.fit_model(gj.FundamentalCoordinates(registration.template), cohort)
    scores = np.asarray(model.scores(cohort))

    longest = np.argsort(-heights)[: context.choose(5, 1)]
    shorter = [shorten_scan(scans[row], 15) for row in rows[longest]]
    repeated = gj.register(shorter, registration.template, left=left[rows[longest]])
    changes = (model.scores(repeated.cohort) - scores[longest]) / np.sqrt(model.variances)
    return timings | {
        "omitted": len(registration.omitted),
        "mode_1_correlation_with_cut": np.corrcoef(scores[:, 0], heights)[0, 1],
        "max_score_change_in_sd": float(np.abs(changes[:, :LEADING_MODE_COUNT]).max()),
    }


register = partial(register_case, group="correspondence", needs_data=True)
for name, read_base in {"talus": read_talus, "tibia": read_tibia}.items():
    register(f"correspondence/deformed_{name}", partial(measure_known_deformations, read_base))
for name, pattern in {"tali": "*.ply", "hippocampi": "*.nii.gz"}.items():
    register(f"correspondence/{name}", partial(measure_real_cohort, name, pattern, False))
    register(f"correspondence/{name}.refined", partial(measure_real_cohort, name, pattern, True))
register("correspondence/cut_tibiae", measure_field_of_view)
