"""Gaussian sums, whose peer is KeOps, and one talus, whose peer is Deformetrica."""

from functools import partial

import jax
import numpy as np
from harness import register_case
from inputs import COMPARED_ROW_COUNT, KERNEL_WIDTH, generate_kernel_arguments, time_kernel_sum

import geomjax as gj
from cases.cohorts import get_data_path

PEER_TRIANGLE_COUNT = 2000
FOLD_ANGLE = 2.6  # Radians between adjacent face normals, above which an edge is folded.


def compute_sum(targets, sources, values, cotangents):
    return [gj.gaussian_sum(targets, sources, values, KERNEL_WIDTH)]


def contract_sum(targets, sources, values, cotangents):
    return (gj.gaussian_sum(targets, sources, values, KERNEL_WIDTH) * cotangents).sum()


def time_sum(function, context):
    arguments = jax.device_put(list(generate_kernel_arguments(context)))
    return time_kernel_sum(context, partial(jax.jit(function), *arguments))


def compute_sum_error(is_gradient, context, output):
    """Return the relative error against a direct float64 sum."""
    targets, sources, values, cotangents = generate_kernel_arguments(context).astype(float)
    offsets = targets[:COMPARED_ROW_COUNT, None] - sources
    kernel = np.exp(-np.square(offsets).sum(axis=2) / KERNEL_WIDTH**2)
    if is_gradient:
        weights = kernel * (cotangents[:COMPARED_ROW_COUNT] @ values.T)
        expected = np.einsum("ij,ijd->id", weights, offsets) * -2 / KERNEL_WIDTH**2
    else:
        expected = kernel @ values
    return {"error": float(np.abs(output - expected).max() / np.abs(expected).max())}


def write_decimated(path):
    """Decimate a PLY file, and write it in the only VTK layout that Deformetrica reads."""
    from vtkmodules.util.numpy_support import vtk_to_numpy
    from vtkmodules.vtkFiltersCore import vtkQuadricDecimation
    from vtkmodules.vtkIOPLY import vtkPLYReader

    reader, decimation = vtkPLYReader(), vtkQuadricDecimation()
    reader.SetFileName(str(path))
    reader.Update()
    decimation.SetInputData(reader.GetOutput())
    decimation.SetTargetReduction(1 - PEER_TRIANGLE_COUNT / reader.GetOutput().GetNumberOfPolys())
    decimation.Update()
    points = vtk_to_numpy(decimation.GetOutput().GetPoints().GetData())
    faces = vtk_to_numpy(decimation.GetOutput().GetPolys().GetConnectivityArray()).reshape(-1, 3)
    with path.with_suffix(".vtk").open("w") as file:
        file.write("# vtk DataFile Version 3.0\ntalus\nASCII\nDATASET POLYDATA\n")
        np.savetxt(file, points, "%.6f", header=f"POINTS {len(points)} float", comments="")
        header = f"POLYGONS {len(faces)} {4 * len(faces)}"
        np.savetxt(file, faces, "3 %d %d %d", header=header, comments="")


def write_tali(context):
    """Write the source, and the target both in its scanner pose and aligned to the source."""
    source, unaligned = (gj.read_surface(get_data_path(f"tali/R_0{i}_talus.ply")) for i in (1, 2))
    source = source.with_vertices(source.vertices - source.vertices.mean(axis=0))
    aligned = unaligned.with_vertices(gj.align_surface(unaligned, source).vertices)
    for name, mesh in {"source": source, "unaligned": unaligned, "aligned": aligned}.items():
        gj.write_mesh(context.directory / f"talus/{name}.ply", mesh)
        write_decimated(context.directory / f"talus/{name}.ply")


def register_talus(source, target):
    registration = gj.register([target], gj.remesh(source, 4000))
    return gj.Mesh(registration.vertices[0], registration.template.faces)


def match_talus(source, target):
    solution = gj.match(source, target)
    assert solution.converged, "match did not converge"
    return source.with_vertices(np.asarray(solution.value(source.vertices)))


def time_talus(method, target_name, context):
    directory = context.directory / "talus"
    target_path, result_path = directory / f"{target_name}.ply", directory / "result.ply"
    call = partial(method, gj.read_mesh(directory / "source.ply"), gj.read_mesh(target_path))
    timings, mesh = context.time_call(call, repeats=context.choose(3, 0))
    gj.write_mesh(result_path, mesh)
    return timings | {"output": [str(result_path), str(target_path)]}


def measure_surface_fit(context, paths):
    import trimesh

    result, target = map(gj.read_mesh, paths)
    distances = gj.surface_distance(result, target)
    angles = trimesh.Trimesh(result.vertices, result.faces).face_adjacency_angles
    return {
        "mean_distance": float(distances.mean),
        "95th_percentile": float(distances.percentile_95),
        "folded_edges": int(np.sum(angles > FOLD_ANGLE)),
    }


for name, function in {
    "sum": compute_sum,
    "sum_gradient": jax.grad(contract_sum, (0,)),
    "sum_all_gradients": jax.grad(contract_sum, (0, 1, 2)),
}.items():
    register_case(
        f"registration/{name}",
        partial(time_sum, function),
        group="registration/sums",
        assess=partial(compute_sum_error, name != "sum"),
        goal="speedup 5",
    )
for name, method, target_name, speedup in [
    ("register", register_talus, "unaligned", 30),
    ("match", match_talus, "aligned", 10),
]:
    register_case(
        f"registration/talus.{name}",
        partial(time_talus, method, target_name),
        setup=write_tali,
        assess=measure_surface_fit,
        goal=f"speedup {speedup}",
        needs_data=True,
    )
