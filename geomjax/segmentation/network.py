"""A small perceptron that reads image patches, and its training on random examples."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from geomjax._core.compilation import CachedProgram
from geomjax._core.module import Module
from geomjax.errors import ConvergenceError

BATCH_SIZE = 128
_HIDDEN_LAYER_COUNT = 3
_LEARNING_RATE, _WEIGHT_DECAY = 4e-3, 0.1
_WARMUP_FRACTION = 0.05
_STEPS_PER_CALL = 50  # an interrupt is handled between calls

# (shared, key) -> the features, the context and the target of one example
type ExampleFn = Callable[[Any, Array], tuple[Array, Array, Any]]
type LossFn = Callable[[Array, Any], Array]


class PatchNetwork(Module):
    """A perceptron whose layers are scaled and shifted by a context, such as a position on a shape.

    Attributes:
        weights: The (inputs, outputs) matrix of each layer.
        gains: The (A, outputs) gains of each layer, which the context blends.
        biases: The (A, outputs) biases, likewise.
    """

    weights: tuple[Array, ...]
    gains: tuple[Array, ...]
    biases: tuple[Array, ...]

    def __call__(
        self, features: Float[Array, "B F"], contexts: Float[Array, "B A"]
    ) -> Float[Array, "B O"]:
        values = features
        for depth, (weight, gain, bias) in enumerate(
            zip(self.weights, self.gains, self.biases, strict=True)
        ):
            values = jax.nn.relu(values) if depth else values
            values = values @ weight * (1 + contexts @ gain) + contexts @ bias
        return values


def train_network(
    draw_example: ExampleFn,
    compute_loss: LossFn,
    shared: Any,
    key: Array,
    *,
    output_count: int,
    width: int,
    step_count: int,
) -> PatchNetwork:
    """Minimise the mean `compute_loss(output, target)` by AdamW, on fresh examples in each step.

    Both functions must be defined at the top level of a module, so that programs are shared.
    """
    features, context, _ = jax.eval_shape(draw_example, shared, key)
    sizes = (features.size, *[width] * _HIDDEN_LAYER_COUNT, output_count)
    state = _initialise(sizes, context.size, key)
    for start in range(0, step_count, _STEPS_PER_CALL):
        state, loss = _run_steps(draw_example, compute_loss, shared, state, key, start, step_count)
        if not jnp.isfinite(loss):
            raise ConvergenceError(f"The training loss is {loss} after {start} steps.")
    return state[0]


def _build_optimiser() -> Any:
    import optax

    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.scale_by_adam(b2=0.99),
        optax.add_decayed_weights(_WEIGHT_DECAY),
    )


@partial(CachedProgram, static_argnums=(0, 1))
def _initialise(sizes: tuple[int, ...], context_size: int, key: Array) -> tuple[PatchNetwork, Any]:
    # He's initialisation, but a last layer of zeros, so that the first prediction is the prior.
    noise = jax.random.normal(key, (len(sizes) - 1, max(sizes), max(sizes)), jnp.float32)
    weights = [noise[i, :m, :n] * (2 / m) ** 0.5 for i, (m, n) in enumerate(pairwise(sizes))]
    zeros = tuple(jnp.zeros((context_size, size), jnp.float32) for size in sizes[1:])
    network = PatchNetwork((*weights[:-1], 0 * weights[-1]), zeros, zeros)
    return network, _build_optimiser().init(network)


@partial(CachedProgram, static_argnums=(0, 1))
def _run_steps(
    draw_example: ExampleFn,
    compute_loss: LossFn,
    shared: Any,
    state: tuple[PatchNetwork, Any],
    key: Array,
    start: int,
    step_count: int,
) -> tuple[tuple[PatchNetwork, Any], Array]:
    def run_step(state: tuple[PatchNetwork, Any], step: Array) -> tuple[Any, Array]:
        network, moments = state
        keys = jax.random.split(jax.random.fold_in(key, step), BATCH_SIZE)
        features, contexts, targets = jax.vmap(draw_example, (None, 0))(shared, keys)
        loss, gradient = jax.value_and_grad(
            lambda network: jax.vmap(compute_loss)(network(features, contexts), targets).mean()
        )(network)
        directions, moments = _build_optimiser().update(gradient, moments, network)
        progress = (step + 1) / step_count
        rate = _LEARNING_RATE * jnp.clip(jnp.minimum(progress / _WARMUP_FRACTION, 1 - progress), 0)
        return (jax.tree.map(lambda x, dx: x - rate * dx, network, directions), moments), loss

    state, losses = lax.scan(run_step, state, start + jnp.arange(_STEPS_PER_CALL))
    return state, losses.mean()
