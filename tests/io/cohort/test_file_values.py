"""Per-vertex values in files, and in the cohorts that are read from them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from geomjax.io.cohort import spool


@pytest.mark.parametrize("suffix", [".ply", ".vtk", ".vtp", ".npz"])
def test_values_round_trip(femurs, rng, tmp_path, suffix):
    values = {
        "thickness": np.where(np.arange(150) < 9, np.nan, rng.normal(size=150)),
        "label": np.arange(-75, 75, dtype=np.int32),
        "fibre": rng.normal(size=(150, 3)).astype(np.float32),
        "fibre_1": np.arange(150),
    }
    gj.write_mesh(tmp_path / f"a{suffix}", gj.Mesh(femurs.vertices[0], femurs.faces, values))
    loaded = gj.read_mesh(tmp_path / f"a{suffix}").values
    assert loaded.keys() == values.keys()
    for name, expected in values.items():
        assert_array_equal(loaded[name], expected)
        assert loaded[name].dtype.kind == expected.dtype.kind


@pytest.mark.parametrize("memory_bytes", [0, 2**27])
def test_read_cohort_has_the_values_of_any_file(femurs, tmp_path, monkeypatch, memory_bytes):
    monkeypatch.setattr(spool, "MAX_MEMORY_BYTES", memory_bytes)
    labels = np.arange(450, dtype=np.int32).reshape(3, 150)
    for index, mesh in enumerate(femurs[:3]):
        values = {"label": labels[index], "nx": np.ones(150)}
        values |= {"partial": labels[index]} if index else {}
        vertices, faces = mesh.vertices, mesh.faces
        if index == 2:  # a leading vertex that no triangle uses
            vertices, faces = np.vstack([vertices[:1], vertices]), faces + 1
            values = {name: np.append(x[:1] - 7, x) for name, x in values.items()}
        gj.write_mesh(tmp_path / f"{index}.ply", gj.Mesh(vertices, faces, values))
    cohort = gj.read_cohort(tmp_path)
    assert list(cohort.values) == ["label", "partial"]
    assert_array_equal(cohort.values["label"], labels)
    assert_array_equal(cohort.values["partial"], [np.full(150, np.nan), *labels[1:]])
    assert_array_equal(cohort[1].values["label"], labels[1])
