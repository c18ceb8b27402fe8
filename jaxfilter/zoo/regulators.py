"""Control problems."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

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


def cart_pole(
    cart_mass: Any = 1.0,
    pole_mass: Any = 0.08,
    length: Any = 0.7,
    gravity: Any = 9.81,
    Q: Any = (10.0, 1.0, 10.0, 1.0),
    R: Any = 10.0,
    **options: Any,
) -> Problem:
    """A pole to balance by pushing its cart. The pole's mass is at its tip.

    The state is the cart's position and velocity, then the pole's angle from upright and its rate.
    """
    given = {"cart_mass": cart_mass, "pole_mass": pole_mass, "length": length, "gravity": gravity}
    dynamics = _CartPole(*(as_float(value, name, scalar=True) for name, value in given.items()))
    weights = as_float(Q, "Q")
    return Problem(dynamics, jnp.full(4, weights) if weights.ndim == 0 else weights, R, **options)


class _CartPole(eqx.Module):
    cart_mass: Float[Array, ""]
    pole_mass: Float[Array, ""]
    length: Float[Array, ""]
    gravity: Float[Array, ""]

    def __call__(self, x: Float[Array, " 4"], t: Any, u: Float[Array, " 1"]) -> Float[Array, " 4"]:
        _, velocity, angle, spin = x
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        force = u[0] + self.pole_mass * sin * (self.gravity * cos - self.length * spin**2)
        push = force / (self.cart_mass + self.pole_mass * sin**2)
        return jnp.stack([velocity, push, spin, (push * cos + self.gravity * sin) / self.length])
