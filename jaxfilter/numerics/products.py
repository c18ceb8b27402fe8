"""Products that keep their precision on every device, over any number of terms."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

# In float32 a running sum is good to 1e-5 over this many terms, and to 1e-2 over 10⁷.
LONGEST_SUM = 2**17
_BLOCK = 2**13


def precisely(
    product: Callable[..., Array], a: Array, b: Array, over: tuple[int, int] = (-1, -1)
) -> Array:
    """`product(a, b)`, such as `jnp.vdot`, which sums `over` an axis of each."""
    # A CPU always has full precision. Asked for it, XLA takes a kernel for vectors that is up to
    # twenty times slower.
    plain, full = (partial(product, precision=level) for level in ("default", "highest"))
    if a.shape[over[0]] > LONGEST_SUM and a.dtype != jnp.float64:
        plain = partial(_by_blocks, plain, over)
    return lax.platform_dependent(a, b, cpu=plain, default=full)


def dot(a: Array, b: Array) -> Array:
    """The sum of the products of all entries."""
    return precisely(jnp.vdot, a.ravel(), b.ravel())


def weighted_total(weights: Array, values: Array) -> Array:
    """The weighted sum over the first axis of `values`."""
    return precisely(partial(jnp.tensordot, axes=1), weights, values, (0, 0))


def _by_blocks(product: Callable[..., Array], over: tuple[int, int], a: Array, b: Array) -> Array:
    def blocks(x: Array, axis: int) -> Array:
        x = jnp.moveaxis(x, axis, -1)
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _BLOCK)])
        stack = jnp.moveaxis(x.reshape(*x.shape[:-1], -1, _BLOCK), -2, 0)
        return jnp.moveaxis(stack, -1, 1 + axis % x.ndim)

    return jax.vmap(product)(blocks(a, over[0]), blocks(b, over[1])).sum(axis=0)
