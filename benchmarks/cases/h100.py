"""The static cost of the hot programs on an H100, from XLA's GPU compiler. No GPU is needed.

The suite requires `jax[cuda13]`. A kernel's traffic is the size of its operands and results, and
the body of a loop counts once, so these are estimates and not timings.
"""

import re
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from math import prod
from unittest import mock

import jax
import numpy as np
from harness import register_case
from jax.experimental import topologies

import geomjax as gj
from cases.cohorts import create_space, generate_knees

BATCH_SIZE, MODE_COUNT = 512, 8
DEVICE_PROPERTIES = """
    core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98  cuda_compute_capability { major: 9 }
    device_memory_size: 85000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
    threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
    registers_per_block_limit: 65536  registers_per_core_limit: 65536
    shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
    shared_memory_per_core: 233472
    block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
"""
TARGET = f"""
    gpu_device_info {{ {DEVICE_PROPERTIES} }}
    platform_name: "CUDA"  device_description_str: "NVIDIA H100"
    runtime_version {{ major: 13 }}  dnn_version_info {{ major: 9 minor: 22 }}
"""
INSTRUCTION_PATTERN = re.compile(
    r"%(?P<name>[\w.-]+) = (?P<type>.*?) (?P<opcode>[a-z-]+)\((?P<operands>.*?)\)"
)


def count_type_bytes(type_text):
    """Return the size of an HLO type, such as `(f32[512,3], pred[512])`."""
    return sum(
        max(int(bits or 8) // 8, 1) * prod(map(int, re.findall(r"\d+", dimensions)))
        for bits, dimensions in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", type_text)
    )


def analyse_program(hlo):
    """Return the kernel count, the loop count and the bytes accessed of optimised HLO text."""
    sizes, kernel_count, loop_count, byte_count = {}, 0, 0, 0
    for match in INSTRUCTION_PATTERN.finditer(hlo):
        sizes[match["name"]] = count_type_bytes(match["type"])
        loop_count += match["opcode"] == "while"
        if match["opcode"] in {"fusion", "custom-call"}:
            accessed = {match["name"], *re.findall(r"%([\w.-]+)", match["operands"])}
            kernel_count += 1
            byte_count += sum(sizes.get(name, 0) for name in accessed)
    return kernel_count, loop_count, byte_count


def measure_program(prepare, context):
    """Compile the function that `prepare` returns with its item count and its arguments."""
    if not find_spec("jax_cuda13_plugin"):
        return {"skipped": "requires jax[cuda13]"}
    function, item_count, *arguments = prepare(context)
    topology = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology="1x1x1")
    describe = partial(
        jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(topology.devices[0])
    )
    layouts = jax.tree.map(lambda x: describe(np.shape(x), jax.numpy.result_type(x)), arguments)
    start = time.process_time()
    jax.clear_caches()  # their traces follow the CPU's schedule
    with mock.patch("jax.default_backend", return_value="gpu"):
        program = jax.jit(function).lower(*layouts).compile({"xla_gpu_autotune_level": 0})
    jax.clear_caches()
    kernel_count, loop_count, byte_count = analyse_program(program.as_text())
    temporary_bytes = program.memory_analysis().temp_size_in_bytes
    return {
        "compilation_seconds": time.process_time() - start,
        "kernels": kernel_count,
        "loops": loop_count,
        "megabytes_per_shape": byte_count / item_count / 1e6,
        "temporary_megabytes_per_shape": temporary_bytes / item_count / 1e6,
    }


@cache
def fit_models(space_name, context):
    shapes, faces, diseased = generate_knees(context, 12)
    vertices = np.array(list(shapes))
    model = gj.fit_model(create_space(space_name, vertices, faces), vertices, MODE_COUNT, False)
    return model, gj.fit_bscore(model.space, vertices, diseased)


def compute_mean_step(model, _, vertices):
    from geomjax.stats import mean

    points, weights = model.space.encode_lazily(vertices), np.ones(len(vertices), np.float32)
    return mean.compute_mean_step(model.pca.manifold, model.pca.mean, points, weights)


def multiply_by_covariance(model, _, vertices):
    from geomjax.stats.pca.lanczos import multiply_by_covariance

    tangents = model.pca.tangents(model.space.encode_lazily(vertices))
    return multiply_by_covariance(model.pca.modes, tangents, np.ones(len(vertices), np.float32))


# Each takes the model, the B-score, and a batch of vertices or, to decode, of scores.
MODEL_PROGRAMS = {
    "encode": lambda model, _, vertices: model.space.encode(vertices),
    "mean_step": compute_mean_step,
    "covariance_product": multiply_by_covariance,
    "bscore": lambda _, bscore, vertices: bscore.score(vertices),
    "bscore_gradient": jax.grad(lambda _, bscore, vertices: bscore.score(vertices).sum(), 2),
    "mode_scores": lambda model, _, vertices: model.scores(vertices),
    "decode": lambda model, _, scores: model.shape(scores),
}
GOALS = {
    "fcm.bscore_gradient": "3 times the B-score's traffic",
    "fcm.mode_scores": "1.5 times the B-score's traffic",
    "fcm.decode": "136 kernels",
}


def prepare_model_program(space_name, operation, context):
    model, bscore = fit_models(space_name, replace(context, name=""))
    item_shape = (MODE_COUNT,) if operation == "decode" else model.space.input_shape
    batch = jax.ShapeDtypeStruct((BATCH_SIZE, *item_shape), np.float32)
    return MODEL_PROGRAMS[operation], BATCH_SIZE, model, bscore, batch


def prepare_matching(context):
    """Intercept the optimisation of one pair of surfaces, which `register` runs per subject."""
    source, target = gj.datasets.femur_cohort(2, context.choose(4000, 150))
    patch = mock.patch("geomjax.registration.lddmm.matching.map_items", side_effect=StopIteration)
    with patch as map_items, suppress(StopIteration):
        gj.match(source, target)
    function, *arguments = map_items.call_args.args
    return function, 1, *arguments


def prepare_gaussian_sum(context):
    points = jax.ShapeDtypeStruct((context.choose(10_000, 100), 3), np.float32)
    return partial(gj.gaussian_sum, width=1.0), 1, points, points, points


PROGRAMS = {
    f"{space_name}.{operation}": partial(prepare_model_program, space_name, operation)
    for space_name in ("fcm", "dcm")
    for operation in MODEL_PROGRAMS
} | {"registration.match": prepare_matching, "registration.gaussian_sum": prepare_gaussian_sum}

for name, prepare in PROGRAMS.items():
    run = partial(measure_program, prepare)
    register_case(f"h100/{name}", run, group="h100", goal=GOALS.get(name, ""), cpu_only=True)
