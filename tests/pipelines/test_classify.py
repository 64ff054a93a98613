"""`geomjax classify`."""

from tests.helpers.commands import read_columns, run_geomjax


def test_classify_defaults_to_kendall_for_landmarks(skulls, tmp_path):
    groups = "--group=age", "--healthy=1,2", "--diseased=4,8", "--repeats=3", "--person=id"
    assert run_geomjax("classify", skulls[0] / "subjects.csv", *groups, "--out", tmp_path) == 0
    assert set(read_columns(tmp_path / "classification.csv")["space"]) == {"kendall"}
