"""The bootstrap particle filter, and the steps that other weighted filters share with it."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...distributions import Categorical, Particles
from ...models import Model, Row
from ...numerics.populations import AbstractPopulation
from ...numerics.random import require_key, split
from ...numerics.resampling import systematic
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_count, as_float, as_function, compiled, float_type, take
from ..base import AbstractFilter, Info, Key
from .cloud import Cloud, Lineage

Scheme = Callable[..., Any] | AbstractPopulation


class AbstractParticleFilter(AbstractFilter):
    n: eqx.AbstractVar[int]
    resampling: eqx.AbstractVar[Scheme]
    threshold: eqx.AbstractVar[Float[Array, ""]]
    genealogy: eqx.AbstractVar[bool]

    def init(self, model: Model, key: Key = None) -> Cloud:
        n, dtype = self.n, float_type(model)
        slots = self.resampling.slots(n) if isinstance(self.resampling, AbstractPopulation) else n
        draw, indices = (
            model.draw_prior(require_key(key, self), n),
            jnp.arange(slots, dtype=jnp.int32),
        )
        draw = take(draw, indices % n) if slots > n else draw
        cloud = Cloud(
            draw.points,
            jnp.where(indices < n, jnp.full((), -math.log(n), dtype), -jnp.inf),
            jnp.full((), n, dtype),
            jnp.int32(Status.OK),
            Lineage(indices, draw.points) if self.genealogy else None,
            None,
            model.dynamics.angles,
            model.states,
        )
        return cloud.moved(draw)

    def belief(self, carry: Cloud) -> Particles | Categorical:
        return carry.law()

    @compiled
    def predict(self, model: Model, carry: Cloud, row: Row, key: Key = None) -> Cloud:
        resample_key, move_key = split(require_key(key, self))
        cloud = carry.renewed().selected(resample_key, self.resampling, self.n, self.is_due(carry))
        return cloud.moved(model.dynamics.propagate(move_key, cloud.points, row))

    @compiled
    def update(self, model: Model, carry: Cloud, row: Row, key: Key = None) -> tuple[Cloud, Info]:
        log_likelihoods = model.observation.log_likelihoods(carry.points, row)
        cloud, term = carry.weighted(log_likelihoods, row.observed.any())
        return cloud, self.report(model, cloud, row, term)

    def is_due(self, cloud: Cloud) -> Bool[Array, ""]:
        return (cloud.ess < self.threshold * self.n) | (self.threshold >= 1)

    def report(self, model: Model, cloud: Cloud, row: Row, term: Float[Array, ""]) -> Info:
        status = first_failure(
            flag(~((self.threshold >= 0) & (self.threshold <= 1)), Status.INVALID_SETTING),
            model.observation.density_status(row),
            cloud.status,
        )
        diagnostics = {"ess": cloud.ess, "resampled": self.is_due(cloud)}
        if len(cloud.log_weights) > self.n:
            diagnostics["population"] = jnp.sum(cloud.log_weights != -jnp.inf, dtype=jnp.int32)
        if cloud.lineage is not None:
            diagnostics |= {"ancestors": cloud.lineage.parents, "particles": cloud.points}
        return Info(term, status, diagnostics)


def as_scheme(resampling: Any) -> Scheme:
    if isinstance(resampling, type) and issubclass(resampling, AbstractPopulation):
        raise TypeError(f"`resampling` is a class: call it, as {resampling.__name__}().")
    if isinstance(resampling, AbstractPopulation):
        return resampling
    return as_function(resampling, "resampling", "key, log_weights")


class ParticleFilter(AbstractParticleFilter):
    """The bootstrap particle filter, which serves any model.

    Particles move by the dynamics and are weighted by the likelihood. The estimate of the
    likelihood is unbiased. Resampled particles keep the derivative of their ancestors' weights,
    so the gradient of the log-likelihood is a consistent estimate of the score.

    The diagnostics hold each row's effective sample size `ess`, and `resampled`: whether the
    particles are resampled before they next move.

    Args:
        n: The number of particles.
        resampling: A function `(key, log_weights)` that returns ancestor indices, or another
            scheme from `jf.resampling`.
        threshold: Resample when `ess` falls below this share of `n`: 0 is never, 1 always.
        genealogy: Keep every row's particles and ancestors, for `jf.genealogy`.

    Example:
        >>> model = jf.zoo.stochastic_volatility()
        >>> _, ys = jf.simulate(model, 50, key=jax.random.key(0))
        >>> jf.filter(jf.ParticleFilter(1000), model, ys, key=jax.random.key(0)).mean.shape
        (50, 1)
    """

    n: int = eqx.field(static=True)
    resampling: Scheme
    threshold: Float[Array, ""]
    genealogy: bool = eqx.field(static=True)

    def __init__(
        self, n: int, resampling: Scheme = systematic, threshold: Any = 0.5, genealogy: bool = False
    ) -> None:
        self.n = as_count(n, "n")
        self.resampling = as_scheme(resampling)
        self.threshold = as_float(threshold, "threshold", scalar=True)
        self.genealogy = bool(genealogy)
