"""The dual EnKF that moves its members only as far as the Riccati residual requires."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.integrators import runge_kutta
from ..numerics.linalg import invert_gram, invert_lower, matmul, sandwich, spectral_bound
from ..numerics.loops import checkpointed_scan, repeat_while
from ..numerics.random import require_key
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import all_positive, as_count, as_length, as_setting
from .discrete import solve_discrete
from .ensemble import (
    fewest_members,
    regress,
    require_members,
    terminal_root,
    white_points,
    working_temperature,
)
from .local import probe, reach, steering
from .marching import Moment, finish_horizon, make_clock, march
from .problem import Problem
from .riccati import time_grid
from .settling import MAX_STEPS, Flow, Reading, is_sound, settle
from .solution import AbstractController, Calls, Schedule

Matrix = Float[Array, "d d"]


class ResidualDualEnKF(AbstractController):
    """A deterministic dual EnKF, whose members stop at the solution and so have no step bias.

    With S the members' covariance, M = Cov(f(Y, 0), Y) and D = B R⁻¹ Bᵀ from m + 1 calls, the
    members move linearly so that, in the time to go,

        dS/dτ = Δ = D - M - Mᵀ - S Q S.

    Runge-Kutta steps have length pace / (ρ + κ), where ρ and κ bound the norms of Δ and of
    M + S Q S, in the coordinates that make S the identity. A noisy simulator gets Euler steps,
    many members and a time average instead. A discrete problem takes its own steps.

    Args:
        n: The number of members. By default d + 1 for `Problem.linear`, 2d for a black box, and
            the larger of 500 and 10·d for a noisy one. In discrete time, read d + m for d.
        tol: An infinite horizon ends when ρ ≤ tol·κ and the error left in P is under √tol. By
            default 1e-8, or 1e-4 in float32.
        temperature: As for `DualEnKF`.
        pace: By default 1.25, or 0.25 over a finite horizon.
        max_steps: The most adaptive or discrete steps.
        intervals: A finite horizon keeps a gain at the ends of this many.
        dt: Take Euler steps of this length. A noisy simulator always does, by default of 0.02.
        duration: How long Euler steps run in place of an infinite horizon.
        average_after: When Euler steps start to average S; for a noisy simulator, by default, after
            a quarter of `duration`.

    Example:
        >>> found = jf.control.solve(jf.control.ResidualDualEnKF(), jf.zoo.mass_spring_chain(2))
        >>> print(f"{found.value_matrix.trace():.2f}")
        3.43
    """

    n: int | None = eqx.field(static=True)
    tol: Float[Array, ""] | None
    temperature: Float[Array, ""] | None
    pace: Float[Array, ""] | None
    max_steps: int = eqx.field(static=True)
    intervals: int = eqx.field(static=True)
    dt: float | None = eqx.field(static=True)
    duration: float = eqx.field(static=True)
    average_after: float | None = eqx.field(static=True)

    def __init__(
        self,
        n: int | None = None,
        *,
        tol: Any = None,
        temperature: Any = None,
        pace: Any = None,
        max_steps: int = MAX_STEPS,
        intervals: int = 100,
        dt: float | None = None,
        duration: float = 20.0,
        average_after: float | None = None,
    ) -> None:
        self.n = None if n is None else as_count(n, "n", minimum=2)
        self.tol = as_setting(tol, "tol")
        self.temperature = as_setting(temperature, "temperature")
        self.pace = as_setting(pace, "pace")
        self.max_steps = as_count(max_steps, "max_steps")
        self.intervals = as_count(intervals, "intervals")
        self.dt = None if dt is None else as_length(dt, "dt")
        self.duration = as_length(duration, "duration")
        averaged = average_after is not None
        self.average_after = as_length(average_after, "average_after") if averaged else None

    def has_valid_settings(self) -> Any:
        return all_positive((self.tol, self.temperature, self.pace))

    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule:
        size, temperature = len(problem.Q), working_temperature(problem, self.temperature)
        if problem.is_discrete:
            return solve_discrete(problem, self.n, temperature, self.tol, self.max_steps)
        n = self.n or (max(500, 10 * size) if problem.is_sampled else fewest_members(problem, size))
        require_members(n, problem, with_inputs=False)
        members = _Members(problem, white_points(n, size, problem.Q.dtype), temperature)
        if problem.is_sampled:
            return self._march(members, require_key(key, self))
        if self.dt is not None:
            return self._march(members, None)
        return self._settle(members) if problem.horizon is None else self._cross_horizon(members)

    def _settle(self, members: "_Members") -> Schedule:
        problem, n, temperature = members.problem, len(members.points), members.temperature
        pace, (_, b) = 1.25 if self.pace is None else self.pace, probe(problem, 0, temperature)
        inputs = _Inputs.of(problem, b)

        def read(root: Matrix, t: Any = 0) -> Reading:
            return members.read(root, 0, inputs)

        def advance(root: Matrix, reading: Reading) -> Matrix:
            h = pace / (reading.speed + reading.rate)
            return runge_kutta(lambda root, t: read(root).motion, root, h, h, reading.motion)

        flow = Flow(read, advance, n + len(problem.R) + 1, 4 * n)
        return settle(problem, flow, temperature, self.tol, self.max_steps)

    def _cross_horizon(self, members: "_Members") -> Schedule:
        problem, temperature = members.problem, members.temperature
        pace, times = 0.25 if self.pace is None else self.pace, time_grid(problem, self.intervals)

        def read(root: Matrix, t: Array) -> Reading:
            return members.read(root, t, _Inputs.of(problem, probe(problem, t, temperature)[1]))

        def cross(state: tuple[Matrix, Array], start: Array) -> tuple[Any, Any]:
            # Time is counted within the interval, where the shortest steps still register.
            def unfinished(_: Array, state: tuple[Matrix, Array, Array]) -> Array:
                root, steps, done = state
                return (done < times[1]) & (steps < self.max_steps) & is_sound(root)

            def step(_: Array, state: tuple[Matrix, Array, Array]) -> tuple[Matrix, Array, Array]:
                root, steps, done = state
                reading = read(root, start - done)
                h, left = lax.stop_gradient(pace / (reading.speed + reading.rate)), times[1] - done
                root = runge_kutta(
                    lambda root, s: read(root, jnp.maximum(start - s, 0)).motion,
                    root,
                    done,
                    jnp.minimum(h, left),
                    reading.motion,
                )
                return root, steps + 1, jnp.where(h < left, done + h, times[1])

            root, steps, done = repeat_while(unfinished, step, self.max_steps, (*state, times[0]))
            root = jnp.where(is_sound(root), root, jnp.nan)
            return (root, steps), (root, steps, done < times[1])

        first, none = terminal_root(problem)[0], jnp.int32(0)
        _, (roots, steps, short) = checkpointed_scan(cross, (first, none), times[:0:-1])
        values = jax.vmap(invert_gram)(jnp.concatenate([first[None], roots]))
        probes = jax.vmap(lambda t: probe(problem, t, temperature))(times[::-1])
        gains = -jax.vmap(lambda b: steering(problem, b))(probes[1]) @ values
        probe_calls, dtype = len(problem.R) + 1, values.dtype
        calls = Calls(probe_calls * len(times), 4 * (len(members.points) + probe_calls), steps[-1])
        spent = probe_calls * jnp.arange(1, len(times) + 1, dtype=dtype)
        spent += calls.each * jnp.pad(steps, (1, 0)).astype(dtype)
        found = finish_horizon(problem, temperature, times, probes, gains, values, spent, calls)
        status = first_failure(found.verdict.status, flag(short.any(), Status.NOT_CONVERGED))
        return found._replace(verdict=found.verdict._replace(status=status))

    def _march(self, members: "_Members", key: PRNGKeyArray | None) -> Schedule:
        problem, average_after = members.problem, self.average_after
        if average_after is None and problem.is_sampled and problem.horizon is None:
            average_after = self.duration / 4
        clock = make_clock(problem, self.dt or 0.02, self.duration, average_after)

        def step(state: tuple[Matrix, Matrix], moment: Moment) -> tuple[Matrix, Matrix]:
            reading = members.read(state[0], moment.t, _Inputs.of(problem, moment.b), moment.key)
            root = state[0] + clock.h * reading.motion
            # A step that overshoots zero would otherwise pass for a valid covariance.
            root = jnp.where(is_sound(root), root, jnp.nan)
            return root, matmul(root, root.T)

        root, n = terminal_root(problem)[0], len(members.points)
        return march(
            problem, clock, members.temperature, step, (root, matmul(root, root.T)), n, key
        )


class _Inputs(NamedTuple):
    steering: Float[Array, "m d"]
    reach: Matrix

    @classmethod
    def of(cls, problem: Problem, b: Float[Array, "d m"]) -> "_Inputs":
        return cls(steering(problem, b), reach(problem, b))


class _Members(NamedTuple):
    problem: Problem
    points: Float[Array, "n d"]
    temperature: Float[Array, ""]

    def read(self, root: Matrix, t: Any, inputs: _Inputs, key: Any = None) -> Reading:
        scale, whitening = jnp.sqrt(self.temperature), invert_lower(root)
        a = matmul(whitening, regress(self.problem, self.points, scale * root, t, key)) / scale
        push, pull = sandwich(whitening, inputs.reach), sandwich(root.T, self.problem.Q)
        residual = a + a.T + pull - push
        # Half of the residual, taken as a triangle, keeps the root triangular.
        half = jnp.tri(len(root), dtype=root.dtype) - jnp.eye(len(root), dtype=root.dtype) / 2
        return Reading(
            residual,
            a - push,
            -matmul(matmul(inputs.steering, whitening.T), whitening),
            spectral_bound(residual),
            spectral_bound(a + pull),
            -matmul(root, half * residual),
        )
