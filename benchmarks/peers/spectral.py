"""LaPy and pyFM. Each handles one mesh or pair at a time, and may use all cores for it."""

from functools import partial

import numpy as np
from harness import register_peer
from spectral_inputs import EIGENPAIR_COUNT, PAIR_NAMES, read_cohort, read_pairs


def time_spectra(shape_count, context):
    from lapy import Solver, TriaMesh

    vertices, faces = read_cohort(context)
    timings, spectra = context.time_call(
        lambda: [Solver(TriaMesh(x, faces)).eigs(EIGENPAIR_COUNT) for x in vertices[:shape_count]],
        len(vertices[:shape_count]),
        repeats=3,
    )
    return timings | {"output": spectra[0][0]}


def map_pair(source, target):
    """Use wave kernel signatures, the orientation term, and ZoomOut from 20 to 100 on samples."""
    from pyFM.functional import FunctionalMapping
    from pyFM.mesh import TriMesh

    meshes = [TriMesh(*x[:2], area_normalize=True, center=True) for x in (target, source)]
    mapping = FunctionalMapping(*meshes)
    mapping.preprocess(descr_type="WKS", subsample_step=5, k_process=100, k_descr=100)
    mapping.fit(K=(20, 20), w_orient=1)
    return mapping.get_p2p(mapping.zoomout_refine(nit=16, step=5, subsample=1000), n_jobs=-1)


def time_maps(name, context):
    pairs = read_pairs(context, name)
    timings, maps = context.time_call(lambda: [map_pair(*x) for x in pairs], len(pairs), repeats=1)
    return timings | {"output": np.array(maps)}


LAPY, PYFM = register_peer("lapy"), register_peer("pyfm", "pyfmaps")
LAPY.register("spectra/mesh", partial(time_spectra, 1))
LAPY.register("spectra/cohort", partial(time_spectra, 6))
for name in PAIR_NAMES:
    PYFM.register(f"spectra/map.{name}", partial(time_maps, name))
