"""NTSYS matrices."""

import pytest
from numpy.testing import assert_array_equal

from tests.helpers.landmark_stacks import format_points, read_stack


@pytest.mark.parametrize("position", ["L", "B", "E"])
def test_ntsys_labels_and_wrapped_rows(tmp_path, skull_shapes, position):
    rows = [format_points(shape) for shape in skull_shapes]
    rows = [{"B": f"s{i} {r}", "E": f"{r}s{i}\n"}.get(position, r) for i, r in enumerate(rows)]
    labels = "s0 s1 s2 s3\n" * (position == "L") + " ".join(f"v{i}" for i in range(15))
    cohort = read_stack(tmp_path / "a.nts", f"1 4{position} 15L 0\n{labels}\n{''.join(rows)}")
    assert_array_equal(cohort.vertices, skull_shapes)
    assert cohort.columns["id"].tolist() == ["s0", "s1", "s2", "s3"]
