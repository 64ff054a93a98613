import csv

import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.cli import main

pytestmark = pytest.mark.slow


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_fit_and_score_take_label_images_without_correspondence(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    _, masks, _, is_diseased = gj.datasets.generate_phantoms(24)
    lines = ["file,group,sex,side"]
    for index, mask in enumerate(masks):
        is_left = index % 3 == 0
        voxels = mask.voxels[:, ::-1] if is_left else mask.voxels * (index != 1)
        gj.write_image(f"{index}.png", mask.with_voxels(voxels))
        group = "bent" if is_diseased[index] else "normal"
        lines.append(f"{index}.png,{group},{'FM'[index // 12]},{'RL'[is_left]}")
    (tmp_path / "subjects.csv").write_text("\n".join(lines))
    command = "fit subjects.csv --space level-set --group group --healthy normal --diseased bent"
    arguments = [*command.split(), "--strata=sex", "--side=side", "--scale=remove", "--out=model"]
    assert main(arguments) == 1
    assert "1.png" in capsys.readouterr().err
    assert main([*arguments, "--skip-bad"]) == 0
    fitted = read_rows(tmp_path / "model/scores.csv")
    assert [row["status"] != "ok" for row in fitted] == [index == 1 for index in range(24)]
    del fitted[1]
    heldout = [float(row["bscore_heldout"]) for row in fitted]
    assert gj.separation(heldout, np.delete(is_diseased, 1)).auc.value > 0.95

    assert main(["score", "model", "subjects.csv", "--out=new.csv"]) == 1
    scored = [row for row in read_rows(tmp_path / "new.csv") if row["status"] == "ok"]
    for column in "bscore", "pc1":
        values = ([float(row[column]) for row in rows] for rows in (scored, fitted))
        assert_allclose(*values, atol=1e-3)
    for command in "export model modes --out=modes", "check subjects.csv --model=model":
        capsys.readouterr()
        assert main(command.split()) == 1
        assert "vertices" in capsys.readouterr().err
