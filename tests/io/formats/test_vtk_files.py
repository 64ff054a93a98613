"""VTK's cell types."""

import pytest
from vtkmodules import vtkCommonDataModel

from tests.helpers.mesh_files import ROWS, VTK, read_content

QUAD, TRIANGLE, TETRAHEDRON = [[0, 1, 2], [0, 2, 3]], [[0, 1, 2]], [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("cell_type", "point_count", "expected"),
    [
        ("QUADRATIC_QUAD", 8, QUAD),
        ("BIQUADRATIC_QUAD", 9, QUAD),
        ("QUADRATIC_LINEAR_QUAD", 6, QUAD),
        ("LAGRANGE_QUADRILATERAL", 16, QUAD),
        ("BEZIER_QUADRILATERAL", 9, QUAD),
        ("PIXEL", 4, [[0, 1, 3], [0, 3, 2]]),
        ("QUADRATIC_POLYGON", 10, [*QUAD, [0, 3, 4]]),
        ("QUADRATIC_TRIANGLE", 6, TRIANGLE),
        ("BIQUADRATIC_TRIANGLE", 7, TRIANGLE),
        ("LAGRANGE_TRIANGLE", 10, TRIANGLE),
        ("BEZIER_TRIANGLE", 6, TRIANGLE),
        ("QUADRATIC_TETRA", 10, TETRAHEDRON),
        ("LAGRANGE_TETRAHEDRON", 20, TETRAHEDRON),
        ("BEZIER_TETRAHEDRON", 10, TETRAHEDRON),
    ],
)
def test_higher_order_vtk_cells_give_their_corners(tmp_path, cell_type, point_count, expected):
    type_numbers = (getattr(vtkCommonDataModel, f"VTK_{n}") for n in ("CUBIC_LINE", cell_type))
    text = (
        "# vtk DataFile Version 4.2\nbone\nASCII\nDATASET UNSTRUCTURED_GRID\nPOINTS 20 float\n"
        f"{ROWS * 4}CELLS 2 {point_count + 6}\n4 4 3 2 1\n"
        f"{point_count} {' '.join(map(str, range(point_count)))}\n"
        f"CELL_TYPES 2\n{' '.join(map(str, type_numbers))}\n"
    )
    assert read_content(tmp_path, "a.vtk", text).faces.tolist() == expected


def test_strips_keep_their_winding(tmp_path):
    text = VTK.format("3.0", "POLYDATA") + "TRIANGLE_STRIPS 1 7\n6 3 0 2 1 4 4\n"
    assert read_content(tmp_path, "a.vtk", text).faces.tolist() == [[3, 0, 2], [2, 0, 1], [2, 1, 4]]
