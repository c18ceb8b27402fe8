"""The linear model of a problem at its equilibrium."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..numerics.lapack import invert
from ..numerics.linalg import (
    epsilon,
    inverse_root,
    matmul,
    matvec,
    sandwich,
    symmetrise,
)
from ..numerics.lyapunov import solve_lyapunov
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
