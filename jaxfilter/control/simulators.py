"""The kinds of simulator that a problem can hold, beside a plain function of ẋ."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float


class Linear(eqx.Module):
    A: Float[Array, "d d"]
    B: Float[Array, "d m"]

    def __call__(self, x: Array, t: Any, u: Array) -> Array:
        return self.A @ x + self.B @ u


class Stepper(eqx.Module):
    """A simulator of the next state and, if there is one, of the previous state."""

    step: Callable[..., Any]
    inverse: Callable[..., Any] | None


class Sampler(eqx.Module):
    """A simulator of ẋ with white noise, averaged over `dt`.

    `offset` is the noise under the key that calls share, once that has been measured.
    """

    sample: Callable[..., Any]
    offset: Float[Array, "..."]
    dt: float = eqx.field(static=True)
