"""The cost of linear feedback on the linearised problem."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..numerics.linalg import sandwich
from ..numerics.loops import checkpointed_scan
from ..numerics.lyapunov import is_stable
from ..numerics.riccati import riccati_step, solve_riccati
from ..numerics.trees import all_finite, as_count, cast, compiled, float_type
from .closed_loop import as_feedback, as_policy
from .local import Local, linearise
from .noise import measure_noise
from .problem import Problem, require_problem
from .riccati import time_grid
from .survey import differences, survey


def cost(problem: Problem, policy: Any, *, steps: int = 1000) -> Float[Array, ""]:
    """The mean cost from x₀ ~ N(equilibrium, I), with the loop linearised at the equilibrium.

    That is ½ tr P, where P is the policy's own value matrix, plus what noise adds. With noise and
    an infinite horizon it is the cost per unit time, ½ tr ΣP. It is infinite if the loop is
    unstable over an infinite horizon, or if risk breaks it down.

    Args:
        problem: The problem.
        policy: A `Solution`, an `(m, d)` gain, or a function `policy(x, t)`.
        steps: The intervals in a finite horizon in continuous time. The error is of second order.

    Example:
        >>> problem = jf.control.Problem.linear(A=0.0, B=1.0, Q=4.0, R=1.0)
        >>> print(f"{jf.control.cost(problem, [[-1.0]]):.2f}")
        1.25
    """
    require_problem(problem)
    return _cost(problem, as_policy(problem, policy), as_count(steps, "steps"))


@compiled
def _cost(problem: Problem, policy: Any, steps: int) -> Float[Array, ""]:
    problem, policy = cast((problem, policy), float_type(problem, policy))
    problem, status, _ = measure_noise(problem, None)
    feedback, origin = as_feedback(problem, policy), jnp.zeros_like(problem.Q[0])

    found = survey(problem) if problem.is_external else None

    def loop_at(t: Any) -> tuple[Local, Array]:
        local = linearise(problem, t) if found is None else differences(problem, t, found.steps)
        return local, jax.jacfwd(feedback)(origin, t)

    times = time_grid(problem, steps)
    if problem.horizon is None:
        local, gain = loops = loop_at(times[0])
        total, drifts = _stationary_cost(problem, local, gain), local.drifts(problem)
    else:
        h = None if problem.is_discrete else times[1]
        loops = jax.vmap(loop_at)((times if h is None else times[1:] - h / 2)[::-1])
        total = _horizon_cost(problem, loops, h)
        drifts = jax.vmap(lambda local: local.drifts(problem))(loops[0]).any()
    valid = problem.has_valid_cost() & all_finite(loops) & ~drifts & (status == 0)
    valid &= found is None or found.resolved
    return jnp.where(valid, jnp.where(jnp.isnan(total), jnp.inf, total), jnp.nan)


def _stationary_cost(problem: Problem, local: Local, gain: Array) -> Float[Array, ""]:
    if problem.risk is None:
        value = local.value_of(problem, gain)
    else:
        closed, weight = local.closed_loop(gain), problem.Q + sandwich(gain.T, problem.R)
        value = jnp.where(
            is_stable(closed), solve_riccati(closed, -problem.aversion, weight), jnp.nan
        )
    return (jnp.sum(problem.intensity * value) if problem.is_noisy else value.trace()) / 2


def _horizon_cost(problem: Problem, loops: tuple[Local, Array], h: Array | None) -> Array:
    may_escape = problem.risk is not None

    def step_back(value: Array, loop: tuple[Local, Array]) -> tuple[Array, Array]:
        local, gain = loop
        system = local.closed_loop(gain), -problem.aversion, problem.Q + sandwich(gain.T, problem.R)
        earlier = riccati_step(value, *system, h, may_escape)
        return earlier, jnp.sum(problem.intensity * (earlier + value)) / 2

    value, noise_rates = checkpointed_scan(step_back, problem.terminal, loops)
    return (value.trace() + (0 if h is None else h * noise_rates.sum())) / 2
