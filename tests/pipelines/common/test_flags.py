"""Remedies name Python parameters in the library, and flags in a command."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

import geomjax as gj
from geomjax.cli.arguments import parse_arguments
from geomjax.io.tables import write_table
from geomjax.pipelines.common.flags import translate_remedies
from tests.helpers.commands import read_columns, run_geomjax


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("score", "If it is real, pass allow='size'.", "If it is real, pass --allow size."),
        (
            "register",
            "Use left=..., or pass allow='unlike'.",
            "Use --side COLUMN, or pass --allow unlike.",
        ),
        ("risk", "Pass sides=... if they differ.", "Pass --side COLUMN if they differ."),
        ("fit", "Use PointDistribution or Kendall.", "Use --space pdm or --space kendall."),
        ("fit", "GLCoordinates requires faces.", "--space glm requires faces."),
        ("fit", "No omega balances them. Set omega.", "No omega balances them. Set --omega."),
        ("score", "Use FundamentalCoordinates.", "Use `geomjax fit --space fcm`."),
        ("fit", "Use Kendall, or keep it with atlas=False.", "Use --space kendall."),
        ("check", "It is an image. Use read_surface.", "It is an image. Use `geomjax register`."),
    ],
)
def test_remedies_become_flags_of_the_command(command, message, expected):
    assert translate_remedies(message, command) == expected


@pytest.mark.parametrize(
    "message",
    [
        "Kendall.ply is empty.",
        "allow='size'.ply is a mirror image.",
        "a.ply is not in correspondence with Kendall: it has other triangles.",
        "Use Kendall.ply.",
        "The column 'name' holds Kendall, Smith.",
        "Kendall's distance is undefined.",
    ],
)
def test_names_outside_a_remedy_are_unchanged(message):
    assert translate_remedies(message, "fit") == message


def test_library_strings_contain_no_flag():
    package = Path(gj.__file__).parent
    for path in package.rglob("*.py"):
        if path.relative_to(package).parts[0] not in ("cli", "pipelines"):
            nodes = ast.walk(ast.parse(path.read_text("utf-8")))
            texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
            assert not [text for text in texts if re.search(r"(^|[ `(])--[a-z]{2}", text)], path


def test_translated_flags_exist():
    remedy = translate_remedies("Use Kendall; pass allow='size'.", "check")
    args = parse_arguments(["check", "a.csv", *" ".join(re.findall(r"--\w+ \w+", remedy)).split()])
    assert (args.space, args.allow) == ("kendall", ["size"])


def test_errors_warnings_and_outputs_have_flags_and_keep_file_names(femurs, tmp_path, capsys):
    names = ["use Kendall, or pass allow='size'. 1.ply", *(f"{i}.ply" for i in range(1, 12))]
    factors = np.array([[1e3, 1e3, 1e3], [-1, 1, 1], *[[1, 1, 1]] * 10])
    for name, mesh, factor in zip(names, femurs, factors, strict=True):
        gj.write_mesh(tmp_path / name, mesh.with_vertices(mesh.vertices * factor))
    write_table(table := tmp_path / "subjects.csv", {"file": names})
    with pytest.raises(gj.BadSubjects) as raised:
        gj.read_cohort(table)
    assert raised.value.faults[0].endswith("pass allow='size'.")
    assert re.search(r"read_cohort\(side=\.\.\.\).* allow='mirrored'", raised.value.faults[1])

    command = "fit", table, "--space=pdm", "--out", tmp_path / "model"
    assert run_geomjax(*command) == 1
    error = capsys.readouterr().err
    assert run_geomjax(*command, "--skip-bad") == 0
    warning = capsys.readouterr().err
    status = " ".join(read_columns(tmp_path / "model/scores.csv")["status"])
    report = (tmp_path / "model/report.html").read_text("utf-8").replace("&#x27;", "'")
    for text in error, warning, status, report:
        assert f"{names[0]} is " in text
        assert all(f" --{flag}" in text for flag in ("allow size", "allow mirrored", "side COLUMN"))
        assert "allow='" not in text.replace(names[0], "")


def test_space_classes_become_space_names(tmp_path, capsys):
    landmarks = np.random.default_rng(0).normal(np.eye(4, 3), 0.01, (6, 4, 3))
    with pytest.raises(gj.InputError, match="PointDistribution"):
        gj.FundamentalCoordinates(gj.Mesh(landmarks[0]))
    np.savez(tmp_path / "a.npz", landmarks=landmarks)
    assert run_geomjax("fit", tmp_path / "a.npz", "--space=fcm", "--out", tmp_path / "out") == 1
    assert re.search("--space fcm requires .* --space pdm", capsys.readouterr().err)
