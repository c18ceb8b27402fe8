"""A small network for trial functions, and its training."""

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
    if optimizer is None:
        optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, iterations))

    def step(state: tuple[Any, Any], key: PRNGKeyArray) -> tuple[tuple[Any, Any], Array]:
        value, slopes = jax.value_and_grad(loss)(state[0], key)
        with jax.numpy_dtype_promotion("standard"):
            updates, memory = optimizer.update(slopes, state[1], state[0])
        return (optax.apply_updates(state[0], updates), memory), value

    (found, _), losses = lax.scan(
        step, (start, optimizer.init(start)), row_keys(key, 0, iterations)
    )
    return lax.stop_gradient((found, losses))
