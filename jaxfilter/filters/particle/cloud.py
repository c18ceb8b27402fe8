"""Weighted particles, and their selection."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from ...distributions import Categorical, Draw, Particles
from ...numerics.derivatives import tangent_only
from ...numerics.fusion import computed_once
from ...numerics.loops import any_in_batch, where_needed
from ...numerics.populations import AbstractPopulation, Selection
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import take


class Lineage(NamedTuple):
    """Each particle's ancestor at the row before, and that ancestor's own under the prior."""

    parents: Int[Array, " n"]
    founders: Shaped[Array, "n ..."]


class Cloud(eqx.Module):
    """The carry. The weights sum to one in value; their derivatives carry the score."""

    points: Shaped[Array, "n ..."]
    log_weights: Float[Array, " n"]
    ess: Float[Array, ""]
    status: Int[Array, ""]
    lineage: Lineage | None
    memory: Any
    angles: tuple[int, ...] = eqx.field(static=True)
    states: int | None = eqx.field(static=True)

    def but(self, **changes: Any) -> "Cloud":
        return Cloud(**vars(self) | changes)

    def law(self) -> Particles | Categorical:
        if self.states is None:
            # A particle that overflowed has zero weight, and must not spoil the mean.
            spoilt = (self.log_weights == -jnp.inf)[:, None] & ~jnp.isfinite(self.points)
            return Particles(
                jnp.where(spoilt, 0, self.points), self.log_weights, angles=self.angles
            )
        weights = jax.nn.softmax(self.log_weights)
        return Categorical(jnp.zeros(self.states, weights.dtype).at[self.points].add(weights))

    def renewed(self) -> "Cloud":
        """The cloud at the start of a row, where each particle is its own parent."""
        if self.lineage is None:
            return self
        return self.but(lineage=self.lineage._replace(parents=_own_indices(self.log_weights)))

    def moved(self, draw: Draw) -> "Cloud":
        scores = 0 if draw.score is None else draw.score.astype(self.log_weights.dtype)
        return self.but(points=draw.points, log_weights=self.log_weights + scores)

    def weighted(
        self, log_potentials: Float[Array, " n"], present: Bool[Array, ""]
    ) -> tuple["Cloud", Float[Array, ""]]:
        """The cloud after a weighting, and the log mass that it gained."""
        alive = self.log_weights != -jnp.inf
        log_weights = computed_once(jnp.where(alive, self.log_weights + log_potentials, -jnp.inf))
        top = lax.stop_gradient(log_weights).max()
        weights = computed_once(jnp.exp(log_weights - top))
        total = weights.sum()
        ess = lax.stop_gradient(total**2 / jnp.sum(weights**2))
        # An empty row leaves any score in the weights, for the next observation to collect.
        term = jnp.where(present | jnp.isnan(total), top + jnp.log(total), 0)
        status = first_failure(self.status, flag(top == -jnp.inf, Status.ZERO_WEIGHTS))
        return self.but(log_weights=log_weights - term, ess=ess, status=status), term

    def selected(
        self, key: PRNGKeyArray, scheme: Any, n: int, due: Bool[Array, ""], tilts: Any = 0
    ) -> "Cloud":
        """The next generation if it is `due`, chosen by the weights less `tilts`."""

        def choose(scheme: Any, key: PRNGKeyArray, log_weights: Array) -> Selection:
            if isinstance(scheme, AbstractPopulation):
                return scheme.select(key, log_weights, n)
            ancestors = jnp.asarray(scheme(key, log_weights))
            if ancestors.shape != (n,) or not jnp.issubdtype(ancestors.dtype, jnp.integer):
                raise ValueError(f"`resampling` must return {n} integer indices.")
            level = 0 if isinstance(tilts, int) else jax.nn.logsumexp(log_weights)
            even = jnp.full_like(log_weights, level - math.log(n))
            return Selection(ancestors.astype(jnp.int32), even, jnp.int32(Status.OK))

        def select() -> Cloud:
            chosen_by = lax.stop_gradient(self.log_weights - tilts)
            unchanged = Selection(_living(chosen_by), chosen_by, jnp.int32(Status.OK))
            arguments = lax.stop_gradient(scheme), key, chosen_by
            ancestors, level, status = where_needed(due, choose, arguments, unchanged)
            inherited = tangent_only(self.log_weights[ancestors])
            if not isinstance(tilts, int):
                inherited += lax.stop_gradient(tilts)[ancestors]
            points = self.points[ancestors]
            return self.but(
                points=computed_once(points) if self.states is None else points,
                log_weights=computed_once(jnp.where(due, level + inherited, self.log_weights)),
                ess=jnp.where(due, n, self.ess),
                status=first_failure(self.status, status),
                lineage=take(self.lineage, ancestors),
            )

        needed = any_in_batch(due | (self.log_weights.min() == -jnp.inf))
        return lax.cond(needed, select, lambda: self)


def _own_indices(log_weights: Float[Array, " n"]) -> Int[Array, " n"]:
    return jnp.arange(len(log_weights), dtype=jnp.int32)


def _living(log_weights: Float[Array, " n"]) -> Int[Array, " n"]:
    """Each particle's own index, or that of a living one if its weight is zero.

    A dead particle may lie outside the domain of the dynamics, and its NaN would reach gradients.
    """
    indices, alive = _own_indices(log_weights), log_weights != -jnp.inf
    return jnp.where(alive, indices, jnp.where(alive, indices, 0).max())
