"""Marching an ensemble backward in fixed steps, and reading gains off its covariances."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..numerics.linalg import cholesky, diagonal, invert_gram, matmul, small_cholesky
from ..numerics.loops import checkpointed_scan, join_blocks, split_into_blocks
from ..numerics.lyapunov import is_stable
from ..numerics.random import coarse_normal, draw_words, row_keys, split
from ..numerics.riccati import riccati_flow, solve_riccati
from ..numerics.status import Status, first_failure, flag
from .audit import audit, relative_residual
from .ensemble import Heat, terminal_root
from .horizon import Course, finish_horizon
from .local import reach, steering
from .problem import Problem
from .solution import Calls, Schedule
from .survey import probe

_MAX_STEPS = 10**7
_DRAWS_AT_ONCE = 2**19
_TRANSIENT_POINTS = 16
_MOST_TRANSIENT = 0.1


class Clock(NamedTuple):
    """`steps` steps of length `h`, the first `unaveraged` of which stay out of any average."""

    steps: int
    h: float
    unaveraged: int | None


class Moment(NamedTuple):
    """What a step starts with: the time, B, white noise, and a key for a noisy simulator."""

    t: Float[Array, ""]
    b: Float[Array, "d m"]
    noise: Float[Array, "k n"]
    key: PRNGKeyArray | None


def count_steps(span: float, dt: float) -> int:
    steps = max(math.ceil(span / dt - 1e-6), 1)
    if steps > _MAX_STEPS:
        raise ValueError(f"That would take {steps:,} steps, over the limit of {_MAX_STEPS:,}.")
    return steps


def make_clock(problem: Problem, dt: float, duration: float, average_after: float | None) -> Clock:
    span = problem.horizon or duration
    steps = count_steps(span, dt)
    if average_after is None:
        return Clock(steps, span / steps, None)
    if problem.horizon is not None:
        raise ValueError("`average_after` needs an infinite horizon: a finite one never settles.")
    if average_after >= span:
        raise ValueError(f"`average_after` must be below `duration`, {span}; got {average_after}.")
    return Clock(steps, span / steps, count_steps(average_after, span / steps))


class Stepping(NamedTuple):
    """A method in fixed steps.

    Attributes:
        step: `step(state, moment)` gives the next state, whose last part estimates P⁻¹.
        calls: The simulator calls in a step.
        noise_shape: The white noise that a step needs.
        longest: The longest sound step, in time constants of the fastest closed-loop mode.
        spread: `spread(state)` gives the size of each component among the members.
    """

    step: Callable[[Any, Moment], Any]
    calls: int
    noise_shape: tuple[int, int]
    longest: float
    spread: Callable[[Any], Array]


def march(
    heat: Heat, clock: Clock, stepping: Stepping, start: tuple[Any, ...], key: PRNGKeyArray | None
) -> Schedule:
    (problem, survey, _), steps = heat, clock.steps
    local, dtype, finite = survey.local, problem.Q.dtype, problem.horizon is not None
    times = jnp.linspace(problem.horizon or 0, 0, steps + 1, dtype=dtype)
    taken, spread = jnp.arange(steps + 1, dtype=dtype), stepping.spread

    def invert(cov: Array) -> Array:
        return invert_gram(small_cholesky(cov))

    def too_long(gain: Array, cov: Array) -> Array:
        # The members move by the second, which has the loop's rates once the gain is right.
        rates = jnp.stack([local.closed_loop(gain), local.a + matmul(cov, problem.Q)])
        short = jax.vmap(lambda a: is_stable(clock.h / stepping.longest * a, discrete=True))(rates)
        return flag(~short.all(), Status.STEP_TOO_LONG)

    if finite:
        probes = jax.vmap(lambda t: probe(problem, t, survey.steps))(times)
        end, cov, values = _run(problem, clock, stepping, start, times, probes[1][:-1], key, invert)
        gains = -jax.vmap(lambda b: steering(problem, b))(probes[1]) @ values
        probe_calls = len(problem.R) + 1
        course = Course(
            times[::-1], probes, gains, values, stepping.calls * taken + probe_calls * (taken + 1)
        )
        calls = Calls(stepping.calls * steps + probe_calls * (steps + 1))
        return finish_horizon(heat, course, calls, spread(end), too_long(gains[-1], cov))

    pull = -steering(problem, local.b)
    end, cov, gains = _run(
        problem, clock, stepping, start, times, local.b, key, lambda cov: matmul(pull, invert(cov))
    )
    value = invert_gram(cholesky(cov))
    gain = matmul(pull, value)
    verdict = audit(problem, survey, gain[None], spread(end))
    unsettled = flag(~_forgets_start(heat, clock), Status.NOT_CONVERGED)
    return Schedule(
        times[-1:],
        gain[None],
        value[None],
        Calls(survey.calls + stepping.calls * steps),
        {"gain": gains, "simulator_calls": survey.calls + stepping.calls * taken},
        verdict._replace(status=first_failure(verdict.status, too_long(gain, cov), unsettled)),
        relative_residual(problem, local, value),
    )


def _run(
    problem: Problem,
    clock: Clock,
    stepping: Stepping,
    start: Any,
    times: Float[Array, " time"],
    b: Float[Array, "*steps d m"],
    key: PRNGKeyArray | None,
    record: Callable[[Array], Array],
) -> tuple[Any, Array, Array]:
    """The last state and averaged covariance, and `record` of that average at every time."""
    # Drawing for a block of steps at once makes a small ensemble twice as fast.
    most = max(_DRAWS_AT_ONCE // max(math.prod(stepping.noise_shape), 1), 1)
    size = next(size for size in range(min(most, 64), 0, -1) if clock.steps % size == 0)
    averaged = jnp.arange(1, clock.steps + 1, dtype=times.dtype) - (clock.unaveraged or clock.steps)
    varying = b.ndim == 3

    def advance(carry: tuple[Any, Array], inputs: Any) -> tuple[Any, Array]:
        (state, mean), (t, own_b, words, key, earlier) = carry, inputs
        noise = coarse_normal(words, stepping.noise_shape, t.dtype)
        moment = Moment(t, own_b if varying else b, noise, key)
        state = stepping.step(state, moment)
        mean = state[-1] + earlier / (earlier + 1) * (mean - state[-1])
        return (state, mean), mean

    def advance_block(carry: Any, block: Any) -> tuple[Any, Array]:
        (times, b, earlier), key = block
        words, keys = jnp.zeros((size, 0), jnp.uint32), None
        if key is not None:
            noise_key, simulator_key = split(key)
            words = draw_words(noise_key, size, stepping.noise_shape)
            keys = split(simulator_key, size) if problem.is_sampled else None
        carry, covs = lax.scan(advance, carry, (times, b, words, keys, earlier))
        return carry, jax.vmap(record)(covs)

    blocks = split_into_blocks((times[:-1], b if varying else None, jnp.maximum(averaged, 0)), size)
    keys = None if key is None else row_keys(key, 0, clock.steps // size)
    (end, cov), records = checkpointed_scan(advance_block, (start, start[-1]), (blocks, keys))
    return end, cov, jnp.concatenate([record(start[-1])[None], join_blocks(records)])


def _forgets_start(heat: Heat, clock: Clock) -> Bool[Array, ""]:
    """Whether an exact run of this length, on the local model, would end near its limit."""
    problem, local = heat.problem, heat.survey.local
    first = invert_gram(terminal_root(problem, clock.h)[0])
    a, d, q, first, pull = lax.stop_gradient(
        (local.a, reach(problem, local.b), problem.Q, first, steering(problem, local.b))
    )
    points = 1 if clock.unaveraged is None else _TRANSIENT_POINTS
    stride = clock.steps / points
    flow = riccati_flow(a, d, q, jnp.asarray(stride * clock.h, a.dtype))
    _, values = lax.scan(lambda value, _: (flow(value), flow(value)), first, length=points)
    window = values[max(math.ceil((clock.unaveraged or clock.steps) / stride - 1e-6), 1) - 1 :]
    limit = solve_riccati(a, d, q)
    units = lax.rsqrt(diagonal(values[-1]))[None, :]
    ours, best = (matmul(pull, value) * units for value in (window.mean(axis=0), limit))
    return jnp.linalg.norm(ours - best) <= _MOST_TRANSIENT * jnp.linalg.norm(best)
