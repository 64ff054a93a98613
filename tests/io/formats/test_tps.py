"""TPS files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from tests.helpers.landmark_stacks import format_points, format_tps, read_stack


@pytest.mark.parametrize("offset", [-21.0, -70.0])
def test_tps_missing_point_beside_negative_coordinates(tmp_path, skull_shapes, offset):
    skull_shapes += offset - skull_shapes.min() + 20
    skull_shapes[2, 3] = -1
    with pytest.raises(gj.BadSubjects, match=r"^1 subject .*\n.*#3 .*landmark 4 is missing"):
        read_stack(tmp_path / "a.tps", format_tps(skull_shapes))


def test_tps_point_at_minus_one_in_centred_shapes_is_kept(tmp_path, skull_shapes):
    skull_shapes -= skull_shapes[0, 2] + 1
    skull_shapes[0, 2] = -1
    assert_array_equal(
        read_stack(tmp_path / "a.tps", format_tps(skull_shapes)).vertices, skull_shapes
    )


@pytest.mark.parametrize("one_file", [True, False])
def test_tps_specimen_without_scale(tmp_path, skull_shapes, one_file):
    for index, shape in enumerate(skull_shapes):
        with (tmp_path / f"s{0 if one_file else index}.tps").open("a") as file:
            file.write(f"LM3=5\n{format_points(shape)}" + "SCALE=0.5\n" * (index != 0))
    with pytest.raises(gj.BadSubjects, match=r"^1 subject .*\n  s0.* has no SCALE"):
        gj.read_cohort(tmp_path)
    scales = np.array([1, 0.5, 0.5, 0.5])[:, None, None]
    assert_allclose(gj.read_cohort(tmp_path, allow="size").vertices, skull_shapes * scales)


def test_tps_curves_need_equal_point_counts(tmp_path, skull_shapes):
    def format_specimen(x, split):
        curves = (f"POINTS={len(c)}\n{format_points(c)}" for c in (x[1:split], x[split:]))
        return f"LM3=1\n{format_points(x[:1])}CURVES=2\n{''.join(curves)}"

    text = "".join(map(format_specimen, skull_shapes, [2, 3, 3, 3], strict=True))
    with pytest.warns(UserWarning, match=r"#1 .*curves have 1 \+ 3 points, not 2 \+ 2"):
        assert_array_equal(
            read_stack(tmp_path / "a.tps", text, skip_bad=True).vertices, skull_shapes[1:]
        )
