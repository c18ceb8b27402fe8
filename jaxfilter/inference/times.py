"""Times and gaps. Concrete times are differenced exactly on the host, before any cast."""

import datetime
from fractions import Fraction
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Real

from ..numerics.trees import is_traced

_LONGEST_LEAD = 100
_GAP_SAMPLE = 31


class Instant(eqx.Module):
    """A time as a model sees it, what rounding took from it, and whether it was a date."""

    t: Any
    remainder: Any
    dated: bool = eqx.field(static=True)


class Timeline(NamedTuple):
    """The times of a call's rows. Default times are built in the compiled program.

    Attributes:
        start: Where the first transition starts; None if no transition precedes the first row.
        first: The time of the first row; None if that is one after `start`.
        ts: Every time; None if they are one apart.
        first_gap: The gap before the first row; None if it is traced.
        gaps: The gaps between rows; None if they are traced or one apart.
        last: The time of the last row; None if `ts` is.
        blurred: Whether the times came in float32, which has already rounded their gaps away.
        rounding: How far the times' own precision leaves equal gaps apart; negative if traced.
    """

    start: Instant | None
    first: Instant | None
    ts: Any
    first_gap: Any
    gaps: Any
    last: Instant | None
    blurred: Any
    rounding: Any

    def regular(self, gaps: Float[Array, " time"]) -> Bool[Array, " time"]:
        """Which gaps are the usual one, taken as the median of a few that are spread evenly."""
        sample = gaps[::-1][:: -(-len(gaps) // _GAP_SAMPLE)]
        usual = jnp.sort(sample)[len(sample) // 2]
        slack = jnp.minimum(self.rounding + jnp.finfo(gaps.dtype).eps * usual, 1e-3 * usual)
        return (jnp.abs(gaps - usual) <= slack) & (self.rounding >= 0)

    def expand(self, length: int, dtype: Any) -> "Clock":
        origin, first = self.start or self.first, self.first or self.start
        assert origin is not None
        assert first is not None
        whole = _is_whole(origin) and _is_whole(first)
        ts, gaps, last = self.ts, self.gaps, self.last
        if ts is None:
            first = first if whole else _as_float(first, dtype)
            steps = jnp.arange(length) + int(self.first is None)
            ts = first.t + steps.astype(jnp.result_type(first.t))
            gaps = jnp.ones(length - 1, dtype)
            lost = (first.t - ts[-1]).astype(dtype) + steps[-1].astype(dtype)
            last = Instant(ts[-1], jnp.asarray(first.remainder, dtype).at[0].add(lost), first.dated)
        elif gaps is None:
            gaps = jnp.diff(ts).astype(dtype)
        assert last is not None
        if not whole:
            origin, first, last = (_as_float(x, dtype) for x in (origin, first, last))
        first_gap = _gap(origin, first, dtype) if self.first_gap is None else self.first_gap
        kind = jnp.result_type(int) if whole else dtype
        ts = jnp.asarray(ts, kind)
        return Clock(
            jnp.concatenate([jnp.asarray(origin.t, kind)[None], ts[:-1]]),
            ts,
            jnp.concatenate([jnp.asarray(first_gap, dtype)[None], gaps]),
            Instant(ts[-1], jnp.asarray(last.remainder, dtype), last.dated),
        )


class Clock(NamedTuple):
    """For each row: the time before it, its own, and the gap. And the exact time of the last."""

    previous: Real[Array, " time"]
    ts: Real[Array, " time"]
    gaps: Float[Array, " time"]
    end: Instant


def read_times(
    length: int, ts: Any, t0: Any, resumed: Instant | None, increments: bool, dtype: Any
) -> tuple[Timeline, float | None]:
    """The timeline, and its longest gap unless that is traced."""
    if ts is None and resumed is not None:
        gap, rounding = np.ones((), dtype), np.zeros((), dtype)
        return Timeline(resumed, None, None, gap, None, None, np.False_, rounding), 1.0
    times = _Times.read([int(increments)] if ts is None else ts, "ts", dtype)
    if ts is not None and times.values.shape != (length,):
        raise ValueError(
            f"`ts` must have shape ({length},), one per row; got {times.values.shape}."
        )

    start, exact_start = resumed, None if resumed is None else _exact(resumed)
    if resumed is None and (t0 is not None or increments):
        origin = _Times.read([0 if t0 is None else t0], "t0", dtype)
        if origin.values.shape != (1,):
            raise ValueError(f"`t0` must be one time; got shape {origin.values.shape[1:]}.")
        start, exact_start = origin.instant(0, prefer_whole=True), origin.exact(0)

    if start is not None and start.dated != times.dated:
        raise TypeError(
            "`ts` and the time before it must both be dates, or both be numbers. That time is the "
            "last of `state`, or `t0`, which with Increments is 0 unless you give it."
        )

    exact_first, first_gap = times.exact(0), None
    if start is None:
        first_gap = 0.0
    elif exact_start is not None and exact_first is not None:
        first_gap = float(exact_first - exact_start)
    gaps = np.ones(min(length - 1, 1)) if ts is None else times.gaps()
    longest = None
    if first_gap is not None and gaps is not None:
        every = np.append(gaps, first_gap)
        longest = float(np.max(every, where=np.isfinite(every), initial=0))
        if t0 is None and resumed is None and 0 < _LONGEST_LEAD * gaps.max(initial=0) < first_gap:
            raise ValueError(
                f"`ts` starts at {first_gap:g}, far beyond its own gaps, and with Increments the "
                "first row covers all the time since `t0`, which is 0 by default. Give `t0`."
            )
    timeline = Timeline(
        start,
        times.instant(0),
        None if ts is None else times.values,
        None if first_gap is None else np.asarray(first_gap, dtype),
        None if ts is None or gaps is None else gaps.astype(dtype),
        None if ts is None else times.instant(-1),
        times.blurred,
        np.asarray(-1 if longest is None else times.rounding, dtype),
    )
    return timeline, longest


class _Times(NamedTuple):
    """Times as a model sees them and, if they are concrete, exactly: `ticks` of `unit`."""

    values: Any
    ticks: np.ndarray | None
    unit: Fraction
    dated: bool
    blurred: Any
    rounding: float
    dtype: Any

    @classmethod
    def read(cls, times: Any, name: str, dtype: Any) -> "_Times":
        if is_traced(times):
            values = jnp.asarray(times)
            return cls(values, None, Fraction(1), False, _is_blurred(values, jnp), 0.0, dtype)
        ticks, unit = _as_numbers_or_dates(times, name), Fraction(1)
        dated, blurred = ticks.dtype.kind == "M", _is_blurred(ticks, np)
        rounding = 0.0
        if ticks.dtype.kind == "f" and ticks.size:
            rounding = 2 * float(np.spacing(np.abs(ticks.ravel()[[0, -1]]).max()))
        if ticks.dtype.kind in "Mm":
            ticks, unit = _count_ticks(ticks)
        ticks = ticks.astype(np.float64 if ticks.dtype.kind == "f" else np.int64)
        whole = jax.dtypes.canonicalize_dtype(int)
        fits = ticks.dtype.kind == "i" and np.abs(ticks).max(initial=0) < np.iinfo(whole).max // 2
        values = ticks.astype(whole) if fits and unit == 1 else (ticks * float(unit)).astype(dtype)
        return cls(values, ticks, unit, dated, blurred, rounding, dtype)

    def gaps(self) -> np.ndarray | None:
        with np.errstate(invalid="ignore"):
            return None if self.ticks is None else np.diff(self.ticks) * float(self.unit)

    def exact(self, index: int) -> Fraction | float | None:
        return None if self.ticks is None else _fraction(self.ticks[index]) * self.unit

    def instant(self, index: int, prefer_whole: bool = False) -> Instant:
        value, exact = self.values[index], self.exact(index)
        remainder = np.zeros(2, self.dtype)
        if not isinstance(exact, Fraction):
            return Instant(value, remainder, self.dated)
        if prefer_whole and exact.denominator == 1 and abs(exact) < 2**30:
            value = np.asarray(int(exact), jax.dtypes.canonicalize_dtype(int))
        lost = exact - _fraction(value)
        remainder[0] = float(lost)
        remainder[1] = float(lost - _fraction(remainder[0]))
        return Instant(np.asarray(value), remainder, self.dated)


def _as_numbers_or_dates(times: Any, name: str) -> np.ndarray:
    # A zoned pandas type names its plain UTC form as `base`.
    array = np.asarray(times, getattr(getattr(times, "dtype", None), "base", None))
    if array.dtype == object and all(isinstance(x, datetime.date) for x in array.flat):
        array = np.array([_in_utc(x) for x in array.flat], "datetime64[us]").reshape(array.shape)
    if array.dtype.kind not in "iufMm":
        raise TypeError(
            f"`{name}` must hold numbers or dates, not text or periods; got {array.dtype}."
        )
    return array


def _in_utc(date: Any) -> Any:
    zoned = getattr(date, "tzinfo", None) is not None
    return date.astimezone(datetime.UTC).replace(tzinfo=None) if zoned else date


def _count_ticks(dates: np.ndarray) -> tuple[np.ndarray, Fraction]:
    """Dates or durations as integers, and the length of one tick in days."""
    dates = dates + np.timedelta64(0, "s")
    code, count = np.datetime_data(dates.dtype)
    unit = Fraction(count, int(np.timedelta64(1, "D") / np.timedelta64(1, code)))  # pyright: ignore
    ticks, missing = dates.astype(np.int64), np.isnat(dates)
    return (np.where(missing, np.nan, ticks) if missing.any() else ticks), unit


def _fraction(number: Any) -> Fraction | float:
    number = np.asarray(number).item()
    return Fraction(number) if np.isfinite(number) else float("nan")


def _exact(instant: Instant) -> Fraction | float | None:
    if is_traced(instant):
        return None
    return sum(map(_fraction, np.asarray(instant.remainder)), _fraction(instant.t))


def _is_blurred(ts: Any, xp: Any) -> Any:
    if ts.dtype != np.float32 or ts.size < 2:
        return np.False_
    size, span = xp.abs(ts).max(), ts.max() - ts.min()
    exact = (size <= 2**24) & (xp.all(ts == xp.round(ts)) | (span == 0))
    return ~exact & (np.finfo(np.float32).eps * size > 0.25 * span / (ts.size - 1))


def _is_whole(instant: Instant) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(instant.t), jnp.integer))


def _as_float(instant: Instant, dtype: Any) -> Instant:
    t = jnp.asarray(instant.t)
    rounded = t.astype(dtype)
    lost = (t - rounded.astype(t.dtype)).astype(dtype)
    remainder = jnp.asarray(instant.remainder, dtype).at[0].add(lax.stop_gradient(lost))
    return Instant(rounded, remainder, instant.dated)


def _gap(start: Instant, end: Instant, dtype: Any) -> Float[Array, ""]:
    kind = jnp.result_type(start.t)
    coarse = (jnp.asarray(end.t, kind) - start.t).astype(dtype)
    fine = jnp.asarray(end.remainder, dtype) - jnp.asarray(start.remainder, dtype)
    return coarse + fine[0] + fine[1]
