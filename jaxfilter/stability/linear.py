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
from .arguments import unit_row


class Linear(NamedTuple):
    """`sensor` is C for unit noise, and `root` a factor of the prior's covariance."""

    drift: Float[Array, "d d"]
    intensity: Float[Array, "d d"]
    sensor: Float[Array, "m d"]
    root: Float[Array, "d k"]
    status: Int[Array, ""]


def read_linear(model: Any, user: str, sensor: bool = True, prior: bool = True) -> Linear:
    """Without `sensor` or `prior`, any will do, and its matrix is zero."""
    fits = (
        isinstance(model, Model)
        and isinstance(model.dynamics, LinearSDE)
        and (not prior or (isinstance(model.prior, Gaussian) and not model.is_diffuse))
        and (not sensor or (model.observation.accrues and is_linear(model.observation)))
    )
    if not fits:
        raise TypeError(
            f"`{user}` needs {'a finite Gaussian prior, ' * prior}a LinearSDE and "
            "Increments(LinearObservation(...)). `forgetting` serves any model."
        )
    return _read_linear(model, user, sensor, prior)


@compiled
def _read_linear(model: Model, user: str, senses: bool, has_prior: bool) -> Linear:
    dtype, size = float_type(model), model.size
    model, zeros = cast(model, dtype), jnp.zeros((size, size), dtype)
    prior, dynamics, observation = model.prior, model.dynamics, model.observation
    assert isinstance(dynamics, LinearSDE)

    def whitened_sensor(row: Row) -> Array:
        assert isinstance(observation, Increments)
        sensor = densify(linear_part(observation, row, size), size)
        whitener = observation.noise_at(row, len(sensor)).whitener(jnp.ones(len(sensor), bool))
        return matmul(densify(whitener.matrix, len(sensor)), sensor)

    def read(row: Row) -> tuple[Array, Array, Array]:
        intensity = dynamics.intensity_at(zeros[0], row.t_prev, row)
        return dynamics.matrix_at(row, size), intensity, whitened_sensor(row) if senses else zeros

    drift, intensity, sensor = read(unit_row(read, dtype, user))
    status = first_failure(
        model.status(),
        flag(~all_finite((drift, intensity)), Status.NOT_FINITE),
        flag(~all_finite(sensor), Status.SINGULAR_OBSERVATION),
    )
    root = zeros
    if has_prior and isinstance(prior, Gaussian):
        root = densify(prior.covariance.root(), size)
    return Linear(drift, intensity, sensor, root, status)
