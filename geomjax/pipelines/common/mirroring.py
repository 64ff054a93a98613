"""Reflection of left subjects in x, which gives them the side of a model."""

import numpy as np

from geomjax.images import Image
from geomjax.mesh import Mesh


def reflect_image(image: Image) -> Image:
    """Only the affine changes, so a mask of the result is on the grid of `image`."""
    affine = np.array(image.affine)
    affine[0] *= -1
    return Image(image.voxels, affine, image.unit)


def reflect_vertices(mesh: Mesh) -> Mesh:
    """The faces are unchanged, so their normals point inwards."""
    vertices = np.array(mesh.vertices)
    vertices[:, 0] *= -1
    return mesh.with_vertices(vertices)
