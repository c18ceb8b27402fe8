"""The exact flow of a Gaussian under a linear diffusion and a quadratic potential.

    de = (F e + c) dt + G dW,  weighted by  exp ∫ (ηᵀe - ½ eᵀΛe) dt

With c and η carried as constant states, one Riccati flow serves all their values.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .balancing import balancing_units, in_units
from .integrators import MAX_DOUBLINGS
from .linalg import (
    diagonal,
    eliminate,
    identity_like,
    matmul,
    matvec,
    sandwich,
    short_sum,
    symmetrise,
)
from .loops import repeat
from .riccati import RiccatiFlow, count_doublings, short_flow

Matrix = Float[Array, "d d"]
Vector = Float[Array, " d"]

# The constants enter at this weight, so that they do not shorten the exponential's step.
_COUPLING = 2.0**-5


class Kernel(NamedTuple):
    """The flow of (e, c, η), in `units` and with `duration` as the unit of time."""

    flow: RiccatiFlow
    log_scale: Float[Array, ""]
    units: Vector
    duration: Float[Array, ""]

    def __call__(
        self, cov: Matrix, forcing: Vector, pull: Vector
    ) -> tuple[Vector, Matrix, Float[Array, ""]]:
        """The mean, covariance and log mass that N(0, cov) flows to, given c and η."""
        size, (transition, reach, added) = len(cov), self.flow
        square = self.units[:, None] * self.units[None, :]
        constants = jnp.concatenate([forcing * self.units, pull / self.units])
        constants *= self.duration / _COUPLING
        cov, log_det = _weighted(cov * square, reach[:size, :size])
        slopes = -matvec(reach[:, size:], constants)
        start = jnp.concatenate([matvec(cov, slopes[:size]), constants])
        moves = transition[:, :size].T
        cov = symmetrise(sandwich(moves[:, :size], cov)) + added[:size, :size]
        log_mass = self.log_scale + (short_sum(slopes * start) - log_det) / 2
        return matvec(moves, start) / self.units, cov / square, log_mass


def gaussian_kernel(
    matrix: Matrix, intensity: Matrix, curvature: Matrix, duration: Float[Array, ""]
) -> Kernel:
    """The kernel of F, G Gᵀ and Λ, which may be indefinite. It holds at any stiffness."""
    size, system = len(matrix), (matrix.T, curvature, intensity)
    units = balancing_units(*system, discrete=False)
    a, d, q = (duration * part for part in in_units(*system, units))
    doublings = count_doublings(a, d, q, jnp.ones_like(duration))
    h = jnp.ldexp(jnp.ones_like(duration), -doublings)
    zero, link = jnp.zeros_like(a), _COUPLING * identity_like(a)
    short = short_flow(
        jnp.pad(jnp.vstack([a, link]), ((0, size), (0, 2 * size))),
        jnp.block([[d, zero, -link], [zero, zero, zero], [-link, zero, zero]]),
        jnp.pad(q, (0, 2 * size)),
        h,
    )
    log_det = eliminate(short.transition[:size, :size], zero[:, :1])[1]

    def double(_: Array, half: tuple[RiccatiFlow, Array]) -> tuple[RiccatiFlow, Array]:
        flow, log_scale = half
        _, log_det = _weighted(flow.cost[:size, :size], flow.reach[:size, :size])
        return flow.doubled(), 2 * log_scale - log_det / 2

    start = short, (log_det - h * short_sum(diagonal(a))) / 2
    return Kernel(*repeat(double, doublings, MAX_DOUBLINGS, start), units, duration)


def _weighted(cov: Matrix, curvature: Matrix) -> tuple[Matrix, Float[Array, ""]]:
    """The covariance after a weight exp(-½ eᵀΛe), and log det(I + PΛ)."""
    return eliminate(identity_like(cov) + matmul(cov, curvature), cov)
