"""Fixed-step integrators, and the exact flow of a linear system.

They are written here because adaptive solvers put host callbacks into a step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .linalg import epsilon, identity_like, matmul, matvec, row_sum_norm, sandwich, symmetrise
from .loops import repeat, repeat_while
from .trees import select

Field = Callable[[Array, Array], Array]

_TAYLOR_TERMS = 14
MAX_DOUBLINGS = 256
_MOST_PARTS = 2**14
_MOST_ACTIONS = 2**20


def runge_kutta[State](
    field: Callable[[State, Any], State], x: State, t: Any, h: Any, slope: State | None = None
) -> State:
    """One classical fourth-order step of ẋ = field(x, t). `slope` is field(x, t), if at hand."""
    return _runge_kutta(field, x, t, h, slope)[0]


def stable_runge_kutta[State](
    field: Callable[[State, Any], State], state: State, t: Any, h: float, origin: Array
) -> State:
    """Cross `h` in as many steps as the stiffness of the first leaf, about `origin`, needs."""

    def attempt(_: Array, carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, done, part = carry
        part = jnp.minimum(part, 1 - done)
        moved, stages = _runge_kutta(field, state, t + done * h, part * h, None)
        x, k1, k2, k3 = (jax.tree.leaves(tree)[0] for tree in (state, *stages))
        # The ratio of these two is half the step, in time constants of the fastest active mode.
        bend, turn = jnp.abs(k3 - k2).max(), jnp.abs(k2 - k1).max()
        floor = 1e-6 * jnp.abs(x).max() + 8 * epsilon(x) * jnp.abs(origin).max()
        sound = (bend <= turn / 2) | (part * h * bend <= floor) | (part <= 1 / _MOST_PARTS)
        sound |= ~jnp.isfinite(k1).all()
        shorter = jnp.maximum(part / 4, 1 / _MOST_PARTS)
        state = select(sound, moved, state)
        grown = jnp.where(bend <= turn / 4, 2 * part, part)
        return state, jnp.where(sound, done + part, done), jnp.where(sound, grown, shorter)

    zero = jnp.zeros((), origin.dtype)
    return repeat_while(
        lambda _, carry: carry[1] < 1, attempt, 4 * _MOST_PARTS, (state, zero, zero + 1)
    )[0]


def _runge_kutta[State](
    field: Callable[[State, Any], State], x: State, t: Any, h: Any, slope: State | None
) -> tuple[State, tuple[State, State, State]]:
    def along(slope: State, length: Any) -> State:
        return jax.tree.map(lambda x, k: x + length * k, x, slope)

    k1 = field(x, t) if slope is None else slope
    k2 = field(along(k1, h / 2), t + h / 2)
    k3 = field(along(k2, h / 2), t + h / 2)
    k4 = field(along(k3, h), t + h)
    total = jax.tree.map(lambda a, b, c, d: a + 2 * b + 2 * c + d, k1, k2, k3, k4)
    return along(total, h / 6), (k1, k2, k3)


def heun(field: Field, x: Array, t: Array, h: Array, kick: Array) -> Array:
    """One stochastic Heun step with the noise `kick` = G ΔW held fixed, as Itô's integral needs."""
    slope = field(x, t)
    return x + h / 2 * (slope + field(x + h * slope + kick, t + h)) + kick


def halvings(norm: Float[Array, ""]) -> Int[Array, ""]:
    """How often to halve a step of size ‖A‖·h for its Taylor series to reach rounding error."""
    needed = jnp.ceil(jnp.log2(8 * lax.stop_gradient(norm)))
    return jnp.clip(jnp.nan_to_num(needed), 0, MAX_DOUBLINGS).astype(jnp.int32)


class LinearFlow(NamedTuple):
    """x(h) = (I + change) x(0) + shift + noise of covariance `cov`."""

    change: Float[Array, "d d"]
    shift: Float[Array, " d"]
    cov: Float[Array, "d d"]


def linear_flow(
    matrix: Float[Array, "d d"],
    forcing: Float[Array, " d"],
    intensity: Float[Array, "d d"],
    duration: Float[Array, ""],
) -> LinearFlow:
    """Solve dX = (A X + b) dt + G dW over `duration`, given A, b and G Gᵀ.

    A short step is summed as a series and then doubled. Van Loan's block exponential would
    overflow on a stiff system or a long gap, since it holds exp(-A h).
    """
    size = jnp.abs(matrix)
    doublings = halvings(jnp.maximum(size.sum(0).max(), size.sum(1).max()) * duration)
    h = duration * jnp.ldexp(jnp.ones_like(duration), -doublings)
    first = LinearFlow(h * matrix, h * forcing, h * intensity)

    def add_term(rest: LinearFlow, order: Array) -> tuple[LinearFlow, None]:
        scaled = first.change / order
        spread = matmul(scaled, rest.cov)
        return LinearFlow(
            first.change + matmul(scaled, rest.change),
            first.shift + matvec(scaled, rest.shift),
            first.cov + spread + spread.T,
        ), None

    def double(_: Array, half: LinearFlow) -> LinearFlow:
        return LinearFlow(
            2 * half.change + matmul(half.change, half.change),
            2 * half.shift + matvec(half.change, half.shift),
            symmetrise(half.cov + sandwich(identity_like(matrix) + half.change, half.cov)),
        )

    short, _ = lax.scan(add_term, first, jnp.arange(_TAYLOR_TERMS, 1, -1, dtype=h.dtype))
    return repeat(double, doublings, MAX_DOUBLINGS, short)


def exponential_action(
    matrix: Float[Array, "d d"], vector: Float[Array, " d"], duration: Float[Array, ""]
) -> Float[Array, " d"]:
    """exp(A h) v without the matrix exponential, at a cost that grows with ‖A‖h."""
    count = jnp.ceil(row_sum_norm(matrix) * lax.stop_gradient(duration) * 2)
    count = jnp.clip(jnp.nan_to_num(count), 1, 2 * _MOST_ACTIONS)
    orders = jnp.arange(_TAYLOR_TERMS, 0, -1, dtype=vector.dtype)

    def step(_: Array, start: Array) -> Array:
        def add_term(rest: Array, order: Array) -> tuple[Array, None]:
            return start + duration / (count * order) * matvec(matrix, rest), None

        return lax.scan(add_term, start, orders)[0]

    moved = repeat(step, jnp.minimum(count, _MOST_ACTIONS).astype(jnp.int32), _MOST_ACTIONS, vector)
    return jnp.where(count > _MOST_ACTIONS, jnp.nan, moved)


def exponential(matrix: Float[Array, "d d"], duration: Float[Array, ""]) -> Float[Array, "d d"]:
    """exp(A h), at any stiffness."""
    zero = jnp.zeros_like(matrix)
    return identity_like(matrix) + linear_flow(matrix, zero[0], zero, duration).change
