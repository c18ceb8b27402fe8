"""The flow of a Markov chain as a Poisson mixture of the powers of one step."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .linalg import epsilon
from .loops import repeat
from .products import dot
from .status import Status, flag

_TAIL = 1e-13
_MOST_TERMS, _BLOCK = 2**20, 16


def uniformise(
    change: Callable[[Array], Array],
    fastest: Float[Array, ""],
    duration: Array,
    masses: Float[Array, "*shape"],
    watched: Float[Array, "*shape"],
) -> tuple[Float[Array, "*shape"], Float[Array, ""], Int[Array, ""]]:
    """exp(A h) p, given `change(p)` = A p and the largest exit rate.

    The partial sums trace the flow, and the second result is their largest `watched` mass. The
    third is a status.
    """
    length = lax.stop_gradient(duration)
    # A chain at rest still needs terms for its derivatives.
    rate = lax.stop_gradient(jnp.maximum(fastest, 1e-3 / jnp.where(length > 0, length, 1)))
    expected = rate * duration
    count = _count_terms(lax.stop_gradient(expected), max(_TAIL, epsilon(masses) / 8))

    def add_term(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Horner's rule, scaled so that every stage is a convex combination of probabilities.
        rest, own = state
        ratio = expected / (count - index.astype(count.dtype))
        onward, own = ratio / (own + ratio), own / (own + ratio)
        return own * masses + onward * rest + onward / rate * change(rest), own

    def add_block(block: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        first, (rest, own, most) = block * _BLOCK, state
        rest, own = repeat(
            lambda i, s: add_term(first + i, s),
            jnp.minimum(terms - first, _BLOCK),
            _BLOCK,
            (rest, own),
        )
        return rest, own, lax.stop_gradient(jnp.maximum(most, dot(watched, rest)))

    terms = jnp.where(count <= _MOST_TERMS, count, 0).astype(jnp.int32)
    start = masses, jnp.ones_like(expected), jnp.zeros_like(expected)
    flowed, _, most = repeat(add_block, -(-terms // _BLOCK), _MOST_TERMS // _BLOCK, start)
    status = flag(jnp.isfinite(expected) & (count > _MOST_TERMS), Status.GAP_TOO_LONG)
    return jnp.where(count <= _MOST_TERMS, jnp.maximum(flowed, 0), jnp.nan), most, status


def _count_terms(expected: Float[Array, ""], tail: float) -> Float[Array, ""]:
    """Where Chernoff's bound on the Poisson tail falls to `tail`, by Newton's method from above."""
    depth, expected = -math.log(tail), jnp.maximum(jnp.nan_to_num(expected), 1e-6)
    count = expected + depth + jnp.sqrt(2 * depth * expected)
    for _ in range(2):
        count = (count - expected + depth) / jnp.log(count / expected)
    return jnp.ceil(count)
