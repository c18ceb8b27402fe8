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

# A minimax fit of √2 erf⁻¹(x) / x as a ratio of polynomials in -log(1 - x²), highest power first.
_QUANTILE_FIT = (
    (3.36365945e-05, 0.000914899721, 0.0110423, 0.0847038977, 0.435147902, 1.25331416),
    (1.25097789e-06, 0.000177565104, 0.00190813931, 0.0321922654, 0.085398923, 1.0),
)


class Stream(enum.IntEnum):
    """Tags that keep the users of one key apart. Large, to miss a caller's own `fold_in`s."""

    SIMULATE = 0x51A7E001
    FILTER = 0x51A7E002
    CONTROL = 0x51A7E003
    STABILITY = 0x51A7E004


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
    return jax.random.wrap_key_data(draw_words(key, count, (4,)), impl="threefry2x32")


def normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    """Standard normal draws, several times faster on CPU than the library's."""
    # Half a step keeps the levels symmetric, and off both ends.
    levels = computed_once(2 * (_one_to_two(key, shape, dtype) - 1.5) + float(jnp.finfo(dtype).eps))
    if levels.dtype == jnp.float64:
        return computed_once(math.sqrt(2) * lax.erf_inv(levels)).reshape(shape)
    return _central_quantile(levels).reshape(shape)


def uniform(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    """Draws from [0, 1), in the way of `normal`."""
    return computed_once(_one_to_two(key, shape, dtype) - 1).reshape(shape)


def draw_words(key: PRNGKeyArray, count: int, shape: tuple[int, ...]) -> UInt32[Array, "count k"]:
    """The random bits for `count` calls of `coarse_normal`."""
    width = (math.prod(shape) + 1) // 2
    return jnp.bitwise_xor(*_threefry(key, count * width)).reshape(count, width)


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


def _one_to_two(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Float[Array, " n"]:
    high, low = _threefry(key, math.prod(shape))
    if dtype == jnp.float64:
        bits = (high.astype(jnp.uint64) << 32 | low.astype(jnp.uint64)) >> 12
        return lax.bitcast_convert_type(bits | np.float64(1).view(np.uint64), dtype)
    return lax.bitcast_convert_type((high ^ low) >> 9 | np.float32(1).view(np.uint32), dtype)


def _central_quantile(mass: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """√2 erf⁻¹, to single precision, at a third of the cost of `lax.erf_inv`."""
    depth = -jnp.log((1 - mass) * (1 + mass))
    above, below = (
        functools.reduce(lambda rest, term: rest * depth + term, terms) for terms in _QUANTILE_FIT
    )
    return mass * above / below


def _threefry(key: PRNGKeyArray, count: int) -> tuple[UInt32[Array, " n"], UInt32[Array, " n"]]:
    """The blocks of Threefry-2x32-20 (Salmon et al. 2011) that JAX would draw from this key.

    On CPU, JAX runs the rounds as a loop over whole arrays. Written out, they fuse into one pass.
    """
    if count > 2**32:
        raise ValueError(f"One draw takes up to 2³² numbers; got {count:,}.")
    words = jax.random.key_data(key)
    if words.shape != (2,):
        words = jax.random.bits(key, (2,), jnp.uint32)
    schedule = words[0], words[1], words[0] ^ words[1] ^ np.uint32(0x1BD11BDA)
    return _rounds(schedule, lax.iota(jnp.uint32, count))


@jax.jit
def _rounds(schedule: tuple[Array, ...], counters: Array) -> tuple[Array, Array]:
    high, low = schedule[0], counters + schedule[1]
    for block in range(1, 6):
        for turn in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            high += low
            low = (low << turn | low >> 32 - turn) ^ high
        high, low = high + schedule[block % 3], low + (schedule[(block + 1) % 3] + block)
    return high, low
