"""Keeping XLA's CPU compiler from repeating work."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def computed_once(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`x`, stored once and not recomputed inside each operation that reads it.

    XLA copies any chain of cheap operations, even a whole random generator, into all its readers,
    and drops barriers before it does so. It never copies a division, and this one is by ones that
    it cannot recognise.
    """
    if x.size < 2:
        return x
    ones = jnp.minimum(lax.iota(jnp.int32, x.size) + 1, 1).astype(x.dtype)
    return (x.ravel() / ones).reshape(x.shape)
