"""The library's factorisations, in the forms that the filters use."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .rules import with_rule

Matrix = Float[Array, "n n"]


def invert(matrix: Matrix) -> Matrix:
    """The inverse, whose derivative is two products and no further solve."""
    return with_rule(jnp.linalg.inv, lambda x, _, changes: -_product(x, changes[0], x), matrix)


def invert_triangle(lower: Matrix) -> Matrix:
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def solve(matrix: Matrix, right: Float[Array, "n k"]) -> tuple[Array, Float[Array, ""]]:
    """matrix⁻¹ right, and log det matrix, which is NaN if the determinant is negative."""

    def tangents(found: tuple[Array, Array], given: Any, changes: Any) -> tuple[Array, Array]:
        inverse = invert(given[0])
        moved = changes[1] - _product(changes[0], found[0])
        return _product(inverse, moved), jnp.sum(inverse.T * changes[0])

    return with_rule(_solve, tangents, matrix, right)


def diagonalise(matrix: Matrix) -> tuple[Float[Array, " n"], Matrix]:
    """The eigenvalues and eigenvectors of a symmetric matrix. Not for differentiation."""
    if len(matrix) == 1:
        return matrix[0], jnp.ones_like(matrix)
    vectors = jnp.linalg.eigh(matrix)[1]
    return jnp.sum(vectors * _product(matrix, vectors), axis=0), vectors


def lower_half(a: Matrix) -> Matrix:
    """The lower-triangular H with H + Hᵀ = a, for a symmetric matrix."""
    return (jnp.tri(len(a), dtype=a.dtype) - jnp.eye(len(a), dtype=a.dtype) / 2) * a


def _product(*matrices: Matrix) -> Matrix:
    return jnp.linalg.multi_dot(matrices, precision="highest")


def _solve(matrix: Matrix, right: Float[Array, "n k"]) -> tuple[Array, Float[Array, ""]]:
    both, swaps, order = lax.linalg.lu(matrix)
    right = jnp.take(right, order, axis=0, mode="clip")
    right = lax.linalg.triangular_solve(both, right, left_side=True, lower=True, unit_diagonal=True)
    pivots, kept = jnp.diagonal(both), swaps == jnp.arange(len(swaps), dtype=swaps.dtype)
    sign = jnp.sign(jnp.where(kept, pivots, -pivots)).prod()
    log_det = jnp.log(jnp.abs(pivots)).sum() + jnp.log(sign)
    return lax.linalg.triangular_solve(both, right, left_side=True), log_det
