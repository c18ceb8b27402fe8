"""The linear model of a problem at its equilibrium, from derivatives or from a few calls."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..numerics.linalg import (
    diagonal,
    epsilon,
    inverse_root,
    invert,
    matmul,
    matvec,
    sandwich,
    symmetrise,
)
from ..numerics.lyapunov import solve_lyapunov
from .ensemble import fewest_members, regress, terminal_root, white_points
from .problem import Problem


class Local(NamedTuple):
    """f(x, u) ≈ rest + A x + B u."""

    rest: Float[Array, " d"]
    a: Float[Array, "d d"]
    b: Float[Array, "d m"]

    def closed_loop(self, gain: Float[Array, "m d"]) -> Float[Array, "d d"]:
        return self.a + matmul(self.b, gain)

    def best_gain(self, problem: Problem, value: Float[Array, "d d"]) -> Float[Array, "m d"]:
        """The gain that is optimal if `value` gives the cost to go."""
        if not problem.is_discrete:
            return -matmul(steering(problem, self.b), value)
        pull = matmul(self.b.T, matmul(value, self.a))
        return -matmul(invert(self.curvature(problem, value)), pull)

    def curvature(self, problem: Problem, value: Float[Array, "d d"]) -> Float[Array, "m m"]:
        """The Hamiltonian's second derivative in the input."""
        return problem.R + sandwich(self.b.T, value) if problem.is_discrete else problem.R

    def value_of(self, problem: Problem, gain: Float[Array, "m d"]) -> Float[Array, "d d"]:
        """The matrix of the cost of holding `gain` for ever. NaN unless it stabilises."""
        weight = problem.Q + sandwich(gain.T, problem.R)
        return solve_lyapunov(self.closed_loop(gain), weight, problem.is_discrete)

    def drifts(self, problem: Problem) -> Bool[Array, ""]:
        """Whether the equilibrium moves by more than rounding or short decimals explain."""
        x, u = (1e-3 * jnp.abs(part) + epsilon(part) ** 0.5 for part in problem.equilibrium)
        a = self.a - jnp.eye(len(x), dtype=x.dtype) if problem.is_discrete else self.a
        rounding = 8 * problem.is_discrete * epsilon(x) * jnp.abs(problem.equilibrium[0])
        slack = matvec(jnp.abs(a), x) + matvec(jnp.abs(self.b), u) + rounding
        return jnp.any(jnp.abs(self.rest) > slack)


def steering(problem: Problem, b: Float[Array, "d m"]) -> Float[Array, "m d"]:
    """R⁻¹Bᵀ."""
    root = inverse_root(problem.R)
    return matmul(root, matmul(b, root).T)


def reach(problem: Problem, b: Float[Array, "d m"]) -> Float[Array, "d d"]:
    """D = B R⁻¹ Bᵀ - θΣ."""
    return symmetrise(matmul(b, steering(problem, b))) - problem.aversion


def linearise(problem: Problem, t: Any) -> Local:
    """By autodiff."""
    x, u = map(jnp.zeros_like, problem.equilibrium)
    return Local(problem.field(x, t, u), *jax.jacfwd(problem.field, argnums=(0, 2))(x, t, u))


def probe(
    problem: Problem, t: Any, temperature: Any, x: Float[Array, " d"] | None = None
) -> tuple[Float[Array, " d"], Float[Array, "d m"]]:
    """f(x, 0), and B at x from the response to each input: m + 1 calls."""
    sizes = _resolvable(jnp.sqrt(temperature / diagonal(problem.R)), problem.equilibrium[1])
    inputs = jnp.vstack([jnp.zeros_like(sizes), jnp.diag(sizes)])
    x = jnp.zeros_like(problem.Q[0]) if x is None else x
    slopes = jax.vmap(problem.field, (None, None, 0))(x, t, inputs)
    return slopes[0], (slopes[1:] - slopes[:1]).T / sizes[None, :]


def survey(
    problem: Problem, t: Any, temperature: Any, spread: Float[Array, " d"] | None = None
) -> Local:
    """By differences, with states of size `spread`; by default, `survey_spread`."""
    spread = survey_spread(problem, temperature) if spread is None else spread
    spread, size = _resolvable(spread, problem.equilibrium[0]), len(spread)
    points = white_points(fewest_members(problem, size), size, spread.dtype)
    rest, b = probe(problem, t, temperature)
    return Local(rest, regress(problem, points, jnp.diag(spread), t) / spread[None, :], b)


def survey_spread(problem: Problem, temperature: Any) -> Float[Array, " d"]:
    return jnp.sqrt(temperature) * diagonal(terminal_root(problem)[0])


def survey_calls(problem: Problem) -> int:
    return fewest_members(problem, len(problem.Q)) + len(problem.R) + 1


def fine_temperature(problem: Problem) -> float:
    """One at which differences are close to derivatives, and well clear of rounding."""
    return epsilon(problem.Q) ** 0.4


def _resolvable(step: Float[Array, " n"], origin: Float[Array, " n"]) -> Float[Array, " n"]:
    return lax.stop_gradient(jnp.maximum(step, epsilon(step) ** 0.5 * jnp.abs(origin)))
