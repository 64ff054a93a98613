"""`geomjax risk`, and the analyses that share its output directory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.io.cohort.subjects import Subjects
from geomjax.pipelines.risk import _parse_outcomes
from tests.helpers.commands import read_columns, run_geomjax
from tests.helpers.rounding import assert_bscores_close, assert_within_rounding
from tests.helpers.studies import STUDY_OPTIONS


def test_risk_evaluate_and_classify_match_library(visit_study, capsys):
    common = visit_study / "subjects.csv", "--space=pdm", "--out", visit_study / "answers"
    command = "risk", *common
    assert (
        run_geomjax(*command, *STUDY_OPTIONS, "--outcome=surgery", "--event=YES", "--visit=month")
        == 0
    )
    assert "11 with it, 28 without (labelled 'no'), 1 unknown" in capsys.readouterr().out
    table = read_columns(visit_study / "answers/risk.csv")
    scores = table["bscore_heldout"].astype(float)
    assert_bscores_close(
        scores,
        read_columns(visit_study / "model/scores.csv")["bscore_heldout"].astype(float),
        gj.load(visit_study / "model/bscore.npz"),
    )
    risk = gj.fit_risk(scores[1:], table["surgery"][1:] == "yes", persons=table["id"][1:])
    assert_allclose(table["risk_high"].astype(float), risk.at(scores)[2], rtol=1e-4)
    change = read_columns(visit_study / "answers/risk_changes.csv")["change"].astype(float)
    assert_within_rounding(change, scores[1::2] - scores[::2], np.abs(scores).max(), multiple=4)

    cohort, model = gj.read_cohort(visit_study / "subjects.csv"), gj.load(visit_study / "model")
    assert run_geomjax("evaluate", *common, "--person=id", "--modes=1,5", "--samples=100") == 0
    expected = gj.evaluate(
        model.space, cohort, [1, 5], n_samples=100, atlas=False, persons=table["id"]
    )
    curve = read_columns(visit_study / "answers/evaluation.csv")["specificity_energy"].astype(float)
    assert_allclose(curve, expected.specificity["energy"], rtol=1e-3)

    assert run_geomjax("classify", *common, *STUDY_OPTIONS, "--repeats=3") == 0
    is_labelled = np.isin(table["kl"], ["0", "2"])
    expected = gj.classify(
        model.scores(cohort)[is_labelled],
        table["kl"][is_labelled] == "2",
        persons=table["id"][is_labelled],
        repeats=3,
    )
    accuracy = read_columns(visit_study / "answers/classification.csv")["accuracy"].astype(float)
    assert_allclose(accuracy, expected.accuracies.mean(axis=1))
    last = model.scores(gj.read_mesh(visit_study / "answers/direction_pdm_6.vtk"))
    assert last @ expected.direction / np.linalg.norm(last) > 0.999


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--outcome=surgery", "--event=yes,no"], "without the outcome"),
        (["--visit=surgery"], "has 'no' as its surgery"),
        (["--visit=id"], "two shapes at one visit"),
        (["--person=surgery"], "Name its person"),
    ],
)
def test_risk_reports_invalid_columns(visit_study, tmp_path, capsys, options, message):
    command = "risk", visit_study / "subjects.csv", *STUDY_OPTIONS, *options
    assert run_geomjax(*command, "--out", tmp_path) == 1
    assert message in capsys.readouterr().err


def test_negative_outcome_code_is_rejected_only_where_it_is_ambiguous(tmp_path):
    def list_non_events(*cells):
        columns = {"file": [f"{index}.ply" for index in range(len(cells))], "surgery": list(cells)}
        return _parse_outcomes(Subjects(tmp_path, columns), "surgery", ("1",)).healthy.tolist()

    with pytest.raises(gj.InputError, match=r"'surgery', -1 may mean unknown .* write '0'"):
        list_non_events("1", "0", "-1.0")
    assert list_non_events("1", "-1", "") == [False, True, False]
    assert list_non_events("1", "0", "-1", "-2") == [False, True, True, True]
