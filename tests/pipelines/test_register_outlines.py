import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.commands import INJECTION_STRING, read_columns, run_geomjax
from tests.helpers.outlines import compute_variances, create_blob, measure_gap, randomise_outline


def write_outlines(path, outlines, **columns):
    np.savez(path, points=np.vstack(outlines), counts=[*map(len, outlines)], **columns)
    return path


@pytest.fixture
def outlines(rng):
    lobes = np.linspace(0.1, 0.3, 8)
    return [randomise_outline(create_blob(50 + i, x), rng) for i, x in enumerate(lobes)]


def read_vertices(directory):
    files = read_columns(directory / "subjects.csv")["file"]
    return np.array([gj.read_mesh(directory / file).vertices for file in files if file])


def test_raw_outlines_are_refused_with_remedy(tmp_path, outlines, capsys):
    source = write_outlines(tmp_path / "raw.npz", outlines)
    rows = [f"{i},{x},{y}" for i, outline in enumerate(outlines) for x, y in outline]
    for name in "wing", "specimen":
        (tmp_path / f"{name}.csv").write_text("\n".join([f"{name},x,y", *rows]))
    for path in source, tmp_path / "wing.csv", tmp_path / "specimen.csv":
        assert run_geomjax("fit", path, "--out", tmp_path / "model") == 1
        assert "For outlines, first use `geomjax register`." in capsys.readouterr().err
    assert run_geomjax("register", source, "--refine", "--out", tmp_path / "out") == 1
    assert "--refine does not apply to outlines" in capsys.readouterr().err


def test_model_passes_its_method_to_new_outlines(tmp_path, outlines):
    source = write_outlines(tmp_path / "raw.npz", outlines, note=[INJECTION_STRING] * 8)
    first, model, second = (tmp_path / name for name in ("first", "model", "second"))
    options = "--method=description-length", "--vertices=48"
    assert run_geomjax("register", source, *options, "--out", first) == 0
    assert read_columns(first / "subjects.csv")["note"][0].lstrip("'") == INJECTION_STRING
    assert run_geomjax("fit", first / "subjects.csv", "--out", model) == 0
    assert run_geomjax("register", source, "--template", model, "--out", second) == 0
    assert set(read_columns(second / "subjects.csv")["outline_method"]) == {"description-length"}
    assert_allclose(read_vertices(second), read_vertices(first), atol=0.01)


def test_mirrored_outline_is_named_or_matched_by_its_side(tmp_path, outlines, capsys):
    outlines[3] = outlines[3] * [-1, 1]
    source, out = (
        write_outlines(tmp_path / "raw.npz", outlines, side=[*"RRRLRRRR"]),
        tmp_path / "out",
    )
    assert run_geomjax("register", source, "--out", out) == 1
    assert "raw.npz#4 is a mirror image" in capsys.readouterr().err
    assert run_geomjax("register", source, "--skip-bad", "--out", out) == 0
    assert len(read_vertices(out)) == 7
    assert run_geomjax("register", source, "--side=side", "--out", out) == 0
    points = read_vertices(out)
    assert max(map(measure_gap, outlines, points, strict=True)) < 0.03
    points[3] *= [-1, 1]
    assert compute_variances(points).sum() < 0.03**2


def test_open_outlines_need_their_option(tmp_path, capsys):
    source = write_outlines(
        tmp_path / "raw.npz", [create_blob(80, x)[:50] for x in (0.1, 0.2, 0.3)]
    )
    assert run_geomjax("register", source, "--out", tmp_path / "out") == 1
    assert "If the outlines are open, pass --open." in capsys.readouterr().err
    assert run_geomjax("register", source, "--open", "--out", tmp_path / "out") == 0
    assert_allclose(read_vertices(tmp_path / "out")[0, 0], create_blob(80, 0.1)[0], atol=0.05)


@pytest.mark.slow
def test_bottles_go_from_raw_file_to_comparison(tmp_path, data):
    assert run_geomjax("register", data / "outlines/bottles.npz", "--out", tmp_path) == 0
    options = "--group=group", "--permutations=999", "--out", tmp_path / "results"
    assert run_geomjax("compare", tmp_path / "subjects.csv", *options) == 0
    assert read_columns(tmp_path / "results/comparison.csv")["p_value"].astype(float)[1] < 0.01
