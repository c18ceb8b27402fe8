"""Drawing states and observations from a model."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from ..distributions import Draw
from ..models import Model, Row
from ..models.faults import faulty_entry
from ..numerics.loops import branch, checkpointed_scan
from ..numerics.random import Stream, row_keys, split, stream
from ..numerics.status import Status, flag, poison, raise_if_failed
from ..numerics.trees import all_finite, as_count, compiled
from .data import Data, Unobserved, build_rows, first_cause, read_data


def simulate(
    model: Model,
    length: Any = None,
    *,
    key: Any,
    ts: Any = None,
    t0: Any = None,
    inputs: Any = None,
    throw: bool = True,
) -> tuple[Shaped[Array, "time ..."], Float[Array, "time m"]]:
    """Draw a path of states and its observations, under the same time rules as `filter`.

    Args:
        model: The model.
        length: The number of rows, or the times themselves.
        key: A random key. A filter given the same key draws different numbers.
        ts: The time of each row.
        t0: The time at which the prior holds.
        inputs: One input for each row.
        throw: Whether a failure raises `FilterError`. Otherwise the rows from it on are NaN.

    Returns:
        The states, `(T, d)` or for a finite chain `(T,)`, and the observations, `(T, m)`.

    Example:
        >>> xs, ys = jf.simulate(jf.zoo.lorenz96(), 100, key=jax.random.key(0))
        >>> xs.shape, ys.shape
        ((100, 40), (100, 40))
    """
    length, ts = read_length(length, ts, "simulate")
    xs, ys, status, row = draw_series(*read_data(model, Unobserved(length), ts, t0, inputs), key)
    if throw:
        raise_if_failed(status, row, partial(faulty_entry, model))
    return xs, ys


def read_length(length: Any, ts: Any, user: str) -> tuple[int, Any]:
    """The number of rows and their times, where `length` may be either."""
    if ts is None and np.ndim(length) > 0:
        length, ts = None, length
    if length is None:
        if ts is None or np.ndim(ts) != 1:
            raise TypeError(f"`{user}` needs a length, or a vector of times `ts`.")
        length = len(ts)
    return as_count(length, "length"), ts


@compiled
def draw_series(model: Model, data: Data, key: Any) -> tuple[Array, Array, Array, Array]:
    """The states, the observations, a status and its row."""
    model, rows, codes, _ = build_rows(model, data)
    prior_key, key = split(stream(key, Stream.SIMULATE))

    def keep(draw: Draw) -> tuple[Array, Array]:
        return draw.unweighted("simulate"), all_finite(draw)

    def step(x: Array, inputs: tuple[Row, PRNGKeyArray]) -> tuple[Array, tuple[Array, ...]]:
        row, key = inputs
        move_key, observe_key = split(key)
        moved, sound = branch(
            row.transition,
            lambda: keep(model.dynamics.propagate(move_key, x, row)),
            lambda: (x, all_finite(x)),
        )
        y, seen = keep(model.observation.draw(observe_key, moved, row))
        return moved, (moved[0], y[0], sound & seen)

    start, _ = keep(model.draw_prior(prior_key, 1))
    _, (xs, ys, sound) = checkpointed_scan(step, start, (rows, row_keys(key, 0, len(codes))))
    status, index = first_cause(model, rows, codes, flag(~sound, Status.NOT_FINITE))
    return (
        *poison((xs, ys), (status != 0) & (jnp.arange(len(codes), dtype=jnp.int32) >= index)),
        status,
        index,
    )
