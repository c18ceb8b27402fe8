"""Running a filter on series that are simulated from a model, many at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from ..filters import AbstractFilter, Info
from ..filters.base import Key
from ..inference.data import Data, Unobserved, build_rows, first_cause, read_data
from ..inference.filtering import sized_for
from ..inference.simulation import draw_series, read_length
from ..models import Model, Row
from ..numerics.loops import map_in_chunks
from ..numerics.random import Stream, row_keys, stream
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import cast, describe, is_traced


class Running(NamedTuple):
    """A method and a model, both ready for some rows."""

    method: AbstractFilter
    model: Model

    @classmethod
    def on(cls, method: AbstractFilter, model: Model, data: Data) -> "Running":
        model, rows, *_ = build_rows(model, data)
        method = cast(method, rows.y.dtype)
        prepared = method.prepare(model)
        return cls(method.for_rows(prepared, rows, None), prepared)

    def step(self, carry: Any, row: Row, key: Key) -> tuple[Any, Int[Array, ""]]:
        carry, info = self.method.step(self.model, carry, row, key)
        return carry, _status(info)


def _status(info: Info) -> Int[Array, ""]:
    return first_failure(info.status, flag(~jnp.isfinite(info.log_likelihood), Status.NOT_FINITE))


def read_design(
    model: Model, user: str, length: Any, ts: Any, t0: Any, inputs: Any
) -> tuple[Model, Data]:
    """The model, and rows without observations, under the rules of `simulate`."""
    length, ts = read_length(length, ts, user)
    return read_data(model, Unobserved(length), ts, t0, inputs)


def sized(method: Any, model: Model, truth: Model, data: Data, key: Any) -> AbstractFilter:
    """The method, with any sizes that it would choose on one series."""
    if not isinstance(method, AbstractFilter):
        raise TypeError(f"`method` must be a filter such as jf.Wonham(); got {describe(method)}.")
    if type(method).sized is AbstractFilter.sized or is_traced((model, truth, data, key)):
        return method
    return sized_for(method, model, data._replace(ys=draw_series(truth, data, key)[1]), None)


def draws_numbers(running: Running) -> bool:
    """Whether the method cannot start without a key."""
    try:
        eqx.filter_eval_shape(lambda: running.method.init(running.model))
    except TypeError:
        eqx.filter_eval_shape(lambda: running.method.init(running.model, jax.random.key(0)))
        return True
    return False


def on_each_series(
    run: Callable[[Data, PRNGKeyArray], tuple[Any, Int[Array, " time"]]],
    model: Model,
    truth: Model,
    data: Data,
    key: Any,
    count: int,
    state: Callable[[Data], Any],
) -> tuple[Any, Int[Array, ""], Int[Array, ""]]:
    """`run(series, key)`, which also gives each row's status, on series drawn from `truth`.

    Returns the stacked outputs, and the status and row of the earliest failure. `state` builds what
    a run holds, for its size.
    """

    def one(key: PRNGKeyArray) -> tuple[Any, Array, Array]:
        _, ys, drawn, drawn_at = draw_series(truth, data, key)
        outputs, symptoms = run(data._replace(ys=ys), stream(key, Stream.FILTER))
        checked, rows, codes, _ = build_rows(model, data._replace(ys=ys))
        status, row = first_cause(checked, rows, codes, symptoms)
        early = (drawn != 0) & ((status == 0) | (drawn_at <= row))
        status, row = jnp.where(early, drawn, status), jnp.where(early, drawn_at, row)
        return outputs, status, jnp.where(status != 0, row, len(ys))

    keys = row_keys(stream(key, Stream.STABILITY), 0, count)
    held = eqx.filter_eval_shape(
        lambda: state(data._replace(ys=draw_series(truth, data, keys[0])[1]))
    )
    size = sum(8 * leaf.size for leaf in jax.tree.leaves(held) if hasattr(leaf, "shape"))
    outputs, statuses, rows = map_in_chunks(one, keys, size + 8 * len(data.ys))
    first = jnp.argmin(rows)
    return outputs, statuses[first], jnp.where(statuses[first] != 0, rows[first], -1)
