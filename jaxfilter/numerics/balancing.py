"""Units for a system's states in which no state dwarfs another.

Norms set the steps and tolerances of matrix equations, and would otherwise see only the largest.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .linalg import identity_like

Matrix = Float[Array, "d d"]

_MAX_SWEEPS = 64


def balancing_units(a: Matrix, d: Matrix, q: Matrix, discrete: bool) -> Float[Array, " d"]:
    """Units that give each state's row of [A, D] and its column of [A; Q] like sizes."""
    change = a - identity_like(a) if discrete else a
    sizes = [jnp.abs(lax.stop_gradient(matrix)) for matrix in (change, d, q)]

    def adjust(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        units, _, sweeps = state
        a, d, q = in_units(sizes[0], sizes[1], sizes[2], units)
        rows, columns = (a + d).sum(axis=1), (a + q).sum(axis=0)
        factor = jnp.sqrt(jnp.sqrt(jnp.where((rows > 0) & (columns > 0), rows / columns, 1)))
        return units * factor, jnp.any(jnp.abs(factor - 1) > 0.1), sweeps + 1

    start = jnp.ones_like(sizes[0][0]), jnp.array(True), jnp.int32(0)
    return lax.while_loop(lambda s: s[1] & (s[2] < _MAX_SWEEPS), adjust, start)[0]


def in_units(a: Matrix, d: Matrix, q: Matrix, units: Float[Array, " d"]) -> tuple[Matrix, ...]:
    """A map, a covariance and a cost, with each state measured in its unit."""
    square = jnp.outer(units, units)
    return a * (units[None, :] / units[:, None]), d / square, q * square
