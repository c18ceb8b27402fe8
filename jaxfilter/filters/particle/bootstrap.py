"""The bootstrap particle filter."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from ...distributions import Categorical, Draw, Particles
from ...models import Model, Row
from ...models.observations import AbstractGaussianObservation
from ...numerics.derivatives import tangent_only
from ...numerics.loops import any_in_batch, where_needed
from ...numerics.random import require_key, split
from ...numerics.resampling import systematic
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import all_finite, as_count, as_float, as_function, compiled, float_type
from ..base import AbstractFilter, Info, Key


class Cloud(eqx.Module):
    """The carry. The weights sum to one in value; their derivatives carry the score."""

    points: Shaped[Array, "n ..."]
    log_weights: Float[Array, " n"]
    ess: Float[Array, ""]
    angles: tuple[int, ...] = eqx.field(static=True)
    states: int | None = eqx.field(static=True)


class ParticleFilter(AbstractFilter):
    """The bootstrap particle filter, which serves any model.

    Particles move by the dynamics and are weighted by the likelihood. The estimate of the
    likelihood is unbiased. Resampled particles keep the derivative of their ancestors' weights,
    so the gradient of the log-likelihood is a consistent estimate of the score.

    The diagnostics hold each row's effective sample size `ess`, and `resampled`: whether the
    particles are resampled before they next move.

    Args:
        n: The number of particles.
        resampling: A function `(key, log_weights)` that returns ancestor indices.
        threshold: Resample when `ess` falls below this share of `n`: 0 is never, 1 always.

    Example:
        >>> model = jf.zoo.stochastic_volatility()
        >>> _, ys = jf.simulate(model, 50, key=jax.random.key(0))
        >>> jf.filter(jf.ParticleFilter(1000), model, ys, key=jax.random.key(0)).mean.shape
        (50, 1)
    """

    n: int = eqx.field(static=True)
    resampling: Callable[..., Any]
    threshold: Float[Array, ""]

    def __init__(
        self, n: int, resampling: Callable[..., Any] = systematic, threshold: Any = 0.5
    ) -> None:
        self.n = as_count(n, "n")
        self.resampling = as_function(resampling, "resampling", "key, log_weights")
        self.threshold = as_float(threshold, "threshold", scalar=True)

    def init(self, model: Model, key: Key = None) -> Cloud:
        draw = model.draw_prior(require_key(key, self), self.n)
        even = jnp.full(self.n, -math.log(self.n), float_type(model))
        ess = jnp.full((), self.n, even.dtype)
        return Cloud(draw.points, _scored(even, draw), ess, model.dynamics.angles, model.states)

    def belief(self, carry: Cloud) -> Particles | Categorical:
        if carry.states is None:
            # A particle that overflowed has zero weight, and must not spoil the mean.
            spoilt = (carry.log_weights == -jnp.inf)[:, None] & ~jnp.isfinite(carry.points)
            points = jnp.where(spoilt, 0, carry.points)
            return Particles(points, carry.log_weights, angles=carry.angles)
        weights = jax.nn.softmax(carry.log_weights)
        return Categorical(jnp.zeros(carry.states, weights.dtype).at[carry.points].add(weights))

    @compiled
    def predict(self, model: Model, carry: Cloud, row: Row, key: Key = None) -> Cloud:
        resample_key, move_key = split(require_key(key, self))
        due = self._is_due(carry.ess)
        points, log_weights, ess = lax.cond(
            any_in_batch(due | (carry.log_weights.min() == -jnp.inf)),
            lambda: self._resample(resample_key, carry, due),
            lambda: (carry.points, carry.log_weights, carry.ess),
        )
        draw = model.dynamics.propagate(move_key, points, row)
        return Cloud(draw.points, _scored(log_weights, draw), ess, carry.angles, carry.states)

    @compiled
    def update(self, model: Model, carry: Cloud, row: Row, key: Key = None) -> tuple[Cloud, Info]:
        log_likelihoods = model.observation.log_likelihoods(carry.points, row)
        alive = carry.log_weights != -jnp.inf
        log_weights = jnp.where(alive, carry.log_weights + log_likelihoods, -jnp.inf)
        top = lax.stop_gradient(log_weights).max()
        weights = jnp.exp(log_weights - top)
        total = weights.sum()
        ess = lax.stop_gradient(total**2 / jnp.sum(weights**2))
        # An empty row leaves any score in the weights, for the next observation to collect.
        term = jnp.where(row.observed.any() | jnp.isnan(total), top + jnp.log(total), 0)
        status = first_failure(
            flag(~((self.threshold >= 0) & (self.threshold <= 1)), Status.INVALID_SETTING),
            flag(_lacks_density(model, row), Status.SINGULAR_OBSERVATION),
            flag(top == -jnp.inf, Status.ZERO_WEIGHTS),
        )
        cloud = Cloud(carry.points, log_weights - term, ess, carry.angles, carry.states)
        return cloud, Info(term, status, {"ess": ess, "resampled": self._is_due(ess)})

    def _is_due(self, ess: Float[Array, ""]) -> Bool[Array, ""]:
        return (ess < self.threshold * self.n) | (self.threshold >= 1)

    def _resample(
        self, key: PRNGKeyArray, cloud: Cloud, due: Bool[Array, ""]
    ) -> tuple[Array, Array, Array]:
        def choose(resampling: Any, key: PRNGKeyArray, log_weights: Array) -> Array:
            ancestors = jnp.asarray(resampling(key, log_weights))
            if ancestors.shape != (self.n,) or not jnp.issubdtype(ancestors.dtype, jnp.integer):
                raise ValueError(f"`resampling` must return {self.n} integer indices.")
            return ancestors.astype(jnp.int32)

        arguments = lax.stop_gradient((self.resampling, key, cloud.log_weights))
        ancestors = where_needed(due, choose, arguments, _living(cloud.log_weights))
        even = tangent_only(cloud.log_weights[ancestors]) - math.log(self.n)
        log_weights = jnp.where(due, even, cloud.log_weights)
        return cloud.points[ancestors], log_weights, jnp.where(due, self.n, cloud.ess)


def _living(log_weights: Float[Array, " n"]) -> Int[Array, " n"]:
    """Each particle's own index, or that of a living one if its weight is zero.

    A dead particle may lie outside the domain of the dynamics, and its NaN would reach gradients.
    """
    indices, alive = jnp.arange(len(log_weights), dtype=jnp.int32), log_weights != -jnp.inf
    return jnp.where(alive, indices, jnp.where(alive, indices, 0).max())


def _scored(log_weights: Float[Array, " n"], draw: Draw) -> Float[Array, " n"]:
    return log_weights if draw.score is None else log_weights + draw.score.astype(log_weights.dtype)


def _lacks_density(model: Model, row: Row) -> Any:
    if not isinstance(model.observation, AbstractGaussianObservation):
        return False
    noise = model.observation.noise_at(row, len(row.y))
    return ~all_finite(noise.whitener(row.observed).log_det)
