"""One row of data, with its place in time."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Real

from ..numerics.trees import as_float


class Row(eqx.Module):
    """What a method sees at one step. The driver builds these, and so may you.

    Args:
        y: The observation, with NaN where it is missing.
        t_prev: The time that the transition starts from.
        t: The time of the observation.
        dt: The gap, where it is known more exactly than `t - t_prev`.
        u: The input.
        transition: Whether a transition precedes the observation.
        regular: Whether the gap is, up to rounding, the usual one among the call's rows, if known.
    """

    y: Float[Array, "*batch m"]
    t_prev: Real[Array, "*batch"]
    t: Real[Array, "*batch"]
    dt: Float[Array, "*batch"]
    u: Any
    transition: bool | Bool[Array, "*batch"]
    regular: Bool[Array, "*batch"] | None

    def __init__(
        self,
        y: Any,
        t_prev: Any = 0,
        t: Any = 1,
        dt: Any = None,
        u: Any = None,
        transition: Any = True,
        regular: Any = None,
    ) -> None:
        self.y = jnp.atleast_1d(as_float(y, "y"))
        self.t_prev = jnp.asarray(t_prev)
        self.t = jnp.asarray(t)
        self.dt = jnp.asarray(t - t_prev if dt is None else dt, self.y.dtype)
        self.u = u
        self.transition = transition
        self.regular = regular

    @property
    def observed(self) -> Bool[Array, "*batch m"]:
        return ~jnp.isnan(self.y)

    def at(self, t: Array) -> "Row":
        """The same row, with its observation read at a time within the gap."""
        return Row(self.y, self.t_prev, t, self.dt, self.u, self.transition, self.regular)
