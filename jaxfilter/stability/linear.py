"""A linear model in white noise as its matrices."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..distributions import Gaussian
from ..distributions.covariance import densify
from ..models import Increments, LinearSDE, Model, Row
from ..models.observations import is_linear, linear_part
from ..numerics.linalg import matmul
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import all_finite, cast, compiled, float_type
from .chain import unit_row


class Linear(NamedTuple):
    """`sensor` is C for unit noise, and `root` a factor of the prior's covariance."""

    drift: Float[Array, "d d"]
    intensity: Float[Array, "d d"]
    sensor: Float[Array, "m d"]
    root: Float[Array, "d k"]
    status: Int[Array, ""]


def read_linear(model: Any, user: str) -> Linear:
    fits = (
        isinstance(model, Model)
        and isinstance(model.prior, Gaussian)
        and not model.is_diffuse
        and isinstance(model.dynamics, LinearSDE)
        and isinstance(model.observation, Increments)
        and is_linear(model.observation)
    )
    if not fits:
        raise TypeError(
            f"`{user}` needs a finite Gaussian prior, a LinearSDE and "
            "Increments(LinearObservation(...)). `forgetting` serves any model."
        )
    return _read_linear(model, user)


@compiled
def _read_linear(model: Model, user: str) -> Linear:
    model = cast(model, float_type(model))
    prior, dynamics, observation = model.prior, model.dynamics, model.observation
    assert isinstance(prior, Gaussian)
    assert isinstance(dynamics, LinearSDE)
    assert isinstance(observation, Increments)

    def read(row: Row) -> tuple[Array, Array, Array]:
        sensor = densify(linear_part(observation, row, model.size), model.size)
        whitener = observation.noise_at(row, len(sensor)).whitener(jnp.ones(len(sensor), bool))
        return (
            dynamics.matrix_at(row, model.size),
            dynamics.intensity_at(prior.mean, row.t_prev, row),
            matmul(densify(whitener.matrix, len(sensor)), sensor),
        )

    drift, intensity, sensor = read(unit_row(read, prior.mean.dtype, user))
    status = first_failure(
        model.status(),
        flag(~all_finite((drift, intensity)), Status.NOT_FINITE),
        flag(~all_finite(sensor), Status.SINGULAR_OBSERVATION),
    )
    return Linear(drift, intensity, sensor, densify(prior.covariance.root(), model.size), status)
