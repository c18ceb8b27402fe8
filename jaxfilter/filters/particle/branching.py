"""Weighted and branching particles in continuous time."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...models import Model, Row
from ...models.continuous import AbstractContinuousDynamics, Span
from ...models.resolution import count_spans
from ...numerics.random import require_key, split
from ...numerics.resampling import tree
from ...numerics.trees import as_count, as_float, compiled
from ..base import AbstractFilter, Info, Key
from .bootstrap import AbstractParticleFilter, Scheme, as_scheme
from .cloud import Cloud


class AbstractParticleSystem(AbstractParticleFilter):
    """Particles that gather weight along their paths, and may be selected at every span."""

    @property
    def follows_paths(self) -> bool:
        return True

    @compiled
    def step(self, model: Model, carry: Cloud, row: Row, key: Key = None) -> tuple[Cloud, Info]:
        dynamics, key = model.dynamics, require_key(key, self)
        if not model.is_observed_continuously:
            return AbstractFilter.step(self, model, carry, row, key)
        assert isinstance(dynamics, AbstractContinuousDynamics)

        def cross(span: Span, state: tuple[Cloud, Array]) -> tuple[Cloud, Array]:
            keys = split(key if dynamics.step_bound == 1 else jax.random.fold_in(key, span.number))
            cloud, log_potentials = self.cross(model, state[0], row, span, *keys)
            cloud, term = cloud.weighted(log_potentials, row.observed.any())
            return cloud, state[1] + term

        count = count_spans(model, row, carry.points)
        cloud, term = dynamics.cover(row, count, cross, (carry.renewed(), jnp.zeros_like(row.dt)))
        return cloud, self.report(model, cloud, row, term)

    def cross(
        self,
        model: Model,
        cloud: Cloud,
        row: Row,
        span: Span,
        select_key: PRNGKeyArray,
        move_key: PRNGKeyArray,
    ) -> tuple[Cloud, Float[Array, " n"]]:
        """Select and move the particles, and give the log weights of Kallianpur and Striebel."""
        assert isinstance(model.dynamics, AbstractContinuousDynamics)
        cloud = cloud.selected(select_key, self.resampling, self.n, self.is_due(cloud))
        early = model.observation.log_likelihoods(cloud.points, row.at(span.start))
        cloud = cloud.moved(model.dynamics.cross(move_key, cloud.points, row, span))
        late = model.observation.log_likelihoods(cloud.points, row.at(span.end))
        return cloud, span.share / 2 * (early + late)


class BranchingFilter(AbstractParticleSystem):
    """The particle filter of continuous time, for any model.

    Under `Increments`, each step of the dynamics adds half of its log-likelihood to the weights
    before the move and half after it, which is pathwise. With `threshold=0` these are the plain
    weights of Kallianpur and Striebel. Any other observation is taken in as by `ParticleFilter`,
    whose arguments, diagnostics, unbiased likelihood and gradients it shares.

    Example:
        >>> model, ts, key = jf.zoo.benes(), [0.1, 0.2], jax.random.key(0)
        >>> method = jf.BranchingFilter(1000, jf.resampling.mean_field, threshold=1)
        >>> jf.filter(method, model, [0.1, -0.05], ts=ts, key=key).mean.shape
        (2, 1)
    """

    n: int = eqx.field(static=True)
    resampling: Scheme
    threshold: Float[Array, ""]
    genealogy: bool = eqx.field(static=True)

    def __init__(
        self, n: int, resampling: Scheme = tree, threshold: Any = 0.5, genealogy: bool = False
    ) -> None:
        self.n = as_count(n, "n")
        self.resampling = as_scheme(resampling)
        self.threshold = as_float(threshold, "threshold", scalar=True)
        self.genealogy = bool(genealogy)
