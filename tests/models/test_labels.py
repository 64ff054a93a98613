"""Text labels and numbers that reach the library without a table reader."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import geomjax as gj
from geomjax.cli.arguments import parse_arguments


@pytest.mark.parametrize("missing", ["NA", "NULL", "?"])
def test_missing_text_is_no_stratum_group_or_person(femurs, diseased, missing):
    labels, space = [missing, *femurs.columns["sex"][1:]], gj.PointDistribution(femurs[0])
    with pytest.raises(gj.InputError, match="Shape 0 has no stratum"):
        gj.fit_bscore(space, femurs, diseased, labels)
    with pytest.raises(gj.InputError, match="Subject 0 has no sex"):
        gj.design_matrix({"sex": labels})
    with pytest.raises(gj.InputError, match="Subject 0 has no person"):
        gj.separation(np.arange(12), diseased, persons=labels)


def test_equal_numbers_are_one_stratum(femurs, diseased):
    canonical = np.where(femurs.columns["sex"] == "F", "1", "2")
    mixed = [label if i < 6 else f"{int(label):.0E}" for i, label in enumerate(canonical)]
    bscore = gj.fit_bscore(gj.PointDistribution(femurs[0]), femurs, diseased, mixed)
    assert bscore.strata == ("1", "2")
    assert_array_equal(bscore.score(femurs, mixed), bscore.score(femurs, canonical))


def test_design_matrix_parses_percentages_and_thousands():
    values, _ = gj.design_matrix({"ef": ["56%", "40%", "61%"], "mass": ["1,042", "887", "950"]})
    assert_array_equal(values.T, [[56, 40, 61], [1042, 887, 950]])


def test_label_option_takes_a_leading_minus():
    args = parse_arguments(
        ["fit", "s.csv", "--group", "g", "--healthy", "+/+", "--diseased", "-/-,+/-", "--out", "d"]
    )
    assert (args.healthy, args.diseased) == (("+/+",), ("-/-", "+/-"))
