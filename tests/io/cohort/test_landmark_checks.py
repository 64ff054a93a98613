"""Correspondence between landmarks by their labels."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from geomjax.io.cohort.partial_shapes import PartialShapes
from geomjax.io.cohort.subjects import Subjects
from geomjax.mesh.correspondence import prepare_vertices

NAMES = ("nasion", "bregma", "lambda", "basion", "porion L", "porion R", "inion", "gnathion")
ORDER = [3, 0, 1, 2, 7, 6, 5, 4]


@pytest.fixture
def shapes():
    rng = np.random.default_rng(0)
    return (rng.uniform(20, 120, (8, 3)) + rng.normal(size=(5, 8, 3))).astype(np.float32)


def match_to_reference(shape, reference):
    layout = reference.vertices.shape, reference.faces, reference.structures
    return prepare_vertices(shape, *layout, reference.landmark_labels, reference.vertices)


def test_containers_keep_landmark_labels(shapes):
    cohort = gj.Cohort(shapes, landmark_labels=NAMES)
    assert cohort[1:][0].with_vertices(shapes[0]).landmark_labels == NAMES
    joined = gj.join_structures({"skull": cohort, "jaw": gj.Cohort(shapes[:, :2])})
    assert joined.landmark_labels == (*NAMES, "", "")
    assert [part.landmark_labels for part in gj.split_structures(joined).values()] == [NAMES, ()]
    with pytest.raises(gj.InputError, match="each of 8 vertices, got 2"):
        gj.Mesh(shapes[0], landmark_labels=NAMES[:2])


def test_prepare_vertices_reorders_labelled_shapes(shapes):
    reference = gj.Mesh(shapes[0], landmark_labels=NAMES)
    cohort = gj.Cohort(shapes[:, ORDER], landmark_labels=[NAMES[i].upper() for i in ORDER])
    assert_array_equal(match_to_reference(cohort, reference), shapes)
    traced = jax.jit(lambda mesh: match_to_reference(mesh, reference))(cohort[1])
    assert_array_equal(traced, shapes[1])
    with pytest.raises(gj.InputError, match="lacks the landmark 'nasion' and has the extra"):
        match_to_reference(gj.Mesh(shapes[1], landmark_labels=("sella", *NAMES[1:])), reference)


def test_prepare_vertices_matches_labels_within_each_structure(shapes):
    def create_mesh(index, order):
        return gj.Mesh(shapes[index, order], landmark_labels=[f"s{index}-{i + 1}" for i in order])

    reference = gj.join_structures({"a": create_mesh(0, range(8)), "b": create_mesh(1, range(8))})
    shape = gj.join_structures({"b": create_mesh(3, ORDER), "a": create_mesh(2, ORDER[::-1])})
    assert_array_equal(match_to_reference(shape, reference), np.vstack(shapes[2:4]))


def write_files(directory, shapes, labels, orders=None, suffix=".fcsv"):
    """Write each shape in its order, with the labels that `labels(index)` gives its landmarks."""
    for index, shape in enumerate(shapes):
        order = (orders or {}).get(index, range(len(shape)))
        mesh = gj.Mesh(shape[order], landmark_labels=[labels(index)[i] for i in order])
        gj.write_mesh(directory / f"s{index}{suffix}", mesh)
    return directory


@pytest.mark.parametrize("suffix", [".fcsv", ".mrk.json", ".csv", ".npz"])
def test_writers_keep_labels(tmp_path, shapes, suffix):
    labels = ("=1+1", 'a, "b"', "Schädel", *NAMES[3:])
    gj.write_mesh(tmp_path / f"a{suffix}", gj.Mesh(shapes[0], landmark_labels=labels))
    assert gj.read_mesh(tmp_path / f"a{suffix}").landmark_labels == labels


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{name}", NAMES),
        ("skull{file}_{name}", NAMES),
        ("{name}.{file}", NAMES),
        ("F-{number}", tuple("12345678")),
        ("F_{file}-{number}", tuple("12345678")),
        ("point{number}", tuple(f"point{i}" for i in range(1, 9))),
    ],
)
def test_cohort_takes_the_most_common_order(tmp_path, shapes, template, expected):
    def create_labels(index):
        return [template.format(file=index, name=n, number=i) for i, n in enumerate(NAMES, 1)]

    write_files(tmp_path, shapes, create_labels, {0: ORDER, 3: ORDER[::-1]})
    cohort = gj.read_cohort(tmp_path)
    assert_array_equal(cohort.vertices, shapes)
    assert cohort.landmark_labels == expected
    reordered = gj.read_cohort(tmp_path, like=gj.read_mesh(tmp_path / "s0.fcsv"))
    assert_array_equal(reordered.vertices, shapes[:, ORDER])
    unlabelled = gj.read_cohort(tmp_path, like=gj.Mesh(shapes[0, ORDER]))
    assert_array_equal(unlabelled.vertices, shapes[:, ORDER])


@pytest.mark.parametrize(
    ("numbers", "order"),
    [
        ([1, 2, 4, 5, 6, 7, 8, 9], range(8)),  # placed again at once
        ([1, 2, 9, 4, 5, 6, 7, 8], [0, 1, 3, 4, 5, 6, 7, 2]),  # placed again at the end
        ([1, 2, 9, 4, 5, 6, 7, 8], range(8)),  # and then moved to its row
        ([1, 2, 8, 3, 4, 5, 6, 7], range(8)),  # placed late and moved to its row
        ([11, 12, 13, 14, 15, 16, 17, 18], range(8)),
        ([1, 1, 3, 4, 5, 6, 7, 8], range(8)),
    ],
)
def test_default_labels_with_gaps(tmp_path, shapes, numbers, order):
    def create_labels(index):
        return [f"s{index}-{number}" for number in (numbers if index == 0 else range(1, 9))]

    cohort = gj.read_cohort(write_files(tmp_path, shapes, create_labels, {0: order}))
    assert_array_equal(cohort.vertices, shapes)
    mesh = gj.read_mesh(tmp_path / "s0.fcsv")
    assert_array_equal(match_to_reference(mesh, cohort[1]), shapes[0] - shapes[0, 0])


def test_undetermined_order_is_an_error(tmp_path, shapes):
    def create_labels(index):
        return [f"F-{n}" for n in ([1, 10, 3, 4, 9, 6, 7, 8] if index == 2 else range(1, 9))]

    write_files(tmp_path, shapes, create_labels, {2: [0, 2, 3, 5, 6, 7, 4, 1]})
    with pytest.raises(gj.BadSubjects, match=r"^1 subject .*\n  s2.* numbers have gaps"):
        gj.read_cohort(tmp_path)


@pytest.mark.parametrize("labels", [[""] * 8, ["p"] * 8, [*"aabbccdd"]])
def test_absent_or_repeated_labels_keep_the_row_order(tmp_path, shapes, labels):
    write_files(tmp_path, shapes, lambda index: NAMES if index == 1 else labels)
    assert_array_equal(gj.read_cohort(tmp_path).vertices, shapes)


def test_other_labels_and_missing_landmarks_are_errors(tmp_path, shapes):
    shapes[3, 1] = np.nan
    orders = {1: ORDER[1:], 3: ORDER}
    write_files(tmp_path, shapes, lambda i: NAMES if i else ("sella", *NAMES[1:]), orders)
    with pytest.raises(gj.BadSubjects) as error:
        gj.read_cohort(tmp_path)
    expected = {0: "extra landmark 'sella'", 1: "lacks the landmark 'basion'", 3: "2 ('bregma')"}
    assert error.value.faults.keys() == expected.keys()
    assert all(expected[row] in message for row, message in error.value.faults.items())


def test_partial_shapes_omit_landmarks_by_label(tmp_path, shapes):
    write_files(tmp_path, shapes[:2], lambda _: NAMES, {0: ORDER, 1: ORDER[1:]})
    like = gj.Mesh(shapes[4], landmark_labels=NAMES)
    shapes[1, ORDER[0]] = np.nan
    assert_array_equal(
        PartialShapes(Subjects.from_source(tmp_path), like, None).vertices, shapes[:2]
    )
