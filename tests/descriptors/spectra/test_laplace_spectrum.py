import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import eigh

import geomjax as gj
from geomjax.descriptors import spectra
from geomjax.descriptors.spectra import compute_laplace_spectrum, compute_shape_dna
from geomjax.mesh.operators.laplacian import build_cotangent_laplacian, build_mass_matrix
from geomjax.sparse import eigensolver
from tests.helpers.oracle import apply_random_poses, compute_finite_difference
from tests.helpers.solids import build_cube, build_sphere
from tests.helpers.surfaces import to_trimesh


def solve_densely(mesh):
    stiffness = build_cotangent_laplacian(mesh.vertices, mesh.faces).build_stiffness_matrix()
    mass = build_mass_matrix(mesh.vertices, mesh.faces).toarray()
    return *eigh(stiffness.toarray(), mass), mass


def test_sphere_has_the_eigenvalues_of_spherical_harmonics():
    degrees = np.repeat(np.arange(7), 2 * np.arange(7) + 1)
    spectrum = compute_laplace_spectrum(build_sphere(4), len(degrees))
    assert_allclose(spectrum.eigenvalues, degrees * (degrees + 1), rtol=0.02)


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize(("boundary", "first"), [("neumann", 0), ("dirichlet", 1)])
def test_square_and_cube_extrapolate_to_their_closed_forms(dimension, boundary, first):
    orders = np.indices((4,) * dimension).reshape(dimension, -1) + first
    expected = np.pi**2 * np.sort(np.sum(orders**2, axis=0))[:7]
    coarse, fine = (
        compute_laplace_spectrum(build_cube(n, dimension), 7, boundary).eigenvalues
        for n in (10, 20)
    )
    assert_allclose((4 * fine - coarse) / 3, expected, rtol=0.004)


@pytest.mark.parametrize(("vertex_count", "count"), [(150, 1), (150, 140), (600, 1), (600, 50)])
def test_eigenpairs_equal_those_of_a_dense_solver(vertex_count, count, dtype):
    mesh = gj.datasets.femur_cohort(1, vertex_count)[0]
    mesh = mesh.with_vertices(mesh.vertices.astype(float))
    values, vectors, mass = solve_densely(mesh)
    spectrum, eps = compute_laplace_spectrum(mesh, count), np.finfo(dtype).eps
    assert spectrum.eigenvalues.dtype == dtype
    dense_error = np.finfo(float).eps * values[-1]
    assert_allclose(spectrum.eigenvalues[1:], values[1:count], 300 * eps, 4 * dense_error)
    overlaps = np.abs(vectors[:, :count].T @ mass @ spectrum.eigenvectors)
    assert_allclose(overlaps, np.eye(count), atol=20 * np.sqrt(eps))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_spectrum_follows_the_unit_and_ignores_the_pose(femurs, scale):
    moved = femurs[0].with_vertices(scale * apply_random_poses(femurs.vertices[:1])[0])
    expected, actual = (compute_laplace_spectrum(x, 10) for x in (femurs[0], moved))
    assert_allclose(actual.eigenvalues * scale**2, expected.eigenvalues, rtol=1e-5)
    difference = actual.eigenvectors[:, 1:] * scale - expected.eigenvectors[:, 1:]
    assert np.abs(difference).max() < 1e-2 * expected.eigenvectors.max()


def test_components_unused_vertices_and_collapsed_triangles_are_accepted():
    sphere, count = build_sphere(2), 162
    expected = compute_laplace_spectrum(sphere, 4).eigenvalues
    vertices = np.vstack([sphere.vertices, sphere.vertices + 5, [[9, 9, 9]], sphere.vertices[:1]])
    neighbour = next(i for i in sphere.faces[(sphere.faces == 0).any(axis=1)][0] if i)
    faces = np.vstack([sphere.faces, sphere.faces + count, [[0, neighbour, 2 * count + 1]]])
    spectrum = compute_laplace_spectrum(gj.Mesh(vertices, faces), 8)
    assert_allclose(spectrum.eigenvalues, np.repeat(expected, 2), rtol=1e-4)
    assert not spectrum.eigenvectors[2 * count].any()
    assert_allclose(compute_shape_dna(gj.Mesh(vertices, faces), 1, "none"), expected[1], rtol=1e-4)


def test_thin_tube_converges_far_from_weyls_law(x64):
    tube = build_sphere(3)
    tube = tube.with_vertices(tube.vertices * [300, 1, 1])
    assert_allclose(
        compute_laplace_spectrum(tube, 9).eigenvalues[1:], solve_densely(tube)[0][1:9], rtol=1e-4
    )


def test_cohort_equals_its_shapes(femurs):
    spectrum = compute_laplace_spectrum(femurs[:3], 6)
    assert spectrum.eigenvectors.shape == (3, femurs.vertices.shape[1], 6)
    expected = [solve_densely(mesh)[0][1:6] for mesh in femurs[:3]]
    assert_allclose(spectrum.eigenvalues[:, 1:], expected, rtol=1e-5)
    for shapes in femurs[:3], [*femurs[:3]]:
        areas = [[to_trimesh(mesh).area] for mesh in femurs[:3]]
        assert_allclose(compute_shape_dna(shapes, 5), np.multiply(expected, areas), rtol=1e-5)


def test_normalisations_of_the_sphere_and_the_cube():
    sphere, degrees = build_sphere(3), np.repeat([2, 6], [3, 5])
    indices = np.arange(1, 9)
    factors = {
        "area": 4 * np.pi,
        "volume": (4 * np.pi / 3) ** (2 / 3),
        "first": 1 / 2,
        "none": 1 / 9,
    }
    factors["slope"] = indices @ indices / (indices @ degrees)
    for name, factor in factors.items():
        actual = compute_shape_dna(sphere.with_vertices(3 * sphere.vertices + 7), 8, name)
        assert_allclose(actual, factor * degrees, rtol=0.015)
    cube = build_cube(8)
    cube = cube.with_vertices(2 * cube.vertices)
    assert_allclose(compute_shape_dna(cube, 1, "volume"), np.pi**2, rtol=0.02)
    assert_allclose(compute_shape_dna(cube, 1, "area"), 6 * np.pi**2, rtol=0.02)


def test_signatures_of_the_sphere_follow_the_addition_theorem():
    spectrum, degrees = compute_laplace_spectrum(build_sphere(4), 49), np.arange(7)
    times = np.array([0.3, 1.0])
    expected = (2 * degrees + 1) @ np.exp(-np.outer(degrees * (degrees + 1), times)) / (4 * np.pi)
    heat = spectra.compute_heat_kernel_signature(spectrum, times)
    assert_allclose(heat, np.broadcast_to(expected, heat.shape), rtol=0.01)
    assert_allclose(spectra.compute_wave_kernel_signature(spectrum, 5), 1 / (4 * np.pi), rtol=0.03)


def test_wave_kernel_signature_of_a_narrow_band_is_a_squared_eigenvector(femurs):
    spectrum = compute_laplace_spectrum(femurs[:2], 8)
    wave = spectra.compute_wave_kernel_signature(spectrum, spectrum.eigenvalues[0, 3:4], 1e-3)
    assert_allclose(wave[0, :, 0], spectrum.eigenvectors[0, :, 3] ** 2, atol=1e-9)
    assert spectra.compute_heat_kernel_signature(spectrum).shape == (*wave.shape[:2], 16)


def test_many_identical_components_give_every_copy_of_an_eigenvalue():
    sphere, offsets = build_sphere(2), np.arange(8)[:, None, None]
    vertices, faces = sphere.vertices + 3 * offsets, sphere.faces + 162 * offsets
    spectrum = compute_laplace_spectrum(gj.Mesh(np.vstack(vertices), np.vstack(faces)), 40)
    assert_allclose(spectrum.eigenvalues, solve_densely(sphere)[0].repeat(8)[:40], 1e-5, 1e-9)


def test_unconverged_solve_raises(monkeypatch, x64):
    monkeypatch.setattr(eigensolver, "_MAX_RESTARTS", 1)
    with pytest.raises(gj.ConvergenceError, match="spectrum of the mesh did not converge"):
        compute_laplace_spectrum(build_sphere(3), 30)


def test_invalid_input_is_named(femurs):
    square, vertices = build_cube(3, 2), femurs.vertices[:2].copy()
    vertices[1, 5] = np.nan
    soup = gj.Mesh(
        vertices[0][femurs.faces].reshape(-1, 3), np.arange(femurs.faces.size).reshape(-1, 3)
    )
    for arguments, message in [
        ((square, 5, "dirichlet"), "from 1 to 4, got 5"),
        ((square, 2, "robin"), "boundary must be"),
        ((gj.Mesh(np.eye(3)), 1), "triangles or tetrahedra"),
        ((gj.Cohort(vertices, femurs.faces), 3), "shape 1, vertex 5"),
        ((square.with_vertices(0 * square.vertices), 3), "coincide"),
        ((soup, 3), "separate components"),
    ]:
        with pytest.raises(gj.InputError, match=message):
            compute_laplace_spectrum(*arguments)
    with pytest.raises(gj.InputError, match="closed surface"):
        compute_shape_dna(square, 2, "volume")


def test_derivatives_equal_finite_differences_where_eigenvalues_repeat(x64, rng):
    sphere = build_sphere(3)

    def describe(vertices):
        spectrum = compute_laplace_spectrum(sphere.with_vertices(vertices), 9)
        heat = spectra.compute_heat_kernel_signature(spectrum, [0.3])
        wave = spectra.compute_wave_kernel_signature(spectrum, [3.0], 0.5)
        return spectrum.eigenvalues, heat, wave

    def compute_jvp(vertices, direction):
        return jax.jvp(describe, [vertices], [direction])

    direction = rng.normal(size=sphere.vertices.shape)
    values, derivatives = jax.jit(compute_jvp)(sphere.vertices, direction)
    expected = [
        compute_finite_difference(lambda x, i=i: describe(x)[i], sphere.vertices, direction)
        for i in range(3)
    ]
    expected[0] = np.repeat([x.mean() for x in np.split(expected[0], [1, 4])], [1, 3, 5])
    assert_allclose(values[0], describe(sphere.vertices)[0], rtol=1e-10)
    for actual, reference in zip(derivatives, expected, strict=True):
        assert_allclose(actual, reference, atol=1e-4 * np.abs(reference).max())


@pytest.mark.slow
def test_gradient_of_a_traced_cohort_obeys_the_scaling_law(femurs):
    def compute_sum(vertices):
        values = compute_shape_dna(gj.Cohort(vertices, femurs.faces), 5, "none")
        return values.sum(), values

    vertices = femurs.vertices[:2].astype(np.float32)
    gradient, values = jax.jit(jax.grad(compute_sum, has_aux=True))(vertices)
    assert_allclose(values, compute_sum(vertices)[1], rtol=1e-4)
    assert_allclose(
        np.sum(gradient * vertices, axis=(1, 2)), -2 * np.sum(np.array(values), 1), rtol=1e-3
    )


@pytest.mark.slow
def test_hessian_equals_finite_differences(femurs, x64, rng):
    def compute_sum(vertices):
        return compute_laplace_spectrum(femurs[0].with_vertices(vertices), 4).eigenvalues.sum()

    vertices = femurs.vertices[0]
    direction = rng.normal(size=vertices.shape)
    compute = jax.jit(lambda x: jax.jvp(jax.grad(compute_sum), [x], [direction]))
    expected = compute_finite_difference(lambda x: compute(x)[0], vertices, direction, 1e-3)
    assert_allclose(compute(vertices)[1], expected, atol=1e-4 * np.abs(expected).max())
