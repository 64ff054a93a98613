"""Short shape descriptors that are independent of pose, size and shape space."""

import numpy as np

from geomjax.mesh.cohort import Cohort
from geomjax.mesh.probes import gather_vertices, list_structure_indices, select_probe_indices
from geomjax.mesh.topology import find_used_vertices

_PROBE_COUNT = 128  # per structure
_OFFSET_FRACTIONS = 0.13, 0.29, 0.47  # of the probe count, between the two probes of a pair


def compute_signatures(cohort: Cohort) -> np.ndarray:
    """Return (N, K) relative distances between fixed pairs of vertices within each structure."""
    vertex_count, columns = cohort.stored.shape[1], []
    used = find_used_vertices(vertex_count, cohort.faces)
    for _, indices in list_structure_indices(vertex_count, used, cohort.structures):
        probes = indices[select_probe_indices(len(indices), _PROBE_COUNT)]
        points = gather_vertices(cohort.stored, probes).astype(float)
        for offset in sorted({1, *(max(int(f * len(probes)), 1) for f in _OFFSET_FRACTIONS)}):
            differences = points - np.roll(points, offset, axis=1)
            columns.append(np.sqrt(np.einsum("npi,npi->np", differences, differences)))
    signatures = np.hstack(columns)
    with np.errstate(invalid="ignore"):
        return signatures / signatures.mean(axis=1, keepdims=True)
