"""NumPy archives."""

import numpy as np
import pytest

import geomjax as gj
from tests.helpers.mesh_files import POINTS, read_content


def test_truncated_or_pickled_archive_is_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", vertices=POINTS)
    content = (
        (tmp_path / "a.npz").read_bytes().replace(b"(5, 3), }" + b" " * 11, b"(500000000000, 3), }")
    )
    with pytest.raises(gj.InputError, match="cannot be read"):
        read_content(tmp_path, "a.npz", content)
    np.savez(tmp_path / "a.npz", vertices=POINTS, who=np.array([print]))
    with pytest.raises(gj.InputError, match="'who' holds Python objects"):
        gj.read_mesh(tmp_path / "a.npz")
