"""Tables with a row per specimen."""

import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from tests.helpers.landmark_tables import IDS, NAMES, write_rows
from tests.helpers.oracle import apply_random_poses

NUMBERS = tuple("123456")


def create_wide_rows(table_shapes, ids=IDS):
    return [[name, *shape.ravel()] for name, shape in zip(ids, table_shapes, strict=True)]


@pytest.mark.parametrize(
    ("template", "labels"),
    [
        *((t, NUMBERS) for t in ["{a}{i}", "{A}.{i}", "{i}.{A}", "{a}_{i} (mm)", "{a}[{i}]"]),
        *((t, NAMES) for t in ["{n}_{a}", "{a}_{n}", "{n}{A}", "{A} ({n})", "{n}.{a}..mm."]),
        ("LM{i}{a}", tuple(f"LM{i}" for i in NUMBERS)),
        ("LM {i}_{A}", tuple(f"LM {i}" for i in NUMBERS)),
        ("X{i}.{A}", tuple(f"X{i}" for i in NUMBERS)),
        ("{a}", ()),
        ("{a}{repeat}", ()),
        ("{a}...{column}", ()),
    ],
)
def test_wide_header_styles(tmp_path, table_shapes, template, labels):
    axes = "xyz"[: table_shapes.shape[2]]
    header = [
        template.format(a=a, A=a.upper(), i=i + 1, n=n, repeat=f".{i}" * bool(i), column=3 * i + k)
        for i, n in enumerate(NAMES)
        for k, a in enumerate(axes)
    ]
    rows = [[i, *row, "F", 2020] for i, row in enumerate(create_wide_rows(table_shapes))]
    path = write_rows(tmp_path / "t.csv", [["", "File_Name", *header, "sex", "year"], *rows])
    cohort = gj.read_cohort(path)
    assert_array_equal(cohort.vertices, table_shapes)
    assert (cohort.landmark_labels, cohort.columns["input_File_Name"].tolist()) == (labels, IDS)


def test_wide_header_over_two_rows(tmp_path, table_shapes):
    dimension = table_shapes.shape[2]
    names, axes = np.repeat(NAMES, dimension), [*"xyz"[:dimension]] * len(NAMES)
    rows = create_wide_rows(table_shapes)
    write_rows(tmp_path / "a.csv", [["", *names], ["", *axes], ["id"] + [""] * len(axes), *rows])
    write_rows(tmp_path / "b.csv", [["", *axes], ["", *names], ["id"] + [""] * len(axes), *rows])
    book = openpyxl.Workbook()
    for row in ["id", *names], [None, *axes], *rows:
        book.active.append(row)
    for start in range(2, len(axes) + 2, dimension):
        book.active.merge_cells(None, 1, start, 1, start + dimension - 1)
    book.save(tmp_path / "c.xlsx")
    for name in "a.csv", "b.csv", "c.xlsx":
        cohort = gj.read_cohort(tmp_path / name)
        assert_array_equal(cohort.vertices, table_shapes)
        assert (cohort.landmark_labels, cohort.columns["id"].tolist()) == (NAMES, IDS)


@pytest.mark.parametrize("stem", ["RawCoord", "V", "", None])
def test_dimension_of_numbered_columns_is_inferred_from_poses(tmp_path, table_shapes, stem):
    if table_shapes.shape[2] == 3:
        table_shapes = apply_random_poses(table_shapes)
    else:
        rotated = (table_shapes @ [1, 1j]) * np.exp(1j * np.arange(5))[:, None]
        table_shapes = np.stack([rotated.real, rotated.imag], axis=-1)
    header = [["Id", *(f"{stem}{i + 1}" for i in range(table_shapes[0].size))]] * (stem is not None)
    path = write_rows(tmp_path / "t.txt", header + create_wide_rows(table_shapes), "\t")
    assert_array_equal(gj.read_cohort(path).vertices, table_shapes)


def test_dimension_of_aligned_shapes_needs_a_centroid(tmp_path, table_shapes):
    header = ["Id", *(f"ProcCoord{i + 1}" for i in range(table_shapes[0].size))]
    with pytest.raises(gj.InputError, match=r"in 2D or \d in 3D; name the columns x1"):
        gj.read_cohort(
            write_rows(tmp_path / "t.txt", [header, *create_wide_rows(table_shapes)], "\t")
        )
    centred = table_shapes - table_shapes.mean(axis=1, keepdims=True)
    path = write_rows(tmp_path / "t.txt", [header, *create_wide_rows(centred)], "\t")
    assert_array_equal(gj.read_cohort(path).vertices, centred)


def test_wide_table_with_many_columns(tmp_path):
    header = [f"{axis}{i}" for i in range(10_000) for axis in "xyz"]
    values = np.random.default_rng(0).normal(size=(2, len(header)))
    path = write_rows(tmp_path / "t.csv", [header, *values.tolist()])
    assert_array_equal(gj.read_mesh(f"{path}#2").vertices.ravel(), values[1])


def test_file_column_of_a_stack_can_name_photographs(tmp_path, table_shapes):
    header = ["file", *(f"{axis}{i}" for i in NUMBERS for axis in "xyz"[: table_shapes.shape[2]])]
    rows = create_wide_rows(table_shapes, [f"{name}.jpg" for name in IDS])
    assert_array_equal(
        gj.read_cohort(write_rows(tmp_path / "t.csv", [header, *rows])).vertices, table_shapes
    )
    with pytest.raises(gj.InputError, match="lacks a coordinate"):
        gj.read_cohort(write_rows(tmp_path / "t.csv", [header[1:-1], *(r[1:-1] for r in rows)]))
