"""Resampling schemes: functions `(key, log_weights)` that return ancestor indices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .loops import running_max, running_sum
from .random import as_key
from .trees import as_count, as_float

__all__ = ["systematic"]


def systematic(key: Any, log_weights: Any, n: int | None = None) -> Int[Array, " n"]:
    """Systematic resampling: `n` evenly spaced points with one random offset.

    A particle of weight w is chosen ⌊nw⌋ or ⌈nw⌉ times, and never if w = 0.

    Args:
        key: A random key.
        log_weights: Log weights, which need not be normalised.
        n: The number of draws; by default, one for each weight.

    Returns:
        Ancestor indices in increasing order.
    """
    log_weights = as_float(log_weights, "log_weights")
    if log_weights.ndim != 1 or log_weights.size == 0:
        raise ValueError(f"`log_weights` must be a non-empty vector; got {log_weights.shape}.")
    offset = jax.random.uniform(as_key(key), dtype=log_weights.dtype)
    return systematic_at(offset, log_weights, len(log_weights) if n is None else as_count(n, "n"))


def systematic_at(
    offset: Float[Array, ""], log_weights: Float[Array, " k"], n: int
) -> Int[Array, " n"]:
    """The particles under the points (j + offset) / n, in linear time."""
    log_weights = lax.stop_gradient(log_weights)
    top = log_weights.max()
    weights = jnp.exp(log_weights - top)
    shares = weights * (n / weights.sum())
    # A float32 running sum stops resolving single shares near 10⁷. Sum whole parts and
    # fixed-point fractions as integers instead: a fraction that wraps around carries one.
    whole = jnp.floor(shares)
    fractions = jnp.minimum((shares - whole) * 2.0**32, 2.0**32 - 256).astype(jnp.uint32)
    phase = ~(jnp.minimum(offset * 2.0**32, 2.0**32 - 256).astype(jnp.uint32))
    carried = phase + running_sum(fractions) < fractions
    counts = whole.astype(jnp.int32) + carried.astype(jnp.int32)
    starts = running_sum(counts) - counts
    # Points that rounding leaves beyond the total fall to the last particle that is marked. The
    # heaviest always is, in case no particle has offspring.
    indices = jnp.where(
        (counts > 0) | (log_weights == top), jnp.arange(len(weights), dtype=jnp.int32), 0
    )
    marks = jnp.zeros(n, jnp.int32).at[starts].max(indices, mode="drop", indices_are_sorted=True)
    return running_max(marks)
