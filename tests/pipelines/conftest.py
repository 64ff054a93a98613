"""Cohorts on disk, for the commands."""

import csv

import numpy as np
import pytest

import geomjax as gj
from geomjax.io.tables import write_table
from tests.helpers.commands import INJECTION_STRING, run_geomjax
from tests.helpers.studies import STUDY_OPTIONS

SKULL_COUNT = 32


@pytest.fixture
def graded_table(femurs, tmp_path):
    """The last subject has no grade."""
    grades = ["0", "1.0", "3", "3"] * 2 + ["1", "0", "3", ""]
    rows = ["File,kl,sex,status"]
    for name, mesh, grade, sex in zip(femurs.names, femurs, grades, "FMfm" * 3, strict=True):
        gj.write_mesh(tmp_path / f"meshes/{name}.ply", mesh)
        rows.append(f"meshes\\{name}.ply,{grade},{sex},alive")
    (tmp_path / "subjects.csv").write_text("\n".join(rows))
    return tmp_path / "subjects.csv"


@pytest.fixture
def batch_table(tmp_path):
    """Nineteen subjects, a count that neither the devices nor the processes divide."""
    femurs, rows = gj.datasets.femur_cohort(19, 150), ["file,group,sex"]
    for i in range(19):
        gj.write_mesh(tmp_path / f"{i}.ply", femurs[i])
        rows.append(f"{i}.ply,{femurs.columns['group'][i]},{femurs.columns['sex'][i]}")
    (tmp_path / "subjects.csv").write_text("\n".join(rows))
    return tmp_path / "subjects.csv"


@pytest.fixture(scope="session")
def skulls(tmp_path_factory):
    """Eight persons at four ages. Landmark 3 differs by sex, and 6 moves with age in the men."""
    directory, rng = tmp_path_factory.mktemp("skulls"), np.random.default_rng(0)
    person, age = np.repeat(np.arange(8), 4), np.tile([1, 2, 4, 8], 8)
    angles, male = np.arange(8) * np.pi / 4, person % 2 == 1
    shapes = np.column_stack([2 * np.cos(angles), np.sin(angles)]) + 0.01 * rng.normal(
        size=(SKULL_COUNT, 8, 2)
    )
    shapes[male, 2, 1] += 0.2
    shapes[male, 5, 0] += 0.02 * age[male]
    shapes *= rng.uniform(40, 50, (SKULL_COUNT, 1, 1))
    for i, shape in enumerate(shapes):
        gj.write_mesh(directory / f"{i}.tps", gj.Mesh(shape))
    table = {"file": [f"{i}.tps" for i in range(SKULL_COUNT)], "id": person, "age": age}
    table["sex"] = np.where(male, "M" + INJECTION_STRING, "f").tolist()
    table["sex"][1] = " F"
    table["weight"] = ["NA", *rng.normal(70, 5, SKULL_COUNT - 1)]
    table["note"] = [">90", *range(1, SKULL_COUNT)]
    write_table(directory / "subjects.csv", table)
    return directory, shapes, male, person, age


@pytest.fixture(scope="session")
def visit_study(tmp_path_factory):
    """Twenty persons at two visits. Some have no grade, one at one visit, and one at both."""
    directory, cohort = tmp_path_factory.mktemp("study"), gj.datasets.femur_cohort(40, 150)
    with (directory / "subjects.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "kl", "id", "month", "surgery"])
        for i, mesh in enumerate(cohort):
            name = f"a&b {i}.ply"
            gj.write_mesh(directory / name, mesh)
            grade = INJECTION_STRING if i in (1, 6, 7) else 2 * (cohort.columns["severity"][i] > 0)
            surgery = "NA" if i == 0 else ["no", "yes"][i % 4 == 3 or i == 5]
            table.writerow([name, grade, i // 2, 12 * (i % 2), surgery])
    command = "fit", directory / "subjects.csv", *STUDY_OPTIONS, "--space=pdm"
    assert run_geomjax(*command, "--out", directory / "model") == 0
    return directory
