"""KeOps 2.3 on the CPU, for Gaussian sums and their gradients."""

from functools import partial

from harness import register_peer
from inputs import KERNEL_WIDTH, generate_kernel_arguments, time_kernel_sum

PEER = register_peer("keops", "pykeops", {"USE_CUDA": "0"})
FORMULA = f"Exp(-IntCst({round(KERNEL_WIDTH**-2)}) * SqDist(x, y)) * b"
# The targets, sources, values and cotangents.
VARIABLES = ["x = Vi(3)", "y = Vj(3)", "b = Vj(3)", "g = Vi(3)"]


def prepare_sum(arguments):
    from pykeops.numpy import Genred

    reduction = Genred(FORMULA, VARIABLES[:3], axis=1)
    return lambda: [reduction(*arguments[:3])]


def time_sum(context):
    return time_kernel_sum(context, prepare_sum(generate_kernel_arguments(context)))


def time_gradients(names, context):
    from pykeops.numpy import Genred

    arguments = generate_kernel_arguments(context)
    reductions = [
        Genred(f"Grad({FORMULA}, {name}, g)", VARIABLES, axis=int(name == "x")) for name in names
    ]
    return time_kernel_sum(context, lambda: [reduction(*arguments) for reduction in reductions])


PEER.register("registration/sum", time_sum)
PEER.register("registration/sum_gradient", partial(time_gradients, "x"))
PEER.register("registration/sum_all_gradients", partial(time_gradients, "xyb"))
PEER.register_function("gaussian_sum", lambda data: prepare_sum(data.kernel_arguments))
