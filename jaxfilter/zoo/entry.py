"""A capsule's entry into the atmosphere of Mars."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..distributions import Gaussian
from ..models import SDE, LinearObservation, Model
from ..numerics.trees import as_float

_DEGREE = math.pi / 180
_RADIUS, _GRAVITATIONAL_PARAMETER = 3389.5e3, 4.2828e13
_SURFACE_DENSITY, _SCALE_HEIGHT = 0.020, 11.1e3


def mars_entry(
    ballistic_coefficient: Any = 146.0,
    lift_to_drag: Any = 0.24,
    bank: Any = 60 * _DEGREE,
    prior_mean: Any = (125e3, 5845.0, -15.5 * _DEGREE),
    prior_std: Any = (1e3, 20.0, 0.2 * _DEGREE),
    noise_variance: Any = 1e4,
    dt: float = 0.5,
) -> Model:
    """Altitude, speed and flight-path angle over a planet that does not turn, with an altimeter.

    Units are SI, and angles are in radians. The air thins exponentially. The bank angle and the
    dispersions are illustrative, and the nominal path reaches the ground after about 255 s.
    """
    settings = {
        "ballistic_coefficient": ballistic_coefficient,
        "lift_to_drag": lift_to_drag,
        "bank": bank,
    }
    drift = _Glide(*(as_float(value, name, scalar=True) for name, value in settings.items()))
    return Model(
        Gaussian(prior_mean, as_float(prior_std, "prior_std") ** 2),
        SDE(drift, dt=dt),
        LinearObservation([[1.0, 0.0, 0.0]], noise_variance),
    )


class _Glide(eqx.Module):
    ballistic_coefficient: Float[Array, ""]
    lift_to_drag: Float[Array, ""]
    bank: Float[Array, ""]

    def __call__(self, x: Float[Array, " 3"], t: Any, u: Any) -> Float[Array, " 3"]:
        altitude, speed, angle = x
        radius = _RADIUS + altitude
        gravity = _GRAVITATIONAL_PARAMETER / radius**2
        air = _SURFACE_DENSITY * jnp.exp(-altitude / _SCALE_HEIGHT)
        drag = air * speed**2 / (2 * self.ballistic_coefficient)
        lift = drag * self.lift_to_drag * jnp.cos(self.bank)
        turn = lift / speed + (speed / radius - gravity / speed) * jnp.cos(angle)
        return jnp.stack([speed * jnp.sin(angle), -drag - gravity * jnp.sin(angle), turn])
