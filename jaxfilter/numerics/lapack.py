"""Factorisations that stay on one thread under `vmap`.

On CPU, JAX 0.10 spreads a large batch over its thread pool and blocks until that is done. Once as
many such calls run together as there are cores, the program hangs. Small pieces are not spread.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .rules import with_rule

Matrix = Float[Array, "n n"]

_PIECE_WORK = 90_000


def invert(matrix: Matrix) -> Matrix:
    return with_rule(_invert, lambda x, _, changes: -_product(x, changes[0], x), matrix)


def invert_triangle(lower: Matrix) -> Matrix:
    return with_rule(_invert_triangle, lambda x, _, d: -_product(x, jnp.tril(d[0]), x), lower)


def factorise(matrix: Matrix) -> Matrix:
    """The Cholesky factor of the symmetric part."""

    def tangent(lower: Matrix, _: Any, changes: Any) -> Matrix:
        inverse = invert_triangle(lower)
        white = _product(inverse, (changes[0] + changes[0].T) / 2, inverse.T)
        return _product(lower, lower_half(white))

    return with_rule(_factorise, tangent, matrix)


def solve(matrix: Matrix, right: Float[Array, "n k"]) -> tuple[Array, Float[Array, ""]]:
    """matrix⁻¹ right, and log det matrix, which is NaN if the determinant is negative."""

    def values(matrix: Matrix, right: Array) -> tuple[Array, Array]:
        pivots, solution = jnp.split(_solve(jnp.hstack([matrix, right])), [len(matrix)], axis=1)
        return solution, jnp.log(jnp.abs(pivots[0])).sum() + jnp.log(jnp.sign(pivots[0]).prod())

    def tangents(found: tuple[Array, Array], given: Any, changes: Any) -> tuple[Array, Array]:
        inverse = invert(given[0])
        moved = changes[1] - _product(changes[0], found[0])
        return _product(inverse, moved), jnp.sum(inverse.T * changes[0])

    return with_rule(values, tangents, matrix, right)


def diagonalise(matrix: Matrix) -> tuple[Float[Array, " n"], Matrix]:
    """The eigenvalues and eigenvectors of a symmetric matrix. Not for differentiation."""
    if len(matrix) == 1:
        return matrix[0], jnp.ones_like(matrix)
    vectors = _eigenvectors(matrix)
    return jnp.sum(vectors * _product(matrix, vectors), axis=0), vectors


def lower_half(a: Matrix) -> Matrix:
    """The lower-triangular H with H + Hᵀ = a, for a symmetric matrix."""
    return (jnp.tri(len(a), dtype=a.dtype) - jnp.eye(len(a), dtype=a.dtype) / 2) * a


def _product(*matrices: Matrix) -> Matrix:
    return jnp.linalg.multi_dot(matrices, precision="highest")


def _in_pieces(operation: Callable[[Array], Array]) -> Callable[[Array], Array]:
    @custom_vmap
    def apply(stack: Array) -> Array:
        flat, piece = (
            stack.reshape(-1, *stack.shape[-2:]),
            max(_PIECE_WORK // stack.shape[-1] ** 3, 1),
        )
        if len(flat) <= piece:
            return operation(stack)

        def in_turn(flat: Array) -> Array:
            return lax.map(operation, flat, batch_size=piece)

        return lax.platform_dependent(flat, cpu=in_turn, default=operation).reshape(stack.shape)

    apply.def_vmap(lambda size, batched, stack: (apply(stack), True))
    return lambda stack: apply(stack)


def _solve_for_identity(lower: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _solve_augmented(rows: Array) -> Array:
    """From [A, B] to [P, A⁻¹ B], where each row of P multiplies out to det A."""
    size = rows.shape[-2]
    both, swaps, order = lax.linalg.lu(rows[..., :size])
    right = jnp.take_along_axis(rows[..., size:], order[..., None], axis=-2, mode="clip")
    right = lax.linalg.triangular_solve(both, right, left_side=True, lower=True, unit_diagonal=True)
    right = lax.linalg.triangular_solve(both, right, left_side=True)
    pivots = jnp.diagonal(both, axis1=-2, axis2=-1)
    kept = swaps == lax.broadcasted_iota(swaps.dtype, swaps.shape, swaps.ndim - 1)
    pivots = jnp.where(kept, pivots, -pivots)[..., None, :]
    return jnp.concatenate([jnp.broadcast_to(pivots, both.shape), right], axis=-1)


_solve = _in_pieces(_solve_augmented)
_eigenvectors = _in_pieces(lambda stack: jnp.linalg.eigh(stack)[1])
_invert = _in_pieces(jnp.linalg.inv)
_invert_triangle = _in_pieces(_solve_for_identity)
_factorise = _in_pieces(jnp.linalg.cholesky)
