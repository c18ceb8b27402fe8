"""The driver for control problems, and what it returns."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..numerics.random import Stream, stream
from ..numerics.status import Status, first_failure, flag, poison, raise_if_failed
from ..numerics.trees import all_finite, as_float, cast, compiled, float_type
from .problem import Problem


class Schedule(NamedTuple):
    """What a method finds: gains at increasing times from 0, and the value matrix at time 0."""

    times: Float[Array, " time"]
    gains: Float[Array, "time m d"]
    value_matrix: Float[Array, "d d"]
    simulator_calls: int
    history: dict[str, Array]
    status: Int[Array, ""]


class AbstractController(eqx.Module):
    """A way to solve control problems, which holds only its settings."""

    @abc.abstractmethod
    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule: ...


class Policy(eqx.Module):
    """The feedback law `policy(x, t=0)`. Between its times the gain is interpolated linearly."""

    times: Float[Array, " time"]
    gains: Float[Array, "time m d"]
    equilibrium: tuple[Float[Array, " d"], Float[Array, " m"]]

    def __call__(self, x: Any, t: Any = 0.0) -> Float[Array, " m"]:
        centre, rest = self.equilibrium
        x = jnp.atleast_1d(as_float(x, "x"))
        if x.shape != centre.shape:
            raise ValueError(f"`x` must be one state, of shape {centre.shape}; got {x.shape}.")
        last = len(self.times) - 1
        place = jnp.interp(t, self.times, jnp.arange(last + 1, dtype=self.times.dtype))
        low = place.astype(jnp.int32)
        before, after = self.gains[low], self.gains[jnp.minimum(low + 1, last)]
        gain = before + (place - low.astype(place.dtype)) * (after - before)
        return rest + jnp.matmul(gain, x - centre, precision="highest")


class Solution(eqx.Module):
    """The outcome of `solve`. After a failure its matrices are NaN.

    Attributes:
        policy: The feedback law, `policy(x, t)`.
        value_matrix: P at time 0. The cost from x is ½ xᵀ P x.
        simulator_calls: How many points the simulator was evaluated at.
        history: The method's `gain` and `simulator_calls` after each of its steps.
        status: A `Status` code; 0 on success.
    """

    policy: Policy
    value_matrix: Float[Array, "d d"]
    simulator_calls: int = eqx.field(static=True)
    history: dict[str, Array]
    status: Int[Array, ""]

    @property
    def gain(self) -> Float[Array, "*batch m d"]:
        """The gain at time 0, with u = gain @ x about the equilibrium."""
        return self.gains[..., 0, :, :]

    @property
    def gains(self) -> Float[Array, "*batch time m d"]:
        """The gain at each of `times`. An infinite horizon has one."""
        return self.policy.gains

    @property
    def times(self) -> Float[Array, "*batch time"]:
        return self.policy.times

    @property
    def message(self) -> str:
        return Status(int(self.status)).message


def solve(
    method: AbstractController, problem: Problem, *, key: Any = None, throw: bool = True
) -> Solution:
    """Find the optimal linear feedback.

    Args:
        method: `Riccati()` or `DualEnKF(n)`.
        problem: The problem.
        key: A random key, for the methods that sample.
        throw: Whether a failure raises `FilterError`, where the status is concrete.

    Example:
        >>> problem = jf.control.Problem.linear(A=0.0, B=1.0, Q=4.0, R=1.0)
        >>> print(f"{jf.control.solve(jf.control.Riccati(), problem).gain[0, 0]:.3f}")
        -2.000
    """
    if not isinstance(method, AbstractController):
        raise TypeError(f"`method` must be like jf.control.Riccati(); got {type(method).__name__}.")
    if not isinstance(problem, Problem):
        raise TypeError(f"`problem` must be a jf.control.Problem; got {type(problem).__name__}.")
    solution = _solve(method, problem, key)
    if throw:
        raise_if_failed(solution.status)
    return solution


@compiled
def _solve(method: AbstractController, problem: Problem, key: Any) -> Solution:
    method, problem = cast((method, problem), float_type(problem))
    found = method.schedule(problem, None if key is None else stream(key, Stream.CONTROL))
    status = first_failure(
        flag(~problem.has_valid_cost(), Status.INVALID_COST),
        found.status,
        flag(~all_finite((found.gains, found.value_matrix)), Status.NOT_FINITE),
    )
    gains, value_matrix = poison((found.gains, found.value_matrix), status != 0)
    policy = Policy(found.times, gains, problem.equilibrium)
    return Solution(policy, value_matrix, found.simulator_calls, found.history, status)
