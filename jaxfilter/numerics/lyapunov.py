"""Lyapunov equations and stability, by repeated squaring, which needs no Schur form."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .balancing import balancing_units, in_units
from .lapack import invert
from .linalg import epsilon, identity_like, matmul, row_sum_norm, sandwich, symmetrise
from .trees import all_finite

Matrix = Float[Array, "d d"]


def solve_lyapunov(a: Matrix, c: Matrix, discrete: bool = False) -> Matrix:
    """X with AᵀX + XA + C = 0, or X = AᵀXA + C in discrete time. NaN unless A is stable."""
    zero = jnp.zeros_like(a)
    units = balancing_units(a, zero, zero, discrete)
    a, _, c = in_units(a, zero, c, units)
    step, weight = lax.stop_gradient(a), identity_like(a)
    if not discrete:
        shift = 2 * row_sum_norm(a)
        step = cayley(step / shift)
        weight = (step + weight) / jnp.sqrt(2 * shift)

    def operator(x: Matrix) -> Matrix:
        return x - sandwich(a.T, x) if discrete else -matmul(a.T, x) - matmul(x, a)

    x = lax.custom_linear_solve(
        operator,
        c,
        lambda _, c: _sum_powers(step.T, sandwich(weight.T, c)),
        lambda _, c: _sum_powers(step, sandwich(weight, c)),
    )
    return symmetrise(x) / jnp.outer(units, units)


def is_stable(a: Matrix, discrete: bool = False) -> Bool[Array, ""]:
    """Whether every mode decays, at a rate that this precision can tell from zero."""
    return all_finite(solve_lyapunov(lax.stop_gradient(a), jnp.zeros_like(a), discrete))


def cayley(a: Matrix) -> Matrix:
    """(I - A)⁻¹(I + A): a discrete-time system with the same modes, stable where A's are."""
    return 2 * invert(identity_like(a) - a) - identity_like(a)


def max_squarings(a: Array) -> int:
    """As many as a matrix can take before rounding could make a neutral mode vanish."""
    return round(-math.log2(16 * epsilon(a)))


def _sum_powers(f: Matrix, c: Matrix) -> Matrix:
    """The sum of Fᵏ C Fᵏᵀ over every k ≥ 0."""
    negligible = epsilon(f) ** 0.5 / len(f)

    def double(state: tuple[Matrix, Matrix, Array]) -> tuple[Matrix, Matrix, Array]:
        f, total, count = state
        return matmul(f, f), total + sandwich(f, total), count + 1

    def unfinished(state: tuple[Matrix, Matrix, Array]) -> Array:
        return (jnp.abs(state[0]).max() > negligible) & (state[2] < max_squarings(f))

    last, total, _ = lax.while_loop(unfinished, double, (f, c, jnp.int32(0)))
    return jnp.where(jnp.all(jnp.abs(last) <= negligible), total, jnp.nan)
