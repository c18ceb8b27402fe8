"""Monte Carlo figures with their errors."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


class Estimate(NamedTuple):
    """A Monte Carlo `value`, with its `standard_error`."""

    value: Float[Array, "..."]
    standard_error: Float[Array, "..."]

    @classmethod
    def of(cls, sums: Float[Array, "*batch n"], weights: Float[Array, " n"]) -> "Estimate":
        """The ratio of the totals of independent weighted `sums`, and of their `weights`."""
        weights, count = jnp.broadcast_to(weights, sums.shape), len(weights)
        value = sums.sum(-1) / weights.sum(-1)
        residuals = lax.stop_gradient((sums - value[..., None] * weights) / weights.mean())
        # Squares of what a filter has all but forgotten would underflow.
        size = jnp.abs(residuals).max(-1, keepdims=True)
        squares = jnp.sum((residuals / jnp.where(size > 0, size, 1)) ** 2, -1)
        return cls(value, size[..., 0] * jnp.sqrt(squares / (count * (count - 1))))
