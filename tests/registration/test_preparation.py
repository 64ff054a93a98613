"""The device data of a template."""

import jax
import numpy as np

from geomjax.mesh.processing.edge_operations import remove_unreferenced
from geomjax.registration.template.preparation import Template, create_placeholders


def test_open_template_has_the_shapes_of_the_precompiled_program(femurs):
    is_kept = femurs.vertices[0][femurs.faces, 0].min(axis=1) > femurs.vertices[0, :, 0].mean()
    levels = Template(remove_unreferenced(femurs.vertices[0], femurs.faces[is_kept])).levels
    actual, expected = (
        jax.tree.map(lambda x: (np.shape(x), x.dtype), tree)
        for tree in (levels, create_placeholders()[0])
    )
    assert actual == expected
