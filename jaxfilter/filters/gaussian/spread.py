"""The covariance recursion of Gaussian filters.

Square roots keep float32 accurate, but a triangular root has no derivative at deficient rank. So
a root is differentiated with its rotation held fixed, and what that leaves out of the covariance
goes into a second term, which is zero in value. Together they are exact to every order.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ...distributions.covariance import AbstractCovariance, Whitener, densify
from ...numerics.derivatives import tangent_only
from ...numerics.linalg import (
    diagonal,
    epsilon,
    identity_like,
    invert_lower,
    matmul,
    matvec,
    row_norms,
    sandwich,
    short_sum,
    small_cholesky,
    symmetrise,
    triangularise,
)
from ...numerics.rules import with_rule


class Spread(NamedTuple):
    """The covariance root rootᵀ + excess, where `excess` is zero and only carries derivatives."""

    root: Float[Array, "d k"]
    excess: Float[Array, "d d"]

    @classmethod
    def of(cls, covariance: AbstractCovariance) -> "Spread":
        cov = covariance.dense()
        root = densify(lax.stop_gradient(covariance).root(), len(cov))
        return cls(root, tangent_only(symmetrise(cov)))

    @property
    def cov(self) -> Float[Array, "d d"]:
        return _gram(self.root) + self.excess

    def square(self) -> "Spread":
        lower, basis = triangularise(lax.stop_gradient(self.root))
        change = tangent_only(self.root)
        turned = matmul(change, basis)
        excess = self.excess + _gram(change) - _gram(turned)
        return Spread(lower + tangent_only(turned), tangent_only(excess))


class Gain(NamedTuple):
    """What an update does with an innovation."""

    matrix: Float[Array, "d m"]
    whitener: Whitener
    singular: Bool[Array, ""]


def advance(spread: Spread, matrix: Float[Array, "d d"], noise: Spread) -> Spread:
    """F P Fᵀ + Q. The root grows wider, and the next update squares it."""
    root = jnp.hstack([matmul(matrix, spread.root), noise.root])
    return Spread(root, tangent_only(sandwich(matrix, spread.excess) + noise.excess))


def joint_root(spread: Spread, matrix: Float[Array, "m d"], noise: Spread) -> Float[Array, "n k"]:
    """A root of the covariance of the observation and the state together."""
    top = jnp.hstack([matmul(matrix, spread.root), noise.root])
    return jnp.vstack([top, jnp.pad(spread.root, ((0, 0), (0, noise.root.shape[1])))])


class _Update(NamedTuple):
    posterior: Spread
    gain: Float[Array, "d m"]
    whitener: Float[Array, "m m"]
    singular: Float[Array, ""]


def condition(spread: Spread, matrix: Float[Array, "m d"], noise: Spread) -> tuple[Spread, Gain]:
    """Observe H x plus noise."""
    posterior, gain, whitener, singular = with_rule(_values, _tangents, spread, matrix, noise)
    log_det = short_sum(jnp.log(diagonal(whitener)))
    return posterior, Gain(gain, Whitener(whitener, log_det), singular > 0)


def _values(spread: Spread, matrix: Float[Array, "m d"], noise: Spread) -> _Update:
    return _factorise(spread, matrix, noise)[0]


def _tangents(_: _Update, primals: Any, tangents: Any) -> _Update:
    return jax.jvp(_changes, primals, tangents)[1]


def _factorise(
    spread: Spread, matrix: Float[Array, "m d"], noise: Spread
) -> tuple[_Update, Float[Array, "k n"]]:
    size = len(matrix)
    lower, basis = triangularise(joint_root(spread, matrix, noise))
    innovation_root, root = lower[:size, :size], lower[size:, size:]
    whitener = invert_lower(innovation_root)

    rounding = 4 * epsilon(lower) * row_norms(spread.root)
    noise_scale = row_norms(noise.root)
    floor = matvec(jnp.abs(matrix), rounding) + 4 * epsilon(lower) * noise_scale
    singular = jnp.any(diagonal(innovation_root) <= floor).astype(lower.dtype)
    # What an exact observation leaves of a component is rounding error, not uncertainty.
    pinned = jnp.any(noise_scale == 0) & (row_norms(root) <= rounding)
    posterior = Spread(jnp.where(pinned[:, None], 0, root), jnp.zeros_like(root))
    return _Update(posterior, matmul(lower[size:, :size], whitener), whitener, singular), basis


def _changes(spread: Spread, matrix: Float[Array, "m d"], noise: Spread) -> _Update:
    """How far the update lies from its value at these arguments, as they move.

    Hold the gain K and whitener W fixed. Then a = W y is white and independent of b = x - K y,
    until the arguments move. Only the changes are computed, so no large terms cancel.
    """
    size = len(matrix)
    (posterior, gain, whitener, singular), basis = _factorise(
        *lax.stop_gradient((spread, matrix, noise))
    )
    from_noise = jnp.vstack([whitener, -gain])
    from_state = matmul(from_noise, matrix) + jnp.eye(len(from_noise), len(gain), -size, gain.dtype)

    # The root of (a, b) is blockdiag(I, posterior root) basisᵀ + change.
    change = tangent_only(joint_root(spread, matrix, noise))
    change = matmul(from_noise, change[:size]) + jnp.pad(change[size:], ((size, 0), (0, 0)))
    turned = matmul(change, basis)
    rest = _gram(change) + sandwich(from_state, spread.excess) + sandwich(from_noise, noise.excess)
    within_a, root_change = turned[:size, :size], turned[size:, size:]

    cov_a = identity_like(whitener) + within_a + within_a.T + rest[:size, :size]
    cov_ba = (
        turned[size:, :size] + matmul(posterior.root, turned[:size, size:].T) + rest[size:, :size]
    )
    rewhiten = invert_lower(small_cholesky(cov_a))
    explained = matmul(cov_ba, rewhiten.T)
    excess = rest[size:, size:] - _gram(root_change) - _gram(explained)
    whitener = matmul(rewhiten, whitener)
    return _Update(Spread(root_change, excess), matmul(explained, whitener), whitener, singular)


def _gram(root: Float[Array, "n k"]) -> Float[Array, "n n"]:
    return matmul(root, root.T)
