"""Which files each command replaces."""

import errno
import json
import os
import shutil
import tempfile

import pytest

import geomjax as gj
from geomjax.io.tables import write_table
from geomjax.pipelines import write_demo_cohort
from tests.helpers.commands import run_geomjax
from tests.helpers.marks import mark_optimised
from tests.helpers.outputs import create_run, read_files

PDM, GROUPS = "--space=pdm", "--group=group --healthy=healthy --diseased=diseased"
TEST_OPTIONS = f"{PDM} --permutations=9"
# The arguments, a file that the command writes, and its record.
COMMANDS = {
    "fit": (f"TABLE {PDM} {GROUPS} --out OUT", "bscore.npz", "run.json"),
    "score": ("MODEL TABLE --out OUT/new.csv", "new.csv", "new.run.json"),
    "evaluate": (f"TABLE {PDM} --modes=1 --samples=4 --out OUT", "evaluation.html", None),
    "classify": (f"TABLE {PDM} {GROUPS} --repeats=2 --out OUT", "direction_pdm_0.vtk", None),
    "risk": (f"TABLE {PDM} {GROUPS} --out OUT", "risk.csv", "risk.run.json"),
    "compare": (f"TABLE {TEST_OPTIONS} --group=group --out OUT", "comparison_1.vtk", None),
    "regress": (f"TABLE {TEST_OPTIONS} --on=severity --out OUT", "regression_1_0.vtk", None),
    "register": ("TABLE --out OUT", "meshes/0.ply", None),
    "complete": ("MODEL TABLE --out OUT", "completed/01.vtk", "completion.run.json"),
    "export": ("MODEL samples --count=2 --out OUT", "sample_1.vtk", "samples.run.json"),
    "flatten": ("MESH --out OUT/flat.vtk", "flat.png", "flat.run.json"),
    "demo": ("--out OUT", "synthetic/subjects.csv", None),
}
RERUN_COMMANDS = [name for name, (*_, record_name) in COMMANDS.items() if record_name]


@pytest.fixture(scope="module")
def command_inputs(tmp_path_factory, femurs):
    directory = tmp_path_factory.mktemp("inputs")
    files = [f"{index}.ply" for index in range(len(femurs))]
    for file, mesh in zip(files, femurs, strict=True):
        gj.write_mesh(directory / file, mesh)
    write_table(directory / "subjects.csv", {"file": files, **femurs.columns})
    paths = {"TABLE": "subjects.csv", "MODEL": "model", "MESH": "0.ply"}
    paths = {key: directory / name for key, name in paths.items()}
    assert run_geomjax("fit", paths["TABLE"], PDM, "--out", paths["MODEL"]) == 0
    return paths


@pytest.fixture
def run_command(command_inputs, tmp_path):
    def run_in_tmp_path(command, *options):
        words = COMMANDS[command][0].split()
        arguments = [
            command_inputs.get(word) or word.replace("OUT", str(tmp_path)) for word in words
        ]
        return run_geomjax(command, *arguments, *options)

    return run_in_tmp_path


@pytest.mark.parametrize("command", COMMANDS)
def test_user_file_is_rejected_before_computing(run_command, tmp_path, capsys, command):
    name = COMMANDS[command][1]
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user data")
    capsys.readouterr()
    assert run_command(command) == 1
    *progress_lines, conflict, remedy = capsys.readouterr().err.splitlines()
    assert f"{tmp_path / name} exists" in conflict
    assert "--force" in remedy
    assert all(line.startswith("Reading") for line in progress_lines)
    assert read_files(tmp_path) == {name: b"user data"}


@pytest.mark.parametrize("command", mark_optimised(RERUN_COMMANDS, lambda x: x == "register"))
def test_rerun_replaces_only_unmodified_outputs(run_command, tmp_path, capsys, command):
    path = tmp_path / COMMANDS[command][1]
    assert run_command(command) == run_command(command) == 0
    path.write_text("edited")
    expected = read_files(tmp_path)
    assert run_command(command) == 1
    assert f"{path} was modified" in capsys.readouterr().err
    assert read_files(tmp_path) == expected
    assert run_command(command, "--force") == 0
    assert path.read_bytes() != b"edited"
    assert not [*tmp_path.rglob(".*")]


@pytest.mark.parametrize("command", [name for name in RERUN_COMMANDS if name != "flatten"])
def test_outputs_recorded_without_digests_are_replaced(run_command, tmp_path, command):
    assert run_command(command) == 0
    record_path = tmp_path / COMMANDS[command][2]
    record = json.loads(record_path.read_text())
    del record["record_sha256"]
    names = [name for name in record.pop("written") if not name.endswith(".html")]
    if command in ("risk", "complete"):
        record["written"] = [name for name in names if name != "completion.csv"]
    record_path.write_text(json.dumps(record))
    if command == "export":
        record_path.unlink()
        table = tmp_path / "samples.csv"
        table.write_text(table.read_text().replace(f"geomjax {gj.__version__}", "geomjax"))
    if command == "fit":
        notes = {"run": record["run"], "mean_files": ["mean.ply"], "has_bscore": True}
        gj.save(tmp_path / "model.npz", gj.load(tmp_path), notes=notes)
    assert run_command(command) == 0


def test_fit_deletes_user_bscore_only_with_force(command_inputs, tmp_path):
    (tmp_path / "bscore.npz").write_text("user data")
    fit = "fit", command_inputs["TABLE"], PDM, "--out", tmp_path
    assert run_geomjax(*fit) == 1
    assert read_files(tmp_path) == {"bscore.npz": b"user data"}
    assert run_geomjax(*fit, "--force") == 0
    assert not (tmp_path / "bscore.npz").exists()


def test_score_keeps_fit_outputs_and_inputs(command_inputs, tmp_path):
    model = shutil.copytree(command_inputs["MODEL"], tmp_path / "model")
    (tmp_path / "link.csv").symlink_to(command_inputs["TABLE"])
    expected = read_files(tmp_path)
    score = "score", model, command_inputs["TABLE"], "--out"
    assert run_geomjax(*score, model / "scores.csv") == 1
    for path in model / "model.npz", tmp_path / "link.csv":
        assert run_geomjax(*score, path, "--force") == 1
    assert read_files(tmp_path) == expected


def test_score_keeps_tables_that_share_a_record(command_inputs, tmp_path):
    for name in "new.csv", "new.txt", "new.csv":
        command = "score", command_inputs["MODEL"], command_inputs["TABLE"]
        assert run_geomjax(*command, "--out", tmp_path / name) == 0
    assert read_files(tmp_path).keys() == {"new.csv", "new.txt", "new.run.json"}


def test_flatten_owns_a_picture_in_another_directory(run_command, tmp_path_factory):
    picture = tmp_path_factory.mktemp("pictures") / "flat.svg"
    assert [run_command("flatten", "--picture", picture) for _ in range(2)] == [0, 0]
    assert [*picture.parent.iterdir()] == [picture]


def test_demo_keeps_the_fit_of_another_cohort(command_inputs, tmp_path, capsys):
    shutil.copytree(command_inputs["MODEL"], tmp_path, dirs_exist_ok=True)
    assert run_geomjax("demo", "--out", tmp_path) == 1
    assert "holds a fit of" in capsys.readouterr().err
    assert read_files(tmp_path) == read_files(command_inputs["MODEL"])


def test_demo_replaces_its_cohort_with_or_without_a_record(tmp_path):
    for has_record in True, False, True:
        write_demo_cohort(create_run(tmp_path, "demo"))
        if not has_record:
            (tmp_path / "synthetic/demo.run.json").unlink()


@pytest.mark.parametrize("suffix", ["vtk", "vtp", "vtu", "ply", "obj"])
def test_failed_write_reports_path_and_cause(run_command, tmp_path, capsys, suffix):
    resource = pytest.importorskip("resource")
    assert run_command("export", f"--format={suffix}") == 0
    expected, limits = read_files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    path = tmp_path / f"sample_0.{suffix}"
    for size in 1000, path.stat().st_size - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            status = run_command("export", f"--format={suffix}")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        message = capsys.readouterr().err
        assert status == 1
        assert str(path) in message
        assert os.strerror(errno.EFBIG) in message
        assert read_files(tmp_path) == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_unwritable_directory_is_detected_before_computing(
    run_command, tmp_path, capsys, monkeypatch, command
):
    def fail(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", fail)  # permissions do not stop root
    capsys.readouterr()
    assert run_command(command) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert "Read-only file system" in message
    assert str(tmp_path) in message
    assert not [*tmp_path.iterdir()]
