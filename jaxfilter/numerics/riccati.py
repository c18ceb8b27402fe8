"""Continuous-time Riccati equations, dP/dτ = AᵀP + PA + Q - PDP.

Doubling needs only products and solves, so it runs on every platform. A Schur form would not.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .integrators import MAX_DOUBLINGS, exponential, halvings, linear_flow
from .linalg import diagonal, epsilon, identity_like, sandwich, symmetrise
from .loops import repeat

Matrix = Float[Array, "d d"]

_MAX_NEWTON_STEPS = 50
_BALANCING_SWEEPS = 64


class RiccatiFlow(NamedTuple):
    """The solution over an interval, as the map P ↦ cost + Eᵀ P (I + G P)⁻¹ E."""

    transition: Matrix
    reach: Matrix
    cost: Matrix

    def __call__(self, value: Matrix) -> Matrix:
        held = jnp.linalg.solve(identity_like(value) + self.reach @ value, self.transition)
        return symmetrise(self.cost + self.transition.T @ value @ held)

    def doubled(self) -> "RiccatiFlow":
        e, g, h = self
        mixing = identity_like(e) + g @ h
        held, reached = jnp.split(jnp.linalg.solve(mixing, jnp.hstack([e, g])), 2, axis=1)
        return RiccatiFlow(
            e @ held, symmetrise(g + sandwich(e, reached)), symmetrise(h + e.T @ h @ held)
        )


def riccati_flow(a: Matrix, d: Matrix, q: Matrix, duration: Float[Array, ""]) -> RiccatiFlow:
    """The exact flow over `duration`, from a short step of the Hamiltonian system, doubled."""
    (a, d, q), units = _balanced(a, d, q)
    doublings = halvings(_rate(a, d, q) * duration / 4)
    h = duration * jnp.ldexp(jnp.ones_like(duration), -doublings)
    step, size = exponential(jnp.block([[-a, d], [q, a.T]]), h), len(a)
    e = jnp.linalg.inv(step[:size, :size])
    short = RiccatiFlow(e, e @ step[:size, size:], step[size:, :size] @ e)
    flow = repeat(lambda _, flow: flow.doubled(), doublings, MAX_DOUBLINGS, short)
    return RiccatiFlow(*_in_units(*flow, 1 / units))


def solve_riccati(a: Matrix, d: Matrix, q: Matrix) -> tuple[Matrix, Bool[Array, ""]]:
    """The stabilising solution of the algebraic equation, and whether it was found."""
    (a, d, q), units = _balanced(a, d, q)

    def improve(p: Matrix, a: Matrix, d: Matrix, q: Matrix) -> Matrix:
        residual = symmetrise(2 * p @ a + q - p @ d @ p)
        closed = a - d @ p
        return p + linear_flow(closed.T, jnp.zeros_like(a[0]), residual, _forever(closed)).cov

    fixed, eps = lax.stop_gradient((a, d, q)), epsilon(a)

    def refine(state: tuple[Matrix, Array, Array]) -> tuple[Matrix, Array, Array]:
        p, _, steps = state
        better = improve(p, *fixed)
        return better, _differs(better, p, eps**0.5), steps + 1

    start = _stabilising_guess(*fixed), jnp.array(True), jnp.int32(0)
    p, _, _ = lax.while_loop(lambda s: s[1] & (s[2] < _MAX_NEWTON_STEPS), refine, start)
    # Two Newton steps from the solution give its exact derivatives, up to the third.
    final, _ = lax.scan(lambda p, _: (improve(p, a, d, q), None), p, length=2)
    found = is_stable(a - d @ final) & ~_differs(final, p, eps**0.25)
    return final / jnp.outer(units, units), found


def is_stable(a: Matrix) -> Bool[Array, ""]:
    """Whether every mode of ẋ = A x decays, at a rate that this precision can tell from zero."""
    (a, _, _), _ = _balanced(lax.stop_gradient(a), jnp.zeros_like(a), jnp.zeros_like(a))
    return jnp.all(jnp.abs(exponential(a, _forever(a))) < 0.25 / len(a))


def _balanced(a: Matrix, d: Matrix, q: Matrix) -> tuple[tuple[Matrix, ...], Float[Array, " d"]]:
    """The system in units where each state's row and column have like sizes, and those units.

    Norms set the steps and tolerances here, and would otherwise see only the largest states.
    """
    sizes = [jnp.abs(lax.stop_gradient(matrix)) for matrix in (a, d, q)]

    def adjust(_: Array, units: Array) -> Array:
        a, d, q = _in_units(sizes[0], sizes[1], sizes[2], units)
        rows, columns = (a + d).sum(axis=1), (a + q).sum(axis=0)
        return units * jnp.where((rows > 0) & (columns > 0), rows / columns, 1) ** 0.25

    units = lax.fori_loop(0, _BALANCING_SWEEPS, adjust, jnp.ones_like(sizes[0][0]))
    return _in_units(a, d, q, units), units


def _in_units(a: Matrix, d: Matrix, q: Matrix, units: Float[Array, " d"]) -> tuple[Matrix, ...]:
    square = jnp.outer(units, units)
    return a * (units[None, :] / units[:, None]), d / square, q * square


def _stabilising_guess(a: Matrix, d: Matrix, q: Matrix) -> Matrix:
    # A little extra cost reveals the unstable modes that Q misses.
    rate, reach = _rate(a, d, q), _norm(d)
    rate = jnp.where(rate > 0, rate, 1)
    extra = epsilon(a) ** 0.5 * rate**2 / jnp.where(reach > 0, reach, jnp.inf)
    return riccati_flow(a, d, q + extra * identity_like(q), 1 / (epsilon(a) * rate)).cost


def _differs(p: Matrix, other: Matrix, tolerance: float) -> Bool[Array, ""]:
    scale = jnp.sqrt(jnp.abs(diagonal(p)) + epsilon(p) * _norm(p))
    return jnp.any(jnp.abs(p - other) > tolerance * jnp.outer(scale, scale))


def _forever(a: Matrix) -> Float[Array, ""]:
    """As long as a flow can run before rounding could make a neutral mode decay."""
    return 1 / (16 * epsilon(a) * _norm(a))


def _rate(a: Matrix, d: Matrix, q: Matrix) -> Float[Array, ""]:
    return _norm(a) + jnp.sqrt(_norm(d) * _norm(q))


def _norm(a: Matrix) -> Float[Array, ""]:
    return jnp.abs(lax.stop_gradient(a)).sum(axis=1).max()
