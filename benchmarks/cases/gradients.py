"""The cost of `value_and_grad` relative to the value, for a B-score and a loss on `decode`."""

import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from harness import register_case, time_once
from inputs import load_knees

import geomjax as gj
from cases.cohorts import SPACES, create_space, write_knees

BATCH_SIZE = 16
DURATION_SECONDS = 4  # For which the two programs alternate.


def sum_bscores(vertices, bscore):
    return jnp.sum(bscore.score(vertices))


def compute_squared_error(points, space, target):
    return jnp.sum((space.decode(points) - target) ** 2)


def prepare_bscore(index, space, vertices, diseased):
    return sum_bscores, (jnp.asarray(vertices[index]), gj.fit_bscore(space, vertices, diseased))


def prepare_decode(source, space, vertices, diseased):
    if source == "shape":
        points = space.encode(vertices[2])
    else:
        pca = gj.tangent_pca(space.manifold, space.encode(vertices), min(50, len(vertices) - 1))
        points = pca.mean if source == "mean" else pca.sample(jax.random.key(0), BATCH_SIZE)
    return compute_squared_error, (points, space, jnp.asarray(vertices[1]))


def time_gradient(space_name, prepare, context):
    vertices, faces, diseased = load_knees(context)
    function, arguments = prepare(create_space(space_name, vertices, faces), vertices, diseased)
    value = partial(jax.jit(function).lower(*arguments).compile(), *arguments)
    start = time.perf_counter()
    program = jax.jit(jax.value_and_grad(function)).lower(*arguments).compile()
    gradient = partial(program, *arguments)
    result = jax.block_until_ready(gradient())
    first_seconds = time.perf_counter() - start
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result)), "non-finite gradient"

    samples = {value: [], gradient: []}
    deadline = time.perf_counter() + context.choose(DURATION_SECONDS, 0)
    while not samples[value] or time.perf_counter() < deadline:
        for call in [value] * 3 + [gradient] * 3:
            samples[call].append(time_once(call)[0])
    value_seconds, gradient_seconds = map(statistics.median, samples.values())
    return {
        "first_seconds": first_seconds,
        "compiled_seconds": gradient_seconds,
        "value_only_seconds": value_seconds,
        "ratio": gradient_seconds / value_seconds,
    }


for space_name in SPACES:
    for operation, prepare, max_ratio in [
        ("bscore_single", partial(prepare_bscore, 1), 4),
        ("bscore_batch", partial(prepare_bscore, slice(1, 1 + BATCH_SIZE)), 4),
        ("decode_mean", partial(prepare_decode, "mean"), 3),
        ("decode_samples", partial(prepare_decode, "samples"), 3),
        ("decode_shape", partial(prepare_decode, "shape"), 3),
    ]:
        register_case(
            f"gradients/{space_name}.{operation}",
            partial(time_gradient, space_name, prepare),
            group=f"gradients/{space_name}",
            setup=write_knees,
            goal=f"ratio at most {max_ratio}",
        )
