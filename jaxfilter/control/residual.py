"""The dual EnKF that moves its members only as far as the Riccati residual requires."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.integrators import runge_kutta
from ..numerics.lapack import lower_half
from ..numerics.linalg import (
    cross,
    invert_gram,
    invert_lower,
    matmul,
    sandwich,
    spectral_bound,
)
from ..numerics.loops import checkpointed_scan, repeat_while
from ..numerics.random import require_key, split
from ..numerics.status import Status, flag
from ..numerics.trees import all_positive, as_count, as_length, as_setting
from .discrete import solve_discrete
from .ensemble import Heat, fewest_members, make_heat, require_members, terminal_root, white_points
from .horizon import Course, finish_horizon
from .local import reach, steering
from .marching import Moment, Stepping, make_clock, march
from .problem import Problem
from .riccati import time_grid
from .settling import MAX_STEPS, Flow, Reading, is_sound, settle
from .solution import AbstractController, Calls, Schedule
from .survey import probe

Matrix = Float[Array, "d d"]


class ResidualDualEnKF(AbstractController):
    """A deterministic dual EnKF, whose members stop at the solution and so have no step bias.

    With S the members' covariance, M = Cov(f(Y, 0), Y) and D = B R⁻¹ Bᵀ from further calls, the
    members move linearly so that, in the time to go,

        dS/dτ = Δ = D - M - Mᵀ - S Q S.

    Runge-Kutta steps have length pace / (ρ + κ), where ρ and κ bound the norms of Δ and of
    M + S Q S, in the coordinates that make S the identity. A noisy simulator gets one key
    for all its calls, which cancels the noise. A discrete problem takes its own steps.

    Args:
        n: The number of members. By default d + 1 for `Problem.linear` and 2d for a black box.
            In discrete time, read d + m for d.
        tol: An infinite horizon ends when ρ ≤ tol·κ and the error left in P is under √tol. By
            default 1e-8, or 1e-4 in float32.
        temperature: As for `DualEnKF`.
        pace: By default 1.25, or 0.25 over a finite horizon.
        max_steps: The most adaptive or discrete steps.
        intervals: A finite horizon keeps a gain at the ends of this many.
        dt: Take Euler steps of this length. A noisy simulator then gives each member its own noise,
            and the default `n` is the larger of 500 and 10·d.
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
        if averaged and dt is None:
            raise ValueError("`average_after` applies to Euler steps: give their length `dt`.")

    def has_valid_settings(self) -> Any:
        return all_positive((self.tol, self.temperature, self.pace))

    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule:
        # Euler steps give each member its own noise. Adaptive ones share a key, which cancels it.
        own_noise = problem.is_sampled and self.dt is not None
        size, heat = len(problem.Q), make_heat(problem, self.temperature, own_noise)
        if problem.is_discrete:
            return solve_discrete(heat, self.n, self.tol, self.max_steps)
        n = self.n or (max(500, 10 * size) if own_noise else fewest_members(problem, size))
        require_members(n, problem, with_inputs=False)
        members = _Members(heat, white_points(n, size, problem.Q.dtype))
        if self.dt is not None:
            return self._march(members, self.dt, require_key(key, self) if own_noise else None)
        return self._settle(members) if problem.horizon is None else self._cross_horizon(members)

    def _settle(self, members: "_Members") -> Schedule:
        heat, n, pace = members.heat, len(members.points), 1.25 if self.pace is None else self.pace
        inputs = _Inputs.of(heat.problem, heat.survey.local.b)

        def read(root: Matrix) -> Reading:
            return members.read(root, 0, inputs)

        def advance(root: Matrix, reading: Reading, caution: Array) -> tuple[Matrix, Array]:
            h = caution * pace / (reading.speed + reading.rate)
            moved = runge_kutta(lambda root, t: read(root).motion, root, h, h, reading.motion)
            if heat.problem.is_linear and self.pace is None:
                return moved, caution
            # A nonlinear fit adds stiffness that κ misses. A step at the limit gets nowhere.
            made, meant = (
                part / reading.spread[:, None] for part in (moved - root, h * reading.motion)
            )
            stuck = jnp.sum(made * meant) < 0.05 * jnp.sum(meant**2)
            return moved, jnp.where(stuck, 0.7 * caution, jnp.minimum(1.02 * caution, 1))

        return settle(heat, Flow(read, advance, n, 4 * n), self.tol, self.max_steps)

    def _cross_horizon(self, members: "_Members") -> Schedule:
        problem, survey, _ = members.heat
        pace, times = 0.25 if self.pace is None else self.pace, time_grid(problem, self.intervals)

        def read(root: Matrix, t: Array) -> Reading:
            return members.read(root, t, _Inputs.of(problem, probe(problem, t, survey.steps)[1]))

        def span(state: tuple[Matrix, Array], start: Array) -> tuple[Any, Any]:
            # Time is counted within the interval, where the shortest steps still register.
            def unfinished(_: Array, state: tuple[Matrix, Array, Array]) -> Array:
                root, steps, done = state
                return (done < times[1]) & (steps < self.max_steps) & is_sound(root)

            def motion(root: Matrix, done: Array) -> Matrix:
                return read(root, jnp.maximum(start - done, 0)).motion

            def step(_: Array, state: tuple[Matrix, Array, Array]) -> tuple[Matrix, Array, Array]:
                root, steps, done = state
                reading = read(root, start - done)
                h, left = lax.stop_gradient(pace / (reading.speed + reading.rate)), times[1] - done
                root = runge_kutta(motion, root, done, jnp.minimum(h, left), reading.motion)
                return root, steps + 1, jnp.where(h < left, done + h, times[1])

            root, steps, done = repeat_while(unfinished, step, self.max_steps, (*state, times[0]))
            root = jnp.where(is_sound(root), root, jnp.nan)
            return (root, steps), (root, steps, done < times[1])

        first, none = terminal_root(problem)[0], jnp.int32(0)
        _, (roots, steps, short) = checkpointed_scan(span, (first, none), times[:0:-1])
        values = jax.vmap(invert_gram)(jnp.concatenate([first[None], roots]))
        probes = jax.vmap(lambda t: probe(problem, t, survey.steps))(times[::-1])
        gains = -jax.vmap(lambda b: steering(problem, b))(probes[1]) @ values
        probe_calls, dtype = len(problem.R) + 1, values.dtype
        calls = Calls(probe_calls * len(times), 4 * (len(members.points) + probe_calls), steps[-1])
        spent = probe_calls * jnp.arange(1, len(times) + 1, dtype=dtype)
        spent += calls.each * jnp.pad(steps, (1, 0)).astype(dtype)
        course, status = (
            Course(times, probes, gains, values, spent),
            flag(short.any(), Status.NOT_CONVERGED),
        )
        return finish_horizon(members.heat, course, calls, members.place(roots[-1])[2], status)

    def _march(self, members: "_Members", dt: float, key: PRNGKeyArray | None) -> Schedule:
        problem, average_after = members.heat.problem, self.average_after
        if average_after is None and key is not None and problem.horizon is None:
            average_after = self.duration / 4
        clock = make_clock(problem, dt, self.duration, average_after)

        def step(state: tuple[Matrix, Matrix], moment: Moment) -> tuple[Matrix, Matrix]:
            reading = members.read(state[0], moment.t, _Inputs.of(problem, moment.b), moment.key)
            root = state[0] + clock.h * reading.motion
            # A step that overshoots zero would otherwise pass for a valid covariance.
            root = jnp.where(is_sound(root), root, jnp.nan)
            return root, matmul(root, root.T)

        root, n = terminal_root(problem, clock.h)[0], len(members.points)
        stepping = Stepping(step, n, (0, 0), 1.0, lambda state: members.place(state[0])[2])
        return march(members.heat, clock, stepping, (root, matmul(root, root.T)), key)


class _Inputs(NamedTuple):
    steering: Float[Array, "m d"]
    reach: Matrix

    @classmethod
    def of(cls, problem: Problem, b: Float[Array, "d m"]) -> "_Inputs":
        return cls(steering(problem, b), reach(problem, b))


class _Members(NamedTuple):
    heat: Heat
    points: Float[Array, "n d"]

    def place(self, root: Matrix) -> tuple[Float[Array, "n d"], Any, Float[Array, " d"]]:
        """The members, the square root of their temperature, and how far they reach."""
        members = matmul(self.points, root.T)
        extents = jnp.abs(members).max(axis=0)
        scale = self.heat.scale(extents)
        return scale * members, scale, scale * extents

    def read(self, root: Matrix, t: Any, inputs: _Inputs, key: Any = None) -> Reading:
        problem, n, whitening = self.heat.problem, len(self.points), invert_lower(root)
        members, scale, spread = self.place(root)
        keys, unforced = None if key is None else split(key, n), jnp.zeros_like(problem.R[0])
        slopes = jax.vmap(problem.field, (0, None, None, 0))(members, t, unforced, keys)
        a = matmul(whitening, cross(slopes, self.points)) / (scale * (n - 1))
        push, pull = sandwich(whitening, inputs.reach), sandwich(root.T, problem.Q)
        residual = a + a.T + pull - push
        return Reading(
            residual,
            a - push,
            -matmul(matmul(inputs.steering, whitening.T), whitening),
            spectral_bound(residual),
            spectral_bound(a + pull),
            -matmul(root, lower_half(residual)),
            spread,
        )
