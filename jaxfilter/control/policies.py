"""Feedback laws. Each is called as `policy(x, t=0)`, in the problem's own coordinates."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from ..models.coefficients import evaluate
from ..numerics.linalg import matvec
from ..numerics.trees import as_float
from .local import Local, steering
from .problem import Problem
from .survey import probe

Equilibrium = tuple[Float[Array, " d"], Float[Array, " m"]]


class AbstractPolicy(eqx.Module):
    equilibrium: eqx.AbstractVar[Equilibrium]

    def __call__(self, x: Any, t: Any = 0.0) -> Float[Array, " m"]:
        centre, rest = self.equilibrium
        x = jnp.atleast_1d(as_float(x, "x"))
        if x.shape != centre.shape:
            raise ValueError(f"`x` must be one state, of shape {centre.shape}; got {x.shape}.")
        with jax.default_matmul_precision("highest"):
            return rest + self.feedback(x - centre, t)

    @abc.abstractmethod
    def feedback(self, x: Float[Array, " d"], t: Any) -> Float[Array, " m"]:
        """The same law, with the state and the input measured from the equilibrium."""


class Policy(AbstractPolicy):
    """Linear feedback. Between its times the gain is interpolated linearly."""

    equilibrium: Equilibrium
    times: Real[Array, " time"]
    gains: Float[Array, "time m d"]

    def feedback(self, x: Float[Array, " d"], t: Any) -> Float[Array, " m"]:
        return matvec(interpolate(self.times, self.gains, t), x)


class NetworkPolicy(AbstractPolicy):
    """u = base x + network(x) - network(0), which holds the equilibrium whatever the biases."""

    equilibrium: Equilibrium
    base: Float[Array, "m d"]
    network: Callable[..., Any]

    def feedback(self, x: Float[Array, " d"], t: Any) -> Float[Array, " m"]:
        def output(x: Array) -> Array:
            return evaluate(self.network, "`policy`, to match `R`,", (len(self.base),), x.dtype, x)

        return matvec(self.base, x) + (output(x) - output(jnp.zeros_like(x)))


class HamiltonianPolicy(AbstractPolicy):
    """The input that minimises the Hamiltonian, from m + 1 calls to the simulator at each state.

    `values` holds the matrix of the cost to go after a decision at each of `times`, and `steps`
    the sizes of the queries.
    """

    equilibrium: Equilibrium
    problem: Problem
    times: Real[Array, " time"]
    values: Float[Array, "time d d"]
    steps: Float[Array, " k"]

    def feedback(self, x: Float[Array, " d"], t: Any) -> Float[Array, " m"]:
        problem, value = self.problem, interpolate(self.times, self.values, t)
        unforced, b = probe(problem, t, self.steps, x)
        if problem.is_discrete:
            return Local(unforced, unforced[:, None], b).best_gain(problem, value)[:, 0]
        return -matvec(steering(problem, b), matvec(value, x))


def interpolate(
    times: Real[Array, " time"], values: Float[Array, "time i j"], t: Any
) -> Float[Array, "i j"]:
    last, dtype = len(times) - 1, values.dtype
    if last == 0:
        return values[0]
    place = jnp.interp(
        jnp.asarray(t, dtype), times.astype(dtype), jnp.arange(last + 1, dtype=dtype)
    )
    low = place.astype(jnp.int32)
    before, after = values[low], values[jnp.minimum(low + 1, last)]
    return before + (place - low.astype(dtype)) * (after - before)
