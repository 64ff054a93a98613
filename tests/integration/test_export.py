"""Programs export to CUDA and TPU without float64 or host callbacks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import geomjax as gj
from geomjax.mesh.processing.repair import repair_surface
from geomjax.registration.template.preparation import Template, fit_geodesics, summarise_target
from tests.helpers.marks import in_spaces


def assert_portable(function, *args, libraries=False):
    leaves, structure = jax.tree.flatten(args)
    program = jax.jit(
        lambda leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))
    )
    text = jax.export.export(program, platforms=["cuda", "tpu"])(leaves).mlir_module()
    assert not re.search(r"[<x]f64>", text)
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)", text)
    targets = set(re.findall(r"custom_call @(\w+)", text))
    assert not any("callback" in target for target in targets)
    assert libraries or not targets


@pytest.mark.parametrize(
    "function", [gj.polar, gj.so3_exp, gj.so3_log, gj.spd_exp, gj.spd_log, gj.gl_exp, gj.gl_log]
)
def test_matrix_functions_are_portable(function):
    assert_portable(function, np.ones((8, 3, 3), "f4"))


@pytest.mark.slow
@in_spaces("pdm", "dcm", "fcm")  # GLM adds the matrix functions above to DCM's solver
def test_study_gradient_is_portable(space_type, femurs, diseased):
    def run_study(shapes, space):
        model = gj.fit_model(space, shapes, 2, atlas=False)
        bscore = gj.fit_bscore(space, shapes, diseased)
        return jnp.sum(bscore.score(model.shape(model.scores(shapes))))

    shapes = femurs.vertices.astype("f4")
    assert_portable(jax.value_and_grad(run_study), shapes, space_type(femurs[0]), libraries=True)


@pytest.mark.slow
def test_fitting_flattening_and_shell_energy_are_portable(femurs):
    def function(x, model, chart):
        energy = gj.shell_energy(gj.Mesh(x, femurs.faces), model.mean_shape)
        return gj.fit_points(model, x), chart.flatten(x), energy

    model = gj.fit_model(gj.PointDistribution(femurs[0]), femurs)
    assert_portable(
        function, femurs.vertices[1].astype("f4"), model, gj.Chart(femurs[0]), libraries=True
    )


@pytest.mark.slow
def test_template_deformation_is_portable(femurs):
    surface = repair_surface(femurs[0])
    assert_portable(fit_geodesics, Template(surface).levels, summarise_target(surface))


def test_portability_check_detects_callback_and_float64(x64):
    with pytest.raises((AssertionError, NotImplementedError, ValueError)):
        assert_portable(lambda x: jax.pure_callback(np.sin, x, x), np.ones(3, "f4"))
    with pytest.raises(AssertionError):
        assert_portable(lambda x: x * np.ones(3), np.ones(3, "f4"))
