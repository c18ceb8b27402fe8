"""Riccati equations: dP/dτ = AᵀP + PA + Q - PDP, or P ← Q + AᵀP(I + DP)⁻¹A in discrete time.

Doubling needs only products and solves, so it runs on every platform. A Schur form would not.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .balancing import balancing_units, in_units
from .integrators import MAX_DOUBLINGS, exponential, halvings
from .lapack import invert
from .linalg import (
    cholesky,
    diagonal,
    epsilon,
    identity_like,
    matmul,
    psd_root,
    row_sum_norm,
    sandwich,
    symmetrise,
)
from .loops import repeat
from .lyapunov import cayley, max_squarings, solve_lyapunov
from .rules import with_rule
from .trees import all_finite

Matrix = Float[Array, "d d"]

_MAX_NEWTON_STEPS = 50


class RiccatiFlow(NamedTuple):
    """The solution over an interval, as the map P ↦ cost + Eᵀ P (I + G P)⁻¹ E."""

    transition: Matrix
    reach: Matrix
    cost: Matrix

    def __call__(self, value: Matrix) -> Matrix:
        held = matmul(value, self.closed_loop(value))
        return symmetrise(self.cost + matmul(self.transition.T, held))

    def closed_loop(self, value: Matrix) -> Matrix:
        return matmul(invert(identity_like(value) + matmul(self.reach, value)), self.transition)

    def doubled(self) -> "RiccatiFlow":
        e, g, h = self
        mixing = invert(identity_like(e) + matmul(g, h))
        held = matmul(mixing, e)
        reach, cost = g + sandwich(e, matmul(mixing, g)), h + matmul(e.T, matmul(h, held))
        return RiccatiFlow(matmul(e, held), symmetrise(reach), symmetrise(cost))

    def bounded(self, value: Matrix) -> Matrix:
        """`value`, or NaN if it escapes to infinity on the way, as an indefinite D allows."""
        root = psd_root(lax.stop_gradient(value))
        margin = identity_like(value) + symmetrise(sandwich(root.T, self.reach))
        return jnp.where(all_finite(cholesky(margin)), value, jnp.nan)


def riccati_flow(
    a: Matrix, d: Matrix, q: Matrix, duration: Float[Array, ""], may_escape: bool = False
) -> RiccatiFlow:
    """The exact flow over `duration`, from a short step of the Hamiltonian system, doubled."""
    units = balancing_units(a, d, q, discrete=False)
    a, d, q = in_units(a, d, q, units)
    doublings = count_doublings(a, d, q, duration)
    h = duration * jnp.ldexp(jnp.ones_like(duration), -doublings)
    short = short_flow(a, d, q, h)

    def double(_: Array, flow: RiccatiFlow) -> RiccatiFlow:
        return (flow._replace(cost=flow.bounded(flow.cost)) if may_escape else flow).doubled()

    return RiccatiFlow(*in_units(*repeat(double, doublings, MAX_DOUBLINGS, short), 1 / units))


def count_doublings(a: Matrix, d: Matrix, q: Matrix, duration: Float[Array, ""]) -> Int[Array, ""]:
    """How often to halve `duration` for `short_flow`."""
    return halvings(_rate(a, d, q) * duration / 4)


def short_flow(a: Matrix, d: Matrix, q: Matrix, h: Float[Array, ""]) -> RiccatiFlow:
    return _as_flow(exponential(_hamiltonian(a, d, q), h))


def riccati_step(
    value: Matrix, a: Matrix, d: Matrix, q: Matrix, h: Float[Array, ""] | None, may_escape: bool
) -> Matrix:
    """P after a further time to go `h`, or after one discrete step if that is None."""
    flow = RiccatiFlow(a, d, q) if h is None else riccati_flow(a, d, q, h, may_escape)
    return flow(flow.bounded(value) if may_escape else value)


def solve_riccati(a: Matrix, d: Matrix, q: Matrix, discrete: bool = False) -> Matrix:
    """The stabilising solution of the algebraic equation, or NaN if there is none."""

    def tangent(p: Matrix, system: tuple[Matrix, ...], changes: tuple[Matrix, ...]) -> Matrix:
        residual = functools.partial(riccati_residual, p, discrete=discrete)
        (_, closed), (change, _) = jax.jvp(residual, system, changes)
        return solve_lyapunov(closed, change, discrete)

    return with_rule(functools.partial(_solve, discrete=discrete), tangent, a, d, q)


def riccati_residual(
    p: Matrix, a: Matrix, d: Matrix, q: Matrix, discrete: bool
) -> tuple[Matrix, Matrix]:
    """How P changes in a unit of time to go, and the closed loop that it gives."""
    if discrete:
        flow = RiccatiFlow(a, d, q)
        return flow(p) - p, flow.closed_loop(p)
    closed = a - matmul(d, p)
    return symmetrise(matmul(p, a + closed) + q), closed


def _solve(a: Matrix, d: Matrix, q: Matrix, discrete: bool) -> Matrix:
    units, eps = balancing_units(a, d, q, discrete), epsilon(a)
    a, d, q = in_units(a, d, q, units)

    def newton(state: tuple[Array, ...]) -> tuple[Array, ...]:
        p, previous, _, steps = state
        residual, closed = riccati_residual(p, a, d, q, discrete)
        better = p + solve_lyapunov(closed, residual, discrete)
        change = _distance(better, p)
        stalled = (change >= previous) & (change <= eps**0.25)
        return better, change, (change > eps**0.5) & ~stalled, steps + 1

    start = _stabilising_guess(a, d, q, discrete), jnp.full((), jnp.inf, a.dtype)
    p, change, _, _ = lax.while_loop(
        lambda s: s[2] & (s[3] < _MAX_NEWTON_STEPS), newton, (*start, jnp.array(True), jnp.int32(0))
    )
    return jnp.where(change <= eps**0.25, p / jnp.outer(units, units), jnp.nan)


def _stabilising_guess(a: Matrix, d: Matrix, q: Matrix, discrete: bool) -> Matrix:
    rate, reach = _rate(a - identity_like(a) if discrete else a, d, q), row_sum_norm(d)
    rate = jnp.where(rate > 0, rate, 1)
    # A little extra cost reveals the unstable modes that Q misses.
    q += epsilon(a) ** 0.5 * rate**2 / jnp.where(reach > 0, reach, jnp.inf) * identity_like(q)
    flow = (
        RiccatiFlow(a, d, q) if discrete else _as_flow(cayley(_hamiltonian(a, d, q) / (2 * rate)))
    )

    def unsettled(state: tuple[RiccatiFlow, Array]) -> Array:
        flow, count = state
        return (jnp.abs(flow.transition).max() > epsilon(a) ** 0.25) & (count < max_squarings(a))

    flow, _ = lax.while_loop(unsettled, lambda s: (s[0].doubled(), s[1] + 1), (flow, jnp.int32(0)))
    return flow.cost


def _hamiltonian(a: Matrix, d: Matrix, q: Matrix) -> Float[Array, "twice twice"]:
    return jnp.block([[-a, d], [q, a.T]])


def _as_flow(step: Float[Array, "twice twice"]) -> RiccatiFlow:
    size = len(step) // 2
    e = invert(step[:size, :size])
    return RiccatiFlow(e, matmul(e, step[:size, size:]), matmul(step[size:, :size], e))


def _distance(p: Matrix, other: Matrix) -> Float[Array, ""]:
    scale = jnp.sqrt(jnp.abs(diagonal(p)) + epsilon(p) * row_sum_norm(p))
    return jnp.where(p == other, 0, jnp.abs(p - other) / jnp.outer(scale, scale)).max()


def _rate(a: Matrix, d: Matrix, q: Matrix) -> Float[Array, ""]:
    return row_sum_norm(a) + jnp.sqrt(row_sum_norm(d) * row_sum_norm(q))
