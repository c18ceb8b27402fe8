"""Hyperbolic signals without noise, in noisy observations."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import erf, erfinv, i0e
from jaxtyping import Array, Float, PRNGKeyArray

from ..models import Likelihood, LinearObservation, Model, Solenoid, TorusMap
from ..numerics.angles import wrap
from ..numerics.linalg import short_sum
from ..numerics.trees import as_float

# Each proposal is accepted with probability 0.63 or more.
_PROPOSALS = 40
# sin x / x in powers of x², highest first, to rounding where |x| ≤ π / 2.
_SINE_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1)]


def cat_map(concentration: Any = 2.0, tilt: Any = 0.0) -> Model:
    """Arnold's cat map of two angles, each observed in von Mises noise of this `concentration`.

    The prior is proportional to exp(tilt · (cos x₁ + sin x₂)), and so by default uniform.
    """
    return _observed_torus([[2, 1], [1, 1]], (0.0, math.pi / 2), concentration, tilt)


def doubling_map(concentration: Any = 2.0, tilt: Any = 0.0) -> Model:
    """θ ↦ 2θ, observed in von Mises noise, from a prior proportional to exp(tilt · cos θ)."""
    return _observed_torus(2, (0.0,), concentration, tilt)


def solenoid(
    radius: Any = 0.5, contraction: Any = 0.25, noise_variance: Any = 0.25, tilt: Any = 0.0
) -> Model:
    """The `Solenoid`, with z observed in Gaussian noise.

    The prior is proportional to exp(tilt · (cos θ + Re z)) where |Re z|, |Im z| ≤ 1.
    """
    return Model(
        _TiltedSolid(as_float(tilt, "tilt", scalar=True)),
        Solenoid(radius, contraction),
        LinearObservation([[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]], noise_variance),
    )


def _observed_torus(matrix: Any, peaks: tuple[float, ...], concentration: Any, tilt: Any) -> Model:
    concentration = as_float(concentration, "concentration", scalar=True)
    return Model(
        _TiltedTorus(as_float(tilt, "tilt", scalar=True), peaks),
        TorusMap(matrix),
        Likelihood(_NoiseDensity(concentration), _NoiseSampler(concentration)),
    )


def _log_von_mises(x: Array, mean: Array, concentration: Array) -> Array:
    # On CPU the library's cosine is not vectorised, and took half of a Fourier filter's time.
    half = (x - mean) / 2
    half -= math.pi * jnp.round(half / math.pi)
    sine = half * functools.reduce(lambda rest, term: rest * half**2 + term, _SINE_SERIES)
    top = concentration - jnp.abs(concentration) - jnp.log(2 * math.pi * i0e(concentration))
    return top - 2 * concentration * sine**2


def _draw_von_mises(key: PRNGKeyArray, mean: Float[Array, " d"], concentration: Array) -> Array:
    """By rejection from the Gaussian envelope that 1 - cos x ≥ 2x² / π² gives."""
    levels, trials = jax.random.uniform(key, (2, _PROPOSALS, len(mean)), mean.dtype)
    size = jnp.abs(concentration)
    reach = jnp.sqrt(2 * jnp.maximum(size, 1e-12))
    shares = erfinv((2 * levels - 1) * erf(reach)) / reach
    accepted = jnp.log(trials) < 2 * size * (shares**2 - jnp.sin(math.pi * shares / 2) ** 2)
    accepted &= jnp.abs(shares) <= 1
    shares = jnp.take_along_axis(shares, jnp.argmax(accepted, 0, keepdims=True), 0)[0]
    return wrap(
        mean + math.pi * jnp.where(concentration < 0, shares + 1, shares), (*range(len(mean)),)
    )


class _NoiseDensity(eqx.Module):
    concentration: Float[Array, ""]

    def __call__(self, y: Float[Array, " m"], x: Float[Array, " d"], t: Any, u: Any) -> Array:
        if y.shape != x.shape:
            raise ValueError(f"`ys` needs a column for each of {len(x)} angles; got {len(y)}.")
        missing = jnp.isnan(y)
        terms = _log_von_mises(x, jnp.where(missing, 0, y), self.concentration)
        return short_sum(jnp.where(missing, 0, terms))


class _NoiseSampler(eqx.Module):
    concentration: Float[Array, ""]

    def __call__(self, key: PRNGKeyArray, x: Float[Array, " d"], t: Any, u: Any) -> Array:
        return _draw_von_mises(key, x, self.concentration)


class _TiltedTorus(eqx.Module):
    tilt: Float[Array, ""]
    peaks: tuple[float, ...] = eqx.field(static=True)

    def log_prob(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return short_sum(_log_von_mises(x, jnp.asarray(self.peaks, x.dtype), self.tilt))

    def sample(self, key: PRNGKeyArray) -> Float[Array, " d"]:
        return _draw_von_mises(key, jnp.asarray(self.peaks, self.tilt.dtype), self.tilt)


class _TiltedSolid(eqx.Module):
    tilt: Float[Array, ""]

    def log_prob(self, x: Float[Array, " 3"]) -> Float[Array, ""]:
        flat = self.tilt == 0
        tilt = jnp.where(flat, 1, self.tilt)
        volume = 4 * jnp.where(flat, 1, jnp.sinh(tilt) / tilt)
        inside = _log_von_mises(x[0], 0 * x[0], self.tilt) + self.tilt * x[1] - jnp.log(volume)
        return jnp.where(jnp.abs(x[1:]).max() <= 1, inside, -jnp.inf)

    def sample(self, key: PRNGKeyArray) -> Float[Array, " 3"]:
        angle_key, key = jax.random.split(key)
        angle = _draw_von_mises(angle_key, jnp.zeros(1, self.tilt.dtype), self.tilt)
        levels = jax.random.uniform(key, (2,), self.tilt.dtype)
        tilt = jnp.where(self.tilt == 0, 1e-12, self.tilt)
        real = jnp.log1p(levels[:1] * jnp.expm1(2 * tilt)) / tilt - 1
        return jnp.concatenate([angle, real, 2 * levels[1:] - 1])
