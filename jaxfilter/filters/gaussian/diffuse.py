"""Exact updates while some directions of the state still have infinite variance.

The covariance is P + κ U Uᵀ as κ → ∞. The components of an observation are taken one at a time,
and each that sees U removes a column from it. Whether one does is a test against zero, so U
carries an estimate of its own rounding error.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ...distributions.covariance import Whitener
from ...numerics.derivatives import tangent_only
from ...numerics.linalg import (
    diagonal,
    epsilon,
    identity_like,
    matmul,
    matvec,
    row_norms,
    sandwich,
    triangularise,
)
from .spread import Gain, Spread, joint_root

_SIGNIFICANT = 4


class Flat(NamedTuple):
    """U = exp(log_scale) · directions. `error` is the covariance of their rounding, over eps²."""

    directions: Float[Array, "d k"]
    error: Float[Array, "d d"]
    log_scale: Float[Array, ""]

    @classmethod
    def of(cls, directions: Float[Array, "d k"]) -> "Flat":
        return cls(directions, 0 * identity_like(directions), jnp.zeros((), directions.dtype))

    def transformed(self, matrix: Float[Array, "n d"]) -> "Flat":
        terms = matmul(jnp.abs(matrix), jnp.abs(self.directions))
        error = sandwich(matrix, self.error) + jnp.diag(row_norms(terms) ** 2)
        return Flat(matmul(matrix, self.directions), lax.stop_gradient(error), self.log_scale)

    def significant(self) -> Bool[Array, " d"]:
        """Which components have infinite variance."""
        noise = _SIGNIFICANT * epsilon(self.error) * jnp.sqrt(jnp.abs(diagonal(self.error)))
        return row_norms(self.directions) > noise

    def tidied(self) -> "Flat":
        """Without the rows that are only rounding, and scaled so that nothing underflows."""
        kept = self.significant()
        directions = self.directions - lax.stop_gradient(
            jnp.where(kept[:, None], 0, self.directions)
        )
        error = jnp.where(kept[:, None] & kept[None, :], self.error, 0)
        largest = lax.stop_gradient(jnp.abs(directions).max())
        scale = jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1])
        return Flat(directions / scale, error / scale**2, self.log_scale + jnp.log(scale))


class _Joint(NamedTuple):
    """The observation and the state together, and their residuals as maps of the innovation."""

    root: Float[Array, "n j"]
    cov: Float[Array, "n n"]
    flat: Flat
    residuals: Float[Array, "n m"]


def condition_diffuse(
    spread: Spread, flat: Flat, matrix: Float[Array, "m d"], noise: Spread
) -> tuple[Spread, Flat, Gain]:
    size, state_size = matrix.shape
    root = lax.stop_gradient(joint_root(spread, matrix, noise))
    floors = (4 * epsilon(root) * row_norms(root)) ** 2
    both = jnp.vstack([matrix, identity_like(spread.root)])
    start = _Joint(
        root,
        sandwich(both, spread.cov) + jnp.pad(noise.cov, (0, state_size)),
        flat.transformed(both),
        jnp.eye(size + state_size, size, dtype=matrix.dtype),
    )

    def observe(joint: _Joint, index: Array) -> tuple[_Joint, tuple[Array, Array, Array]]:
        directions, diffuse = joint.flat.directions, joint.flat.significant()[index]
        finite = matvec(joint.root, joint.root[index]) + tangent_only(joint.cov[index])
        covariances = jnp.where(diffuse, matvec(directions, directions[index]), finite)
        variance = covariances[index]
        gain = covariances / variance
        after = _Joint(
            lax.stop_gradient(_eliminate(joint.root, gain, index)),
            _eliminate(_eliminate(joint.cov, gain, index).T, gain, index),
            _observe_flat(joint.flat, gain, index, diffuse),
            _eliminate(joint.residuals, gain, index),
        )
        whitener = jnp.where(diffuse, 0, joint.residuals[index] * lax.rsqrt(variance))
        log_det = -jnp.log(variance) / 2 - jnp.where(diffuse, flat.log_scale, 0)
        return after, (whitener, log_det, ~diffuse & (variance <= floors[index]))

    joint, (whitener, log_dets, singular) = lax.scan(observe, start, jnp.arange(size))
    root, _ = triangularise(joint.root[size:])
    remaining = Flat(joint.flat.directions[size:], joint.flat.error[size:, size:], flat.log_scale)
    gain = Gain(-joint.residuals[size:], Whitener(whitener, log_dets.sum()), singular.any())
    return Spread(root, tangent_only(joint.cov[size:, size:])), remaining.tidied(), gain


def _eliminate(values: Float[Array, "n j"], gain: Float[Array, " n"], index: Array) -> Array:
    return values - gain[:, None] * values[index][None, :]


def _observe_flat(flat: Flat, gain: Float[Array, " n"], index: Array, diffuse: Array) -> Flat:
    directions, error = flat.directions, flat.error
    # Reflect what is seen onto one column and clear that, so the rank falls by exactly one.
    seen = jnp.where(diffuse, directions[index], 1)
    column = (jnp.arange(len(seen)) == jnp.argmax(jnp.abs(seen)))[None, :]
    mirror = seen + jnp.where(column[0], jnp.sign(seen) * jnp.linalg.norm(seen), 0)
    scaled = 2 * mirror / jnp.sum(mirror**2)
    reflected = jnp.where(column, 0, directions - jnp.outer(matvec(directions, mirror), scaled))
    terms = jnp.abs(directions) + jnp.outer(
        matvec(jnp.abs(directions), jnp.abs(mirror)), jnp.abs(scaled)
    )

    # A component that sees nothing measures the rounding error, which can then be taken out.
    error_gain = error[index] / jnp.where(error[index, index] > 0, error[index, index], jnp.inf)
    corrected = directions - lax.stop_gradient(jnp.outer(error_gain, directions[index]))
    fresh = row_norms(jnp.where(diffuse & ~column, terms, 0))
    gain = jnp.where(diffuse, gain, error_gain)
    error = _eliminate(_eliminate(error + jnp.diag(fresh**2), gain, index).T, gain, index)
    error = lax.stop_gradient(error + jnp.diag(fresh**2))
    return Flat(jnp.where(diffuse, reflected, corrected), error, flat.log_scale)
