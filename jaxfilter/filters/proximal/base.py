"""A filter as a pair of proximal steps, each a metric and a functional.

The prediction descends the free energy under a metric of transport. The update descends the
expected loss, which is minus the row's log-likelihood, under the method's `metric`.
"""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from ...distributions import Categorical
from ...models import Model, Row
from ...models.continuous import AbstractContinuousDynamics, Span
from ...models.resolution import count_spans
from ...numerics.pacing import cross_unit_interval
from ...numerics.products import dot
from ...numerics.status import Status, first_failure
from ...numerics.trees import compiled, describe
from ..base import Info, Key
from ..continuous import AbstractContinuousFilter
from .functionals import ExpectedLoss
from .information import KL, FisherRao
from .steps import AbstractMetric, Step

# A carry, the log-likelihood that it has gathered, and a status.
Progress = tuple[Any, Float[Array, ""], Int[Array, ""]]
Crossing = Callable[[Span, Progress], Progress]

# Fisher-Rao steps follow Bayes' rule only while they are small. Along a path, the rows are too.
_PACE_ON_A_PATH, _PACE_AT_ONE_TIME = 1 / 8, 1 / 64


class AbstractProximalFilter(AbstractContinuousFilter):
    metric: eqx.AbstractVar[AbstractMetric]
    substeps: eqx.AbstractVar[int]

    @abc.abstractmethod
    def diffuse(self, model: Model, carry: Any, row: Row, span: Span) -> Step:
        """The prediction over one step."""

    @abc.abstractmethod
    def observe(self, model: Model, carry: Any, row: Row, share: Array) -> Progress:
        """The update by this share of the row's loss."""

    @abc.abstractmethod
    def probes(self, carry: Any) -> Shaped[Array, "n ..."]:
        """States at which the sensor must be resolved."""

    def inspect(self, model: Model, carry: Any, row: Row) -> tuple[Any, dict[str, Array]]:
        """The status and diagnostics of a carry."""
        return Status.OK, {}

    def count(self, model: Model, carry: Any, row: Row, observing: bool) -> Int[Array, ""]:
        return count_spans(model, row, self.probes(carry) if observing else None)

    def cover(
        self, model: Model, row: Row, count: Int[Array, ""], cross: Crossing, start: Progress
    ) -> Progress:
        """Apply `cross` to each span of the gap in turn."""
        assert isinstance(model.dynamics, AbstractContinuousDynamics)
        return model.dynamics.cover(row, count, cross, start)

    def part(self, span: Span, index: Any = 0) -> Span:
        """One of the `substeps` of a span."""
        length = span.length / self.substeps
        start = span.start + jnp.asarray(index).astype(length.dtype) * length
        return Span(span.number, start, length, span.share / self.substeps)

    def advance(
        self, model: Model, carry: Any, row: Row, key: Key, observing: bool
    ) -> tuple[Any, Info]:
        def pair_of_steps(span: Span, state: Progress) -> Progress:
            carry, term, status = state
            carry, moved = self.diffuse(model, carry, row, span)
            if not observing:
                return carry, term, first_failure(status, moved)
            carry, gained, seen = self.observe(model, carry, row.at(span.end), span.share)
            return carry, term + gained, first_failure(status, moved, seen)

        def cross(span: Span, state: Progress) -> Progress:
            if self.substeps == 1:
                return pair_of_steps(span, state)
            return lax.fori_loop(
                0, self.substeps, lambda k, state: pair_of_steps(self.part(span, k), state), state
            )

        def cover() -> Progress:
            return self.cover(model, row, self.count(model, carry, row, observing), cross, start)

        start = carry, jnp.zeros_like(row.dt), jnp.int32(Status.OK)
        found = cover() if observing else lax.cond(row.dt > 0, cover, lambda: start)
        return self._report(model, row, found)

    @compiled
    def update(self, model: Model, carry: Any, row: Row, key: Key = None) -> tuple[Any, Info]:
        carry, term, status = self.observe(model, carry, row, jnp.ones_like(row.dt))
        status = first_failure(model.observation.density_status(row), status)
        return self._report(model, row, (carry, term, status))

    def _report(self, model: Model, row: Row, progress: Progress) -> tuple[Any, Info]:
        carry, term, status = progress
        found, diagnostics = self.inspect(model, carry, row)
        return carry, Info(term, first_failure(status, found), diagnostics)


def as_update(metric: Any, user: object, kinds: Any = KL | FisherRao) -> AbstractMetric:
    if not isinstance(metric, kinds):
        names = " or ".join(f"jf.proximal.{kind.__name__}()" for kind in kinds.__args__)
        raise TypeError(
            f"{type(user).__name__}'s `metric` must be {names}; got {describe(metric)}."
        )
    return require_corrected(metric)


def require_corrected(metric: Any) -> Any:
    if not getattr(metric, "corrected", True):
        raise ValueError(
            f"A filter under {type(metric).__name__}(corrected=False) converges to the wrong "
            "answer. Leave it corrected, or study it through jf.proximal.descend."
        )
    return metric


def in_small_steps(
    model: Model, step: Callable[[Any, Array], Step], size: Callable[[Any], Array], law: Any
) -> Step:
    """Cross a whole update by `step(law, part)`, in parts whose `size` stays small."""
    pace = _PACE_ON_A_PATH if model.observation.accrues else _PACE_AT_ONE_TIME
    return paced(step, lambda law: size(law) / pace, law)


def paced(step: Callable[[Any, Array], Step], rate: Callable[[Any], Array], law: Any) -> Step:
    """Cross a unit interval by `step(law, part)`, in parts of at most 1 / `rate(law)`."""

    def take(state: Step, s: Array, length_at: Any, _: Array) -> tuple[Step, Array]:
        part = length_at(lax.stop_gradient(rate(state.end)))
        end, status = step(state.end, part)
        return Step(end, first_failure(state.status, status)), part

    whole = jnp.ones((), law.mean.dtype)
    (end, status), finished = cross_unit_interval(take, Step(law, jnp.int32(Status.OK)), whole)
    return Step(end, first_failure(status, finished))


def observe_masses(
    metric: AbstractMetric, model: Model, nodes: Array, masses: Array, row: Row, share: Array
) -> Progress:
    """The update of masses on nodes. The log-likelihood is Bayes's under any metric."""
    law = Categorical(masses.ravel())
    losses = -share * model.observation.log_likelihoods(nodes, row)
    loss, one = ExpectedLoss(losses), jnp.ones_like(share)
    (end, status), evidence = KL().step_with_evidence(loss, law, one)
    if not isinstance(metric, KL):
        bayes = end.probs

        def size(law: Categorical) -> Array:
            finite = jnp.where(jnp.isfinite(losses), law.probs, 0)
            values = jnp.where(finite > 0, losses, 0)
            deviations = jnp.where(finite > 0, values - dot(finite, values) / finite.sum(), 0)
            # A state that is rare so far, but that the data favour, must grow in small steps too.
            favoured = dot(bayes, jnp.clip(deviations, -1e4, 0) ** 8) ** (1 / 8)
            return jnp.maximum(jnp.sqrt(dot(finite, deviations**2)), favoured / 2) / 2

        end, moved = in_small_steps(model, lambda law, h: metric.step(loss, law, h), size, law)
        status = first_failure(status, moved)
    return end.probs.reshape(masses.shape), evidence, jnp.asarray(status)
