"""`geomjax regress`."""

import numpy as np
from numpy.testing import assert_allclose

import geomjax as gj
from tests.helpers.commands import read_columns, run_geomjax
from tests.helpers.studies import read_number_columns


def test_regress_excludes_unknown_covariates_and_replaces_its_files(skulls, tmp_path, capsys):
    directory, shapes, male, _, age = skulls
    table, options_and_output = (
        directory / "subjects.csv",
        ("--permutations=999", "--independent-rows", "--out", tmp_path),
    )
    command = "regress", table
    assert (
        run_geomjax(*command, "--on=log(age),size", "--adjust=sex,weight", *options_and_output) == 0
    )
    assert "warning" not in capsys.readouterr().err
    assert read_columns(tmp_path / "regression_subjects.csv")["status"][0] == "0.tps has no weight."
    space, weight = gj.Kendall(8, 2), read_columns(table)["weight"][1:].astype(float)
    others = np.column_stack([gj.centroid_size(shapes)[1:], male[1:], weight])
    points, options = space.encode(shapes[1:]), {"nuisance": others, "permutations": 999}
    expected = gj.regression_test(space.manifold, points, np.log(age[1:]), **options)
    tests = read_number_columns(tmp_path / "regression.csv", "f", "p_value")
    assert_allclose(tests[0], expected[:2], rtol=1e-3)
    assert tests[0, 1] < 0.01 < tests[1, 1]

    assert run_geomjax("regress", table, "--on=sex", *options_and_output) == 0
    assert sorted(path.stem[-3:] for path in tmp_path.glob("regression_?_*")) == ["1_0", "1_1"]
