"""Functions of a symmetric matrix whose derivatives hold where eigenvalues repeat.

Each inverts a polynomial or a power series, so the eigenvectors are never differentiated.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .implicit import Map, root_of
from .lapack import diagonalise
from .linalg import epsilon, identity_like, matmul, sandwich, symmetrise

Matrix = Float[Array, "d d"]

_SQUARINGS, _TAYLOR_TERMS = 8, 9


def square_root(matrix: Matrix) -> Matrix:
    """The symmetric root of a semidefinite matrix. It has no slope within the null space."""
    return _inverse_of(lambda x: matmul(x, x), lambda x: jnp.sqrt(jnp.maximum(x, 0)), matrix)


def lambert(matrix: Matrix) -> Matrix:
    """The W with W exp(W) = matrix, or NaN for an eigenvalue near the branch point or below."""
    return _inverse_of(lambda w: matmul(w, modest_exponential(w)), _scalar_lambert, matrix)


def modest_exponential(matrix: Matrix) -> Matrix:
    """exp(A) in a fixed number of products, for a norm up to about 40."""
    small, change = matrix / 2**_SQUARINGS, jnp.zeros_like(matrix)
    for order in range(_TAYLOR_TERMS, 0, -1):
        change = (small + matmul(small, change)) / order
    change = lax.fori_loop(0, _SQUARINGS, lambda _, c: 2 * c + matmul(c, c), change)
    return identity_like(matrix) + change


def _inverse_of(forward: Map, scalar_inverse: Callable[[Array], Array], matrix: Matrix) -> Matrix:
    matrix = symmetrise(matrix)
    values, vectors = diagonalise(lax.stop_gradient(matrix))
    guess = sandwich(vectors, jnp.diag(scalar_inverse(values)))
    return root_of(lambda x: forward(x) - matrix, guess, _solve_in_eigenbasis)


def _solve_in_eigenbasis(operator: Map, right: Matrix, solution: Matrix) -> Matrix:
    """There the derivative of a matrix function scales each entry by a divided difference."""
    _, vectors = diagonalise(lax.stop_gradient(solution))

    def solve(operator: Map, right: Matrix) -> Matrix:
        slopes = sandwich(vectors.T, operator(sandwich(vectors, jnp.ones_like(right))))
        flat = jnp.abs(slopes) <= epsilon(right) * jnp.abs(slopes).max()
        return sandwich(vectors, jnp.where(flat, 0, sandwich(vectors.T, right) / slopes))

    return lax.custom_linear_solve(operator, right, solve, symmetric=True)


def _scalar_lambert(x: Float[Array, " d"]) -> Float[Array, " d"]:
    def newton(_: Array, w: Array) -> Array:
        return (w**2 + x * jnp.exp(-w)) / (1 + w)

    level = jnp.log1p(x)
    w = lax.fori_loop(0, 8, newton, level * (1 - jnp.log1p(level) / (2 + level)))
    return jnp.where(x > -0.36, w, jnp.nan)
