"""Crossing an interval in steps that follow the fastest rate of change.

Steps are powers of two, so they are locally constant and the result stays differentiable.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .integrators import runge_kutta
from .loops import repeat_while
from .status import Status, flag

type Field[State] = Callable[[State, Array], tuple[State, Array]]

MOST_STEPS = 4096
_RUNGE_KUTTA_PACE = 0.25


def cross_unit_interval[State](
    step: Callable[[State, Array, Callable[[Array], Array], Array], tuple[State, Array]],
    state: State,
    longest: Float[Array, ""],
    bound: int = MOST_STEPS,
) -> tuple[State, Int[Array, ""]]:
    """Go from s = 0 to 1, and report whether `bound` steps were enough.

    `step(state, s, length_at, index)` returns the new state and the length that it took, which it
    gets from `length_at(rate)`: at most 1 / rate, and at most `longest`.
    """

    def body(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, done = carry

        def length_at(rate: Array) -> Array:
            _, exponent = jnp.frexp(lax.stop_gradient(rate))
            length = jnp.where(rate > 1, jnp.ldexp(jnp.ones_like(done), -exponent), 1)
            length = jnp.minimum(length, longest)
            # A broken state ends the crossing at once, and rounding leaves no sliver.
            return jnp.where(jnp.isfinite(rate) & (1 - done > 1.001 * length), length, 1 - done)

        state, length = step(state, done, length_at, index)
        return state, lax.stop_gradient(jnp.where(length == 1 - done, 1, done + length))

    start = state, jnp.zeros_like(longest)
    state, done = repeat_while(lambda _, carry: carry[1] < 1, body, bound, start)
    return state, flag(done < 1, Status.TOO_STIFF)


def integrate[State](
    field: Field[State],
    state: State,
    longest: Float[Array, ""],
    bound: int = MOST_STEPS,
    tidy: Callable[[State], State] = lambda state: state,
) -> tuple[State, Int[Array, ""]]:
    """Runge-Kutta steps over 0 ≤ s ≤ 1, where `field(state, s)` gives a slope and its rate."""

    def step(state: State, s: Array, length_at: Any, _: Array) -> tuple[State, Array]:
        slope, rate = field(state, s)
        length = length_at(rate / _RUNGE_KUTTA_PACE)
        return tidy(runge_kutta(lambda x, s: field(x, s)[0], state, s, length, slope)), length

    return cross_unit_interval(step, state, longest, bound)
