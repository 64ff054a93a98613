"""Shapes in another unit, of the other side, or with local damage."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from geomjax.cli import main
from geomjax.mesh.units import find_unit_outliers

MIRROR = np.array([-1, 1, 1])


@pytest.fixture(scope="module")
def fitted(femurs, diseased):
    model = gj.fit_model(gj.PointDistribution(femurs[0]), femurs)
    return model, gj.fit_bscore(model.space, femurs, diseased)


def save_stack(path, vertices, faces=None, **columns):
    np.savez(path, vertices=vertices, **({} if faces is None else {"faces": faces}), **columns)
    return str(path)


@pytest.mark.parametrize("factor", [1 / 2.54, 2.54, 10, 1 / 25.4, 1000])
@pytest.mark.parametrize(("count", "wrong_count"), [(8, 1), (40, 1), (40, 12), (5000, 2000)])
def test_unit_outliers_are_the_rescaled_sizes(factor, count, wrong_count):
    sizes = np.random.default_rng(0).lognormal(3, 0.08, count)
    is_rescaled = np.arange(count) < wrong_count
    assert_array_equal(find_unit_outliers(np.where(is_rescaled, factor, 1) * sizes), is_rescaled)


def test_unit_check_accepts_only_the_majority_of_three_units():
    factors = np.repeat([1, 2.54, 25.4], [8, 20, 12])
    sizes = factors * np.random.default_rng(0).lognormal(0, 0.08, 40)
    assert_array_equal(find_unit_outliers(sizes), factors != 2.54)


@pytest.mark.parametrize("ratio", [2, 3, 6, 30])
def test_continuous_range_has_no_unit_outlier(ratio):
    for seed in range(20):
        assert not find_unit_outliers(ratio ** np.random.default_rng(seed).random(40)).any()


def test_cohort_with_inches_is_rejected_by_reader_and_fit(femurs, tmp_path):
    vertices = femurs.vertices / np.where(np.arange(12) % 4 == 0, 2.54, 1)[:, None, None]
    path, space = (
        save_stack(tmp_path / "s.npz", vertices, femurs.faces),
        gj.PointDistribution(femurs[1]),
    )
    for call in lambda: gj.read_cohort(path), lambda: gj.fit_model(space, vertices):
        with pytest.raises(gj.BadSubjects, match="another unit") as error:
            call()
        assert list(error.value.faults) == [0, 4, 8]
    allowed = gj.fit_model(space, gj.read_cohort(path, allow="size")[:])
    assert_allclose(allowed.variances, gj.fit_model(space, vertices, allow="size").variances, 1e-3)
    assert np.isfinite(allowed.scores(vertices)).all()


def test_fit_rejects_a_mirrored_minority_unless_allowed(femurs, diseased):
    vertices, space = femurs.vertices.copy(), gj.PointDistribution(femurs[1])
    vertices[[0, 5]] *= MIRROR
    with pytest.raises(gj.BadSubjects, match="mirror image") as error:
        gj.fit_bscore(space, vertices, diseased)
    assert list(error.value.faults) == [0, 5]
    bscore = gj.fit_bscore(space, vertices, diseased, allow="mirrored")
    assert np.isfinite(bscore.score(vertices)).all()


@pytest.mark.parametrize(
    ("factor", "message", "allow"),
    [
        (MIRROR, "mirror image", "mirrored"),
        *((f, "another unit", "size") for f in (0.1, 2.54, 1 / 2.54)),
    ],
)
def test_fitted_models_reject_other_side_and_unit(fitted, femurs, factor, message, allow, tmp_path):
    model, bscore = fitted
    gj.save(tmp_path / "bscore.npz", bscore)
    vertices = femurs.vertices.copy()
    vertices[3] *= factor
    for score in model.scores, bscore.score, gj.load(tmp_path / "bscore.npz").score:
        for shapes, index in (vertices, 3), (jax.device_put(vertices), 3), (vertices[3], 0):
            with pytest.raises(gj.BadSubjects, match=message) as error:
                score(shapes)
            assert list(error.value.faults) == [index]
        assert np.isfinite(score(vertices, allow=allow)).all()


def test_completion_rejects_another_unit(fitted, femurs):
    with pytest.raises(gj.BadSubjects, match="another unit"):
        gj.complete(fitted[0], femurs.vertices[0] * 10, missing=[3, 4])


def test_degenerate_shapes_do_not_trigger_unit_or_side_checks(fitted, femurs):
    vertices = femurs.vertices.copy()
    vertices[0], vertices[1] = np.nan, 0
    assert np.flatnonzero(np.isnan(fitted[1].score(vertices))).tolist() == [0]


def test_bending_is_no_change_of_unit():
    pipes = gj.datasets.pipe()
    straight = pipes.vertices[0] * np.array([0.95, 1, 1.05])[:, None, None]
    model = gj.fit_model(gj.PointDistribution(pipes[0]), straight)
    assert np.isfinite(model.scores(pipes[1])).all()


def test_one_structure_in_another_unit_is_named(femurs):
    joined = gj.join_structures({"femur": femurs, "tibia": femurs})
    model = gj.fit_model(gj.PointDistribution(joined[0]), joined)
    tibia = femurs[0].with_vertices(femurs.vertices[0] / 2.54)
    with pytest.raises(gj.BadSubjects, match=r"\(structure tibia\).*another unit"):
        model.scores(gj.join_structures({"femur": femurs[0], "tibia": tibia}))


def test_commands_accept_a_growth_series_and_reject_inches(femurs, tmp_path, capsys):
    def run_command(*arguments):
        return main([*map(str, arguments), "--force", "--out", str(tmp_path / arguments[0])])

    growth = femurs.vertices * np.geomspace(1, 30, 12)[:, None, None]
    series = save_stack(tmp_path / "growth.npz", growth, femurs.faces)
    assert run_command("fit", series, "--space=pdm") == 0
    assert run_command("score", tmp_path / "fit", series) == 0

    adults = save_stack(tmp_path / "adults.npz", femurs.vertices, femurs.faces)
    inches = save_stack(tmp_path / "inches.npz", femurs.vertices / 2.54, femurs.faces)
    assert run_command("fit", adults, "--space=pdm") == 0
    assert run_command("score", tmp_path / "fit", inches) == 1
    assert capsys.readouterr().err.count("another unit") == 12
    assert run_command("fit", adults, "--space=pdm", "--scale=remove") == 0
    assert run_command("score", tmp_path / "fit", inches) == 0


def test_any_size_passes_only_in_a_scale_free_space(femurs, tmp_path):
    landmarks = femurs.vertices[:, ::15] * np.where(np.arange(12) < 3, 100, 1)[:, None, None]
    path = save_stack(tmp_path / "s.npz", landmarks)
    assert main(["check", path]) == 0
    assert main(["check", path, "--space=size-and-shape"]) == 1
    assert main(["regress", path, "--on=size", "--out", str(tmp_path / "out")]) == 1


def test_commands_name_the_damaged_vertex(tmp_path, capsys):
    cohort = gj.datasets.femur_cohort(30, 150)
    vertices = cohort.vertices.copy()
    vertices[4, [20, 22]] = vertices[4, [22, 20]]
    vertices[9, 77, 0] += 300  # more than doubles the root mean square edge length
    path = save_stack(tmp_path / "s.npz", vertices, cohort.faces, sex=cohort.columns["sex"])
    for arguments in (
        ["fit", path, "--space=pdm", "--out", f"{tmp_path}/model"],
        ["score", f"{tmp_path}/model", path, "--out", f"{tmp_path}/scores.csv"],
        [
            "compare",
            path,
            "--space=pdm",
            "--group=sex",
            "--permutations=9",
            "--out",
            f"{tmp_path}/c",
        ],
    ):
        assert main(arguments) == 0
        output = capsys.readouterr().out
        assert re.search(
            r"Local damage +2: s.npz#5 at vertex 2[02], s.npz#10 at vertex 77\n", output
        )


def test_saved_model_matches_labelled_landmarks_by_label(femurs, tmp_path):
    vertices, labels = femurs.vertices[:, ::15], np.array([*"abcdefghij"])
    cohort, order = gj.Cohort(vertices, landmark_labels=labels), np.roll(np.arange(10), 3)
    gj.save(tmp_path / "model.npz", gj.fit_model(gj.PointDistribution(cohort[0]), cohort))
    model = gj.load(tmp_path / "model.npz")
    shuffled = gj.Mesh(vertices[2, order], landmark_labels=labels[order])
    assert_array_equal(model.scores(shuffled), model.scores(vertices[2]))
    completed = (gj.complete(model, shape, [4]).value.vertices for shape in (shuffled, vertices[2]))
    assert_array_equal(*completed)


def test_swapped_neighbouring_landmarks_are_the_only_outliers(data):
    shapes = np.load(data / "landmarks/gorilla_skulls.npz")["landmarks"].astype(float)
    shapes[:6, [2, 3]] = shapes[:6, [3, 2]]
    model = gj.fit_model(gj.Kendall(8, 2), shapes)
    assert np.flatnonzero(gj.outlyingness(model, shapes) > 4).tolist() == list(range(6))
