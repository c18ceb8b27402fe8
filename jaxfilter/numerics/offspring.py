"""The parts that selection schemes are built from. None is for differentiation."""

import jax.numpy as jnp
from jax import lax
from jax import random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from .fusion import computed_once
from .loops import running_max, running_sum
from .random import split, uniform

_REPLACEMENT_ROUNDS = 16


def fixed_point(x: Float[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """A number in [0, 1), in units of 2⁻³²."""
    return jnp.minimum(x * 2.0**32, 2.0**32 - 256).astype(jnp.uint32)


def expected_offspring(
    log_weights: Float[Array, " k"], n: int
) -> tuple[Int[Array, " k"], UInt32[Array, " k"]]:
    """n times each weight, as a whole part and a fixed-point fraction.

    A float32 running sum stops resolving single shares near 10⁷. These add exactly, and a fraction
    that wraps around carries one.
    """
    weights = jnp.exp(log_weights - log_weights.max())
    shares = weights * (n / weights.sum())
    whole = jnp.floor(shares)
    return whole.astype(jnp.int32), fixed_point(shares - whole)


def as_ancestors(
    counts: Int[Array, " k"], log_weights: Float[Array, " k"], n: int
) -> Int[Array, " n"]:
    """Each particle's index, as often as it has offspring."""
    starts = running_sum(counts) - counts
    # Slots beyond the total fall to the last particle that is marked. The heaviest always is, in
    # case no particle has offspring.
    marked = (counts > 0) | (log_weights == log_weights.max())
    indices = jnp.where(marked, jnp.arange(len(counts), dtype=jnp.int32), 0)
    marks = jnp.zeros(n, jnp.int32).at[starts].max(indices, mode="drop", indices_are_sorted=True)
    return running_max(marks)


def sum_tree(leaves: Array) -> list[Array]:
    """The levels of a binary tree of sums, from the root down, over leaves padded with zeros."""
    levels = [jnp.pad(leaves, (0, (1 << (len(leaves) - 1).bit_length()) - len(leaves)))]
    while len(levels[0]) > 1:
        levels.insert(0, levels[0][::2] + levels[0][1::2])
    return levels


def draw_leaves(key: PRNGKeyArray, tree: list[Array], n: int) -> Int[Array, " n"]:
    """Independent draws from a tree of weights, never of a zero. Rounding does not build up."""
    # Each node's left weight, or infinity where rounding must not lead on to an empty right.
    splits = [jnp.where(below[1::2] > 0, below[::2], jnp.inf) for below in tree[1:]]
    heap = jnp.concatenate([tree[0], *splits])

    def descend(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        node, rest = state
        left = computed_once(
            heap.at[node].get(mode="promise_in_bounds", wrap_negative_indices=False)
        )
        onward = rest >= left
        return 2 * node + onward.astype(jnp.int32), jnp.where(onward, rest - left, rest)

    start = jnp.ones(n, jnp.int32), heap[0] * uniform(key, (n,), heap.dtype)
    return lax.fori_loop(0, len(tree) - 1, descend, start)[0] - len(tree[-1])


def replace_some(
    key: PRNGKeyArray, keep: Float[Array, "..."], weights: Float[Array, " n"]
) -> Int[Array, " n"]:
    """Each index stays with probability `keep`, and is otherwise redrawn in proportion to weight.

    Few leave in a short step, so replacements are drawn in rounds until there are enough.
    """
    n, (leave_key, draw_key) = len(weights), split(key)
    leaving = uniform(leave_key, (n,), jnp.float32).astype(weights.dtype) >= keep
    ranks, tree = running_sum(leaving.astype(jnp.int32)), sum_tree(weights)
    size = max(-(-n // _REPLACEMENT_ROUNDS), min(n, 64))

    def draw(state: tuple[Array, Array]) -> tuple[Array, Array]:
        drawn, pool = state
        more = draw_leaves(jr.fold_in(draw_key, drawn), tree, size)
        return drawn + size, lax.dynamic_update_slice(pool, more, (drawn,))

    empty = jnp.int32(0), jnp.zeros(n + size, jnp.int32)
    _, pool = lax.while_loop(lambda state: state[0] < ranks[-1], draw, empty)
    return jnp.where(leaving, pool[jnp.maximum(ranks - 1, 0)], jnp.arange(n, dtype=jnp.int32))
