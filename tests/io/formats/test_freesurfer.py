"""FreeSurfer's surfaces."""

import nibabel
import numpy as np
from numpy.testing import assert_array_equal

import geomjax as gj
from tests.helpers.mesh_files import POINTS, TRIANGLES


def test_freesurfer_is_detected_by_content(tmp_path):
    nibabel.freesurfer.write_geometry(tmp_path / "lh.white", POINTS, np.array(TRIANGLES))
    nibabel.freesurfer.write_morph_data(tmp_path / "lh.thickness", np.ones(5))
    cohort = gj.read_cohort(tmp_path)
    assert_array_equal(cohort.vertices, [POINTS * [-1, -1, 1]])  # RAS to LPS
    assert_array_equal(cohort.faces, TRIANGLES)
