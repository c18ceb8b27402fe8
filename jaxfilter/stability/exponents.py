"""Lyapunov exponents, of a signal and of a filter, by forward-mode differentiation."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..distributions import Gaussian
from ..distributions.weighted import AbstractWeighted
from ..filters import AbstractFilter
from ..inference.data import Data, build_rows, first_cause
from ..inference.propagation import without_observation
from ..models import Model, Row
from ..models.continuous import AbstractContinuousDynamics, Span
from ..models.faults import faulty_entry
from ..numerics.derivatives import depends_on, refuse_derivative
from ..numerics.linalg import diagonal, triangularise
from ..numerics.loops import branch, checkpointed_scan
from ..numerics.random import Stream, row_keys, split, stream
from ..numerics.status import Status, first_failure, flag, outcome, raise_if_failed
from ..numerics.trees import all_finite, as_count, compiled, is_float, is_traced
from .estimates import Estimate
from .quotients import (
    ratio,
)
from .twins import Running, draws_numbers, on_each_series, read_design, sized

_SETTLING, _BATCHES = 0.1, 16


class Exponents(eqx.Module):
    """The outcome of `lyapunov_exponents` or `almost_sure_rate`. It is not differentiable.

    Attributes:
        value: The exponents, largest first, or the one rate; per unit of time.
        standard_error: The error of each.
        samples: The same on each path, or for `lyapunov_exponents` on each stretch of the orbit.
        status: A `Status` code. After a failure the figures are NaN.
    """

    value: Float[Array, "..."]
    standard_error: Float[Array, "..."]
    samples: Float[Array, "..."]
    status: Int[Array, "*batch"]


def lyapunov_exponents(
    model: Any,
    length: Any = None,
    *,
    key: Any,
    count: int | None = None,
    ts: Any = None,
    t0: Any = None,
    inputs: Any = None,
    throw: bool = True,
) -> Exponents:
    """The rates at which nearby orbits of a map or a flow part, by QR iteration.

    The orbit starts from a draw of the prior, and its first tenth is left out. Noise is shared by
    the nearby orbits. A flow's tangents are orthogonalised after each of its own steps.

    Args:
        model: A `Model`, whose observation is left out, or a pair `(prior, dynamics)`.
        length: The number of rows, or the times themselves.
        key: A random key.
        count: How many of the largest exponents to find; by default all.
        ts: The time of each row.
        t0: The time at which the prior holds.
        inputs: One input for each row.
        throw: Whether a failure raises `FilterError`, where it is not traced.

    Example:
        >>> found = jf.stability.lyapunov_exponents(jf.zoo.cat_map(), 200, key=jax.random.key(0))
        >>> print(f"{found.value[0]:.4f} {found.value[1]:.4f}")
        0.9624 -0.9624
    """
    model = without_observation(model)
    if model.states is not None:
        raise TypeError(
            "A chain has no Lyapunov exponents. For its filter, use `almost_sure_rate`."
        )
    count = model.size if count is None else as_count(count, "count")
    if count > model.size:
        raise ValueError(f"`count` may be up to the {model.size} components; got {count}.")
    model, data = read_design(model, "lyapunov_exponents", length, ts, t0, inputs)
    found, row = _lyapunov(model, data, key, count)
    if throw:
        raise_if_failed(found.status, row)
    return _refusing_derivatives(found, model, "lyapunov_exponents")


def _settled(values: Array) -> Array:
    if len(values) < 4:
        raise ValueError(f"A rate needs 4 rows or more; got {len(values)}.")
    return values[max(round(_SETTLING * len(values)), 1) :]


@compiled
def _lyapunov(model: Model, data: Data, key: Any, count: int) -> tuple[Exponents, Array]:
    model, rows, codes, _ = build_rows(*lax.stop_gradient((model, data)))
    dynamics, (prior_key, frame_key, key) = model.dynamics, split(stream(key, Stream.STABILITY), 3)

    def pushed(move: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, frame, logs = state

        def along(tangent: Array) -> tuple[Array, Array]:
            return jax.jvp(
                lambda x: move(x[None]).unweighted("lyapunov_exponents")[0], (x,), (tangent,)
            )

        x, tangents = jax.vmap(along, out_axes=(None, 0))(frame)
        triangle, basis = triangularise(tangents)
        return x, basis.T, logs + jnp.log(diagonal(triangle))

    def advance(state: Any, row: Row, key: PRNGKeyArray) -> Any:
        if not isinstance(dynamics, AbstractContinuousDynamics):
            return pushed(lambda x: dynamics.propagate(key, x, row), state)

        move = dynamics.cross

        def cross(span: Span, state: Any) -> Any:
            span_key = jax.random.fold_in(key, span.number)
            return pushed(partial(move, span_key, row=row, span=span), state)

        return dynamics.cover(row, dynamics.count_steps(row), cross, state)

    def step(carry: tuple[Array, Array], inputs: tuple[Row, PRNGKeyArray]) -> tuple[Any, Any]:
        state = *carry, jnp.zeros(count, carry[0].dtype)
        x, frame, logs = branch(
            inputs[0].transition, lambda: advance(state, *inputs), lambda: state
        )
        return (x, frame), (logs, all_finite(x) & ~jnp.isnan(logs).any())

    x = model.draw_prior(prior_key, 1).points[0]
    frame = triangularise(jax.random.normal(frame_key, (count, len(x)), x.dtype))[1].T
    _, (logs, sound) = checkpointed_scan(step, (x, frame), (rows, row_keys(key, 0, len(codes))))
    status, row = first_cause(model, rows, codes, flag(~sound, Status.NOT_FINITE))
    logs, gaps = _settled(logs), _settled(rows.dt)
    batches = min(_BATCHES, len(gaps))
    stretch = jnp.arange(len(gaps)) * batches // len(gaps)
    sums, spans = (jax.ops.segment_sum(x, stretch, batches, True) for x in (logs, gaps))
    figures = *Estimate.of(sums.T, spans), sums / spans[:, None]
    return outcome(Exponents, figures, status), row


def almost_sure_rate(
    method: AbstractFilter,
    model: Model,
    length: Any = None,
    *,
    key: Any,
    ts: Any = None,
    t0: Any = None,
    inputs: Any = None,
    paths: int = 64,
    throw: bool = True,
) -> Exponents:
    """The rate at which a filter forgets a small change of its prior, on almost every path.

    A tangent is pushed through the filter's own steps and rescaled after each, so rounding does not
    limit the horizon. The first tenth of the rows is left out. For a chain this is the rate of
    total variation (Atar and Zeitouni 1997). With several closed classes it depends on the class
    that the state is in: see `samples`.

    The method must draw no random numbers. The other arguments are those of `forgetting`.

    Example:
        >>> model, key = jf.zoo.local_level(1.0, 2.0, 0.0, 1.0), jax.random.key(0)
        >>> print(f"{jf.stability.almost_sure_rate(jf.Kalman(), model, 200, key=key).value:.3f}")
        0.693
    """
    model, data = read_design(model, "almost_sure_rate", length, ts, t0, inputs)
    if model.is_diffuse:
        raise TypeError("`almost_sure_rate` simulates from the prior, so give it a finite `cov`.")
    method, count = sized(method, model, model, data, key), as_count(paths, "paths", minimum=2)
    found, row = _almost_sure(method, model, data, key, count)
    if throw:
        raise_if_failed(found.status, row, partial(faulty_entry, model))
    return _refusing_derivatives(found, model, "almost_sure_rate")


def _refusing_derivatives(found: Exponents, model: Model, user: str) -> Exponents:
    message = (
        f"`{user}` cannot be differentiated: the slope along one long path does not converge. Take "
        "differences at a fixed key, or use `poincare_constant`."
    )
    if not is_traced(model):
        return found
    return eqx.tree_at(lambda e: e.value, found, refuse_derivative(found.value, model, message))


@compiled
def _almost_sure(
    method: AbstractFilter, model: Model, data: Data, key: Any, count: int
) -> tuple[Exponents, Array]:
    method, model, data = lax.stop_gradient((method, model, data))

    def start(series: Data, key: PRNGKeyArray) -> tuple[Running, Any, Any]:
        running, zero = Running.on(method, model, series), jnp.zeros((), series.ys.dtype)

        if draws_numbers(running):
            raise TypeError(
                f"`almost_sure_rate` takes no filter that draws random numbers, as "
                f"{type(method).__name__} does here. Use `forgetting`."
            )

        def init(size: Array) -> Any:
            prior = _nudged(running.model.prior, size, key)
            return running.method.init(eqx.tree_at(lambda m: m.prior, running.model, prior))

        return running, *eqx.filter_jvp(init, (zero,), (zero + 1,))

    def run(series: Data, key: PRNGKeyArray) -> tuple[Array, Array]:
        running, carry, tangent = start(series, key)
        moving, rest = eqx.partition(carry, eqx.is_inexact_array)

        def step(state: tuple[Any, Any, Any], row: Row) -> tuple[Any, tuple[Array, Array]]:
            def advance(moving: Any) -> tuple[Any, Any]:
                carry, status = running.step(eqx.combine(moving, state[2]), row, None)
                moving, rest = eqx.partition(carry, eqx.is_inexact_array)
                return moving, (rest, status)

            moving, tangent, (rest, status) = jax.jvp(advance, state[:1], state[1:2], has_aux=True)
            size = jnp.stack(
                [jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(tangent)]
            ).max()
            tangent = jax.tree.map(lambda leaf: ratio(leaf, size), tangent)
            return (moving, tangent, rest), (
                jnp.log(size),
                first_failure(status, flag(size == 0, Status.UNDERFLOW)),
            )

        rows, tangent = (
            build_rows(model, series)[1],
            _seen_in_belief(running.method, moving, rest, tangent),
        )
        logs, symptoms = checkpointed_scan(step, (moving, tangent, rest), rows)[1]
        return -_settled(logs).sum() / _settled(rows.dt).sum(), symptoms

    def state(series: Data) -> Any:
        return start(series, jax.random.key(0))[1:]

    rates, status, row = on_each_series(run, model, model, data, key, count, state)
    figures = *Estimate.of(rates, jnp.ones_like(rates)), rates
    return outcome(Exponents, figures, status), row


def _seen_in_belief(method: AbstractFilter, moving: Any, rest: Any, tangents: Any) -> Any:
    """The tangents, with zeros for what a carry only keeps aside and would never forget."""
    leaves, structure = jax.tree.flatten(moving)

    def seen(index: int, tangent: Array | None) -> Array:
        def belief(leaf: Array) -> Any:
            changed = structure.unflatten([*leaves[:index], leaf, *leaves[index + 1 :]])
            return eqx.filter(method.belief(eqx.combine(changed, rest)), eqx.is_array)

        if tangent is None or not depends_on(belief, leaves[index]):
            return jnp.zeros_like(leaves[index])
        return tangent

    return structure.unflatten(map(seen, range(len(leaves)), structure.flatten_up_to(tangents)))


def _nudged(prior: Any, size: Array, key: PRNGKeyArray) -> Any:
    """The prior, moved by `size` in a random direction."""

    def shifted(leaf: Any) -> Any:
        return (
            leaf + size * jax.random.normal(key, leaf.shape, size.dtype) if is_float(leaf) else leaf
        )

    if isinstance(prior, Gaussian):
        return eqx.tree_at(lambda law: law.mean, prior, shifted(prior.mean))
    if isinstance(prior, AbstractWeighted):
        other = jax.nn.softmax(jax.random.normal(key, prior.weights.shape, size.dtype))
        return prior.with_weights(prior.weights + size * (other - prior.weights))
    return jax.tree.map(shifted, prior)
