"""Time-series and tracking models."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..distributions import Gaussian
from ..models import Likelihood, LinearDynamics, LinearObservation, LinearSDE, Model
from ..numerics.trees import as_count, as_float


def local_level(
    level_variance: Any = 1.0,
    noise_variance: Any = 1.0,
    prior_mean: Any = 0.0,
    prior_variance: Any = None,
) -> Model:
    """A random walk observed in noise. Without `prior_variance`, the prior is diffuse."""
    if prior_variance is None:
        prior = Gaussian.diffuse(mean=prior_mean)
    else:
        prior = Gaussian(prior_mean, prior_variance)
    return Model(prior, LinearDynamics(1.0, level_variance), LinearObservation(1.0, noise_variance))


def constant_velocity(
    axes: int = 2, acceleration: Any = 0.1, noise_variance: Any = 1.0, prior_variance: Any = 1.0
) -> Model:
    """A target whose velocity is a Brownian motion, observed in position, in continuous time.

    The state is the `axes` positions and then the velocities, which diffuse at `acceleration`.
    """
    axes = as_count(axes, "axes")
    diffusion = as_float(acceleration, "acceleration") * jnp.eye(2 * axes, axes, -axes)
    return Model(
        Gaussian(jnp.zeros(2 * axes), prior_variance),
        LinearSDE(jnp.eye(2 * axes, k=axes), diffusion),
        LinearObservation(jnp.eye(axes, 2 * axes), noise_variance),
    )


def stochastic_volatility(mean: Any = -1.0, persistence: Any = 0.95, scale: Any = 0.25) -> Model:
    """Returns y ~ N(0, eˣ), where x is a stationary autoregression.

    xₖ = mean + persistence · (xₖ₋₁ - mean) + scale · εₖ, with |persistence| < 1.
    """
    mean, persistence = as_float(mean, "mean"), as_float(persistence, "persistence")
    variance = as_float(scale, "scale") ** 2
    return Model(
        Gaussian(mean, variance / (1 - persistence**2)),
        LinearDynamics(persistence, variance, offset=(1 - persistence) * mean),
        Likelihood(_return_log_prob, _return_sample),
    )


def _return_log_prob(y: Array, x: Array, t: Any, u: Any) -> Array:
    if y.shape != x.shape:
        raise ValueError(f"`ys` must have shape (T, {len(x)}), one return per log variance.")
    seen = ~jnp.isnan(y)
    terms = x + jnp.where(seen, y, 0) ** 2 * jnp.exp(-x) + math.log(2 * math.pi)
    return -jnp.sum(jnp.where(seen, terms, 0)) / 2


def _return_sample(key: PRNGKeyArray, x: Array, t: Any, u: Any) -> Array:
    return jnp.exp(x / 2) * jax.random.normal(key, x.shape, x.dtype)
