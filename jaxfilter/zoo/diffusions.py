"""Nonlinear diffusions observed in white noise."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..distributions import Gaussian, LogCosh, TiltedGaussian
from ..models import SDE, Increments, LinearObservation, LinearSDE, Model, NonlinearObservation
from ..numerics.trees import as_float


def benes(
    slope: Any = 1.0,
    offset: Any = 0.0,
    diffusion: Any = 1.0,
    sensor: Any = 1.0,
    noise_variance: Any = 1.0,
    prior_mean: Any = 0.0,
    prior_variance: Any = 0.5,
    pull: Any = 0.0,
    dt: float = 0.01,
) -> Model:
    """Beneš's model, dX = (σ² a tanh(aX + b) - pull · X) dt + σ dW, dZ = sensor · X dt + noise.

    The prior is cosh(ax + b) times a Gaussian. Without `pull` the state runs off to one side, and
    `Benes` is exact. With 0 < pull < σ²a² it is a double well with straight walls.
    """
    potential = LogCosh(as_float(slope, "slope", scalar=True), offset)
    diffusion = as_float(diffusion, "diffusion", scalar=True)
    return Model(
        TiltedGaussian(prior_mean, prior_variance, potential),
        SDE(_BenesDrift(potential, diffusion, as_float(pull, "pull")), diffusion, dt=dt),
        Increments(LinearObservation(sensor, noise_variance)),
    )


def double_well(
    depth: Any = 1.0,
    diffusion: Any = 0.8,
    sensor: Any = 1.0,
    noise_variance: Any = 1.0,
    prior_mean: Any = 0.0,
    prior_variance: Any = 0.5,
    dt: float = 0.01,
    squared: bool = False,
) -> Model:
    """dX = depth · (X - X³) dt + σ dW, with wells at ±1, and dZ = sensor · X dt + noise.

    With `squared`, the sensor reads X², and cannot tell the wells apart.
    """
    observation = LinearObservation(sensor, noise_variance)
    if squared:
        observation = NonlinearObservation(_Square(as_float(sensor, "sensor")), noise_variance)
    return Model(
        Gaussian(prior_mean, prior_variance),
        SDE(_CubicDrift(as_float(depth, "depth")), diffusion, dt=dt),
        Increments(observation),
    )


def oscillator(
    stiffness: Any = 2.0, damping: Any = 1.0, diffusion: Any = 1.0, noise_variance: Any = 0.1
) -> Model:
    """A damped spring under a random force, with its position observed in white noise."""
    stiffness = as_float(stiffness, "stiffness", scalar=True)
    damping = as_float(damping, "damping", scalar=True)
    return Model(
        Gaussian([2.0, -1.0], [[1.0, 0.3], [0.3, 0.5]]),
        LinearSDE([[0.0, 1.0], [-stiffness, -damping]], [0.0, diffusion]),
        Increments(LinearObservation([[1.0, 0.0]], noise_variance)),
    )


class _Square(eqx.Module):
    gain: Float[Array, ""]

    def __call__(self, x: Float[Array, " d"], t: Any, u: Any) -> Float[Array, " d"]:
        return self.gain * x**2


class _BenesDrift(eqx.Module):
    potential: LogCosh
    diffusion: Float[Array, ""]
    pull: Float[Array, ""]

    def __call__(self, x: Float[Array, " 1"], t: Any, u: Any) -> Float[Array, " 1"]:
        slope, offset = self.potential.slope[0], self.potential.offset
        return self.diffusion**2 * slope * jnp.tanh(slope * x + offset) - self.pull * x


class _CubicDrift(eqx.Module):
    depth: Float[Array, ""]

    def __call__(self, x: Float[Array, " d"], t: Any, u: Any) -> Float[Array, " d"]:
        return self.depth * (x - x**3)
