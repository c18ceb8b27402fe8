"""Keys and fast normal draws."""

import enum
import functools
import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Key, PRNGKeyArray, UInt32

from .fusion import computed_once

Keys = Key[Array, " count"]


class Stream(enum.IntEnum):
    """Tags that keep the users of one key apart. Large, to miss a caller's own `fold_in`s."""

    SIMULATE = 0x51A7E001
    FILTER = 0x51A7E002
    CONTROL = 0x51A7E003


def as_key(key: Any) -> PRNGKeyArray:
    """One typed key, from `jax.random.key` or `jax.random.PRNGKey`."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if shape == ():
            return key
    elif dtype == jnp.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key, impl="threefry2x32")
    got = repr(key) if shape is None else f"an array of type {dtype} and shape {shape}"
    raise TypeError(f"`key` must be one random key, such as jax.random.key(0); got {got}.")


def require_key(key: PRNGKeyArray | None, user: object) -> PRNGKeyArray:
    if key is None:
        name = type(user).__name__
        raise TypeError(f"{name} draws random numbers: pass `key=jax.random.key(0)`.")
    return key


def stream(key: Any, tag: Stream) -> PRNGKeyArray:
    return jax.random.fold_in(as_key(key), int(tag))


def row_keys(key: PRNGKeyArray, first: Any, count: int) -> Keys:
    """A key for each row, by its place in the whole series, so that chunking changes nothing."""
    indices = first + jnp.arange(count, dtype=jnp.int32)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


def split(key: PRNGKeyArray, count: int = 2) -> Keys:
    """`jax.random.split` as one operation. On CPU the library's is a loop of some thirty."""
    words = jax.random.bits(_philox(key), (count, 2), jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    """Standard normal draws from Philox, which on CPU is up to five times faster than Threefry."""
    lowest = np.nextafter(np.array(-1, dtype), np.array(0, dtype))
    levels = computed_once(jax.random.uniform(_philox(key), (math.prod(shape),), dtype, lowest, 1))
    return computed_once(math.sqrt(2) * lax.erf_inv(levels)).reshape(shape)


def uniform(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    """Draws from [0, 1), in the way of `normal`."""
    return computed_once(jax.random.uniform(_philox(key), shape, dtype))


def draw_words(key: PRNGKeyArray, count: int, shape: tuple[int, ...]) -> UInt32[Array, "count k"]:
    """The random bits for `count` calls of `coarse_normal`."""
    return jax.random.bits(_philox(key), (count, (math.prod(shape) + 1) // 2), jnp.uint32)


def coarse_normal(
    words: UInt32[Array, " k"], shape: tuple[int, ...], dtype: Any
) -> Float[Array, "..."]:
    """Draws from 2¹⁶ equally likely normal quantiles, for noise whose first two moments count.

    With the bits drawn ahead of a loop, this is several times faster than `normal` within it.
    """
    levels = lax.bitcast_convert_type(words, jnp.uint16).ravel()[: math.prod(shape)].reshape(shape)
    return jnp.asarray(_quantiles()).at[levels].get(mode="promise_in_bounds").astype(dtype)


@functools.cache
def _quantiles() -> np.ndarray:
    quantile = statistics.NormalDist().inv_cdf
    values = np.array([quantile((level + 0.5) / 2**16) for level in range(2**16)])
    return (values / values.std()).astype(np.float32)


def _philox(key: PRNGKeyArray) -> PRNGKeyArray:
    words = jax.random.key_data(key)
    if words.shape != (2,):
        words = jax.random.bits(key, (2,), jnp.uint32)
    return jax.random.wrap_key_data(words, impl="philox4x32")
