"""Resampling schemes: functions `(key, log_weights)` that return ancestor indices.

Log weights need not be normalised. Each scheme gives a particle of weight w an average of nw
offspring, and none if w = 0.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .loops import running_sum
from .offspring import (
    as_ancestors,
    draw_leaves,
    expected_offspring,
    fixed_point,
    replace_some,
    sum_tree,
)
from .populations import Moran, RandomPopulation
from .random import as_key, uniform
from .trees import as_count, as_float

__all__ = ["Moran", "RandomPopulation", "mean_field", "multinomial", "systematic", "tree"]


def systematic(key: Any, log_weights: Any, n: int | None = None) -> Int[Array, " n"]:
    """Systematic resampling: `n` evenly spaced points with one random offset.

    A particle of weight w is chosen ⌊nw⌋ or ⌈nw⌉ times.

    Args:
        key: A random key.
        log_weights: Log weights.
        n: The number of draws; by default, one for each weight.

    Returns:
        Ancestor indices in increasing order.
    """
    log_weights, n = _read(log_weights, n)
    return systematic_at(jax.random.uniform(as_key(key), dtype=log_weights.dtype), log_weights, n)


def systematic_at(
    offset: Float[Array, ""], log_weights: Float[Array, " k"], n: int
) -> Int[Array, " n"]:
    """The particles under the points (j + offset) / n, in linear time."""
    log_weights = lax.stop_gradient(log_weights)
    whole, fractions = expected_offspring(log_weights, n)
    carried = ~fixed_point(offset) + running_sum(fractions) < fractions
    return as_ancestors(whole + carried.astype(jnp.int32), log_weights, n)


def multinomial(key: Any, log_weights: Any, n: int | None = None) -> Int[Array, " n"]:
    """`n` independent draws. They add noise even where the weights are equal."""
    log_weights, n = _read(log_weights, n)
    return draw_leaves(as_key(key), sum_tree(jnp.exp(log_weights - log_weights.max())), n)


def mean_field(key: Any, log_weights: Any) -> Int[Array, " n"]:
    """Mean-field selection (Del Moral 2004), which leaves nearly equal weights nearly alone.

    A particle stays with probability w / max w, and is otherwise replaced by an independent draw.
    """
    log_weights, _ = _read(log_weights, None)
    weights = jnp.exp(log_weights - log_weights.max())
    return replace_some(as_key(key), weights, weights)


def tree(key: Any, log_weights: Any, n: int | None = None) -> Int[Array, " n"]:
    """Branching of minimal variance at a fixed population (Crisan and Lyons 2002).

    A particle is chosen ⌊nw⌋ or ⌈nw⌉ times, and no two counts are positively correlated.
    """
    log_weights, n = _read(log_weights, n)
    whole, fractions = expected_offspring(log_weights, n)
    levels = sum_tree(fractions)
    carries = [below[::2] > above for above, below in zip(levels, levels[1:], strict=False)]
    floor = sum((carry.sum(dtype=jnp.int32) for carry in carries), whole.sum(dtype=jnp.int32))
    draws = uniform(as_key(key), levels[-1].shape, jnp.float32)
    # Each node has the floor of its mean count, and one more if it is `raised`.
    raised = (floor < n) & (levels[0] > 0)
    for carry, below in zip(carries, levels[1:], strict=True):
        left, right = below[::2], below[1::2]
        odds = [
            jnp.where(carry, -b, a).astype(jnp.float32) for a, b in [(left, right), (right, left)]
        ]
        draw = draws[len(carry) : 2 * len(carry)]
        to_left = (1 - draw) * odds[0] > draw * odds[1]
        both, one = raised & carry, raised ^ carry
        raised = jnp.stack([both | (one & to_left), both | (one & ~to_left)], axis=1).ravel()
    return as_ancestors(whole + raised[: len(whole)].astype(jnp.int32), log_weights, n)


def _read(log_weights: Any, n: int | None) -> tuple[Float[Array, " k"], int]:
    log_weights = lax.stop_gradient(as_float(log_weights, "log_weights"))
    if log_weights.ndim != 1 or log_weights.size == 0:
        raise ValueError(f"`log_weights` must be a non-empty vector; got {log_weights.shape}.")
    return log_weights, len(log_weights) if n is None else as_count(n, "n")
