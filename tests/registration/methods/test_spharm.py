import numpy as np
import pytest
import trimesh

import geomjax as gj
from geomjax._core.options import REGISTRATION_METHODS
from geomjax.descriptors.spharm import minimisation
from geomjax.io.tables import write_table
from geomjax.pipelines.register import _require_model_method
from geomjax.registration.methods import METHODS
from tests.helpers.closed_surfaces import build_bean
from tests.helpers.commands import read_columns, run_geomjax

OPTIONS = {"method": "spharm", "degree": 8}


@pytest.fixture(scope="module")
def surfaces():
    return [build_bean(500 + 20 * i, 0.3 + 0.1 * i, seed=i) for i in range(5)]


@pytest.fixture(scope="module")
def registration(surfaces):
    return gj.register(surfaces, n_vertices=400, **OPTIONS)


def reflect_x(mesh):
    return gj.Mesh(mesh.vertices * [-1, 1, 1], mesh.faces[:, ::-1])


def test_command_line_lists_all_methods():
    assert tuple(METHODS) == REGISTRATION_METHODS


def test_one_parameter_family_has_one_mode(registration):
    assert registration.faults == {}
    assert registration.distances.mean.max() < 0.03
    shapes = registration.cohort.vertices
    edges = np.linalg.norm(shapes[:, ::7, None] - shapes[:, None, ::7], axis=3).reshape(5, -1)
    variances = np.linalg.svdvals(edges - edges.mean(axis=0)) ** 2
    assert variances[0] > 0.95 * variances.sum()


def test_new_subject_corresponds_to_template_in_any_unit_and_side(surfaces, registration):
    mirrored = reflect_x(surfaces[2].with_vertices(surfaces[2].vertices / 1000))
    result = gj.register([mirrored], registration.template, left=[True], **OPTIONS)
    assert np.abs(1000 * result.cohort.vertices[0] - registration.vertices[2]).max() < 0.02
    result = gj.register([mirrored], reflect_x(registration.template), **OPTIONS)
    assert np.abs(result.vertices[0] * [-1000, 1000, 1000] - registration.vertices[2]).max() < 0.02


def test_any_closed_mesh_is_a_template():
    bean, subject = build_bean(700), build_bean(800, seed=7)
    template = gj.Mesh(np.roll(bean.vertices, 1, axis=0), (bean.faces + 1) % 700)  # no lattice
    [vertices] = gj.register([subject], template, **OPTIONS).cohort.vertices
    _, _, cost = trimesh.registration.procrustes(vertices, template.vertices, reflection=False)
    assert cost < 0.05**2


def test_mirror_image_is_reported(surfaces, registration):
    meshes = [surfaces[0], reflect_x(surfaces[1])]
    faults = gj.register(meshes, registration.template, allow="unlike", **OPTIONS).faults
    assert [*faults] == [1]
    assert "mirror image" in faults[1]


def test_non_convergence_is_reported(surfaces, registration, monkeypatch):
    monkeypatch.setattr(minimisation, "_search_line", lambda *arguments: None)
    result = gj.register(surfaces[:1], registration.template, **OPTIONS)
    assert "did not converge" in result.faults[0]


def test_refinement_keeps_vertices_on_surfaces(surfaces, registration):
    result = gj.register(surfaces[:4], registration.template, refine=True, **OPTIONS)
    assert result.faults == {}
    assert result.distances.mean.max() < registration.distances.mean.max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "other"}, "method must be one of lddmm, spharm"),
        ({"degree": 4}, "degree applies only to method spharm, not to lddmm"),
        ({"method": "spharm", "degree": 0}, "degree must be an integer"),
        ({"method": "spharm", "region": "common"}, "region 'common' applies only to method lddmm"),
        ({"method": "spharm", "landmarks": [np.eye(3)]}, "landmarks applies only to"),
        ({"method": "spharm", "template": gj.datasets.femur_cohort(2, 150)[0]}, "genus 0, got"),
    ],
)
def test_inapplicable_option_raises_error(surfaces, options, message):
    with pytest.raises(gj.InputError, match=message):
        gj.register(surfaces[:1], **options)


def test_command_skips_and_names_surface_with_handle(surfaces, tmp_path, capsys):
    torus = trimesh.creation.torus(3, 1)
    files = [f"{i}.ply" for i in range(4)]
    for file, mesh in zip(files, [*surfaces[:3], torus], strict=True):
        gj.write_mesh(tmp_path / file, gj.Mesh(mesh.vertices, mesh.faces))
    write_table(table := tmp_path / "table.csv", {"file": files})
    command = "register", table, "--method", "spharm", "--degree", 6, "--out", tmp_path / "out"
    assert run_geomjax(*command, "--planes", "file") != 0
    assert "--planes applies only to --method lddmm" in capsys.readouterr().err
    assert run_geomjax(*command) != 0
    assert "3.ply has genus 1" in capsys.readouterr().err
    assert run_geomjax(*command, "--skip-bad") == 0
    columns = read_columns(tmp_path / "out/subjects.csv")
    assert columns["status"][:3].tolist() == ["ok"] * 3
    assert "genus 1" in columns["status"][3]
    mesh = gj.read_mesh(tmp_path / "out" / columns["file"][1])
    assert gj.surface_distance(mesh, surfaces[1]).mean < 0.03
    assert (tmp_path / "out/registration.html").is_file()
    (tmp_path / "out/subjects.csv").rename(tmp_path / "out/scores.csv")  # as `fit` copies it
    _require_model_method(tmp_path / "out", "spharm --degree 6")
    with pytest.raises(gj.InputError, match="--method spharm --degree 6, not lddmm"):
        _require_model_method(tmp_path / "out", "lddmm")
