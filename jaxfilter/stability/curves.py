"""Averaging decay curves over paths, and fitting their rates."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .estimates import Estimate

_BATCHES = 16
# A mean is used while it stands this far above rounding, and a logarithm while few paths do not.
_CLEARANCE, _MOST_ROUNDED, _MOST_SHOWN = 100, 0.02, 0.25
# Beyond this relative error, a mean rests on a few paths and is apt to miss rarer ones.
_NOISIEST, _ABOVE_NOISE = 0.35, 3


class Decay(eqx.Module):
    """One distance between two filters, through time. Rare slow paths make `rate` the smaller.

    Attributes:
        mean: Its average over the paths at each row.
        standard_error: The error of that average.
        typical: Its geometric mean; NaN once a quarter of the paths have sunk into rounding.
        rate: The rate at which `mean` falls, as an `Estimate`; NaN if under two rows can be used.
        typical_rate: That of `typical`, which tends to the almost-sure rate.
        window: The first and last time of each of the two fits.
    """

    mean: Float[Array, "*batch time"]
    standard_error: Float[Array, "*batch time"]
    typical: Float[Array, "*batch time"]
    rate: Estimate
    typical_rate: Estimate
    window: Float[Array, "*batch 2 2"]


def summarise(
    values: Float[Array, "paths time"],
    floors: Float[Array, "paths time"],
    noise: Float[Array, " time"] | None,
    ts: Float[Array, " time"],
    window: Float[Array, " 2"] | None,
) -> Decay:
    """`floors` is the level of each value's rounding, and `noise` that of a filter that samples."""
    logs = jnp.log(jnp.maximum(values, floors / _CLEARANCE))
    mean, error = Estimate.of(values.T, jnp.ones_like(values[:, 0]))
    rounded = (values <= floors).astype(values.dtype).mean(0)
    typical = jnp.where(rounded > _MOST_SHOWN, jnp.nan, jnp.minimum(jnp.exp(logs.mean(0)), mean))
    clear = mean > _CLEARANCE * floors.mean(0), rounded <= _MOST_ROUNDED
    if window is None:
        least = 0 if noise is None else _ABOVE_NOISE * noise
        clear = (
            clear[0] & (error <= _NOISIEST * mean) & (mean > least),
            clear[1] & (typical > least),
        )
    rows = [_rows_to_fit(jnp.isfinite(mean), each, ts, window) for each in clear]
    spans = [[jnp.where(r, ts, jnp.inf).min(), jnp.where(r, ts, -jnp.inf).max()] for r in rows]
    return Decay(
        mean,
        error,
        typical,
        _fitted_rate(jnp.log, values, ts, rows[0]),
        _fitted_rate(lambda curve: curve, logs, ts, rows[1]),
        jnp.array(spans),
    )


def _rows_to_fit(
    finite: Array, clear: Array, ts: Array, window: Array | None
) -> Bool[Array, " time"]:
    """Those in the window, or else the later half, before the curve first sinks into rounding."""
    started = jnp.cumsum((finite & clear).astype(jnp.int32)) > 0
    usable = finite & clear & (jnp.cumsum((started & finite & ~clear).astype(jnp.int32)) == 0)
    if window is not None:
        slack = 1e-6 * (ts[-1] - ts[0])
        return usable & (ts >= window[0] - slack) & (ts <= window[1] + slack)
    places = jnp.cumsum(usable.astype(jnp.int32))
    return usable & (places > jnp.minimum(places[-1] // 2, places[-1] - 2))


def _fitted_rate(to_logs: Any, values: Array, ts: Array, rows: Array) -> Estimate:
    """Its error covers the sampling, and any bend between the halves beyond that."""
    places = jnp.cumsum(rows.astype(jnp.int32))
    halves = rows & (2 * places <= places[-1] + 2), rows & (2 * places >= places[-1])

    def falls(curve: Array) -> Array:
        whole, early, late = (_fall(to_logs(curve), ts, each) for each in (rows, *halves))
        return jnp.stack([whole, (early - late) / 2])

    (rate, bend), (error, noise) = _jackknife(falls, values, rows)
    return Estimate(rate, jnp.sqrt(error**2 + jnp.maximum(bend**2 - 4 * noise**2, 0)))


def _fall(logs: Array, ts: Array, rows: Array) -> Array:
    weights = rows.astype(ts.dtype)
    centred = weights * (ts - jnp.sum(weights * ts) / weights.sum())
    logs = jnp.where(rows, logs - logs[jnp.argmax(rows)], 0)
    return -jnp.sum(centred * logs) / jnp.sum(centred**2)


def _jackknife(statistic: Any, values: Float[Array, "paths time"], rows: Array) -> Estimate:
    """A function of the mean curve, with its error from leaving out each batch in turn."""
    count, values = min(_BATCHES, len(values)), jnp.where(rows[None], values, 1)
    others = jnp.arange(len(values))[None] % count != jnp.arange(count)[:, None]
    weights = others.astype(values.dtype)
    partial = jax.vmap(statistic)(jnp.matmul(weights / weights.sum(1, keepdims=True), values))
    return Estimate(statistic(values.mean(0)), jnp.sqrt((count - 1) * partial.var(0)))
