"""The model-based reference."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.loops import checkpointed_scan
from ..numerics.riccati import riccati_flow, solve_riccati
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import all_finite, as_count
from .problem import Problem
from .solution import AbstractController, Schedule


class Riccati(AbstractController):
    """Solve the Riccati equation of the dynamics, linearised by autodiff at the equilibrium.

    With D = B R⁻¹ Bᵀ and τ the time to go, dP/dτ = AᵀP + PA + Q - PDP, and the gain is -R⁻¹BᵀP.
    An infinite horizon gives the stabilising solution of the algebraic equation. The method
    reads derivatives rather than samples, so it counts no simulator calls.

    Args:
        steps: The number of intervals in a finite horizon. The gains at their ends are exact
            for time-invariant dynamics, and otherwise second-order accurate.
    """

    steps: int = eqx.field(static=True)

    def __init__(self, steps: int = 200) -> None:
        self.steps = as_count(steps, "steps")

    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule:
        dtype = problem.Q.dtype
        if problem.horizon is None:
            times = jnp.zeros(1, dtype)
            a, b = _linearise(problem, times[0])
            value, found = solve_riccati(a, b @ problem.steering(b), problem.Q)
            values, status = value[None], flag(~found & all_finite((a, b)), Status.NOT_STABILISED)
        else:
            times = jnp.linspace(0, problem.horizon, self.steps + 1, dtype=dtype)
            values, status = _integrate(problem, times), jnp.int32(Status.OK)

        def read_off(t: Array, value: Array) -> tuple[Array, Array]:
            (a, b), (x, u) = _linearise(problem, t), map(jnp.zeros_like, problem.equilibrium)
            return -problem.steering(b) @ value, problem.drifts(problem.field(x, t, u), a, b)

        gains, drifting = jax.vmap(read_off)(times, values)
        status = first_failure(flag(drifting.any(), Status.NOT_EQUILIBRIUM), status)
        history = {"gain": gains[::-1], "simulator_calls": jnp.zeros_like(times)}
        return Schedule(times, gains, values[0], 0, history, status)


def _linearise(problem: Problem, t: Any) -> tuple[Float[Array, "d d"], Float[Array, "d m"]]:
    x, u = map(jnp.zeros_like, problem.equilibrium)
    return jax.jacfwd(problem.field, argnums=(0, 2))(x, t, u)


def _integrate(problem: Problem, times: Float[Array, " time"]) -> Float[Array, "time d d"]:
    def step_back(value: Array, middle: Array) -> tuple[Array, Array]:
        a, b = _linearise(problem, middle)
        value = riccati_flow(a, b @ problem.steering(b), problem.Q, times[1])(value)
        return value, value

    _, values = checkpointed_scan(step_back, problem.terminal, (times[1:] - times[1] / 2)[::-1])
    return jnp.concatenate([values[::-1], problem.terminal[None]])
