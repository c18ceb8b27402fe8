"""The driver for control problems, and what it returns."""

import abc
import warnings
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Real

from ..numerics.random import Stream, stream
from ..numerics.status import Status, first_failure, flag, poison, raise_if_failed
from ..numerics.trees import all_finite, cast, compiled, describe, float_type, is_traced
from .audit import Verdict
from .noise import measure_noise
from .policies import AbstractPolicy, HamiltonianPolicy, Policy
from .problem import Problem, require_problem
from .survey import survey


class Calls(eqx.Module):
    """`fixed + each * steps`. The parts stay apart because the total can overflow 32 bits."""

    fixed: int = eqx.field(static=True)
    each: int = eqx.field(static=True, default=0)
    steps: Int[Array, "..."] | None = None

    def total(self) -> Any:
        if self.steps is None:
            return self.fixed
        if self.steps.ndim or is_traced(self.steps):
            return float(self.fixed) + float(self.each) * self.steps.astype(float)
        return self.fixed + self.each * int(self.steps)


class Schedule(NamedTuple):
    """What a method finds: gains and value matrices at increasing times from 0."""

    times: Real[Array, " time"]
    gains: Float[Array, "time m d"]
    values: Float[Array, "time d d"]
    calls: Calls
    history: dict[str, Array]
    verdict: Verdict
    residual: Float[Array, ""] | None = None
    policy: AbstractPolicy | None = None


class AbstractController(eqx.Module):
    """A way to solve control problems, which holds only its settings."""

    @property
    def model_free(self) -> bool:
        """Whether it reads the simulator's values alone, and no matrices or derivatives."""
        return True

    def has_valid_settings(self) -> Any:
        return True

    @abc.abstractmethod
    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule: ...


class Solution(eqx.Module):
    """The outcome of `solve`. After a failure its matrices are NaN, but its history stands.

    Attributes:
        gain: The gain at time 0, with u = gain @ x about the equilibrium.
        value_matrix: P at time 0. The cost from x is ½ xᵀ P x.
        policy: The feedback law, `policy(x, t)`.
        times: The times of `gains` and `value_matrices`. An infinite horizon has one.
        history: The method's `gain` and `simulator_calls` as it went.
        residual: The relative residual of the algebraic Riccati equation; None if the horizon is
            finite.
        status: A `Status` code; 0 on success.
    """

    gain: Float[Array, "*batch m d"]
    value_matrix: Float[Array, "*batch d d"]
    policy: AbstractPolicy
    times: Real[Array, "*batch time"]
    gains: Float[Array, "*batch time m d"]
    value_matrices: Float[Array, "*batch time d d"]
    history: dict[str, Array]
    residual: Float[Array, "*batch"] | None
    status: Int[Array, "*batch"]
    _calls: Calls

    @property
    def simulator_calls(self) -> Any:
        """How many points the simulator was evaluated at."""
        return self._calls.total()

    @property
    def message(self) -> str:
        return Status(int(self.status)).message


def solve(
    method: AbstractController, problem: Problem, *, key: Any = None, throw: bool = True
) -> Solution:
    """Find the optimal feedback.

    Args:
        method: Such as `ResidualDualEnKF()`, `DualEnKF(n)`, `Riccati()` or `PolicyGradient()`.
        problem: The problem.
        key: A random key, for the methods that sample.
        throw: Whether a failure raises `FilterError`, where the status is concrete.

    Example:
        >>> problem = jf.control.Problem.linear(A=0.0, B=1.0, Q=4.0, R=1.0)
        >>> print(f"{jf.control.solve(jf.control.Riccati(), problem).gain[0, 0]:.3f}")
        -2.000
    """
    if not isinstance(method, AbstractController):
        raise TypeError(f"`method` must be like jf.control.Riccati(); got {describe(method)}.")
    require_problem(problem)
    solution, overreaching = _solve(method, problem, key)
    if throw:
        raise_if_failed(solution.status)
    if overreaching is not None and not is_traced(overreaching) and overreaching:
        message = (
            "`risk` makes B R⁻¹ Bᵀ - risk·σσᵀ indefinite. The dual EnKF's theory does not cover "
            "that, and at some higher `risk` the cost becomes infinite."
        )
        warnings.warn(message, stacklevel=2)
    return solution


def hamiltonian_policy(problem: Problem, solution: Solution) -> HamiltonianPolicy:
    """The feedback that needs no gain and no B: only P, and m + 1 simulator calls at each state.

    It minimises H(x, u) = ½ uᵀRu + xᵀP f(x, t, u), or ½ uᵀRu + ½ fᵀPf in discrete time. For a
    linear system that is `solution.policy`; for another it follows B as B changes with the state.

    Example:
        >>> problem = jf.control.Problem.linear(A=0.0, B=1.0, Q=4.0, R=1.0)
        >>> found = jf.control.solve(jf.control.ResidualDualEnKF(), problem)
        >>> print(f"{jf.control.hamiltonian_policy(problem, found)(1.5)[0]:.2f}")
        -3.00
    """
    require_problem(problem)
    if not isinstance(solution, Solution):
        raise TypeError(f"`solution` must come from jf.control.solve; got {describe(solution)}.")
    values = solution.value_matrices
    if values.shape[1:] != problem.Q.shape:
        raise ValueError(f"`solution` has values {values.shape}, but `Q` is {problem.Q.shape}.")
    problem = cast(problem, values.dtype)
    if problem.is_discrete and problem.horizon is not None:
        values = jnp.concatenate([values[1:], problem.terminal[None]])
    return HamiltonianPolicy(
        problem.equilibrium, problem, solution.times, values, _query_sizes(problem)
    )


@compiled
def _query_sizes(problem: Problem) -> Array:
    return survey(problem).ranges


@compiled
def _solve(method: AbstractController, problem: Problem, key: Any) -> tuple[Solution, Any]:
    method, problem = cast((method, problem), float_type(problem))
    key = None if key is None else stream(key, Stream.CONTROL)
    noise_key = None if key is None else jax.random.fold_in(key, int(Stream.SIMULATE))
    problem, noise_status, noise_calls = measure_noise(problem, noise_key)
    found = method.schedule(problem, key)
    status = first_failure(
        flag(~problem.has_valid_cost(), Status.INVALID_COST),
        flag(jnp.logical_not(method.has_valid_settings()), Status.INVALID_SETTING),
        flag(~all_finite((problem.intensity, problem.aversion)), Status.NOT_FINITE),
        noise_status,
        found.verdict.status,
        flag(~all_finite((found.gains, found.values)), Status.NOT_FINITE),
    )
    gains, values, trained = poison((found.gains, found.values, found.policy), status != 0)
    policy = trained or Policy(problem.equilibrium, found.times, gains)
    history = found.history | {"simulator_calls": found.history["simulator_calls"] + noise_calls}
    calls = Calls(found.calls.fixed + noise_calls, found.calls.each, found.calls.steps)
    course = found.times, gains, values, history
    solution = Solution(gains[0], values[0], policy, *course, found.residual, status, calls)
    return solution, found.verdict.overreaching
