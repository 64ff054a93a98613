"""Landmark tables and labels in which coordinates resemble identifiers or covariates."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from geomjax._core.values import find_missing

NAMES = ("nasion", "bregma", "apex", "basion", "porion", "inion", "vertex")
IDS = [f"s{i}" for i in range(6)]


@pytest.fixture(params=[2, 3])
def shapes(request):
    rng = np.random.default_rng(0)
    size = len(IDS), len(NAMES), request.param
    return (rng.uniform(20, 120, size[1:]) + rng.normal(size=size)).round(4)


@pytest.fixture
def write_table(tmp_path):
    def write_rows(rows):
        path = tmp_path / "table.csv"
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return path

    return write_rows


def create_wide_rows(shapes, template="{axis}{number}", names=NAMES, ids=IDS, **covariates):
    header = [
        template.format(axis=axis, number=number, name=name)
        for number, name in enumerate(names, 1)
        for axis in "xyz"[: shapes.shape[2]]
    ]
    rows = zip(ids, shapes, *covariates.values(), strict=True)
    return [["id", *header, *covariates], *([i, *x.ravel(), *rest] for i, x, *rest in rows)]


@pytest.mark.parametrize(
    ("template", "names"),
    [
        ("lm_{axis}_{number}", NAMES),
        ("coord.{axis}{number}", NAMES),
        ("{name}_{axis}_coord", NAMES),
        ("{name}_{axis}", ("incisor", "C1", "P3", "P4", "M1", "M2", "M3")),
        ("{axis}_{name}", ("N", "S", "Ba", "Me", "m", "Cm", "MM")),
    ],
)
def test_wide_header_keeps_every_landmark(write_table, shapes, template, names):
    cohort = gj.read_cohort(write_table(create_wide_rows(shapes, template, names)))
    assert_array_equal(cohort.vertices, shapes)


def test_named_pair_beside_numbered_landmarks_is_ambiguous(write_table, shapes):
    rows = create_wide_rows(shapes, "{name}_{axis}", ["tip", *(f"p{i}" for i in range(6))])
    with pytest.raises(gj.InputError, match="'tip' may be a landmark or covariates"):
        gj.read_cohort(write_table(rows))


@pytest.mark.parametrize("name", ["centroid", "age"])
@pytest.mark.parametrize("template", ["{name}_{axis}", "lm{number}_{axis}"])
def test_covariate_pair_is_not_a_landmark(write_table, shapes, name, template):
    rows = create_wide_rows(shapes, template, **{f"{name}_x": range(6), f"{name}_y": range(6)})
    assert_array_equal(gj.read_cohort(write_table(rows)).vertices, shapes)


def test_specimens_are_not_comments_or_summaries(write_table, shapes):
    rows = create_wide_rows(shapes, ids=["#7", *IDS[1:]], implant=["Partial", "Total"] * 3)
    assert_array_equal(gj.read_cohort(write_table([*rows, ["# a remark"]])).vertices, shapes)


@pytest.mark.parametrize("ids", [IDS, range(1, 7)])
@pytest.mark.parametrize("first_name", ["V1", "id"])
def test_numbered_header_can_start_with_an_identifier(write_table, shapes, ids, first_name):
    _, *rows = create_wide_rows(shapes, ids=ids)
    header = [first_name, *(f"V{i + 2}" for i in range(shapes[0].size))]
    assert_array_equal(gj.read_cohort(write_table([header, *rows])).vertices, shapes)


def test_identifiers_after_unnamed_axes(write_table, shapes):
    rows = [[*shapes[i, j], IDS[i], j + 1] for i, j in np.ndindex(shapes.shape[:2])]
    header = [*["V1", "V2", "V3"][: shapes.shape[2]], "specimen", "landmark"]
    assert_array_equal(gj.read_cohort(write_table([header, *rows])).vertices, shapes)


def test_melted_table_with_any_value_name(write_table, shapes):
    rows = [[IDS[i], j + 1, "xyz"[k], shapes[i, j, k]] for i, j, k in np.ndindex(shapes.shape)]
    path = write_table([["id", "landmark", "axis", "Freq"], *rows])
    assert_array_equal(gj.read_cohort(path).vertices, shapes)


def test_specimen_numbers_that_restart_in_each_group(write_table, shapes):
    rows = [["ab"[i // 3], i % 3, *shapes[i, j]] for i, j in np.ndindex(shapes.shape[:2])]
    header = ["individual", *"xyz"[: shapes.shape[2]]]
    assert_array_equal(gj.read_cohort(write_table([["species", *header], *rows])).vertices, shapes)
    with pytest.raises(gj.InputError, match="'diet' may separate several shapes"):
        gj.read_cohort(write_table([["diet", *header], *rows]))


@pytest.mark.parametrize(
    ("index", "is_last"), [(range(11, 18), False), ([1, 2, 3, 5, 6, 8, 9], False), (range(7), True)]
)
def test_unnamed_index_is_dropped_or_ambiguous(write_table, shapes, index, is_last):
    pairs = zip(index, shapes[0], strict=True)
    path = write_table([*point, i] if is_last else [i, *point] for i, point in pairs)
    if shapes.shape[2] == 3:
        assert_array_equal(gj.read_mesh(path).vertices, shapes[0])
    else:
        with pytest.raises(gj.InputError, match="name them x, y and z"):
            gj.read_mesh(path)


def test_numeric_first_row_is_not_a_point(write_table, shapes):
    points = shapes[0]
    assert_array_equal(gj.read_mesh(write_table([points.shape, *points])).vertices, points)
    with pytest.raises(gj.InputError, match="line 1 may be a header or a point"):
        gj.read_mesh(write_table([range(1, points.shape[1] + 1), *points]))


@pytest.mark.parametrize("key", ["scan", "file"])
@pytest.mark.parametrize("stem", ["{}", "00{}"])
def test_covariates_of_repeated_visits_are_not_points(tmp_path, write_table, shapes, key, stem):
    for index, shape in enumerate(shapes):
        gj.write_mesh(tmp_path / f"00{index}.tps", gj.Mesh(shape))
    rows = [[stem.format(5 - i), "ab"[i // 3], 40.5 + i, 70.5 + 2 * i] for i in range(6)]
    cohort = gj.read_cohort(write_table([[key, "subject", "age", "weight"], *rows]))
    assert_array_equal(cohort.vertices, shapes[::-1])


def test_unnamed_row_numbers_do_not_select_files(tmp_path, write_table, shapes):
    for index, shape in enumerate(shapes, 1):
        gj.write_mesh(tmp_path / f"{index}.tps", gj.Mesh(shape))
    with pytest.raises(gj.InputError, match="needs a header with a column 'file'"):
        gj.read_cohort(write_table([["", "sex"], *([i, "F"] for i in range(1, 7))]))


@pytest.mark.parametrize("template", ["{name}-{row}", "S{file}{name}", "{name} ({file})"])
def test_names_decide_beside_counters_and_file_numbers(tmp_path, shapes, template):
    for index, shape in enumerate(shapes):
        order = np.roll(range(len(NAMES)), max(index - 3, 0))
        labels = [template.format(name=NAMES[j], row=i, file=index) for i, j in enumerate(order, 1)]
        gj.write_mesh(tmp_path / f"s{index}.csv", gj.Mesh(shape[order], landmark_labels=labels))
    assert_array_equal(gj.read_cohort(tmp_path).vertices, shapes)


def test_default_labels_of_several_nodes(tmp_path, shapes):
    for index, shape in enumerate(shapes):
        labels = [f"F_{index}-{i}" for i in (1, 2, 3)] + [f"OC_{index}-{i}" for i in (1, 2, 3, 4)]
        order = np.roll(range(len(labels)), 4 * (index == 2))
        mesh = gj.Mesh(shape[order], landmark_labels=[labels[j] for j in order])
        gj.write_mesh(tmp_path / f"s{index}.csv", mesh)
    assert_array_equal(gj.read_cohort(tmp_path).vertices, shapes)


def test_tps_code_beside_a_landmark_at_the_origin(tmp_path, shapes):
    shapes -= shapes[:, :1]
    shapes[2, 0] = -1
    blocks = ("LM=7\n" + "".join(f"{x} {y}\n" for x, y in shape[:, :2]) for shape in shapes)
    (tmp_path / "a.tps").write_text("".join(blocks))
    assert np.isnan(gj.read_mesh(tmp_path / "a.tps#3").vertices[0]).all()


def test_phrases_for_missing_values():
    missing = ["n.d.", "N/D", "UNK", "k.A.", "not reported", "no data", "NA_character_"]
    assert find_missing(["F", "ND", *missing]).tolist() == [False] * 2 + [True] * len(missing)


def test_images_of_one_specimen_are_not_specimens(write_table, shapes):
    rows = [[NAMES[j], f"view{j // 4}.png", *point] for j, point in enumerate(shapes[0])]
    path = write_table([["label", "image", *"xyz"[: shapes.shape[2]]], *rows])
    assert_array_equal(gj.read_mesh(path).vertices, shapes[0])


@pytest.mark.parametrize(
    ("cells", "is_code"),
    [
        (["yes", "no", "-999"], True),
        (["F", "M", "999"], True),
        (["mild", "severe", "-99"], True),
        (["0", "1", "99"], True),
        (["A12", "B7", "999"], False),
        (["45", "70", "99"], False),
    ],
)
def test_numeric_codes_beside_labels_and_grades(cells, is_code):
    assert find_missing(cells).tolist() == [False, False, is_code]


def test_column_numbers_above_pixel_coordinates_are_not_read_as_a_point(tmp_path):
    rows = [f"{120 + 37 * index % 90},{340 - 53 * index % 70}" for index in range(8)]
    (tmp_path / "a.csv").write_text("\n".join(["1,2", *rows]))
    with pytest.raises(gj.InputError, match="line 1 may be a header or a point"):
        gj.read_mesh(tmp_path / "a.csv")
