"""Augmented covariances, with which a model of a small training set represents more shapes.

Each is built from displacements of the mean shape's vertices, which the derivative of `encode` maps
into the model's tangent space. The result is an ordinary `ShapeModel`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from geomjax._core.dtypes import cast
from geomjax._core.validation import host_only, validate_positive
from geomjax.batching import LazyBatch, map_items
from geomjax.errors import InputError
from geomjax.manifolds import Euclidean, Point
from geomjax.mesh.geometry import compute_radius
from geomjax.mesh.operators.laplacian import Laplacian
from geomjax.mesh.topology import find_edges, find_used_vertices, measure_edge_lengths
from geomjax.models.fitting.optimisation import centre_model, validate_model
from geomjax.models.shape_model import ShapeModel
from geomjax.spaces import ShapeSpace
from geomjax.spaces.features import get_features
from geomjax.sparse.graph import build_adjacency
from geomjax.stats import TangentPCA
from geomjax.stats.pca.eigenvectors import compute_principal_axes
from geomjax.stats.pca.tangent import DEFAULT_MAX_MODES, compute_pca_at

_MAX_WINDOW_COUNT = 128
_WINDOWS_PER_WIDTH = 3  # centres are added until every vertex is within width/3 of one
_MAX_SMOOTHING_STEPS = 10  # of geodesic windows; each averages over one ring of neighbours


@host_only()
def add_smooth_covariance(
    model: ShapeModel,
    amount: float | None = None,
    width: float | None = None,
    n_modes: int = DEFAULT_MAX_MODES,
) -> ShapeModel:
    """Add smooth random displacements, of covariance amount² exp(-|x - y|²/width²) in each axis.

    Args:
        model: The shape model, in a space whose shapes are vertices.
        amount: The standard deviation of the displacements. By default, half that of the model's
            coordinates.
        width: The correlation length. By default, the mean shape's root mean square radius.
        n_modes: The maximum number of modes to add.

    Returns:
        A model with the same mean and the sum of both covariances.

    Raises:
        InputError: If `model` has no vertices or is traced, or a parameter is not positive.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> len(gj.add_smooth_covariance(model, n_modes=20).variances) > len(model.variances)
        True
    """
    windows = _build_model_windows(model, width, geodesic=False)
    mean = np.asarray(model.mean_shape)
    if amount is None:
        variance = np.square(_compute_mode_displacements(model)).sum() / mean.size
        amount = 0.5 * float(np.sqrt(variance))
    translations = np.eye(mean.shape[1])[:, None] * np.ones((len(mean), 1))
    displacements = float(validate_positive("amount", amount)) * translations
    existing = model.pca.deviations[:, None] * model.pca.modes
    added = _compute_windowed_modes(model, windows, displacements, n_modes)
    return _replace_covariance(model, jnp.vstack([existing, added]))


@host_only()
def damp_covariance(
    model: ShapeModel, width: float | None = None, n_modes: int = DEFAULT_MAX_MODES
) -> ShapeModel:
    """Multiply the covariance of any two vertices by exp(-d²/width²), after Jud and Vetter (2014).

    d is their distance along the mesh, or the Euclidean distance for landmarks. Each vertex keeps
    its variance, but distant regions become uncorrelated.

    Args:
        model: The shape model, in a space whose shapes are vertices.
        width: The correlation length. By default, twice the mean shape's root mean square radius.
        n_modes: The maximum number of modes, which replace those of `model`.

    Returns:
        A model with the same mean and the damped covariance.

    Raises:
        InputError: If `model` has no vertices or no variance, or is traced, or a parameter is not
            positive.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> model = gj.fit_model(gj.PointDistribution(cohort[0]), cohort)
        >>> len(gj.damp_covariance(model, n_modes=20).variances)
        20
    """
    windows = _build_model_windows(model, width, geodesic=True)
    if not np.any(model.variances):
        raise InputError("model does not vary, so it has no covariance to damp.")
    displacements = _compute_mode_displacements(model)
    return _replace_covariance(
        model, _compute_windowed_modes(model, windows, displacements, n_modes)
    )


def build_windows(
    vertices: np.ndarray, cells: np.ndarray, width: float, geodesic: bool
) -> np.ndarray:
    """Return (A, V) window functions with Σ φ(x) φ(y) ≈ exp(-d(x, y)²/width²), and 1 for x = y.

    d is measured along the edges if `geodesic` and there are cells, and is otherwise Euclidean. The
    Gaussian of a geodesic distance need not be positive semidefinite, but this sum always is.
    """
    count, geodesic = len(vertices), geodesic and len(cells) > 0
    is_used = find_used_vertices(count, cells)
    edges = find_edges(cells)[0] if geodesic else np.empty((2, 0), int)
    lengths = measure_edge_lengths(vertices, edges)
    graph = build_adjacency(edges, count, lengths).tocsr()
    graph.eliminate_zeros()

    # Select the centres by farthest-point sampling.
    distances: list[np.ndarray] = []
    min_distances = np.where(is_used, np.inf, 0)
    radii = np.linalg.norm(vertices - vertices[is_used].mean(axis=0), axis=1)
    centre = np.argmax(is_used * radii)
    while min_distances.max() > width / _WINDOWS_PER_WIDTH and len(distances) < _MAX_WINDOW_COUNT:
        euclidean = np.linalg.norm(vertices - vertices[centre], axis=1)
        distances.append(dijkstra(graph, indices=centre) if geodesic else euclidean)
        min_distances = np.minimum(min_distances, distances[-1])
        centre = min_distances.argmax()
    squares = np.minimum(np.array(distances) / width, 1e6) ** 2  # finite between components too
    windows = np.exp(-2 * (squares - squares.min(axis=0)))

    if geodesic:
        # Graph distances have creases, which a space that encodes curvature would amplify.
        stiffness = Laplacian(edges.T, lengths > 0, count).build_stiffness_matrix()
        inverse_mass = sparse.diags_array(1 / (1 + stiffness.diagonal()))
        averaging = sparse.eye_array(count) - stiffness @ inverse_mass
        for _ in range(min(_MAX_SMOOTHING_STEPS, int(width / lengths.mean()))):
            windows = windows @ averaging
    return windows / np.linalg.norm(windows, axis=0) * is_used


def _build_model_windows(model: ShapeModel, width: float | None, geodesic: bool) -> np.ndarray:
    faces = np.asarray(validate_model(model).faces)
    if get_features(model.space):
        raise InputError("model must have no features: only the covariance of shape is augmented.")
    mean = np.asarray(model.mean_shape, float)
    if width is None:
        width = compute_radius(mean) * (2 if geodesic else 1)
    return build_windows(mean, faces, float(validate_positive("width", width)), geodesic)


def _compute_mode_displacements(model: ShapeModel) -> np.ndarray:
    """Return the (K, V, d) displacements per standard deviation, by central differences."""
    scores, model = np.diag(model.pca.deviations), centre_model(model)
    positive, negative = (
        model.space.reconstruct(model.pca.point(sign * scores)).value_or_raise(
            "The reconstruction of a mode", "Keep fewer modes."
        )
        for sign in (1, -1)
    )
    return np.asarray(positive - negative) / 2


def _compute_windowed_modes(
    model: ShapeModel, windows: np.ndarray, displacements: np.ndarray, n_modes: int
) -> Array:
    """Return the leading modes of all products of a window and a displacement field.

    They are tangent vectors at the model's mean, scaled by their standard deviations.
    """
    if not isinstance(n_modes, int | np.integer) or n_modes < 1:
        raise InputError(f"n_modes must be an integer >= 1, got {n_modes}.")
    mean = model.mean_shape - model.mean_shape.mean(axis=0)
    index_pairs = tuple(np.indices((len(windows), len(displacements))).reshape(2, -1))
    fields = LazyBatch(_apply_window, cast((windows, displacements), mean.dtype), index_pairs)
    field_count = len(windows) * len(displacements)
    mode_count = min(n_modes, field_count, mean.size)
    pca = compute_pca_at(Euclidean(*mean.shape), jnp.zeros_like(mean), fields, mode_count, None)
    modes = field_count**0.5 * pca.deviations[:, None] * pca.modes
    shared = model.shape_space, model.pca.mean, mean
    return map_items(_encode_displacement, shared, modes.reshape(mode_count, *mean.shape))


def _apply_window(shared: tuple[Array, Array], indices: tuple[Array, Array]) -> Array:
    (windows, displacements), (window_index, field_index) = shared, indices
    return windows[window_index, :, None] * displacements[field_index]


def _encode_displacement(shared: tuple[ShapeSpace, Point, Array], displacement: Array) -> Array:
    space, mean, mean_shape = shared
    manifold, base = space.manifold, space.encode(mean_shape)
    _, v = jax.jvp(lambda x: manifold.log(base, space.encode(x)), [mean_shape], [displacement])
    return manifold.transport(base, mean, v)


def _replace_covariance(model: ShapeModel, rows: Array) -> ShapeModel:
    """Return the model with the covariance rowsᵀ rows, and the same variance outside its modes."""
    pca = model.pca
    max_count = min(len(rows), pca.manifold.intrinsic_dim)
    modes, variances, total = compute_principal_axes(rows, jnp.ones_like(rows[:, 0]), max_count)
    total += jnp.maximum(pca.total_variance - pca.variances.sum(), 0)
    count = int(np.count_nonzero(variances))
    augmented = TangentPCA(pca.manifold, pca.mean, modes[:count], variances[:count], total)
    return ShapeModel(model.space, augmented, model.mean_shape, model.training_range)
