"""The record of a run."""

import geomjax as gj
from tests.helpers.commands import run_geomjax
from tests.helpers.studies import (
    BATCH_OPTIONS,
    read_record,
)


def test_record_has_versions_options_inputs_and_convergence(batch_table, tmp_path):
    (tmp_path / "3.ply").unlink()
    command = "fit", batch_table, *BATCH_OPTIONS, "--space=pdm", "--skip-bad"
    assert run_geomjax(*command, "--out", tmp_path / "out") == 0
    content = read_record(tmp_path / "out")
    assert content["versions"]["geomjax"] == gj.__version__
    assert content["options"].items() >= {"space": "pdm", "strata": "sex", "modes": 3}.items()
    assert content["inputs"].items() >= {"subjects": 19, "left_out": ["3.ply"]}.items()
    assert content["stages"]["Finding the atlas"]["converged"]["The atlas"]["residual"] < 1e-4
