"""As-rigid-as-possible deformation (Sorkine and Alexa, 2007) of a template onto a surface."""

import numpy as np
from scipy import sparse

from geomjax.linalg.procrustes import project_to_rotation
from geomjax.mesh.processing.closest_point import ClosestPointQuery
from geomjax.mesh.processing.surface import Surface
from geomjax.mesh.topology import find_edges
from geomjax.sparse.host_solve import factorise_positive_definite

# Each stage has a length, in units of √area, below which the template's shape outweighs the points,
# and a number of iterations. The first follows the given points, and the others the closest points.
_STAGES = (0.06, 8), (0.04, 6), (0.015, 6)


class RigidDeformer:
    """Moves `template` near given points, and keeps its local shape where those fold or collapse.

    The result is a start for a projection, so the iterations need not converge.
    """

    def __init__(self, template: Surface):
        self._template, edges = template, find_edges(template.faces)[0]
        identity = sparse.eye_array(len(template.vertices), format="csr")
        self._differences = identity[edges[1]] - identity[edges[0]]
        self._edge_vectors = self._differences @ template.vertices
        areas = template.incidence @ template.areas / (3 * template.area)
        self._stages = []
        for length, iteration_count in _STAGES:
            # A regular mesh has the cotangent weight 1/√3 on each edge.
            weights = np.sqrt(3) * areas[:, None] / length**2
            system = self._differences.T @ self._differences + identity * weights
            self._stages.append((weights, factorise_positive_definite(system), iteration_count))

    def deform_template(self, points: np.ndarray, target: ClosestPointQuery) -> Surface:
        """Return the template near `target`, given the approximate (V, 3) images `points`."""
        endpoints, mesh = abs(self._differences), self._template.with_vertices(points)
        edge_vectors = self._edge_vectors * np.sqrt(target.surface.area / self._template.area)
        for stage, (weights, solve, iteration_count) in enumerate(self._stages):
            for _ in range(iteration_count):
                if stage:
                    points = target(mesh.vertices, mesh.vertex_normals).points
                products = (self._differences @ mesh.vertices)[:, :, None] * edge_vectors[:, None]
                # Smooth rotations keep a thin part from turning inside out.
                covariances = solve(weights * (endpoints.T @ products.reshape(-1, 9)))
                vertex_rotations = project_to_rotation(covariances.reshape(-1, 3, 3))
                rotations = (endpoints @ vertex_rotations.reshape(-1, 9)).reshape(-1, 3, 3) / 2
                forces = self._differences.T @ np.matvec(rotations, edge_vectors)
                mesh = mesh.with_vertices(solve(forces + weights * points))
        return mesh
