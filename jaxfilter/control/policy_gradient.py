"""Descending the cost over a gain or a network: the baselines for the dual EnKF."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..numerics.linalg import epsilon, matvec, sandwich
from ..numerics.loops import checkpointed_scan
from ..numerics.lyapunov import is_stable
from ..numerics.random import row_keys
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import (
    all_finite,
    all_positive,
    as_count,
    as_float,
    as_function,
    as_setting,
    describe,
    select,
)
from .audit import audit, relative_residual
from .closed_loop import as_gain
from .gradients import AbstractGradient, Objective, TwoPoint
from .local import linearise
from .policies import NetworkPolicy
from .problem import Problem
from .riccati import time_grid
from .solution import AbstractController, Calls, Schedule, Solution
from .survey import Survey, survey

# Sampled costs scatter, so only one this many times the first counts as a rollout that blew up.
_BLOW_UP = 100
_RECOVERY = 1.25


class _Point(NamedTuple):
    """The last accepted parameters, and the step that the optimiser proposes from them."""

    params: Any
    cost: Float[Array, ""]
    update: Any
    optimizer_state: Any


class _Search(NamedTuple):
    point: _Point
    ceiling: Float[Array, ""]
    shrink: Float[Array, ""]
    estimates: Int[Array, ""]


class PolicyGradient(AbstractController):
    """Minimise the mean cost from x₀ ~ N(0, spread²) over a constant gain, or over a network.

    It needs an infinite horizon and a stabilising start. A step is refused and halved if it
    destabilises the loop at the equilibrium, or if its rollouts blow up. An exact gradient with
    no optax optimiser must also lower the cost.

    Args:
        gradient: `TwoPoint()` by default; `OnePoint()`, `Autodiff()`, `ExactGradient()`,
            `NaturalGradient()` or `GaussNewton()`.
        optimizer: A learning rate or any optax optimiser. Each gradient has a default.
        iterations: The number of steps.
        start: The first gain, or a solution; by default zero.
        policy: An Equinox module `policy(x)` to train in place of the gain. The input is then
            start @ x + policy(x) - policy(0), with x and u measured from the equilibrium.
        spread: The standard deviation of x₀: a number, or one for each component.
        tol: Fail if the cost ends this much above the start's, relatively, or on a linear system
            if a gain ends this far from the optimum, as a Newton step estimates it. None
            accepts any stabilising gain.

    Example:
        >>> method = jf.control.PolicyGradient(jf.control.GaussNewton(), iterations=5)
        >>> found = jf.control.solve(method, jf.zoo.mass_spring_chain(2))
        >>> print(f"{found.value_matrix.trace():.3f}")
        3.434
    """

    gradient: AbstractGradient
    rate: Float[Array, ""] | None
    optimizer: optax.GradientTransformation | None = eqx.field(static=True)
    iterations: int = eqx.field(static=True)
    start: Float[Array, "..."] | None
    policy: Callable[..., Any] | None
    spread: Float[Array, "..."]
    tol: Float[Array, ""] | None

    def __init__(
        self,
        gradient: AbstractGradient | None = None,
        optimizer: Any = None,
        *,
        iterations: int = 300,
        start: Any = None,
        policy: Callable[..., Any] | None = None,
        spread: Any = 1.0,
        tol: Any = 0.1,
    ) -> None:
        if not isinstance(gradient, AbstractGradient | None):
            got = describe(gradient)
            raise TypeError(f"`gradient` must be like jf.control.TwoPoint(); got {got}.")
        self.gradient = gradient or TwoPoint()
        if policy is not None and self.gradient.exact:
            raise ValueError(
                f"{describe(gradient)} serves a linear gain only. Train a `policy` with Autodiff() "
                "or TwoPoint()."
            )
        if callable(optimizer):
            raise TypeError("`optimizer` must be a learning rate, or like optax.adam(0.05).")
        is_optax = isinstance(optimizer, optax.GradientTransformation)
        self.rate = None if is_optax else as_setting(optimizer, "optimizer")
        self.optimizer = optimizer if is_optax else None
        self.iterations = as_count(iterations, "iterations")
        start = start.gain if isinstance(start, Solution) else start
        self.start = None if start is None else as_float(start, "start")
        self.policy = None if policy is None else as_function(policy, "policy", "x")
        if policy is not None and not any(map(eqx.is_inexact_array, jax.tree.leaves(policy))):
            raise ValueError("`policy` has no arrays to train. Make it an Equinox module.")
        self.spread = as_float(spread, "spread")
        self.tol = as_setting(tol, "tol")

    @property
    def model_free(self) -> bool:
        return self.gradient.model_free

    def has_valid_settings(self) -> Any:
        return all_positive((self.gradient, self.rate, self.spread, self.tol))

    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule:
        found = survey(problem) if self.model_free else None
        objective, params = self._set_up(problem, found)
        local, each = objective.local, self.gradient.calls(objective)
        end, (gains, costs, estimates) = self._descend(objective, params, key)
        value = local.value_of(problem, gains[-1])
        verdict = audit(problem, found or local, gains[-1:])
        unstable = verdict.status == jnp.int32(Status.NOT_STABILISED)
        started = jnp.isfinite(end.point.cost)
        far, test_calls = self._is_far(objective, gains[-1], value)
        worse = self.tol is not None and costs[-1] > (1 + self.tol) * costs[0]
        status = first_failure(
            flag(~started & (unstable | (verdict.status == 0)), Status.UNSTABLE_START),
            verdict.status,
            flag(far | worse, Status.NOT_OPTIMAL),
        )
        set_up_calls = 0 if found is None else found.calls
        spent = set_up_calls + float(each) * estimates.astype(value.dtype)
        return Schedule(
            time_grid(problem, 0),
            gains[-1:],
            value[None],
            Calls(set_up_calls + test_calls, each, end.estimates),
            {"gain": gains, "simulator_calls": spent, "cost": costs},
            verdict._replace(status=status),
            relative_residual(problem, local, value),
            None if self.policy is None else objective.policy(end.point.params),
        )

    def _set_up(self, problem: Problem, found: Survey | None) -> tuple[Objective, Any]:
        if problem.horizon is not None or problem.risk is not None:
            raise ValueError(
                "PolicyGradient finds one constant policy for the mean cost, so it takes no "
                "`horizon` or `risk`. ResidualDualEnKF() and Riccati() take both."
            )
        size = len(problem.Q)
        if self.spread.shape not in ((), (size,)):
            raise ValueError(f"`spread` must be a number or ({size},); got {self.spread.shape}.")
        gain = jnp.zeros((len(problem.R), size), problem.Q.dtype)
        gain = gain if self.start is None else as_gain(problem, self.start, "start")
        local = linearise(problem, 0) if found is None else found.local
        objective = Objective(problem, local, jnp.broadcast_to(self.spread, (size,)), None)
        if self.policy is None:
            return objective, gain
        template = NetworkPolicy(problem.equilibrium, gain, self.policy)
        return objective._replace(template=template), eqx.filter(self.policy, eqx.is_inexact_array)

    def _descend(self, objective: Objective, params: Any, key: Any) -> tuple[_Search, Any]:
        size = sum(leaf.size for leaf in jax.tree.leaves(params))
        chosen = self.optimizer if self.rate is None else optax.sgd(self.rate)
        optimizer = optax.with_extra_args_support(chosen or self.gradient.default_optimizer(size))
        monotone = self.gradient.exact and self.optimizer is None
        one = jnp.ones((), objective.spread.dtype)

        def iterate(search: _Search, inputs: Any) -> tuple[_Search, Any]:
            (_, key), last = inputs, search.point
            trial = jax.tree.map(lambda p, u: p + search.shrink * u, last.params, last.update)
            closed = objective.local.closed_loop(objective.gain(trial))
            stable = is_stable(closed, objective.problem.is_discrete)
            trial = select(stable, trial, last.params)
            cost, slope = self.gradient.estimate(objective, trial, key)
            update, state = optimizer.update(
                slope,
                last.optimizer_state,
                trial,
                value=cost,
                grad=slope,
                value_fn=lambda params: self._trial_cost(objective, params, key),
            )
            accepted = stable & all_finite((cost, update)) & (cost <= search.ceiling)
            point = select(accepted, _Point(trial, cost, update, state), last)
            ceiling = jnp.where(jnp.isinf(search.ceiling), _BLOW_UP * point.cost, search.ceiling)
            if monotone:
                ceiling = (1 + 100 * epsilon(one)) * point.cost
            shrink = jnp.where(
                accepted, jnp.minimum(_RECOVERY * search.shrink, 1), search.shrink / 2
            )
            searched = optax.tree_utils.tree_get(state, "num_linesearch_steps", default=0)
            estimates = search.estimates + 1 + jnp.asarray(searched, jnp.int32)
            record = objective.gain(point.params), point.cost, estimates
            return _Search(point, lax.stop_gradient(ceiling), shrink, estimates), record

        still = jax.tree.map(jnp.zeros_like, params)
        first = _Point(params, jnp.inf * one, still, optimizer.init(params))
        count = self.iterations + 1
        # The last estimate shares the first one's starts, so that their costs can be compared.
        indices = jnp.arange(count) % self.iterations
        inputs = indices, None if key is None else row_keys(key, 0, count)[indices]
        return checkpointed_scan(iterate, _Search(first, jnp.inf * one, one, jnp.int32(0)), inputs)

    def _trial_cost(self, objective: Objective, params: Any, key: Any) -> Float[Array, ""]:
        """The cost for an optimiser's line search, whose slope is the estimated one."""
        cost, slope = lax.stop_gradient(
            self.gradient.estimate(objective, lax.stop_gradient(params), key)
        )
        change = jax.tree.map(lambda p: p - lax.stop_gradient(p), params)
        return cost + optax.tree_utils.tree_vdot(slope, change)

    def _is_far(
        self, objective: Objective, gain: Array, value: Array
    ) -> tuple[Bool[Array, ""], int]:
        """Whether the gain misses the optimum of a linear system, and the calls made to tell."""
        problem, local, spread, _ = objective
        if self.tol is None or self.policy is not None:
            return jnp.array(False), 0
        best = local.best_gain(problem, value)

        def size(gain: Array) -> Array:
            return sandwich((gain * spread[None, :]).T, problem.R).trace()

        far = size(gain - best) > self.tol**2 * size(best)
        if problem.is_linear or self.gradient.exact:
            return far, 0
        # Over the spread of a nonlinear system's starts, the best gain is not the local one.
        x = spread * jnp.cos(jnp.arange(1, len(spread) + 1, dtype=spread.dtype))
        u = matvec(gain, x)
        error = problem.field(x, 0, u) - matvec(local.a, x) - matvec(local.b, u)
        terms = matvec(jnp.abs(local.a), jnp.abs(x)) + matvec(jnp.abs(local.b), jnp.abs(u))
        return far & jnp.all(jnp.abs(error) <= 1e-2 * terms), 1
