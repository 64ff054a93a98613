"""pyefd 1.8 and ktch 0.11, which compute elliptic Fourier descriptors one outline at a time."""

from functools import partial

import numpy as np
from harness import register_peer
from outline_sets import HARMONIC_COUNT, time_descriptors


def prepare_pyefd(outlines):
    from pyefd import elliptic_fourier_descriptors

    closed = [np.vstack([points, points[:1]]) for points in outlines]
    return lambda: [elliptic_fourier_descriptors(x, HARMONIC_COUNT, normalize=True) for x in closed]


def prepare_ktch(outlines):
    from ktch.harmonic import EllipticFourierAnalysis

    analysis = EllipticFourierAnalysis(HARMONIC_COUNT)
    return lambda: analysis.transform(outlines).reshape(len(outlines), 4, -1).swapaxes(1, 2)[:, 1:]


for name, prepare in ("pyefd", prepare_pyefd), ("ktch", prepare_ktch):
    register_peer(name).register("outlines/fourier.*", partial(time_descriptors, prepare=prepare))
