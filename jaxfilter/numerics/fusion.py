"""Keeping XLA's CPU compiler from repeating work."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def computed_once(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`x`, stored once and not recomputed inside each operation that reads it.

    XLA copies any chain of cheap operations, even a whole random generator, into all its readers,
    and drops barriers before it does so. It never copies a division, and this one is by ones that
    it cannot recognise. It also pays before a read of single components: a fused chain that is
    read at several indices becomes a call, and LLVM then leaves the loop unvectorised.
    """
    return x / (1 + jnp.isnan(x).astype(x.dtype)) if x.size > 1 else x
