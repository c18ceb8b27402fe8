"""A Gaussian in covariance form, and an observation linearised at its mean."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...distributions import Gaussian
from ...distributions.covariance import Dense
from ...models import Model, Row
from ...models.observations import AbstractGaussianObservation
from ...numerics.angles import wrap
from ...numerics.derivatives import tangent_only
from ...numerics.linalg import clipped_root, matvec
from ..base import Info
from .recursion import report
from .spread import Spread, condition


def gaussian(mean: Float[Array, " d"], cov: Float[Array, "d d"]) -> Gaussian:
    return Gaussian(mean, Dense(cov))


class Linearised(NamedTuple):
    """The row's log-likelihood at m + e is `value` + pullᵀe - ½ |matrix e|²."""

    matrix: Float[Array, "m d"]
    pull: Float[Array, " d"]
    value: Float[Array, ""]

    @classmethod
    def at(cls, observation: AbstractGaussianObservation, mean: Array, row: Row) -> "Linearised":
        misfit = observation.misfit(row)
        matrix, residual = -jax.jacfwd(misfit)(mean), misfit(mean)
        return cls(matrix, matvec(matrix.T, residual), misfit.log_density(residual))


def observe(
    model: Model, law: Gaussian, row: Row, share: Array | None = None
) -> tuple[Gaussian, Info]:
    """Kalman's update, which is exact if the observation is linear.

    With a `share`, the likelihood is raised to that power.
    """
    observation, mean, cov = model.observation, law.mean, law.cov
    assert isinstance(observation, AbstractGaussianObservation)

    def residual(x: Array) -> Array:
        return observation.residual(observation.expected(x, row), row)

    spread = Spread(clipped_root(lax.stop_gradient(cov)), tangent_only(cov))
    noise = observation.noise_at(row, len(row.y))
    noise = Spread.of((noise if share is None else noise.scaled(1 / share)).restrict(row.observed))
    spread, gain = condition(spread, -jax.jacfwd(residual)(mean), noise)
    innovation = residual(mean)
    mean = wrap(mean + matvec(gain.matrix, innovation), model.dynamics.angles)
    info = report(innovation, row, gain)
    if share is not None:
        # A power of a density differs from the density with wider noise by its constant.
        peak = observation.misfit(row).log_density(jnp.zeros_like(innovation))
        excess = (1 - share) * peak + row.observed.sum().astype(peak.dtype) * jnp.log(share) / 2
        info = Info(info.log_likelihood - excess, info.status, info.diagnostics)
    return gaussian(mean, jnp.asarray(spread.cov)), info
