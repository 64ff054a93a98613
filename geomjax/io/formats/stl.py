"""STL, read by trimesh. The format lists separate triangles, without vertex indices."""

import io
from pathlib import Path

import numpy as np

from geomjax.io.formats.headers import apply_space_tag
from geomjax.io.formats.polygons import merge_corners
from geomjax.io.formats.raw_mesh import TRUNCATED, RawMesh, check_limits


def read(path: Path) -> RawMesh:
    import trimesh

    stl = trimesh.exchange.stl
    with path.open("rb") as file:
        head = file.read(1024)
    if b"\0" in head[80:84]:  # many binary files begin with "solid" too, but text has no null
        header, n_triangles = head[:80], int.from_bytes(head[80:84], "little")
        check_limits(cells=n_triangles)
        content = path.read_bytes()
        if len(content) < (size := 84 + 50 * n_triangles):
            raise ValueError(TRUNCATED)
        if len(content) >= size + 50:
            raise ValueError("it holds more triangles than its header declares")
        loaded = stl.load_stl_binary(io.BytesIO(content[:size]))
    else:
        header, content = head.lstrip().partition(b"\n")[0], path.read_bytes()
        check_limits(cells=content.count(b"endfacet") + content.count(b"ENDFACET"))
        if b"endsolid" not in content.rstrip().rpartition(b"\n")[2].lower():
            raise ValueError("it does not end in 'endsolid', so it is truncated or not STL")
        loaded = stl.load_stl_ascii(io.BytesIO(content.decode("ascii", "ignore").encode()))
    solids = list(loaded["geometry"].values()) if "geometry" in loaded else [loaded]
    if not solids:
        raise ValueError("it has no triangles")
    corners = np.concatenate([solid["vertices"] for solid in solids])
    return apply_space_tag(merge_corners(corners), header)
