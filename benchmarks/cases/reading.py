"""Read and validate knee-size files in every format. Compiled times are per file."""

from functools import partial

import numpy as np
from harness import register_case
from inputs import get_case_directory, load_knees

import geomjax as gj
from cases.cohorts import write_knees


def write_with_meshio(path, mesh, **options):
    import meshio

    meshio.write(path, meshio.Mesh(mesh.vertices, [("triangle", mesh.faces)]), **options)


def write_float64(write, path, mesh):
    write(path, mesh.with_vertices(mesh.vertices.astype(float)))


def write_landmarks(path, mesh):
    gj.write_mesh(path, gj.Mesh(mesh.vertices))


def write_vtk51(path, mesh, binary):
    from vtkmodules import vtkIOLegacy

    gj.write_mesh(path, mesh)
    reader, writer = vtkIOLegacy.vtkPolyDataReader(), vtkIOLegacy.vtkPolyDataWriter()
    reader.SetFileName(str(path))
    reader.Update()
    writer.SetInputData(reader.GetOutput())
    writer.SetFileName(str(path))
    writer.SetFileType(2 if binary else 1)
    writer.Write()


def write_freesurfer(path, mesh):
    import nibabel

    nibabel.freesurfer.write_geometry(path, mesh.vertices, mesh.faces)


def write_workbook(path, mesh):
    import openpyxl

    workbook = openpyxl.Workbook()
    for row in mesh.vertices.tolist():
        workbook.active.append(row)
    workbook.save(path)


def write_tetrahedra(path, mesh):
    """Write a tetrahedron on each triangle, for the formats that store only volume cells."""
    import meshio

    corners = mesh.vertices[mesh.faces].astype(float)
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    apexes = corners.mean(axis=1) + normals / np.linalg.norm(normals, axis=1, keepdims=True)
    cells = np.column_stack([mesh.faces, len(mesh.vertices) + np.arange(len(apexes))])
    meshio.write(path, meshio.Mesh(np.vstack([mesh.vertices, apexes]), [("tetra", cells)]))


def write_rounded(path, mesh):
    """Avoid exponents, on which meshio's WKT reader does not terminate."""
    write_with_meshio(path, mesh.with_vertices(mesh.vertices.astype(float).round(4)))


write_text = partial(write_with_meshio, binary=False)

# The suffix and writer of each format. The main formats have a goal, and use the whole cohort.
MAIN_FORMATS = {
    "ply_binary": ("ply", gj.write_mesh),
    "ply_binary_float64": ("ply", partial(write_float64, gj.write_mesh)),
    "vtk42_binary": ("vtk", gj.write_mesh),
    "vtk51_binary": ("vtk", partial(write_vtk51, binary=True)),
}
OTHER_FORMATS = {
    "vtk51_text": ("vtk", partial(write_vtk51, binary=False)),
    "ply_text": ("ply", write_text),
    "ply_text_float64": ("ply", partial(write_float64, write_text)),
    "stl_binary": ("stl", gj.write_mesh),
    "stl_text": ("stl", write_text),
    "freesurfer": ("white", write_freesurfer),
} | {
    suffix: (suffix, write)
    for suffixes, write in [
        ("vtp vtu obj off gii npz msh mesh", gj.write_mesh),
        ("particles fcsv mrk.json tps csv", write_landmarks),
        ("xlsx", write_workbook),
        ("avs exo h5m hmf inp mdpa med meshb post tec lb8.ugrid vol xdmf xml", write_with_meshio),
        ("cgns ele f3grid su2", write_tetrahedra),
        ("bdf wkt", write_rounded),
    ]
    for suffix in suffixes.split()
}


def write_files(context, directory, suffix, write, max_count):
    vertices, faces, _ = load_knees(context)
    cohort = gj.Cohort(vertices[:max_count], faces)
    paths = [directory / f"subject{index}.{suffix}" for index in range(len(cohort))]
    for path, mesh in zip(paths, cohort, strict=True):
        write(path, mesh)
    return paths


def time_format(suffix, write, context, max_count=6, repeats=3):
    directory = get_case_directory(context)
    file_count = len(write_files(context, directory, suffix, write, max_count))
    return context.time_call(partial(gj.read_cohort, directory), file_count, repeats)[0]


def time_main_format(suffix, write, context):
    import meshio

    timings = time_format(suffix, write, context, max_count=None, repeats=7)
    paths = write_files(context, context.directory / "meshio-ply", "ply", gj.write_mesh, 20)
    baseline, _ = context.time_call(lambda: list(map(meshio.read, paths)), len(paths), repeats=7)
    speedup = baseline["compiled_seconds"] / timings["compiled_seconds"]
    return timings | {"speedup_over_meshio_ply": speedup}


def time_wide_table(context, landmark_count):
    """Time reading one specimen from a table with three columns per landmark."""
    header = ",".join(f"{axis}{index}" for index in range(landmark_count) for axis in "xyz")
    values = np.random.default_rng(0).normal(size=(2, 3 * landmark_count))
    # Each call reads a new file, so that no cache can serve it.
    paths = [get_case_directory(context) / f"{landmark_count}-{index}.csv" for index in range(4)]
    for path in paths:
        np.savetxt(path, values, delimiter=",", header=header, comments="")
    return context.time_call(lambda: gj.read_mesh(f"{paths.pop()}#2"), repeats=len(paths) - 1)[0]


def time_wide_tables(context):
    """Read tables whose widths differ by a factor of 4. The main metrics are the wider's."""
    counts = context.choose((2_500, 10_000), (25, 100))
    narrow, wide = (time_wide_table(context, count) for count in counts)
    return wide | {
        "quarter_width_seconds": narrow["compiled_seconds"],
        "ratio": wide["compiled_seconds"] / narrow["compiled_seconds"],
    }


for formats, run, goal in [
    (MAIN_FORMATS, time_main_format, "speedup 3"),
    (OTHER_FORMATS, time_format, ""),
]:
    for name, (suffix, write) in formats.items():
        register_case(
            f"reading/{name}",
            partial(run, suffix, write),
            group="reading",
            setup=write_knees,
            goal=goal,
        )
register_case("reading/wide_table", time_wide_tables, goal="ratio about 4, as for linear time")
