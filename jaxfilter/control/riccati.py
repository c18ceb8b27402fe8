"""The model-based methods: linearise, then solve the Riccati equation."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..numerics.loops import checkpointed_scan
from ..numerics.riccati import riccati_step, solve_riccati
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import all_finite, as_count, concatenate, take
from .audit import audit, relative_residual
from .local import Local, linearise, reach
from .problem import Problem
from .solution import AbstractController, Calls, Schedule
from .survey import Survey, difference_calls, differences, survey

_GAUSS_POINTS = (0.5 - 3**0.5 / 6, 0.5 + 3**0.5 / 6)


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
        return _solve(problem, self.steps, None)


class IdentifyThenSolve(AbstractController):
    """Estimate A and B from a few calls near the equilibrium, and solve their Riccati equation.

    This is the baseline that any model-free method must be held against. It is exact for a linear
    simulator, since the calls share a key that cancels additive noise. For a black box it tries
    differences of several sizes, and keeps those that agree best.

    Args:
        steps: As for `Riccati`. A finite horizon is identified anew at each step.
    """

    steps: int = eqx.field(static=True)

    def __init__(self, steps: int = 200) -> None:
        self.steps = as_count(steps, "steps")

    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule:
        return _solve(problem, self.steps, survey(problem))


def time_grid(problem: Problem, steps: int) -> Array:
    """The times at which a solution holds a gain."""
    if problem.is_discrete:
        return jnp.arange(problem.horizon or 1, dtype=jnp.int32)
    count = 1 if problem.horizon is None else steps + 1
    return jnp.linspace(0, problem.horizon or 0, count, dtype=problem.Q.dtype)


def _solve(problem: Problem, steps: int, found: Survey | None) -> Schedule:
    @jax.vmap
    def models_at(t: Array) -> Local:
        return linearise(problem, t) if found is None else differences(problem, t, found.steps)

    times, residual, unresolved, between = time_grid(problem, steps), None, False, []
    if problem.horizon is None:
        first, count = linearise(problem, 0) if found is None else found.local, 0
        value = solve_riccati(first.a, reach(problem, first.b), problem.Q, problem.is_discrete)
        models, values, ahead = take(first, None), value[None], value[None]
        residual = relative_residual(problem, first, value)
    elif problem.is_discrete:
        models, count = models_at(times), len(times)
        path = _integrate(problem, models, None)
        values, ahead = path[:-1], path[1:]
    else:
        models, count = models_at(times), 3 * steps + 1
        early, late = (models_at(times[:-1] + point * times[1]) for point in _GAUSS_POINTS)
        values = ahead = _integrate(
            problem, jax.tree.map(lambda a, b: (a + b) / 2, early, late), times[1]
        )
        # A switch falls within one interval, but a fast oscillation within most.
        unresolved = 2 * jax.vmap(_differ)(early, late).sum() > steps
        between = [early, late]
    gains = jax.vmap(lambda model, value: model.best_gain(problem, value))(models, ahead)
    spread = None if found is None else found.steps[: len(problem.Q)]
    verdict = audit(problem, found or take(models, 0), gains, spread)
    models = concatenate([models, *between])
    status = first_failure(
        flag(~all_finite(models), Status.NOT_FINITE),
        flag(jax.vmap(lambda model: model.drifts(problem))(models).any(), Status.NOT_EQUILIBRIUM),
        verdict.status,
        flag(unresolved, Status.STEP_TOO_LONG),
    )
    calls = 0 if found is None else found.calls + count * difference_calls(problem)
    history = {"gain": gains[::-1], "simulator_calls": jnp.full(len(times), calls, gains.dtype)}
    verdict = verdict._replace(status=status)
    return Schedule(times, gains, values, Calls(calls), history, verdict, residual)


def _differ(early: Local, late: Local) -> Bool[Array, ""]:
    one, other = (jnp.hstack([model.a, model.b]) for model in (early, late))
    return jnp.any(
        jnp.abs(one - other).sum(axis=1) > 0.15 * (jnp.abs(one) + jnp.abs(other)).sum(axis=1)
    )


def _integrate(problem: Problem, models: Local, h: Array | None) -> Float[Array, "time d d"]:
    may_escape = problem.risk is not None

    def step_back(value: Array, model: Local) -> tuple[Array, Array]:
        system = model.a, reach(problem, model.b), problem.Q
        value = riccati_step(value, *system, h, may_escape)
        return value, value

    _, values = checkpointed_scan(step_back, problem.terminal, take(models, slice(None, None, -1)))
    return jnp.concatenate([values[::-1], problem.terminal[None]])
