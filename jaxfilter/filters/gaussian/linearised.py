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


def observe(model: Model, law: Gaussian, row: Row) -> tuple[Gaussian, Info]:
    """Kalman's update, which is exact if the observation is linear."""
    observation, mean, cov = model.observation, law.mean, law.cov
    assert isinstance(observation, AbstractGaussianObservation)

    def residual(x: Array) -> Array:
        return observation.residual(observation.expected(x, row), row)

    spread = Spread(clipped_root(lax.stop_gradient(cov)), tangent_only(cov))
    noise = Spread.of(observation.noise_at(row, len(row.y)).restrict(row.observed))
    spread, gain = condition(spread, -jax.jacfwd(residual)(mean), noise)
    innovation = residual(mean)
    mean = wrap(mean + matvec(gain.matrix, innovation), model.dynamics.angles)
    return gaussian(mean, jnp.asarray(spread.cov)), report(innovation, row, gain)
