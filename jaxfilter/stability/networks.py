"""A small network for trial functions, and its training."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.linalg import matmul
from ..numerics.random import row_keys
from ..numerics.trees import compiled

_LEARNING_RATE = 0.02


class Network(eqx.Module):
    """Two tanh layers and a linear one, with a linear path past them."""

    layers: list[tuple[Array, Array]]
    readout: Float[Array, "1 features"]

    @classmethod
    def start(cls, size: int, key: PRNGKeyArray, dtype: Any, width: int = 16) -> "Network":
        def draw(number: int, *shape: int) -> Array:
            values = jax.random.normal(jax.random.fold_in(key, number), shape, dtype)
            return values / shape[1] ** 0.5

        shapes = enumerate(itertools.pairwise([size, width, width]))
        layers = [(draw(2 * i, b, a), draw(2 * i + 1, b, 1) / 2) for i, (a, b) in shapes]
        return cls(layers, draw(4, 1, width + size))

    def __call__(self, columns: Float[Array, "d n"]) -> Float[Array, " n"]:
        hidden = columns
        for weights, biases in self.layers:
            hidden = jnp.tanh(matmul(weights, hidden) + biases)
        return matmul(self.readout, jnp.vstack([hidden, columns]))[0]


def train[Parameters](
    loss: Callable[[Parameters, PRNGKeyArray], Array],
    start: Parameters,
    key: PRNGKeyArray,
    optimizer: Any,
    iterations: int,
) -> tuple[Parameters, Float[Array, " iterations"]]:
    """Descend a loss with a fresh key for each step. Not for differentiation."""
    optimizer = optimizer or fading_adam(_LEARNING_RATE, iterations)

    def step(state: tuple[Any, Any], key: PRNGKeyArray) -> tuple[tuple[Any, Any], Array]:
        value, slopes = jax.value_and_grad(loss)(state[0], key)
        return descend(optimizer, *state, slopes), value

    (found, _), losses = lax.scan(
        step, (start, optimizer.init(start)), row_keys(key, 0, iterations)
    )
    return lax.stop_gradient((found, losses))


@functools.lru_cache(maxsize=16)
def fading_adam(learning_rate: float, iterations: int) -> optax.GradientTransformation:
    """Cached, so that equal settings share a program."""
    return optax.adam(optax.cosine_decay_schedule(learning_rate, iterations))


@compiled
def descend(optimizer: Any, parameters: Any, memory: Any, slopes: Any) -> tuple[Any, Any]:
    with jax.numpy_dtype_promotion("standard"):
        updates, memory = optimizer.update(slopes, memory, parameters)
        return optax.apply_updates(parameters, updates), memory
