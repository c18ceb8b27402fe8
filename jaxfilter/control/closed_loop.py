"""Running a problem under feedback."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Real

from ..models.coefficients import evaluate
from ..numerics.integrators import runge_kutta, stable_runge_kutta
from ..numerics.linalg import matvec, short_sum
from ..numerics.loops import checkpointed_scan
from ..numerics.random import Stream, normal, row_keys, split, stream
from ..numerics.trees import as_count, as_float, as_function, as_length, cast, compiled, float_type
from .marching import count_steps
from .policies import Policy
from .problem import Problem, require_problem
from .simulators import Sampler
from .solution import Solution

Feedback = Callable[[Array, Array], Array]


class Trajectory(eqx.Module):
    """A closed loop's `states` and `inputs` at `times`, and its `cost`, infinite on overflow."""

    times: Real[Array, "*batch time"]
    states: Float[Array, "*batch time d"]
    inputs: Float[Array, "*batch time m"]
    cost: Float[Array, "*batch"]


class Run(eqx.Module):
    """The steps of a rollout. In `training` they are never split, and the dynamics see t = 0."""

    problem: Problem
    steps: int = eqx.field(static=True)
    h: float = eqx.field(static=True)
    training: bool = eqx.field(static=True)

    def __init__(self, problem: Problem, duration: Any, dt: float, training: bool = False) -> None:
        if problem.is_discrete:
            duration, dt = as_count(duration, "duration"), 1
        elif isinstance(problem.dynamics, Sampler):
            dt = min(dt, problem.dynamics.dt)
        self.problem, self.training = problem, training
        self.steps = count_steps(duration, dt)
        self.h = duration / self.steps

    @property
    def calls(self) -> int:
        return self.steps * (1 if self.problem.is_discrete else 4) * (2 if self._stretch else 1)

    @property
    def _stretch(self) -> float:
        """The weight on the difference of two draws that gives the noise of a step of length h."""
        dynamics = self.problem.dynamics
        if not isinstance(dynamics, Sampler) or math.isclose(dynamics.dt, self.h):
            return 0.0
        return (math.sqrt(2 * dynamics.dt / self.h - 1) - 1) / 2

    def times(self) -> Real[Array, " time"]:
        if self.problem.is_discrete:
            return jnp.arange(self.steps + 1, dtype=jnp.int32)
        return jnp.linspace(0, self.steps * self.h, self.steps + 1, dtype=self.problem.Q.dtype)

    def __call__(
        self, feedback: Feedback, start: Float[Array, " d"], key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "steps d"], Float[Array, ""]]:
        """The state after each step, measured from the equilibrium, and the running cost."""
        problem = self.problem

        def advance(state: tuple[Array, Array], inputs: Any) -> tuple[Any, Array]:
            (x, total), (t, key) = state, inputs

            def rates(state: tuple[Array, Array], t: Array) -> tuple[Array, Array]:
                u = feedback(state[0], t)
                slope = self._field(state[0], 0 if self.training else t, u, key)
                return slope, problem.running_cost(state[0], u)

            if problem.is_discrete:
                x, spent = rates(state, t)
                return (x, total + spent), x
            if self.training:
                state = runge_kutta(rates, state, t, self.h)
            else:
                state = stable_runge_kutta(rates, state, t, self.h, problem.equilibrium[0])
            return state, state[0]

        keys = row_keys(key, 0, self.steps) if problem.is_noisy and key is not None else None
        first = start, jnp.zeros((), start.dtype)
        (_, total), states = checkpointed_scan(advance, first, (self.times()[:-1], keys))
        return states, total

    def _field(self, x: Array, t: Any, u: Array, key: PRNGKeyArray | None) -> Array:
        """The dynamics, with the noise that a step holds fixed."""
        problem, diffusion = self.problem, self.problem.diffusion
        if key is None:
            return problem.field(x, t, u)
        if diffusion is not None and not problem.is_sampled:
            noise = matvec(diffusion, normal(key, diffusion.shape[1:], x.dtype))
            return problem.field(x, t, u) + noise / math.sqrt(self.h)
        if not self._stretch:
            return problem.field(x, t, u, key)
        first, second = (problem.field(x, t, u, part) for part in split(key))
        return first + self._stretch * (first - second)


def rollout(
    problem: Problem,
    policy: Any,
    start: Any,
    duration: Any = None,
    *,
    dt: float = 0.01,
    key: Any = None,
) -> Trajectory:
    """Simulate the closed loop, by fourth-order Runge-Kutta steps on the state and the cost.

    Args:
        problem: The problem.
        policy: A `Solution`, an `(m, d)` gain about the equilibrium, or a function `policy(x, t)`.
        start: The state at t = 0.
        duration: By default the horizon. The terminal cost counts if the rollout ends there.
        dt: The longest step. It is split where the loop is too fast for it. A discrete problem
            takes its own.
        key: A random key, for a noisy problem.

    Example:
        >>> problem = jf.control.Problem.linear(A=0.0, B=1.0, Q=4.0, R=1.0)
        >>> print(f"{jf.control.rollout(problem, [[-2.0]], 1.0, 10.0).cost:.3f}")
        1.000
    """
    require_problem(problem)
    duration = problem.horizon if duration is None else duration
    if duration is None:
        raise ValueError("The horizon is infinite, so the rollout needs a `duration`.")
    duration = (as_count if problem.is_discrete else as_length)(duration, "duration")
    if problem.horizon is not None and duration > problem.horizon:
        raise ValueError(f"`duration` is {duration}, but the horizon ends at {problem.horizon}.")
    if problem.is_noisy and key is None:
        raise TypeError("A noisy rollout draws random numbers: pass `key=jax.random.key(0)`.")
    start = jnp.atleast_1d(as_float(start, "start"))
    if start.shape != problem.Q.shape[:1]:
        raise ValueError(f"`start` must be one state, ({len(problem.Q)},); got {start.shape}.")
    return _rollout(
        Run(problem, duration, as_length(dt, "dt")), as_policy(problem, policy), start, key
    )


def as_policy(problem: Problem, policy: Any) -> Callable[..., Any]:
    if isinstance(policy, Solution):
        policy = policy.policy
    if callable(policy):
        return as_function(policy, "policy", "x, t")
    gain = as_gain(problem, policy, "policy")
    return Policy(problem.equilibrium, jnp.zeros(1, gain.dtype), gain[None])


def as_gain(problem: Problem, gain: Any, name: str) -> Float[Array, "m d"]:
    gain, shape = jnp.atleast_2d(as_float(gain, name)), (len(problem.R), len(problem.Q))
    if gain.shape != shape:
        raise ValueError(f"A gain given as `{name}` must have shape {shape}; got {gain.shape}.")
    return gain


def as_feedback(problem: Problem, policy: Callable[..., Any]) -> Feedback:
    """`policy`, with the state and the input measured from the problem's equilibrium."""
    centre, rest = problem.equilibrium
    name = "`policy`, to match `R`,"
    return lambda x, t: evaluate(policy, name, rest.shape, x.dtype, centre + x, t) - rest


@compiled
def _rollout(run: Run, policy: Callable[..., Any], start: Array, key: Any) -> Trajectory:
    run, policy, start = cast((run, policy, start), float_type(run, policy, start))
    problem, times = run.problem, run.times()
    (centre, rest), feedback = problem.equilibrium, as_feedback(problem, policy)
    key = None if key is None else stream(key, Stream.SIMULATE)
    states, cost = run(feedback, start - centre, key)
    if problem.horizon is not None and math.isclose(run.steps * run.h, problem.horizon):
        cost += short_sum(states[-1] * matvec(problem.terminal, states[-1])) / 2
    states = jnp.concatenate([(start - centre)[None], states])
    inputs = eqx.filter_vmap(feedback)(states, times)
    cost = jnp.where(jnp.isnan(cost), jnp.inf, cost)
    return Trajectory(times, centre[None] + states, rest[None] + inputs, cost)
