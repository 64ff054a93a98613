"""`save` and `load`, and the released file formats."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from tests.helpers.marks import mark_slow
from tests.helpers.rounding import assert_scores_close, assert_within_rounding

FIXTURES = Path(__file__).parents[1] / "fixtures"
SLOW_DECODING_SPACES = "dcm", "fcm", "glm"  # their solvers take seconds to compile


@pytest.fixture(scope="module")
def model(femurs):
    return gj.fit_model(gj.PointDistribution(femurs[0]), femurs)


@pytest.mark.parametrize("space_type", ["pdm", "dcm", "fcm"], indirect=True)
def test_round_trip_changes_no_score(space_type, femurs, diseased, tmp_path):
    space = space_type(femurs[0])
    space = space.with_metric(**dict.fromkeys(space.metric, 2.5))
    model = gj.fit_model(space, femurs, 4, atlas=False)
    strata = femurs.columns["sex"] == "M"
    bscore = gj.fit_bscore(space, femurs, diseased, strata)
    gj.save(tmp_path / "any name", model)
    gj.save(str(tmp_path / "new/b.npz"), bscore)

    loaded = gj.load(tmp_path / "any name")
    assert type(loaded.space) is space_type
    assert_array_equal(loaded.scores(femurs), model.scores(femurs))
    assert_array_equal(loaded.space.reference.vertices, space.reference.vertices)
    loaded = gj.load(tmp_path / "new/b.npz")
    assert_array_equal(loaded.score(femurs, strata), bscore.score(femurs, strata))


@pytest.mark.parametrize(
    ("directory", "dtype"),
    [
        mark_slow(path, dtype) if path.name in SLOW_DECODING_SPACES else (path, dtype)
        for pattern, dtype in [("format-*/*/", np.float32), ("format-1/*/", np.float64)]
        for path in sorted(FIXTURES.glob(pattern))
    ],
    ids=lambda x: "-".join(x.parts[-2:]) if isinstance(x, Path) else x.__name__,
    indirect=["dtype"],
)
def test_released_formats_load_in_either_precision(directory, dtype):
    """The fixtures are never written again. See fixtures/README.md."""
    version, name = directory.parent, directory.name
    with np.load(version / "expected.npz") as file:
        expected = dict(file)
    shape = expected.get(f"{name}_input", expected["shape"]).astype(dtype)
    model, bscore = gj.load(version / name), gj.load(version / name / "bscore.npz")
    assert model.variances.dtype == bscore.score(shape, "m").dtype == dtype
    assert_allclose(model.variances, expected[f"{name}_variances"], rtol=1e-6)
    assert_allclose(model.scores(shape), expected[f"{name}_scores"], rtol=1e-3)
    assert_within_rounding(
        model.shape(expected[f"{name}_scores"]),
        expected[f"{name}_shape"],
        multiple=64,
        dtype=np.float32,
    )
    assert_allclose(bscore.score(shape, "m"), expected[f"{name}_bscore"], atol=1e-3)


def test_float64_is_saved_in_full_and_loads_in_float32(femurs, tmp_path):
    with jax.enable_x64(True):
        model = gj.fit_model(gj.PointDistribution(femurs[0]), femurs)
        expected = np.asarray(model.scores(femurs))
        gj.save(tmp_path / "m.npz", model)
        assert_array_equal(gj.load(tmp_path / "m.npz").scores(femurs), expected)
    assert_scores_close(
        gj.load(tmp_path / "m.npz").scores(femurs), expected, gj.load(tmp_path / "m.npz")
    )


def test_failed_save_preserves_old_file(model, tmp_path, monkeypatch):
    def raise_disk_full(file, **_):
        file.write(b"PK")
        raise OSError("No space left on device")

    gj.save(tmp_path / "m.npz", model)
    before = (tmp_path / "m.npz").read_bytes()
    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        gj.save(tmp_path / "m.npz", model)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"header": json.dumps({"format": "geomjax", "version": 99})}, "Upgrade geomjax"),
        ({"header": "[]"}, "damaged"),
        ({"modes": np.zeros((11, 7))}, "damaged"),
        ({"modes": np.array([print])}, "damaged.*allow_pickle"),
    ],
)
def test_foreign_content_is_rejected(model, tmp_path, change, message):
    gj.save(tmp_path / "m.npz", model)
    with np.load(tmp_path / "m.npz") as archive:
        np.savez(tmp_path / "changed.npz", **{**archive, **change})
    with pytest.raises(gj.InputError, match=message):
        gj.load(tmp_path / "changed.npz")


def test_corrupt_bytes_are_detected(model, tmp_path):
    path = tmp_path / "m.npz"
    gj.save(path, model)
    valid_content = path.read_bytes()
    for content in (
        b"",
        b"text",
        valid_content[:-100],
        valid_content[:9000] + b"oops" + valid_content[9004:],
    ):
        path.write_bytes(content)
        with pytest.raises(gj.InputError, match="damaged"):
            gj.load(path)
