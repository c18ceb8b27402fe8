"""Linear control problems."""

from typing import Any

import jax.numpy as jnp

from ..control import Problem
from ..numerics.trees import as_count, as_float


def mass_spring_chain(masses: int = 2, Q: Any = 1.0, R: Any = 1.0, **options: Any) -> Problem:
    """Unit masses joined by springs and dampers between two walls, each with its own force.

    The state is the positions and then the velocities. `options` go to `Problem`.
    """
    n = as_count(masses, "masses")
    coupling = 2 * jnp.eye(n) - jnp.eye(n, k=1) - jnp.eye(n, k=-1)
    a = jnp.vstack([jnp.eye(n, 2 * n, n), jnp.hstack([-coupling, -coupling])])
    return Problem.linear(a, jnp.eye(2 * n, n, -n), Q, R, **options)


def companion(coefficients: Any, Q: Any = 1.0, R: Any = 1.0, **options: Any) -> Problem:
    """The controllable canonical form, whose matrix has `coefficients` as its last row."""
    last = jnp.atleast_1d(as_float(coefficients, "coefficients"))
    size = len(last)
    a = jnp.vstack([jnp.eye(size - 1, size, 1, dtype=last.dtype), last])
    return Problem.linear(a, jnp.eye(size, 1, 1 - size, dtype=last.dtype), Q, R, **options)
