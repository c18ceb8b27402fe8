"""Chaotic test beds."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..distributions import Gaussian
from ..models import LinearObservation, Model, NonlinearDynamics
from ..numerics.integrators import runge_kutta
from ..numerics.trees import as_count, as_float


def lorenz96(
    size: int = 40,
    forcing: Any = 8.0,
    step: Any = 0.05,
    noise_variance: Any = 1.0,
    prior_variance: Any = 0.001,
) -> Model:
    """ẋᵢ = (xᵢ₊₁ - xᵢ₋₂) xᵢ₋₁ - xᵢ + forcing on a ring, with every variable observed.

    Each row takes one Runge-Kutta step of length `step`, without noise. The prior is centred on
    the first unit vector. With `t0=-1`, the defaults are the usual data assimilation benchmark.
    """
    first = jnp.where(jnp.arange(as_count(size, "size", minimum=4)) == 0, 1.0, 0.0)
    return Model(
        Gaussian(first, prior_variance),
        NonlinearDynamics(_Lorenz96(as_float(forcing, "forcing"), as_float(step, "step"))),
        LinearObservation(1.0, noise_variance),
    )


class _Lorenz96(eqx.Module):
    forcing: Float[Array, "..."]
    step: Float[Array, ""]

    def __call__(self, x: Float[Array, " d"], t: Any, u: Any) -> Float[Array, " d"]:
        def drift(x: Array, t: Array) -> Array:
            ring = jnp.concatenate([x[-2:], x, x[:1]])
            return (ring[3:] - ring[:-3]) * ring[1:-2] - x + self.forcing

        return runge_kutta(drift, x, jnp.zeros_like(self.step), self.step)
