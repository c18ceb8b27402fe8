"""One step of the Kalman filter, in parts that the steady-state shortcut reuses."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...distributions.covariance import densify
from ...distributions.gaussian import log_density
from ...models import Increments, LinearDynamics, LinearObservation, Model, Row
from ...models.linear import AbstractLinearDynamics
from ...models.observations import linear_part
from ...numerics.angles import wrap
from ...numerics.linalg import identity_like, matvec
from ...numerics.loops import any_in_batch, branch
from ...numerics.status import Status, flag
from ...numerics.trees import select
from ..base import Info
from .diffuse import Flat, condition_diffuse
from .spread import Gain, Spread, advance, condition


class Moments(NamedTuple):
    """The carry. `flat` spans the directions of infinite variance, given a diffuse prior."""

    mean: Float[Array, " d"]
    spread: Spread
    flat: Flat | None


class Move(NamedTuple):
    matrix: Float[Array, "d d"]
    shift: Float[Array, " d"]
    noise: Spread


def move_into(model: Model, row: Row, size: int) -> Move:
    assert isinstance(model.dynamics, AbstractLinearDynamics)
    matrix, shift, noise = model.dynamics.transition(row, size)
    return Move(densify(matrix, size), shift, Spread.of(noise))


def move_if_due(model: Model, row: Row, size: int) -> Move:
    """The move into `row`, or the identity if no transition precedes it."""
    move, dynamics = move_into(model, row, size), model.dynamics
    silence = Spread(*map(jnp.zeros_like, move.noise))
    stay = Move(identity_like(move.matrix), jnp.zeros_like(move.shift), silence)
    if isinstance(dynamics, LinearDynamics) and _is_plain(dynamics):
        return select(row.transition, move, stay)
    # Functions and inputs may be undefined here, and selecting would leak that into gradients.
    return branch(row.transition, lambda: move_into(model, row, size), lambda: stay)


def _is_plain(dynamics: LinearDynamics) -> bool:
    coefficients = dynamics.matrix, dynamics.noise, dynamics.offset
    return dynamics.input_matrix is None and not any(map(callable, coefficients))


def predict(model: Model, moments: Moments, move: Move) -> Moments:
    return Moments(
        predict_mean(model, moments.mean, move.matrix, move.shift),
        advance(moments.spread, move.matrix, move.noise),
        None if moments.flat is None else moments.flat.transformed(move.matrix).tidied(),
    )


def step(model: Model, moments: Moments, row: Row) -> tuple[Moments, Gain, Info]:
    """Predict and update, with one factorisation for both."""
    return update(model, predict(model, moments, move_if_due(model, row, len(moments.mean))), row)


def predict_mean(
    model: Model, mean: Float[Array, " d"], matrix: Float[Array, "d d"], shift: Float[Array, " d"]
) -> Float[Array, " d"]:
    return wrap(matvec(matrix, mean) + shift, model.dynamics.angles)


def observed_matrix(model: Model, row: Row, size: int) -> Float[Array, "m d"]:
    """H, with zeros in the rows that are missing."""
    matrix = densify(linear_part(model.observation, row, size), size)
    return jnp.where(row.observed[:, None], matrix, 0)


def update(model: Model, moments: Moments, row: Row) -> tuple[Moments, Gain, Info]:
    assert isinstance(model.observation, LinearObservation | Increments)
    mean, spread, flat = moments
    matrix = observed_matrix(model, row, len(mean))
    noise = Spread.of(model.observation.noise_at(row, len(matrix)).restrict(row.observed))

    def condition_finite() -> tuple[Spread, Flat | None, Gain]:
        posterior, gain = condition(spread, matrix, noise)
        return posterior, flat, gain

    if flat is None:
        posterior, remaining, gain = condition_finite()
    else:
        posterior, remaining, gain = lax.cond(
            any_in_batch(jnp.any(jnp.abs(flat.directions) > 0)),
            lambda: condition_diffuse(spread, flat, matrix, noise),
            condition_finite,
        )
    mean, innovation = update_mean(model, mean, row, gain)
    return Moments(mean, posterior, remaining), gain, report(innovation, row, gain)


def update_mean(
    model: Model, mean: Float[Array, " d"], row: Row, gain: Gain
) -> tuple[Float[Array, " d"], Float[Array, " m"]]:
    """The posterior mean and the innovation."""
    assert isinstance(model.observation, LinearObservation | Increments)
    innovation = model.observation.residual(model.observation.expected(mean, row), row)
    return wrap(mean + matvec(gain.matrix, innovation), model.dynamics.angles), innovation


def report(innovation: Float[Array, " m"], row: Row, gain: Gain) -> Info:
    size = row.observed.sum().astype(innovation.dtype)
    return Info(
        log_density(gain.whitener(innovation), gain.whitener.log_det, size),
        flag(gain.singular, Status.SINGULAR_OBSERVATION),
        {"innovations": jnp.where(row.observed, innovation, jnp.nan)},
    )
