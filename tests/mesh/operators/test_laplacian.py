"""Stiffness and mass matrices, and harmonic extension."""

import jax
import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from scipy.linalg import eigh
from scipy.spatial import Delaunay

from geomjax.mesh.operators.harmonic import extend_harmonically
from geomjax.mesh.operators.laplacian import (
    Laplacian,
    build_cotangent_laplacian,
    build_mass_matrix,
)


@pytest.mark.parametrize("corner_count", [2, 3, 4])
def test_matrix_free_product_equals_stiffness_matrix(corner_count):
    rng = np.random.default_rng(0)
    cells = rng.random((20, 9)).argsort(axis=1)[:, :corner_count]
    weights = rng.random((corner_count * (corner_count - 1) // 2, 20))
    values = rng.normal(size=(9, 2)).astype(np.float32)
    product = jax.jit(lambda *args: Laplacian(*args, 9).apply(values))(cells, weights)
    stiffness = Laplacian(cells, weights, 9).build_stiffness_matrix().toarray()
    assert_allclose(product, stiffness @ values, atol=1e-5)
    assert_allclose(stiffness, stiffness.T)
    assert_allclose(stiffness.sum(axis=1), 0, atol=1e-12)


@pytest.mark.parametrize("lumped", [False, True])
def test_spectrum_of_unit_sphere(lumped):
    sphere = trimesh.creation.icosphere(2)
    vertices, faces = np.asarray(sphere.vertices), np.asarray(sphere.faces)
    stiffness = build_cotangent_laplacian(vertices, faces).build_stiffness_matrix()
    mass = build_mass_matrix(vertices, faces, lumped)
    assert_allclose(mass.sum(), sphere.area)
    eigenvalues = eigh(stiffness.toarray(), mass.toarray(), eigvals_only=True)
    assert_allclose(eigenvalues[:9], np.repeat([0, 2, 6], [1, 3, 5]), rtol=0.05, atol=1e-6)


def test_tetrahedral_matrices_integrate_linear_functions_exactly():
    cube = np.indices((2, 2, 2)).reshape(3, -1).T
    vertices = np.vstack([cube, [0.4, 0.45, 0.6]])
    cells = Delaunay(vertices).simplices
    x = vertices[:, 0]
    stiffness = build_cotangent_laplacian(vertices, cells).build_stiffness_matrix()
    assert_allclose(x @ stiffness @ x, 1, rtol=1e-5)  # ∫ |∇x|²
    assert_allclose(x @ build_mass_matrix(vertices, cells) @ x, 1 / 3)  # ∫ x²


def test_harmonic_extension_is_the_mean_over_incident_cells(femurs):
    values, faces = femurs.vertices[0].astype(np.float32), femurs.faces
    known = np.arange(len(values)) % 3 == 0
    solution = jax.jit(extend_harmonically)(values, known, faces)
    extended = np.asarray(solution.value)
    assert solution.converged
    assert_allclose(extended[known], values[known])
    for vertex in np.flatnonzero(~known):
        incident_faces = faces[(faces == vertex).any(axis=1)]
        assert_allclose(extended[vertex], extended[incident_faces].mean(axis=(0, 1)), atol=0.01)
