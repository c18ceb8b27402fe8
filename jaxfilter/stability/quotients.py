"""Functions of mean zero under a law, and the extremes of quotients of quadratic forms."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..numerics.derivatives import first_derivative_only
from ..numerics.lapack import diagonalise
from ..numerics.linalg import matvec, safe_sqrt
from ..numerics.products import dot


def ratio(above: Array, below: Array) -> Array:
    """The quotient, and zero where the divisor is."""
    empty = below == 0
    return jnp.where(empty, 0, above / jnp.where(empty, 1, below))


def variance(law: Float[Array, " k"], f: Float[Array, " k"]) -> Float[Array, ""]:
    return jnp.sum(law * (f - jnp.sum(law * f)) ** 2)


def complement(law: Float[Array, " k"]) -> Float[Array, "modes k"]:
    """Orthonormal rows that are orthogonal to √law: √law times functions of mean zero."""
    root, pivot = safe_sqrt(law), jnp.argmax(law).astype(jnp.int32)
    # Reflecting about the likeliest state keeps each rare one to a row of its own.
    mirror, others = root.at[pivot].add(1), jnp.arange(len(law) - 1, dtype=jnp.int32)
    reflection = jnp.eye(len(law), dtype=law.dtype) - jnp.outer(mirror, mirror) / mirror[pivot]
    return reflection[others + (others >= pivot).astype(jnp.int32)]


def as_state_function(
    law: Float[Array, " k"], coordinates: Float[Array, " modes"]
) -> Float[Array, " k"]:
    """The function with these coordinates in `complement`, its largest entry made positive."""
    scaled = matvec(complement(law).T, coordinates)
    return ratio(scaled * jnp.sign(scaled[jnp.argmax(jnp.abs(scaled))]), safe_sqrt(law))


def slope_at_extremal(quotient: Float[Array, ""]) -> Float[Array, ""]:
    """Zero, with the derivative of a quotient at a fixed extremal: that of its extreme value."""
    message = (
        "A Poincaré constant is differentiated with its extremal function held fixed, which gives "
        "first derivatives only. Take differences of the gradient, at a fixed key."
    )
    return first_derivative_only(quotient, message)


def extreme_eigenvalue(
    matrix: Float[Array, "n n"], index: int
) -> tuple[Float[Array, ""], Float[Array, " n"], Float[Array, " n"]]:
    """The first or last eigenvalue of a symmetric matrix, its vector, and all the values."""
    size = lax.stop_gradient(jnp.abs(matrix).max())
    values, vectors = diagonalise(ratio(lax.stop_gradient(matrix), size))
    values, vector = size * values, vectors[:, index]
    return values[index] + slope_at_extremal(dot(vector, matvec(matrix, vector))), vector, values
