"""Splitting-up: half of a step's likelihood, the move, and then the other half.

The scheme is pathwise, and of second order on a smooth path.
"""

import abc
import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from ..models import Model, Row
from ..models.continuous import AbstractContinuousDynamics, Span
from ..models.resolution import count_spans
from ..numerics.fusion import computed_once
from ..numerics.loops import any_in_batch
from ..numerics.products import dot
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import compiled
from .base import Info, Key
from .continuous import AbstractContinuousFilter


class AbstractSplittingFilter(AbstractContinuousFilter):
    """A method that holds the density as a vector, on which both parts act linearly."""

    @abc.abstractmethod
    def nodes(self, carry: Any) -> Shaped[Array, "n ..."]:
        """Where the likelihood is evaluated."""

    @abc.abstractmethod
    def weigh(self, carry: Any, log_weights: Float[Array, " n"]) -> tuple[Any, Float[Array, ""]]:
        """The normalised product with a weight at each node, and its log mass."""

    @abc.abstractmethod
    def move(self, model: Model, carry: Any, row: Row, span: Span) -> tuple[Any, Int[Array, ""]]:
        """The carry after one span without data, and a status."""

    def leaps(self, model: Model, carry: Any, row: Row) -> bool:
        """Whether one move can cross a gap in which nothing is observed."""
        return False

    def count(self, model: Model, carry: Any, row: Row, observing: bool) -> Int[Array, ""]:
        return count_spans(model, row, self.nodes(carry) if observing else None)

    def inspect(self, before: Any, after: Any) -> tuple[Any, dict[str, Array]]:
        """The status and diagnostics of a carry."""
        return Status.OK, {}

    def advance(
        self, model: Model, carry: Any, row: Row, key: Key, observing: bool
    ) -> tuple[Any, Info]:
        def half_weigh(carry: Any, span: Span, t: Array) -> tuple[Any, Array]:
            if not observing:
                return carry, jnp.zeros_like(row.dt)
            log_likelihoods = model.observation.log_likelihoods(self.nodes(carry), row.at(t))
            return self.weigh(carry, span.share / 2 * log_likelihoods)

        def cross(span: Span, state: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            carry, term, status = state
            carry, early = half_weigh(carry, span, span.start)
            carry, moved = self.move(model, carry, row, span)
            carry, late = half_weigh(carry, span, span.end)
            return carry, term + early + late, first_failure(status, moved)

        dynamics, start = model.dynamics, (carry, jnp.zeros_like(row.dt), jnp.int32(Status.OK))
        if not observing and self.leaps(model, carry, row):
            after, term, status = cross(Span.of(row), start)
        else:
            assert isinstance(dynamics, AbstractContinuousDynamics)
            after, term, status = dynamics.cover(
                row, self.count(model, carry, row, observing), cross, start
            )
        return after, self._report(carry, after, term, status)

    @compiled
    def update(self, model: Model, carry: Any, row: Row, key: Key = None) -> tuple[Any, Info]:
        after, term = self.weigh(carry, model.observation.log_likelihoods(self.nodes(carry), row))
        return after, self._report(carry, after, term, model.observation.density_status(row))

    def _report(self, before: Any, after: Any, term: Array, status: Array) -> Info:
        found, diagnostics = self.inspect(*lax.stop_gradient((before, after)))
        impossible = flag(term == -jnp.inf, Status.ZERO_WEIGHTS)
        return Info(term, first_failure(status, impossible, found), diagnostics)


def weigh_masses(
    masses: Float[Array, "*shape"], log_weights: Float[Array, " n"]
) -> tuple[Float[Array, "*shape"], Float[Array, ""]]:
    """Bayes' rule for masses that sum to one."""
    flat, log_weights = masses.ravel(), computed_once(log_weights)

    def weighed(top: Array) -> tuple[Array, Array, Array]:
        # An empty node may be far likelier than any other, and must not overflow.
        limit = -math.log(jnp.finfo(flat.dtype).tiny)
        weights = jnp.exp(jnp.minimum(log_weights - lax.stop_gradient(top), limit))
        return weights, dot(weights, flat), lax.stop_gradient(top)

    def from_the_likeliest_mass() -> tuple[Array, Array, Array]:
        return weighed(jnp.max(log_weights + jnp.log(lax.stop_gradient(flat))))

    usual = weighed(log_weights.max())
    faint = any_in_batch(usual[1] < jnp.finfo(flat.dtype).tiny ** 0.25)
    weights, total, top = lax.cond(faint, from_the_likeliest_mass, lambda: usual)
    term = jnp.where((top == -jnp.inf) | (total == 0), -jnp.inf, top + jnp.log(total))
    return (flat * weights / total).reshape(masses.shape), term
