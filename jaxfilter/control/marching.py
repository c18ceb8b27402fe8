"""Marching an ensemble backward in fixed steps, and reading gains off its covariances."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.linalg import cholesky, identity_like, invert_gram, matmul, small_cholesky
from ..numerics.loops import checkpointed_scan, join_blocks, split_into_blocks
from ..numerics.lyapunov import is_stable
from ..numerics.random import coarse_normal, row_keys, split
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import all_finite
from .audit import audit, close_up, relative_residual
from .ensemble import terminal_root
from .local import Local, probe, steering, survey_calls
from .problem import Problem
from .solution import Calls, Schedule

State = TypeVar("State", bound=tuple[Any, ...])

_MAX_STEPS = 10**7
_DRAWS_AT_ONCE = 2**17
# The start alone, with no running cost at all, leaves a loop just short of one time constant.
_FEWEST_TIME_CONSTANTS = 1.1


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


def march(
    problem: Problem,
    clock: Clock,
    temperature: Float[Array, ""],
    step: Callable[[State, Moment], State],
    start: State,
    step_calls: int,
    key: PRNGKeyArray | None,
    noise_shape: tuple[int, int] = (0, 0),
) -> Schedule:
    """`step(state, moment)` gives the next state, whose last part estimates P⁻¹."""
    steps, dtype, finite = clock.steps, problem.Q.dtype, problem.horizon is not None
    times = jnp.linspace(problem.horizon or 0, 0, steps + 1, dtype=dtype)
    probes = jax.vmap(lambda t: probe(problem, t, temperature))(times if finite else times[:1])
    inputs = probes[1][:-1] if finite else probes[1][0]
    covs = _covariances(step, start, times[:-1], inputs, key, noise_shape, problem.is_sampled)
    if clock.unaveraged is not None:
        window = jnp.cumsum(covs[clock.unaveraged :], axis=0)
        counts = jnp.arange(1, len(window) + 1, dtype=dtype)[:, None, None]
        covs = covs.at[clock.unaveraged :].set(window / counts)
    values = jax.vmap(lambda cov: invert_gram(small_cholesky(cov)))(covs)
    gains = -jax.vmap(lambda b: steering(problem, b))(probes[1]) @ values

    probe_calls, taken = len(problem.R) + 1, jnp.arange(steps + 1, dtype=dtype)
    spent = step_calls * taken + probe_calls * (taken + 1 if finite else 1)
    total = step_calls * steps + probe_calls * len(probes[1])
    if finite:
        parts = times[::-1], probes, gains, values, spent, Calls(total)
        return finish_horizon(problem, temperature, *parts)

    root = cholesky(covs[-1])
    local, spread = close_up(problem, temperature, root)
    gain = -matmul(steering(problem, probes[1][0]), invert_gram(root))
    verdict = audit(problem, local, gain[None], spread)
    margin = _FEWEST_TIME_CONSTANTS / (steps * clock.h) * identity_like(root)
    slow = ~is_stable(local.closed_loop(gain) + margin)
    return Schedule(
        times[-1:],
        gain[None],
        invert_gram(root)[None],
        Calls(total + survey_calls(problem)),
        {"gain": gains, "simulator_calls": spent},
        verdict._replace(status=first_failure(verdict.status, flag(slow, Status.NOT_CONVERGED))),
        relative_residual(problem, local, values[-1]),
    )


def _covariances(
    step: Callable[[State, Moment], State],
    start: State,
    times: Float[Array, " steps"],
    b: Float[Array, "*steps d m"],
    key: PRNGKeyArray | None,
    noise_shape: tuple[int, int],
    sampled: bool,
) -> Float[Array, "time d d"]:
    # Drawing for a block of steps at once makes a small ensemble twice as fast.
    most = max(_DRAWS_AT_ONCE // max(math.prod(noise_shape), 1), 1)
    size = next(size for size in range(min(most, 64), 0, -1) if len(times) % size == 0)
    varying = b.ndim == 3

    def advance(state: State, moment: Any) -> tuple[State, Array]:
        state = step(state, moment if varying else moment._replace(b=b))
        return state, state[-1]

    def advance_block(state: State, block: Any) -> tuple[State, Array]:
        (times, b), key = block
        noise, keys = jnp.zeros((size, *noise_shape), times.dtype), None
        if key is not None:
            noise_key, simulator_key = split(key)
            noise = coarse_normal(noise_key, noise.shape, noise.dtype)
            keys = split(simulator_key, size) if sampled else None
        return lax.scan(advance, state, Moment(times, b, noise, keys))

    blocks = split_into_blocks((times, b if varying else None), size)
    keys = None if key is None else row_keys(key, 0, len(times) // size)
    covs = join_blocks(checkpointed_scan(advance_block, start, (blocks, keys))[1])
    return jnp.concatenate([start[-1][None], covs])


def finish_horizon(
    problem: Problem,
    temperature: Float[Array, ""],
    times: Array,
    probes: tuple[Float[Array, "time d"], Float[Array, "time d m"]],
    gains: Float[Array, "time m d"],
    values: Float[Array, "time d d"],
    spent: Float[Array, " time"],
    calls: Calls,
) -> Schedule:
    """The schedule of a finite horizon, from results in the order found: the last time first."""
    root, can_start = terminal_root(problem)
    root = jnp.where(all_finite(values), cholesky(jnp.linalg.inv(values[-1])), root)
    local, spread = close_up(problem, temperature, root)
    verdict = audit(problem, local, gains, spread)
    drifting = jax.vmap(lambda rest, b: Local(rest, local.a, b).drifts(problem))(*probes)
    status = first_failure(
        flag(~can_start, Status.INVALID_COST),
        flag(~all_finite(probes), Status.NOT_FINITE),
        flag(drifting.any(), Status.NOT_EQUILIBRIUM),
        verdict.status,
    )
    calls = Calls(calls.fixed + survey_calls(problem), calls.each, calls.steps)
    history = {"gain": gains, "simulator_calls": spent}
    return Schedule(
        times, gains[::-1], values[::-1], calls, history, verdict._replace(status=status)
    )
