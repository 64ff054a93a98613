"""Validation of assignments to a cohort."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from geomjax.batching import LazyArray


@pytest.fixture
def cohort():
    """Three subjects with four vertices, and a value for every attribute."""
    vertices = np.random.default_rng(0).normal(size=(3, 4, 3))
    faces, structures = [[0, 1, 2], [0, 2, 3]], (("patch", 4),)
    return gj.Cohort(vertices, faces, list("abc"), {"age": [1, 2, 3]}, structures, list("pqrs"))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("vertices", np.ones((4, 3)), r"shape \(N, V, 3\)"),
        ("vertices", np.ones((2, 4, 3)), "3 entries for 2 subjects"),
        ("vertices", np.ones((3, 3, 3)), "Faces refer to vertices 0 to 3"),
        ("vertices", np.ones((3, 5, 3)), "must add up to 5, got 4"),
        ("vertices", np.ones((3, 4, 2)), r"shape \(V, 3\)"),
        ("stored", LazyArray.from_array(np.ones((2, 4, 3))), "3 entries for 2 subjects"),
        ("faces", [[0, 1, 4]], "Faces refer to vertices 0 to 4"),
        ("faces", [[0.0, 1.0, 2.0]], "as integers"),
        ("names", ["a"], "'names' has 1 entries"),
        ("columns", {"age": [1, 2]}, "'age' has 2 entries"),
        ("columns", {"age": 1}, "got the scalar 1"),
        ("structures", (("patch", 3),), "must add up to 4, got 3"),
        ("landmark_labels", ["p"], "each of 4 vertices, got 1"),
        ("allow", ["pose"], "allow must contain only"),
    ],
)
def test_invalid_assignment_raises_and_changes_nothing(cohort, name, value, message):
    previous = getattr(cohort, name)
    with pytest.raises(gj.InputError, match=message):
        setattr(cohort, name, value)
    assert getattr(cohort, name) is previous


def test_valid_assignments_are_converted_as_by_the_constructor(cohort):
    cohort.vertices = np.ones((3, 4, 3), int).tolist()
    cohort.faces, cohort.names, cohort.allow = [[1, 2, 3]], ["x", "y", "z"], "size"
    cohort.columns = {"sex": ["F", "M", "F"]}
    assert (cohort.vertices.dtype, cohort.faces.shape) == (np.float64, (1, 3))
    assert (cohort.names, cohort.allow) == (("x", "y", "z"), ("size",))
    assert cohort[[1]].columns["sex"].tolist() == ["M"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_column_entries_are_validated_after_a_copy(cohort, duplicate):
    cohort = duplicate(cohort)
    cohort.columns["mass"] = [4, 5, 6]
    assert cohort[[2, 0]].columns["mass"].tolist() == [6, 4]
    with pytest.raises(gj.InputError, match="'height' has 4 entries"):
        cohort.columns["height"] = [1, 2, 3, 4]
    with pytest.raises(gj.InputError, match="'height' has 1 entries"):
        cohort.columns.update(width=[1, 2, 3], height=[1])
    with pytest.raises(gj.InputError, match="'height' has 1 entries"):
        cohort.columns |= {"height": [1]}
    with pytest.raises(gj.InputError, match="'height' has 1 entries"):
        cohort.columns.setdefault("height", [1])
    assert jax.tree.map(np.sum, cohort.columns) == {"age": 6, "mass": 15}


def test_assignments_do_not_load_lazy_vertices(cohort):
    vertices, requests = cohort.vertices, []

    def read_rows(rows):
        requests.append(rows)
        return vertices[rows]

    cohort.vertices = LazyArray(read_rows, vertices.shape, vertices.dtype)
    cohort.names, cohort.faces = list("xyz"), cohort.faces[:1]
    assert not requests
    assert_array_equal(cohort.vertices, vertices)
    assert cohort.stored is cohort.vertices


def test_traced_arrays_can_be_assigned(cohort):
    @jax.jit
    def sum_corners(vertices, faces):
        cohort.vertices, cohort.faces = vertices, faces
        with pytest.raises(gj.InputError, match="3 entries for 2 subjects"):
            cohort.vertices = vertices[:2]
        return cohort[0].vertices[cohort.faces].sum()

    assert sum_corners(jnp.ones((3, 4, 3)), cohort.faces) == 18


@pytest.mark.parametrize("convert", [np.asarray, LazyArray.from_array])
def test_values_follow_indexing_joining_and_splitting(convert):
    vertices, thickness, direction = (
        np.zeros((4, 5, 3)),
        np.arange(20).reshape(4, 5),
        np.ones((4, 5, 2)),
    )
    values = {"thickness": convert(thickness), "direction": convert(direction)}
    first = gj.Cohort(convert(vertices), values=values)
    second = gj.Cohort(vertices[:, :3], values={"thickness": -thickness[:, :3]})
    np.testing.assert_array_equal(first[[3, 1]][0].values["thickness"], thickness[3])

    joined = gj.join_structures({"a": first, "b": second})
    np.testing.assert_array_equal(
        joined[2].values["thickness"], [10, 11, 12, 13, 14, -10, -11, -12]
    )
    np.testing.assert_array_equal(joined[2].values["direction"][:, 0], [1] * 5 + [np.nan] * 3)
    parts = gj.split_structures(joined)
    np.testing.assert_array_equal(parts["a"].values["direction"], direction)
    np.testing.assert_array_equal(parts["b"].values["thickness"], -thickness[:, :3])
    assert list(gj.split_structures(joined[0])["b"].values) == ["thickness"]

    with pytest.raises(gj.InputError, match=r"values\['t'\] must be numbers of shape"):
        first.values = {"t": thickness[:3]}
