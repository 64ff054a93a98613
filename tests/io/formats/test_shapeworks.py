"""ShapeWorks projects."""

import json

import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from geomjax.io.cohort.subjects import Subjects


@pytest.mark.parametrize("suffix", [".swproj", ".xlsx"])
@pytest.mark.parametrize("is_reflected", [False, True])
def test_shapeworks_project_lists_particles_and_raw_files(
    tmp_path, skull_shapes, suffix, is_reflected
):
    records = []
    for index, shape in enumerate(skull_shapes):
        record = {"name": f"s{index}", "group_sex": "FM"[index % 2], "excluded": str(index == 3)}
        for domain in "femur", "tibia":
            record[f"shape_{domain}"] = f"s{index}_{domain}.nrrd"
            matrix = np.diag([-1 if is_reflected and index else 1, 1, 1, 1])
            record[f"alignment_{domain}"] = " ".join(map(str, matrix.ravel()))
            for frame, points in ("local", shape), ("world", shape - 50):
                name = f"s{index}_{domain}_{frame}.particles"
                gj.write_mesh(tmp_path / "particles" / name, gj.Mesh(points))
                record[f"{frame}_particles_{domain}"] = f"particles\\{name}"
        records.append(record)
    (tmp_path / "a.swproj").write_text(json.dumps({"data": records}))
    book = openpyxl.Workbook()
    for row in [*records[0]], *([*record.values()] for record in records):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")

    cohort = gj.read_cohort(tmp_path / f"a{suffix}")
    assert_array_equal(cohort.vertices, np.hstack([skull_shapes[:3]] * 2) - 50 * is_reflected)
    assert cohort.structures == (("femur", 5), ("tibia", 5))
    assert cohort.columns["group_sex"].tolist() == [*"FMF"]
    raw = Subjects.from_source(tmp_path / f"a{suffix}", raw=True)
    assert raw.names[0] == "s0_femur.nrrd + s0_tibia.nrrd"
