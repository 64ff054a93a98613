"""Laplace spectra, and functional maps between bent and remeshed shapes."""

import os
from functools import partial
from pathlib import Path

import numpy as np
from harness import register_case
from spectral_inputs import EIGENPAIR_COUNT, PAIR_NAMES, read_cohort, read_pairs

import geomjax as gj
from cases.cohorts import write_knees

PAIR_COUNT, ERROR_SAMPLE_COUNT = 4, 200
FIRST_SEED = 100  # The method was tuned on the lower seeds, and on the first five hippocampi.


def time_mesh(context):
    vertices, faces = read_cohort(context)
    mesh = gj.Mesh(vertices[0], faces)
    timings, spectrum = context.time_call(
        partial(gj.descriptors.compute_laplace_spectrum, mesh, EIGENPAIR_COUNT), repeats=5
    )
    return timings | {"output": spectrum.eigenvalues}


def time_cohort(context):
    cohort = gj.Cohort(*read_cohort(context))
    timings, spectra = context.time_call(
        partial(gj.descriptors.compute_laplace_spectrum, cohort, EIGENPAIR_COUNT), len(cohort)
    )
    return timings | {"output": spectra.eigenvalues[0]}


def assess_eigenvalues(context, output):
    return {"first_eigenvalue": float(output[1]), "last_eigenvalue": float(output[-1])}


def bend_hippocampus(path, vertex_count, angle):
    from geomjax.datasets.figurines import bend_points

    mesh = gj.remesh(gj.read_surface(path), vertex_count)
    centred = mesh.vertices - mesh.vertices.mean(axis=0)
    frame = np.linalg.svd(centred, full_matrices=False)[2][::2]
    positions = centred @ frame[0]
    start = (positions.min() + 0.15 * np.ptp(positions)) * frame[0]
    bent = bend_points(centred - start, frame, angle, 0.7 * np.ptp(positions))
    return gj.Mesh(bent, mesh.faces, {"rest": mesh.vertices})


def write_pairs(name, context):
    counts, meshes = context.choose((5000, 4700), (400, 450)), []
    for index in range(context.choose(PAIR_COUNT, 1)):
        for side, count in enumerate(counts):
            if name == "figurines":
                meshes.append(gj.datasets.generate_figurine(count, FIRST_SEED + 2 * index + side))
            else:
                path = sorted(Path(os.environ["GEOMJAX_DATA"], "hippocampi").glob("*.nii.gz"))[
                    -1 - index
                ]
                meshes.append(bend_hippocampus(path, count, (-0.25 + side) * np.pi / 3))
    arrays = [x for mesh in meshes for x in (mesh.vertices, mesh.faces, mesh.values["rest"])]
    np.savez(context.directory / f"{name}.npz", *arrays)


def time_maps(name, context):
    pairs = [[gj.Mesh(*x[:2]) for x in pair] for pair in read_pairs(context, name)]
    timings, maps = context.time_call(
        lambda: [gj.registration.compute_functional_map(*pair) for pair in pairs],
        len(pairs),
        repeats=1,
    )
    return timings | {"output": np.array([result.vertex_indices for result in maps])}


def assess_maps(name, context, output):
    """Return the errors in percent of √area, along the target's edges."""
    from scipy.sparse.csgraph import dijkstra
    from scipy.spatial import KDTree

    from geomjax.mesh.processing.surface import Surface
    from geomjax.mesh.topology import find_edges, measure_edge_lengths
    from geomjax.sparse.graph import build_adjacency

    errors = []
    for (source, (vertices, faces, rest)), indices in zip(
        read_pairs(context, name), output, strict=True
    ):
        rows = np.random.default_rng(0).choice(len(indices), ERROR_SAMPLE_COUNT, replace=False)
        edges = find_edges(faces)[0]
        graph = build_adjacency(edges, len(vertices), measure_edge_lengths(vertices, edges))
        distances = dijkstra(graph, indices=KDTree(rest).query(source[2][rows])[1])
        mean = distances[np.arange(len(rows)), np.array(indices, int)[rows]].mean()
        errors.append(100 * mean / np.sqrt(Surface(vertices, faces).area))
    return {"mean_error_percent": float(np.mean(errors)), "worst_error_percent": max(errors)}


for name, run, goal in ("mesh", time_mesh, "2× LaPy"), ("cohort", time_cohort, "5× LaPy"):
    register_case(f"spectra/{name}", run, setup=write_knees, assess=assess_eigenvalues, goal=goal)
for name in PAIR_NAMES:
    register_case(
        f"spectra/map.{name}",
        partial(time_maps, name),
        setup=partial(write_pairs, name),
        assess=partial(assess_maps, name),
        goal="5× pyFM, and no less accurate",
        needs_data=name == "hippocampi",
    )
