"""meshio, trimesh, libigl and MeshLab."""

from functools import partial

import numpy as np
from harness import UnsupportedCaseError, register_peer
from inputs import get_case_directory


def time_meshio_format(context):
    """Read, without validation, up to four of the files that geomjax's case wrote."""
    import meshio

    paths = sorted(get_case_directory(context).glob("subject*"))
    paths = [path for path in paths if path.suffix not in (".h5", ".node")][:4]  # Sidecar files.
    try:
        meshio.read(paths[0])
    except BaseException as error:  # meshio calls sys.exit on some unreadable files.
        raise UnsupportedCaseError from error
    return context.time_call(lambda: list(map(meshio.read, paths)), len(paths), repeats=3)[0]


def create_meshio_calls(data, path):
    import meshio

    mesh = meshio.Mesh(data.vertices[0], {"triangle": data.faces.astype(np.int32)})
    return {"read_mesh": partial(meshio.read, path), "write_mesh": partial(mesh.write, path)}


def create_trimesh_calls(data, path):
    import trimesh

    mesh = trimesh.Trimesh(data.vertices[0], data.faces, process=False)
    return {
        "read_mesh": partial(trimesh.load_mesh, path, process=False),
        "read_surface": partial(trimesh.load_mesh, path, validate=True),
        "write_mesh": partial(mesh.export, path),
    }


def prepare_file_call(create_calls, operation, data):
    calls = create_calls(data, data.directory / "peer.ply")
    calls["write_mesh"]()
    if operation == "read_cohort":
        return calls["read_mesh"], 1 / len(data.vertices)
    return calls[operation]


MESHIO, TRIMESH = register_peer("meshio"), register_peer("trimesh")
MESHIO.register("reading/*", time_meshio_format)
for operation in "read_mesh", "read_cohort", "write_mesh":
    MESHIO.register_function(operation, partial(prepare_file_call, create_meshio_calls, operation))
for operation in "read_mesh", "read_cohort", "read_surface", "write_mesh":
    TRIMESH.register_function(
        operation, partial(prepare_file_call, create_trimesh_calls, operation)
    )


def prepare_surface_distance(data):
    import igl

    first, second = ((vertices.astype(float), faces) for vertices, faces in data.scans[:2])

    def compute_distances():
        for source, target in (first, second), (second, first):
            igl.point_mesh_squared_distance(igl.random_points_on_mesh(10_000, *source)[2], *target)

    return compute_distances


register_peer("libigl").register_function("surface_distance", prepare_surface_distance)


def prepare_remeshing(data):
    import pymeshlab

    vertices = data.vertices[0].astype(float)
    corners = vertices[data.faces.T]
    normals = np.cross(corners[1] - corners[0], corners[2] - corners[0])
    # The edge length of equilateral triangles that keep the area and the vertex count.
    edge_length = np.sqrt(np.linalg.norm(normals, axis=1).sum() / len(vertices) / np.sqrt(3))

    def remesh():
        meshes = pymeshlab.MeshSet()
        meshes.add_mesh(pymeshlab.Mesh(vertices, data.faces))
        meshes.meshing_isotropic_explicit_remeshing(targetlen=pymeshlab.PureValue(edge_length))

    return remesh


register_peer("meshlab", "pymeshlab").register_function("remesh", prepare_remeshing)
