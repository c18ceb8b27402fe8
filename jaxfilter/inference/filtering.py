"""The driver, which owns time, keys, saving, status and progress for every method."""

from functools import partial
from typing import Any

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from ..filters import AbstractFilter, Info
from ..models import Model, Row
from ..models.faults import faulty_entry
from ..numerics.loops import checkpointed_scan, join_blocks, split_into_blocks
from ..numerics.random import Keys, Stream, row_keys, stream
from ..numerics.status import Status, first_failure, flag, poison, raise_if_failed
from ..numerics.trees import cast, compiled, concatenate, describe, is_traced, take
from .data import Data, build_rows, first_cause, read_data
from .ratio import ratio_terms
from .results import Result, Save, State

_PROGRESS_UPDATES = 50
_MEANS_AND_VARIANCES = Save()


def filter(
    method: AbstractFilter,
    model: Model,
    ys: Any,
    *,
    ts: Any = None,
    t0: Any = None,
    inputs: Any = None,
    key: Any = None,
    save: Save = _MEANS_AND_VARIANCES,
    state: State | None = None,
    throw: bool = True,
    progress: bool = False,
) -> Result:
    """Estimate the state at each row from the data up to that row.

    Args:
        method: A filter, such as `Kalman()` or `ParticleFilter(1000)`.
        model: The model.
        ys: The observations, of shape `(T, m)` or `(T,)`. NaN means missing.
        ts: The time of each row, as numbers or dates; by default 0, 1, 2, …. Dates count in days.
        t0: The time at which the prior holds. By default it holds at the first row, which no
            transition then precedes.
        inputs: An array or a dict of arrays, with one row for each row of `ys`.
        key: A random key, for the methods that sample.
        save: What to keep.
        state: The `state` of an earlier result, to go on from. It replaces `key` and `t0`.
        throw: Whether a failure raises `FilterError`. Under `jit` and `vmap` it cannot, and
            shows as `status` and NaN.
        progress: Show a progress bar, unless the call is being traced.

    Example:
        >>> model = jf.zoo.local_level(1.0, 1.0, 0.0, 1.0)
        >>> out = jf.filter(jf.Kalman(), model, [1.0, float("nan"), 2.0])
        >>> print(f"{out.log_likelihood:.4f}")
        -3.3823
    """
    for name, value, kind, example in [
        ("method", method, AbstractFilter, "a filter such as jf.Kalman()"),
        ("save", save, Save, "a jf.Save"),
        ("state", state, State | None, "the `state` of an earlier result"),
    ]:
        if not isinstance(value, kind):
            raise TypeError(f"`{name}` must be {example}; got {describe(value)}.")
    model, data = read_data(model, ys, ts, t0, inputs, state and state.time)
    sized = sized_for(method, model, data, state and state.carry)
    while True:
        arguments = sized, model, data, save, key if state is None else None, state
        # Inside `jit` even constant arguments give traced results.
        in_chunks = progress and not is_traced((arguments, jnp.zeros(())))
        result = (_filter_in_chunks if in_chunks else _filter_at_once)(*arguments)
        if sized is method or state is not None or is_traced(result.status):
            break
        if (sized := sized.refined(Status(int(result.status)))) is None:
            break
    if throw:
        raise_if_failed(result.status, result.failed_at, partial(faulty_entry, model))
    return result


def sized_for(method: AbstractFilter, model: Model, data: Data, carry: Any) -> AbstractFilter:
    """The method, with any sizes that follow from concrete arguments."""
    return method.sized(partial(_survey, method, model, data), carry)


def _survey(method: AbstractFilter, model: Model, data: Data, fn: Any) -> np.ndarray | None:
    # Under `grad` alone, the values are still known.
    arguments = jax.tree.map(
        lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, (method, model, data)
    )
    if is_traced((arguments, jnp.zeros(()))):
        return None
    return np.asarray(_evaluate(fn, *arguments))


@compiled
def _evaluate(fn: Any, method: AbstractFilter, model: Model, data: Data) -> Array:
    model, rows, *_ = build_rows(model, data)
    method = cast(method, rows.y.dtype)
    return fn(method, method.prepare(model), rows)


class _Job(eqx.Module):
    method: AbstractFilter
    model: Model
    prepared: Model
    save: Save


@compiled
def _filter_at_once(*arguments: Any) -> Result:
    return _advance(*_begin(*arguments))


def _filter_in_chunks(*arguments: Any) -> Result:
    from tqdm import tqdm

    job, state, rows, codes = _begin_compiled(*arguments)
    length, every = len(codes), job.save.every
    size = every * -(-length // (every * _PROGRESS_UPDATES))
    parts = []
    with tqdm(total=length, unit="row", desc=type(job.method).__name__) as bar:
        for first in range(0, length, size):
            count = min(size, length - first)
            part = _advance_chunk(job, state, rows, codes, jnp.asarray(first), count)
            state = jax.block_until_ready(part.state)
            parts.append(eqx.tree_at(lambda r: (r.state, r.log_likelihood), part, (None, None)))
            bar.update(count)
    joined = concatenate(parts)
    total = joined.log_likelihoods.sum()
    return Result(**{**vars(joined), "state": state, "log_likelihood": total})


@compiled
def _advance_chunk(
    job: _Job, state: State, rows: Row, codes: Array, first: Array, count: int
) -> Result:
    return _advance(job, state, *take((rows, codes), first + jnp.arange(count)))


def _begin(
    method: AbstractFilter, model: Model, data: Data, save: Save, key: Any, state: State | None
) -> tuple[_Job, State, Row, Int[Array, " time"]]:
    """The job, the state before the first row but at the last row's time, and the rows."""
    model, rows, codes, end = build_rows(model, data)
    method = cast(method, rows.y.dtype)
    prepared = method.prepare(model)
    job = _Job(method.for_rows(prepared, rows, None), model, prepared, save)
    if state is not None:
        _check_resumable(job, state)
        job = _Job(method.for_rows(prepared, rows, state.carry), model, prepared, save)
        return job, eqx.tree_at(lambda state: state.time, state, end), rows, codes
    init_key, key = (None, None) if key is None else jax.random.split(stream(key, Stream.FILTER))
    carry = job.method.init(job.prepared, init_key)
    return job, State(carry, key, jnp.int32(0), end, jnp.int32(0), jnp.int32(-1)), rows, codes


_begin_compiled = compiled(_begin)


def _check_resumable(job: _Job, state: State) -> None:
    fresh = eqx.filter_eval_shape(job.method.init, job.prepared, state.key)
    try:
        chex.assert_trees_all_equal_shapes_and_dtypes(
            fresh, eqx.filter_eval_shape(lambda: state.carry)
        )
    except (AssertionError, ValueError) as error:
        raise ValueError(
            "`state` comes from another method, model size or precision than this call's. To "
            "change a size such as `n`, filter again from the first row."
        ) from error


def _advance(job: _Job, state: State, rows: Row, codes: Int[Array, " time"]) -> Result:
    length, every = len(codes), job.save.every
    keys = None if state.key is None else row_keys(state.key, state.rows, length)
    carry, records, infos = _run(job, state.carry, rows, keys)

    broken = ~jnp.isfinite(infos.log_likelihood)
    broken |= jnp.zeros(length, bool).at[::every].set(_is_broken(records))
    if every > 1:
        last = _MEANS_AND_VARIANCES.record(job.method.belief(carry))
        broken = broken.at[-1].set(broken[-1] | _is_broken(last))
    symptoms = first_failure(infos.status, flag(broken, Status.NOT_FINITE))
    cause, index = first_cause(job.model, rows, codes, symptoms)
    status = first_failure(state.status, cause)
    failed_at = jnp.where(state.status != 0, state.failed_at, state.rows + index)
    failed = (status != 0) & (state.rows + jnp.arange(length, dtype=jnp.int32) >= failed_at)

    terms = poison(infos.log_likelihood, failed)
    carry, failed_at = poison(carry, status != 0), jnp.where(status != 0, failed_at, -1)
    return Result(
        **poison(records, failed[::every]),
        log_likelihood=terms.sum(),
        log_likelihoods=terms,
        diagnostics=poison(infos.diagnostics | ratio_terms(job.model, rows, terms), failed),
        state=State(carry, state.key, state.rows + length, state.time, status, failed_at),
    )


def _is_broken(records: dict[str, Any]) -> Bool[Array, "..."]:
    # A diffuse prior makes variances infinite by design.
    return jnp.any(~jnp.isfinite(records["mean"]) | jnp.isnan(records["var"]), axis=-1)


def _run(job: _Job, carry: Any, rows: Row, keys: Keys | None) -> tuple[Any, dict[str, Any], Info]:
    length, every = len(rows.y), job.save.every

    def record(carry: Any) -> dict[str, Any]:
        return job.save.record(job.method.belief(carry))

    if every == 1:
        carry, (records, infos) = job.method.run(job.prepared, carry, rows, keys, record)
        return carry, records, infos

    def run_group(carry: Any, group: tuple[Row, Keys | None]) -> tuple[Any, tuple[Any, Info]]:
        carry, (_, infos) = job.method.run(job.prepared, carry, *group, lambda _: None)
        return carry, (record(carry), infos)

    # Each group ends on a saved row, so nothing is held for the rows in between.
    end = length - (length - 1) % every
    records, infos = [], []
    for first, last, size in [(0, 1, 1), (1, end, every), (end, length, length - end)]:
        if first < last:
            groups = split_into_blocks(take((rows, keys), slice(first, last)), size)
            carry, (saved, info) = checkpointed_scan(run_group, carry, groups)
            records += [saved] if first < end else []
            infos.append(join_blocks(info))
    return carry, concatenate(records), concatenate(infos)
