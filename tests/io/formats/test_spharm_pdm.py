import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import sph_harm_y

import geomjax as gj
from geomjax._core.spherical_harmonics import triangulate_sphere
from geomjax.io import read_spharm


def test_coef_file_gives_surface_of_complex_harmonics(tmp_path, rng):
    stored, path = rng.normal(size=(16, 3)).round(6), tmp_path / "a_SPHARM.coef"
    rows = ",\n".join("{{{:f}, {:f}, {:f}}}".format(*row) for row in stored)
    path.write_text(f"{{ 16,{rows}}}")
    x, y, z = triangulate_sphere(1000)[0].T
    functions = []
    for degree in range(4):
        for order in range(degree + 1):
            value = sph_harm_y(degree, order, np.arccos(z), np.arctan2(y, x))
            functions += [value.real, value.imag] if order else [value.real]
    for mesh in gj.read_mesh(path), read_spharm(path).to_mesh():
        assert_allclose(mesh.vertices, np.transpose(functions) @ stored, atol=1e-12)


@pytest.mark.parametrize("read", [gj.read_mesh, read_spharm])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3", "does not start with"),
        ("{ 5,{1, 2, 3}}", "declares 5 coefficients"),
        ("{ 4,{1, 2, 3},{1, 2", "truncated"),
        ("{ 4" + ",{1, nan, 3}" * 4 + "}", "non-finite"),
        ("{ 4" + ",{1, x, 3}" * 4 + "}", "a.coef"),
    ],
)
def test_invalid_coef_file_raises_error(tmp_path, read, text, message):
    (tmp_path / "a.coef").write_text(text)
    with pytest.raises(gj.InputError, match=message):
        read(tmp_path / "a.coef")
