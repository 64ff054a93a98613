import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.descriptors.outlines import compute_elliptic_fourier
from tests.helpers.commands import read_columns, run_geomjax
from tests.helpers.outlines import create_blob
from tests.helpers.solids import build_sphere


@pytest.fixture
def spheres(tmp_path):
    sphere = build_sphere(3)
    for radius in 1, 2:
        gj.write_mesh(tmp_path / f"{radius}.ply", sphere.with_vertices(radius * sphere.vertices))
    (tmp_path / "subjects.csv").write_text("id,file\n007,2.ply\nb,absent.ply\nc,1.ply")
    return tmp_path / "subjects.csv"


def describe(source, *options):
    path = source.with_name("table.csv")
    assert run_geomjax("describe", source, "--out", path, *options) == 0
    return read_columns(path)


def test_table_keeps_rows_and_names_invalid_file(spheres, capsys):
    path = spheres.with_name("table.csv")
    assert run_geomjax("describe", spheres, "--descriptor=basic", "--out", path) == 1
    assert "absent.ply does not exist" in capsys.readouterr().err
    assert not path.exists()
    table = describe(spheres, "--descriptor=basic", "--skip-bad")
    assert table["id"].tolist() == ["007", "b", "c"]
    assert table["volume"][1] == ""
    assert "does not exist" in table["status"][1]
    assert_allclose(table["volume"][::2].astype(float), [32 / 3 * np.pi, 4 / 3 * np.pi], rtol=0.01)


def test_spectrum_of_sphere_matches_closed_form(spheres):
    options = "--descriptor=spectrum", "--eigenvalues=4", "--normalisation=none", "--skip-bad"
    table = describe(spheres, *options)
    eigenvalues = [table[f"eigenvalue_{i}"][::2].astype(float) for i in range(1, 5)]
    assert_allclose(eigenvalues, np.outer([2, 2, 2, 6], [1 / 4, 1]), rtol=0.02)


def test_spharm_power_of_sphere_is_its_squared_radius(spheres):
    table = describe(spheres, "--descriptor=spharm", "--degree=2", "--skip-bad")
    powers = [table[f"spharm_power_{degree}"][::2].astype(float) for degree in (1, 2)]
    assert_allclose(powers, [[4, 1], [0, 0]], rtol=0.02, atol=1e-3)


def test_each_labelled_structure_gets_columns(tmp_path):
    voxels = np.zeros((30, 16, 16), np.uint8)
    voxels[2:12, 3:13, 3:13], voxels[15:27, 3:13, 3:13] = 1, 2
    gj.write_image(tmp_path / "images/a.nii.gz", gj.images.Image(voxels))
    gj.write_image(tmp_path / "images/preview.png", gj.images.Image(voxels[5]))
    table = describe(tmp_path / "images", "--descriptor=basic", "--labels=small=1,large=2")
    volumes = [float(table[f"volume_{name}"][0]) for name in ("small", "large")]
    assert_allclose(volumes, [1000, 1200], rtol=0.02)


def test_outlines_get_fourier_coefficients_and_no_spectrum(tmp_path, capsys):
    outlines, source = [create_blob(40), create_blob(50, 0.3)], tmp_path / "raw.npz"
    np.savez(source, points=np.vstack(outlines), counts=[40, 50])
    table = describe(source, "--descriptor=fourier", "--degree=3")
    assert_allclose(
        table["fourier_c2"].astype(float), compute_elliptic_fourier(outlines, 3)[:, 1, 2]
    )
    assert "Misaligned" not in capsys.readouterr().out
    assert "circularity" in describe(source, "--descriptor=basic")
    assert (
        run_geomjax("describe", source, "--descriptor=spectrum", "--out", tmp_path / "x.csv") == 1
    )
    assert "needs surfaces" in capsys.readouterr().err
