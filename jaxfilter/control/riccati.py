"""The model-based methods: linearise, then solve the Riccati equation."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.loops import checkpointed_scan
from ..numerics.riccati import RiccatiFlow, riccati_flow, solve_riccati
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import all_finite, all_positive, as_count, as_setting, take
from .audit import audit, relative_residual
from .local import Local, fine_temperature, linearise, reach, survey, survey_calls, survey_spread
from .problem import Problem
from .solution import AbstractController, Calls, Schedule


class Riccati(AbstractController):
    """Solve the Riccati equation of the dynamics, linearised by autodiff at the equilibrium.

    With D = B R⁻¹ Bᵀ - θΣ and τ the time to go, dP/dτ = AᵀP + PA + Q - PDP, and the gain is
    -R⁻¹BᵀP. In discrete time, P ← Q + AᵀP(I + DP)⁻¹A. An infinite horizon gives the stabilising
    solution of the algebraic equation. The method reads derivatives, and counts no calls for them.

    Args:
        steps: The number of intervals in a finite horizon in continuous time. The gains at their
            ends are exact for time-invariant dynamics, and otherwise second-order accurate.
    """

    steps: int = eqx.field(static=True)

    def __init__(self, steps: int = 200) -> None:
        self.steps = as_count(steps, "steps")

    @property
    def model_free(self) -> bool:
        return False

    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule:
        return _solve(problem, lambda t: linearise(problem, t), self.steps, 0, None)


class IdentifyThenSolve(AbstractController):
    """Estimate A and B from a few calls near the equilibrium, and solve their Riccati equation.

    This is the baseline that any model-free method must be held against. It is exact for a linear
    simulator, since the calls share a key that cancels additive noise.

    Args:
        temperature: The calls spread as N(0, temperature·P_T⁻¹). By default it is as small as the
            precision allows.
        steps: As for `Riccati`. A finite horizon is identified anew at each step.
    """

    temperature: Float[Array, ""] | None
    steps: int = eqx.field(static=True)

    def __init__(self, temperature: Any = None, steps: int = 200) -> None:
        self.temperature = as_setting(temperature, "temperature")
        self.steps = as_count(steps, "steps")

    def has_valid_settings(self) -> Any:
        return all_positive(self.temperature)

    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule:
        fine = fine_temperature(problem)
        temperature = fine if self.temperature is None else self.temperature
        spread, calls = survey_spread(problem, temperature), survey_calls(problem)
        found = _solve(
            problem, lambda t: survey(problem, t, temperature), self.steps, calls, spread
        )
        if self.temperature is None or problem.is_linear:
            return found
        # A model fitted over a wide spread can differ from the one at the equilibrium.
        status = audit(problem, survey(problem, 0, fine), found.gains).status
        verdict = found.verdict._replace(status=first_failure(found.verdict.status, status))
        return found._replace(verdict=verdict, calls=Calls(found.calls.fixed + calls))


def time_grid(problem: Problem, steps: int) -> Array:
    """The times at which a solution holds a gain."""
    if problem.is_discrete:
        return jnp.arange(problem.horizon or 1, dtype=jnp.int32)
    count = 1 if problem.horizon is None else steps + 1
    return jnp.linspace(0, problem.horizon or 0, count, dtype=problem.Q.dtype)


def _solve(
    problem: Problem, model_at: Callable[[Any], Local], steps: int, calls: int, spread: Array | None
) -> Schedule:
    times = time_grid(problem, steps)
    models, residual = jax.vmap(model_at)(times), None
    first: Local = take(models, 0)
    if problem.horizon is None:
        value = solve_riccati(first.a, reach(problem, first.b), problem.Q, problem.is_discrete)
        values = ahead = value[None]
        residual = relative_residual(problem, first, value)
    elif problem.is_discrete:
        path, calls = _integrate(problem, models, None), calls * len(times)
        values, ahead = path[:-1], path[1:]
    else:
        middles = jax.vmap(model_at)(times[1:] - times[1] / 2)
        values = ahead = _integrate(problem, middles, times[1])
        calls *= 2 * steps + 1
    gains = jax.vmap(lambda model, value: model.best_gain(problem, value))(models, ahead)
    verdict = audit(problem, first, gains, spread)
    status = first_failure(
        flag(~all_finite(models), Status.NOT_FINITE),
        flag(jax.vmap(lambda model: model.drifts(problem))(models).any(), Status.NOT_EQUILIBRIUM),
        verdict.status,
    )
    history = {"gain": gains[::-1], "simulator_calls": jnp.full(len(times), calls, gains.dtype)}
    verdict = verdict._replace(status=status)
    return Schedule(times, gains, values, Calls(calls), history, verdict, residual)


def _integrate(problem: Problem, models: Local, h: Array | None) -> Float[Array, "time d d"]:
    may_escape = problem.risk is not None

    def step_back(value: Array, model: Local) -> tuple[Array, Array]:
        system = model.a, reach(problem, model.b), problem.Q
        flow = RiccatiFlow(*system) if h is None else riccati_flow(*system, h, may_escape)
        value = flow(flow.bounded(value) if may_escape else value)
        return value, value

    _, values = checkpointed_scan(step_back, problem.terminal, take(models, slice(None, None, -1)))
    return jnp.concatenate([values[::-1], problem.terminal[None]])
