"""The stochastic ensemble Kalman filter."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ...distributions import Particles
from ...distributions.covariance import AbstractCovariance
from ...distributions.gaussian import log_density
from ...models import Model, Row
from ...numerics.angles import wrap
from ...numerics.linalg import (
    cross,
    diagonal,
    has_clear_pivots,
    identity_like,
    invert_lower,
    matmul,
    matvec,
    safe_sqrt,
)
from ...numerics.random import normal, require_key
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import all_finite, as_count, as_float, compiled
from ..base import AbstractFilter, Info, Key
from ..continuous import gaussian_observation


class EnKF(AbstractFilter):
    """The ensemble Kalman filter with perturbed observations.

    Member i moves by K (y + εᵢ - h(xᵢ)), where K is the Kalman gain of the sample covariances
    and the εᵢ are centred draws of the observation noise. The update is solved among the
    observations or among the members, whichever are fewer, and forms no state covariance. With
    more observations than members, the noise must not be singular.

    The log-likelihood is that of a Gaussian with the forecast's moments. The diagnostics hold
    the `innovations` and the `spread`, which is the root mean variance after the update.

    Args:
        n: The number of members.
        inflation: Multiplies the deviations from the mean after each update that has data.

    Example:
        >>> model = jf.zoo.lorenz96()
        >>> xs, ys = jf.simulate(model, 200, key=jax.random.key(0))
        >>> out = jf.filter(jf.EnKF(40, inflation=1.06), model, ys, key=jax.random.key(0))
        >>> bool(jf.metrics.rmse(out.mean, xs).mean() < 0.3)
        True
    """

    n: int = eqx.field(static=True)
    inflation: Float[Array, ""]

    def __init__(self, n: int, inflation: Any = 1.0) -> None:
        self.n = as_count(n, "n", minimum=2)
        self.inflation = as_float(inflation, "inflation", scalar=True)

    def init(self, model: Model, key: Key = None) -> Particles:
        gaussian_observation(model, self)
        points = model.draw_prior(require_key(key, self), self.n).unweighted("EnKF")
        return Particles(points, angles=model.dynamics.angles)

    def belief(self, carry: Particles) -> Particles:
        return carry

    @compiled
    def predict(self, model: Model, carry: Particles, row: Row, key: Key = None) -> Particles:
        draw = model.dynamics.propagate(require_key(key, self), carry.points, row)
        return Particles(draw.unweighted("EnKF"), angles=carry.angles)

    @compiled
    def update(
        self, model: Model, carry: Particles, row: Row, key: Key = None
    ) -> tuple[Particles, Info]:
        observation, observed = gaussian_observation(model, self), row.observed
        expected = jax.vmap(lambda x: observation.expected(x, row))(carry.points)
        forecast = Particles(jnp.where(observed[None, :], expected, 0), angles=observation.angles)
        innovation = observation.residual(forecast.mean, row)
        noise = observation.noise_at(row, len(observed))

        analyse = _among_observations if len(observed) <= self.n else _among_members
        shifts, term, solved = analyse(
            require_key(key, self),
            carry.deviations,
            forecast.deviations,
            innovation,
            noise,
            observed,
        )
        moved = Particles(carry.points + shifts, angles=carry.angles)
        growth = jnp.where(observed.any(), self.inflation - 1, 0)
        points = wrap(moved.points + growth * moved.deviations, carry.angles)
        ensemble = Particles(points, angles=carry.angles)

        status = first_failure(
            flag(~(self.inflation > 0), Status.INVALID_SETTING),
            flag(~solved & all_finite(forecast.var), Status.SINGULAR_OBSERVATION),
        )
        diagnostics = {
            "innovations": jnp.where(observed, innovation, jnp.nan),
            "spread": safe_sqrt(ensemble.var.mean()),
        }
        return ensemble, Info(term, status, diagnostics)


Analysis = tuple[Float[Array, "n d"], Float[Array, ""], Bool[Array, ""]]


def _among_observations(
    key: PRNGKeyArray,
    states: Float[Array, "n d"],
    forecasts: Float[Array, "n m"],
    innovation: Float[Array, " m"],
    noise: AbstractCovariance,
    observed: Bool[Array, " m"],
) -> Analysis:
    """Each member's shift, the log-likelihood and success, from deviations about the means."""
    count = len(states)
    # The gain ignores the components that are missing.
    errors = noise.restrict(observed).noise(key, count)
    cov = cross(forecasts, forecasts) / (count - 1) + noise.restrict(observed).dense()
    lower, whitener = _factorise(cov)
    gain = matmul(cross(whitener, whitener), cross(forecasts, states)) / (count - 1)
    shifts = _recentred(matmul(errors - forecasts, gain), matmul(innovation[None, :], gain)[0])
    log_det = -jnp.log(diagonal(lower)).sum()
    term = log_density(matvec(whitener, innovation), log_det, observed.sum().astype(cov.dtype))
    return shifts, term, has_clear_pivots(lower, cov)


def _among_members(
    key: PRNGKeyArray,
    states: Float[Array, "n d"],
    forecasts: Float[Array, "n m"],
    innovation: Float[Array, " m"],
    noise: AbstractCovariance,
    observed: Bool[Array, " m"],
) -> Analysis:
    """The same through Woodbury's identity, in units that make the noise white."""
    scale = 1 / math.sqrt(len(states) - 1)
    whiten = noise.whitener(observed)
    forecasts, innovation = jax.vmap(whiten)(forecasts), whiten(innovation)
    errors = normal(key, forecasts.shape, forecasts.dtype)
    basis = scale * forecasts
    gram = matmul(basis, basis.T)
    precision = identity_like(gram) + gram
    lower, root = _factorise(precision)
    cov = cross(root, root)
    fit = matvec(cov, matvec(basis, innovation))
    weights = _recentred(matmul(matmul(errors, basis.T) - gram / scale, cov), fit)
    # Two sums of squares, where the usual difference would cancel in float32.
    whitened = jnp.concatenate([innovation - matmul(fit[None, :], basis)[0], fit])
    log_det = whiten.log_det - jnp.log(diagonal(lower)).sum()
    term = log_density(whitened, log_det, observed.sum().astype(cov.dtype))
    return matmul(scale * weights, states), term, has_clear_pivots(lower, precision)


def _factorise(matrix: Float[Array, "k k"]) -> tuple[Float[Array, "k k"], Float[Array, "k k"]]:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lower, invert_lower(lower)


def _recentred(rows: Float[Array, "n k"], centre: Float[Array, " k"]) -> Float[Array, "n k"]:
    """The update is linear, so centring its result centres the perturbations."""
    return Particles(rows).deviations + centre[None, :]
