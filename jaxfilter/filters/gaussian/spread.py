"""The covariance recursion of Gaussian filters.

Values come from square roots, which keep float32 accurate. Derivatives come from the covariance
form, which unlike a square root is smooth at deficient rank.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ...distributions.covariance import AbstractCovariance, Whitener, densify
from ...numerics.linalg import (
    diagonal,
    epsilon,
    identity_like,
    invert_lower,
    matmul,
    matvec,
    sandwich,
    short_sum,
    triangularise,
)
from ...numerics.rules import with_rule


class Spread(NamedTuple):
    """A covariance, and a root of it that carries no derivative."""

    root: Float[Array, "d k"]
    cov: Float[Array, "d d"]

    @classmethod
    def of(cls, covariance: AbstractCovariance) -> "Spread":
        cov = covariance.dense()
        return cls(densify(lax.stop_gradient(covariance).root(), len(cov)), cov)

    def square(self) -> "Spread":
        return Spread(triangularise(self.root), self.cov)


class Gain(NamedTuple):
    """What an update does with an innovation."""

    matrix: Float[Array, "d m"]
    whitener: Whitener
    singular: Bool[Array, ""]


def advance(spread: Spread, matrix: Float[Array, "d d"], noise: Spread) -> Spread:
    """F P Fᵀ + Q. The root grows wider, and the next update squares it."""
    root = jnp.hstack([matmul(lax.stop_gradient(matrix), spread.root), noise.root])
    return Spread(root, sandwich(matrix, spread.cov) + noise.cov)


def joint_root(spread: Spread, matrix: Float[Array, "m d"], noise: Spread) -> Float[Array, "n k"]:
    """A root of the covariance of the observation and the state together."""
    top = jnp.hstack([matmul(lax.stop_gradient(matrix), spread.root), noise.root])
    return jnp.vstack([top, jnp.pad(spread.root, ((0, 0), (0, noise.root.shape[1])))])


def condition(spread: Spread, matrix: Float[Array, "m d"], noise: Spread) -> tuple[Spread, Gain]:
    """Observe H x plus noise."""
    posterior, gain, whitener, lost = with_rule(_condition, _tangents, spread, matrix, noise)
    log_det = short_sum(jnp.log(diagonal(whitener)))
    # A root carries no derivative, whatever reverse mode makes of the rule below.
    posterior = Spread(lax.stop_gradient(posterior.root), posterior.cov)
    return posterior, Gain(gain, Whitener(whitener, log_det), lost > 0)


def _condition(
    spread: Spread, matrix: Float[Array, "m d"], noise: Spread
) -> tuple[Spread, Float[Array, "d m"], Float[Array, "m m"], Float[Array, ""]]:
    size = len(matrix)
    lower = triangularise(joint_root(spread, matrix, noise))
    innovation_root, root = lower[:size, :size], lower[size:, size:]
    whitener = invert_lower(innovation_root)

    rounding = 4 * epsilon(lower) * _row_norms(spread.root)
    noise_scale = _row_norms(noise.root)
    floor = matvec(jnp.abs(matrix), rounding) + 4 * epsilon(lower) * noise_scale
    lost = jnp.any(diagonal(innovation_root) <= floor).astype(lower.dtype)
    # What an exact observation leaves of a component is rounding error, not uncertainty.
    pinned = jnp.any(noise_scale == 0) & (_row_norms(root) <= rounding)
    root = jnp.where(pinned[:, None], 0, root)
    gain = matmul(lower[size:, :size], whitener)
    return Spread(root, matmul(root, root.T)), gain, whitener, lost


def _tangents(result: Any, primals: Any, tangents: Any) -> Any:
    (spread, h, _), (d_spread, d_h, d_noise) = primals, tangents
    posterior, gain, whitener, lost = result
    d_p, d_r = ((d + d.T) / 2 for d in (d_spread.cov, d_noise.cov))
    kept = identity_like(gain) - matmul(gain, h)
    precision = matmul(whitener.T, whitener)
    d_p_h, tilt = matmul(d_p, h.T), matmul(posterior.cov, d_h.T)

    pull = matmul(kept, d_p_h) + tilt - matmul(gain, d_r)
    d_gain = matmul(pull, precision) - matmul(gain, matmul(d_h, gain))
    cross = matmul(tilt, gain.T)
    d_cov = sandwich(kept, d_p) + sandwich(gain, d_r) - cross - cross.T
    turn = matmul(d_h, matmul(spread.cov, h.T))
    relative = sandwich(whitener, matmul(h, d_p_h) + turn + turn.T + d_r)
    half = jnp.tri(len(h), dtype=h.dtype) - identity_like(h) / 2
    d_whitener = -matmul(half * relative, whitener)
    d_posterior = Spread(jnp.zeros_like(posterior.root), d_cov)
    return d_posterior, d_gain, d_whitener, jnp.zeros_like(lost)


def _row_norms(root: Float[Array, "n k"]) -> Float[Array, " n"]:
    return jnp.sqrt(short_sum(root**2))
