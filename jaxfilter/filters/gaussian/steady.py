"""Running a time-invariant Kalman filter in blocks, with a fixed gain once it has settled.

The gain counts as settled when the covariance has stopped changing, to rounding, and a filter
with this gain would by now have forgotten where it started. The second test catches a slow creep,
and makes the derivatives settled too. A change in which components are missing starts both again.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...distributions.covariance import Whitener
from ...models import LinearDynamics, LinearObservation, Model, Row
from ...numerics.linalg import diagonal, epsilon, identity_like, matmul
from ...numerics.loops import (
    all_in_batch,
    checkpointed_scan,
    even_block_size,
    join_blocks,
    split_into_blocks,
)
from ...numerics.trees import take
from ..base import Info, Recorder
from . import recursion
from .recursion import Moments
from .spread import Gain

_SHORTEST_SERIES = 64


class _Progress(NamedTuple):
    """`age` counts the transitions since the pattern `observed` began."""

    moments: Moments
    gain: Gain
    observed: Bool[Array, " m"]
    age: Int[Array, ""]
    settled: Bool[Array, ""]


def can_settle(model: Model, rows: Row) -> bool:
    dynamics, observation = model.dynamics, model.observation
    return (
        len(rows.y) >= _SHORTEST_SERIES
        and isinstance(dynamics, LinearDynamics)
        and isinstance(observation, LinearObservation)
        and not any(
            map(callable, (dynamics.matrix, dynamics.noise, observation.matrix, observation.noise))
        )
    )


def run_in_blocks(
    model: Model, moments: Moments, rows: Row, record: Recorder
) -> tuple[Moments, tuple[Any, Info]]:
    length, width = rows.y.shape
    size, dtype = len(moments.mean), moments.mean.dtype
    # Each block has a fixed cost, and the first few run unsettled, so the best size goes as √T.
    block_size = even_block_size(length, min(max(math.isqrt(length // 2), 16), 64))

    def run_block(progress: _Progress, block: Row) -> tuple[_Progress, tuple[Any, Info]]:
        continues = jnp.all(block.observed == progress.observed[None, :])
        # A batch member that has failed must not hold the others back.
        failed = jnp.isnan(progress.moments.mean[0])
        return lax.cond(
            all_in_batch(progress.settled & continues & jnp.all(block.transition) | failed),
            lambda: _run_settled(model, progress, block, record),
            lambda: _run_exact(model, progress, block, record, continues),
        )

    whitener = Whitener(jnp.zeros((width, width), dtype), jnp.zeros((), dtype))
    gain = Gain(jnp.zeros((size, width), dtype), whitener, jnp.array(False))
    start = _Progress(moments, gain, rows.observed[0], jnp.int32(0), jnp.array(False))
    blocks = split_into_blocks(_pad(rows, -length % block_size), block_size)
    end, outputs = checkpointed_scan(run_block, start, blocks)
    return end.moments, take(join_blocks(outputs), slice(length))


def _pad(rows: Row, count: int) -> Row:
    """Append rows that neither move nor observe the state."""

    def repeat_last(values: Array) -> Array:
        return jnp.concatenate([values, jnp.repeat(values[-1:], count, axis=0)])

    t_prev, t, dt, u = jax.tree.map(repeat_last, (rows.t_prev, rows.t, rows.dt, rows.u))
    y = jnp.pad(rows.y, ((0, count), (0, 0)), constant_values=jnp.nan)
    transition = jnp.pad(jnp.broadcast_to(rows.transition, rows.dt.shape), (0, count))
    return Row(y, t_prev, t, dt, u, transition)


def _run_exact(
    model: Model, progress: _Progress, block: Row, record: Recorder, continues: Bool[Array, ""]
) -> tuple[_Progress, tuple[Any, Info]]:
    size = len(progress.moments.mean)

    def step(carry: Any, row: Row) -> tuple[Any, tuple[Any, Info]]:
        after, gain, info = recursion.step(model, carry[0], row)
        return (after, gain, lax.stop_gradient(carry[0].spread)), (record(after), info)

    start = progress.moments, progress.gain, lax.stop_gradient(progress.moments.spread)
    (moments, gain, previous), outputs = lax.scan(step, start, block)

    last = take(block, -1)
    move, matrix, gain_matrix, cov = lax.stop_gradient(
        (
            recursion.move_into(model, last, size),
            recursion.observed_matrix(model, last, size),
            gain.matrix,
            moments.spread.cov,
        )
    )
    closed_loop = move.matrix - matmul(gain_matrix, matmul(matrix, move.matrix))
    age = jnp.where(continues, progress.age + jnp.sum(block.transition, dtype=jnp.int32), 0)
    memory = _power(closed_loop, age)
    settled = _has_settled(cov, previous.cov, memory, diagonal(move.noise.cov))
    if moments.flat is not None:
        settled &= jnp.all(moments.flat.directions == 0)
    return _Progress(moments, gain, last.observed, age, settled), outputs


def _power(matrix: Float[Array, "d d"], exponent: Int[Array, ""]) -> Float[Array, "d d"]:
    """By squaring. The library's needs a static exponent."""

    def halve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rest, square, product = state
        product = jnp.where(rest % 2 == 1, matmul(square, product), product)
        return rest // 2, matmul(square, square), product

    start = exponent, matrix, identity_like(matrix)
    return lax.while_loop(lambda state: state[0] > 0, halve, start)[2]


def _has_settled(
    cov: Float[Array, "d d"],
    previous: Float[Array, "d d"],
    memory: Float[Array, "d d"],
    noise_variances: Float[Array, " d"],
) -> Bool[Array, ""]:
    eps, spread = epsilon(cov), jnp.sqrt(diagonal(cov))
    still = jnp.abs(cov - previous) <= 32 * eps * spread[:, None] * spread[None, :]
    # Any positive scale serves for a component that is known exactly.
    scale = jnp.sqrt(diagonal(cov) + noise_variances)
    scale = jnp.where(scale > 0, scale, 1)
    return jnp.all(still & (jnp.abs(memory) * scale[None, :] <= eps**0.5 * scale[:, None]))


def _run_settled(
    model: Model, progress: _Progress, block: Row, record: Recorder
) -> tuple[_Progress, tuple[Any, Info]]:
    moments, gain = progress.moments, progress.gain

    def step(mean: Array, row: Row) -> tuple[Array, Array]:
        matrix, shift, _ = recursion.move_into(model, row, len(mean))
        predicted = recursion.predict_mean(model, mean, matrix, shift)
        return recursion.update_mean(model, predicted, row, gain)

    # The loop keeps only the means, which makes it small enough for XLA to run as one kernel.
    mean, earlier = lax.scan(lambda mean, row: (step(mean, row)[0], mean), moments.mean, block)
    means, innovations = jax.vmap(step)(earlier, block)
    records = jax.vmap(lambda mean: record(moments._replace(mean=mean)))(means)
    infos = jax.vmap(recursion.report, (0, 0, None))(innovations, block, gain)
    return progress._replace(moments=moments._replace(mean=mean)), (records, infos)
