import numpy as np
import pytest
from matplotlib.path import Path as Polygon
from numpy.testing import assert_allclose
from PIL import Image

import geomjax as gj
from tests.helpers.outlines import create_blob, measure_gap

OUTLINES = [create_blob(count, count / 200).round(5) for count in (20, 31, 26)]
ROWS = [
    {"name": "abc"[i], "sex": "FFM"[i], "point": k + 1, "x": x, "y": y, "z": 7, "segment": k // 8}
    for i, outline in enumerate(OUTLINES)
    for k, (x, y) in enumerate(outline)
]


def write_rows(path, header, keys=None, rows=ROWS):
    lines = [",".join(str(row.get(key, "")) for key in (keys or header).split(",")) for row in rows]
    path.write_text("\n".join([header, *lines]))
    return path


def assert_outlines_equal(cohort):
    for actual, expected in zip(cohort.outlines, OUTLINES, strict=True):
        assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("header", "keys"),
    [
        ("name,x,y", None),
        ("sex,wing,x,y", "sex,name,x,y"),
        ("outline,point,x,y,z", "name,point,x,y,z"),
        ("specimen,segment,x,y", "name,segment,x,y"),
        ("point,x,y", None),
    ],
)
def test_long_table_is_split_into_outlines(tmp_path, header, keys):
    cohort = gj.io.read_outlines(write_rows(tmp_path / "outlines.csv", header, keys))
    assert_outlines_equal(cohort)
    assert "sex" not in header or cohort.columns["sex"].tolist() == [*"FFM"]


def test_long_table_may_be_sorted_by_point_or_have_blank_rows(tmp_path):
    by_point = sorted(ROWS, key=lambda row: str(row["point"]))
    for rows in by_point, [*ROWS[:20], {}, *ROWS[20:]]:
        path = write_rows(tmp_path / "outlines.csv", "name,point,x,y", rows=rows)
        assert_outlines_equal(gj.io.read_outlines(path))


def test_archive_and_directory_give_same_outlines(tmp_path):
    path, counts = tmp_path / "outlines.npz", [*map(len, OUTLINES)]
    np.savez(path, points=np.vstack(OUTLINES), counts=counts, side=[*"RLR"])
    assert_outlines_equal(gj.io.read_outlines(path))
    assert_allclose(gj.io.read_outlines(path, side="side").outlines[1], OUTLINES[1] * [-1, 1])
    for index, outline in enumerate(OUTLINES):
        (tmp_path / "files").mkdir(exist_ok=True)
        np.savetxt(tmp_path / f"files/{index}.txt", outline)
    assert_outlines_equal(gj.io.read_outlines(tmp_path / "files"))
    np.savez(path, points=np.vstack(OUTLINES), counts=[20, 30])
    with pytest.raises(gj.InputError, match="add up to its 77 points"):
        gj.io.read_outlines(path)


def test_tps_curves_are_joined_without_landmarks(tmp_path):
    def write_specimens(step):
        lines = []
        for outline in OUTLINES:
            lines += ["LM=1", "9 9", "CURVES=2"]
            for curve in outline[:8], outline[8:][::step]:
                lines += [f"POINTS={len(curve)}", *(f"{2 * x} {2 * y}" for x, y in curve)]
            lines += ["SCALE=0.5"]
        (tmp_path / "curves.tps").write_text("\n".join(lines))
        return tmp_path / "curves.tps"

    assert_outlines_equal(gj.io.read_outlines(write_specimens(1)))
    with pytest.raises(gj.BadSubjects, match="curve 2 does not start where curve 1 ends"):
        gj.io.read_outlines(write_specimens(-1))


def test_masks_of_either_polarity_give_same_outline(tmp_path, rng):
    outline = 30 * create_blob(200) + [80, 50]
    pixels = np.indices((100, 170))[::-1].reshape(2, -1).T
    mask = 255 * np.uint8(Polygon(outline).contains_points(pixels).reshape(100, 170))
    Image.fromarray(mask).save(tmp_path / "1.png")
    Image.fromarray(255 - mask).convert("RGB").save(tmp_path / "2.jpg")
    for actual in gj.io.read_outlines(tmp_path).outlines:
        assert measure_gap(actual, outline) < 1
    Image.fromarray(np.hstack([mask, mask])).save(tmp_path / "3.png")
    Image.fromarray(rng.integers(256, size=(50, 50), dtype=np.uint8)).save(tmp_path / "4.png")
    with pytest.raises(
        gj.BadSubjects, match=r"(?s)3.png .* 2 separate regions.*4.png .* not a mask"
    ):
        gj.io.read_outlines(tmp_path)


def test_each_defect_is_named(tmp_path, rng):
    outline = create_blob(80)
    defective = [
        outline[:50],
        rng.permutation(outline),
        outline[:2],
        outline * [1, np.nan],
        outline,
    ]
    np.savez(tmp_path / "x.npz", points=np.vstack(defective), counts=[*map(len, defective)])
    with pytest.raises(gj.BadSubjects) as error:
        gj.io.read_outlines(tmp_path / "x.npz")
    causes = ["seems to be open", "not in order", "2 distinct points", "lacks the coordinates"]
    for cause, message in zip(causes, error.value.faults.values(), strict=True):
        assert cause in message
