"""Exact updates while some directions of the state still have infinite variance.

The covariance is P + κ U Uᵀ as κ → ∞, where U is called `flat`. The components of an
observation are taken one at a time, and each that sees U removes a column from it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...distributions.covariance import Whitener
from ...numerics.derivatives import tangent_only
from ...numerics.linalg import epsilon, identity_like, matmul, matvec, sandwich, triangularise
from .spread import Gain, Spread, joint_root


def transform_flat(matrix: Float[Array, "n d"], flat: Float[Array, "d k"]) -> Float[Array, "n k"]:
    return _without_residue(matmul(matrix, flat), matmul(jnp.abs(matrix), jnp.abs(flat)))


class _Joint(NamedTuple):
    """The observation and the state together, and their residuals as maps of the innovation."""

    root: Float[Array, "n j"]
    cov: Float[Array, "n n"]
    flat: Float[Array, "n k"]
    residuals: Float[Array, "n m"]


def condition_diffuse(
    spread: Spread, flat: Float[Array, "d k"], matrix: Float[Array, "m d"], noise: Spread
) -> tuple[Spread, Float[Array, "d k"], Gain]:
    size, state_size = matrix.shape
    root = joint_root(spread, matrix, noise)
    floors = (4 * epsilon(root)) ** 2 * jnp.sum(root**2, axis=1)
    both = jnp.vstack([matrix, identity_like(flat)])
    start = _Joint(
        root,
        sandwich(both, spread.cov) + jnp.pad(noise.cov, (0, state_size)),
        transform_flat(both, flat),
        jnp.eye(size + state_size, size, dtype=matrix.dtype),
    )

    def observe(joint: _Joint, index: Array) -> tuple[_Joint, tuple[Array, Array, Array]]:
        seen = joint.flat[index]
        diffuse = jnp.any(seen != 0)
        finite = matvec(joint.root, joint.root[index]) + tangent_only(joint.cov[index])
        covariances = jnp.where(diffuse, matvec(joint.flat, seen), finite)
        variance = covariances[index]
        gain = covariances / variance

        def eliminate(values: Array) -> Array:
            return values - gain[:, None] * values[index][None, :]

        reduced = _drop_direction(joint.flat, jnp.where(diffuse, seen, 1))
        after = _Joint(
            lax.stop_gradient(eliminate(joint.root)),
            eliminate(eliminate(joint.cov).T),
            jnp.where(diffuse, reduced, joint.flat),
            eliminate(joint.residuals),
        )
        whitener = jnp.where(diffuse, 0, joint.residuals[index] * lax.rsqrt(variance))
        return after, (whitener, variance, ~diffuse & (variance <= floors[index]))

    joint, (whitener, variances, lost) = lax.scan(observe, start, jnp.arange(size))
    root = triangularise(joint.root[size:])
    posterior = Spread(root, matmul(root, root.T) + tangent_only(joint.cov[size:, size:]))
    gain = Gain(
        -joint.residuals[size:], Whitener(whitener, -jnp.log(variances).sum() / 2), lost.any()
    )
    return posterior, joint.flat[size:], gain


def _drop_direction(flat: Float[Array, "n k"], seen: Float[Array, " k"]) -> Float[Array, "n k"]:
    """Reflect `seen` onto one column and clear that column, so the rank falls by exactly one."""
    column = jnp.arange(len(seen)) == jnp.argmax(jnp.abs(seen))
    mirror = seen + jnp.where(column, jnp.sign(seen) * jnp.linalg.norm(seen), 0)
    scaled = 2 * mirror / jnp.sum(mirror**2)
    reflected = flat - matvec(flat, mirror)[:, None] * scaled[None, :]
    size = jnp.abs(flat) + jnp.outer(matvec(jnp.abs(flat), jnp.abs(mirror)), jnp.abs(scaled))
    return jnp.where(column[None, :], 0, _without_residue(reflected, size))


def _without_residue(total: Float[Array, "n k"], size: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """Clear the entries that are what rounding leaves when terms of this `size` cancel."""
    residue = jnp.abs(total) <= epsilon(total) ** (2 / 3) * size
    return total - lax.stop_gradient(jnp.where(residue, total, 0))
