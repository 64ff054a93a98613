"""One small mesh in the syntax of several formats."""

import struct

import numpy as np

import geomjax as gj

POINTS = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0.5], [0, 1, 0], [2, 0.25, 0]])
POLYGONS = [[2, 3, 0, 1], [1, 4, 2]]
TRIANGLES = [[0, 1, 2], [0, 2, 3], [1, 4, 2]]
ROWS = "".join(f"{x} {y} {z}\n" for x, y, z in POINTS)


def read_content(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return gj.read_mesh(tmp_path / name)


def format_ply(encoding, kind="float", polygons=POLYGONS, shift=0.0):
    """Return a PLY file with a value, texture coordinates and an element after the faces."""
    header = (
        f"ply\r\nformat {encoding} 1.0\ncomment Knöchel\nobj_info Amira\nelement vertex 5\n"
        + "".join(f"property {kind} {axis}\n" for axis in "xyz")
        + f"property short depth\nelement face {len(polygons)}\n"
        "property list uchar int vertex_indices\nproperty list uchar float texcoord\n"
        "element parameter 2\nproperty list uchar char name\nend_header\n"
    ).encode("latin-1")
    rows = [(3 * kind[0] + "h", [*point, -i]) for i, point in enumerate(POINTS + shift)]
    for p in polygons:
        rows.append((f"B{len(p)}iB{2 * len(p)}f", [len(p), *p, 2 * len(p), *[0.5] * 2 * len(p)]))
    rows += [("B1b", [1, 65]), ("B2b", [2, 65, 66])]
    if encoding == "ascii":
        return header + "".join(" ".join(map(str, row)) + " \r\n" for _, row in rows).encode()
    order = ">" if "big" in encoding else "<"
    return header + b"".join(struct.pack(order + layout, *row) for layout, row in rows)


PLAIN_PLY = (
    "ply\nformat ascii 1.0\nelement vertex 5\nproperty float x\nproperty float y\n"
    "property float z\nelement face 2\nproperty list uchar int vertex_index\nend_header\n"
    f"{ROWS}4 2 3 0 1\n3 1 4 2\n"
)


VTK = "# vtk DataFile Version {}\nbone\nASCII\nDATASET {}\nPOINTS 5 double\n" + ROWS


TEXTS = {
    "plain.ply": PLAIN_PLY,
    "spaced.ply": PLAIN_PLY.replace("\n4 2", "\n\n4 2").replace("\n", "\r\n").rstrip(),
    "old.vtk": VTK.format("4.2", "POLYDATA") + "POLYGONS 2 9\n4 2 3 0 1\n3 1 4 2\n",
    "new.vtk": VTK.format("5.1", "POLYDATA")
    + "POLYGONS 3 7\nOFFSETS vtktypeint64\n0 4 7\nCONNECTIVITY vtktypeint64\n2 3 0 1 1 4 2\n",
    "grid.vtk": VTK.format("2.0", "UNSTRUCTURED_GRID")
    + "CELLS 3 12\n2 0 1\n4 2 3 0 1\n3 1 4 2\nCELL_TYPES 3\n3\n9\n5\n",
    "textured.obj": "\ufeffmtllib none.mtl\n"
    + "".join(f"v {row} 1 0 0\nvt 0 0\nvt 1 1\n" for row in ROWS.splitlines()[:4])
    + "vn 0 0 1\nusemtl a\nf -2/1/1 -1/2/1 \\\n -4/3/1 -3/4/1 # quad\n"
    + "o other\n v\t2 .25 0\nl 1 2\nf 2//1 -1//1 3//1",
    "coloured.off": f"# a bone\nCOFF\n\n5 2 0\n{ROWS}4 2 3 0 1 0.5 0.5 0.5\n3 1 4 2 # last\n",
    "bare.off": f"5 2\r\n{ROWS}4 2 3 0 1\r\n3 1 4 2",
    "joined.off": f"OFF5 2 0\n{ROWS}4 2 3 0 1\n3 1 4 2\n",
}
