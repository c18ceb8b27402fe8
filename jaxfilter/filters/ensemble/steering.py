"""Equally weighted members that the data steer, where other particles are weighted.

Bayes' rule becomes a flow over 0 ≤ s ≤ 1, crossed by Heun steps that solve for the gain at both
stages. That makes it pathwise. Arrays here have a column for each member.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ...distributions import Particles
from ...models import Model, Row
from ...models.continuous import AbstractContinuousDynamics, Span
from ...models.observations import Misfit
from ...models.resolution import count_spans
from ...numerics.angles import wrap
from ...numerics.fusion import computed_once
from ...numerics.linalg import row_means, safe_sqrt, short_sum
from ...numerics.pacing import cross_unit_interval
from ...numerics.random import require_key, split
from ...numerics.status import Status, first_failure
from ...numerics.trees import compiled
from ..base import Info, Key
from ..continuous import AbstractContinuousFilter, gaussian_observation

_HEUN_PACE = 0.125

Members = Float[Array, "d n"]
Steered = tuple[Members, Float[Array, ""], Int[Array, ""]]


class Forecast(NamedTuple):
    """The members' misfits, as their mean and the whitened h(x) - ĥ that each falls short of it."""

    misfit: Misfit
    innovation: Float[Array, " m"]
    signals: Float[Array, "m n"]

    @classmethod
    def of(cls, misfit: Misfit, members: Members) -> "Forecast":
        residuals = computed_once(jax.vmap(misfit, 1, 1)(members))
        innovation = row_means(residuals)
        return cls(misfit, innovation, innovation[:, None] - residuals)

    @property
    def squeeze(self) -> Float[Array, ""]:
        """The rate at which the members contract: the total variance of the signals."""
        return short_sum(row_means(self.signals**2)) * _unbiased(self.signals)

    @property
    def rate(self) -> Float[Array, ""]:
        """The same, allowing for how fast the innovation moves them."""
        squeeze, innovation = lax.stop_gradient((self.squeeze, self.innovation))
        return squeeze + jnp.sqrt(squeeze * short_sum(innovation**2) / len(innovation)) / 8

    @property
    def log_likelihood(self) -> Float[Array, ""]:
        """The members' average, which is the slope of the log normalising constant."""
        return self.misfit.log_density(self.innovation) - self.squeeze / 2


class AbstractSteeredFilter(AbstractContinuousFilter):
    n: eqx.AbstractVar[int]

    @abc.abstractmethod
    def velocity(self, members: Members, forecast: Forecast, noise: Any) -> Members:
        """How the members move in a whole row's flow. The members' angles come unwrapped."""

    def noise(self, key: PRNGKeyArray, forecast: Forecast, length: Array) -> Any:
        """What both stages of a step of this length share."""
        return None

    def move(
        self, model: Model, key: PRNGKeyArray, members: Members, row: Row, span: Span | None
    ) -> tuple[Members, Any]:
        """The members after a span, or without one the whole gap, and a status."""
        dynamics = model.dynamics
        if span is None:
            draw = dynamics.propagate(key, members.T, row)
        else:
            assert isinstance(dynamics, AbstractContinuousDynamics)
            draw = dynamics.cross(key, members.T, row, span)
        return draw.unweighted(type(self).__name__).T, Status.OK

    def finish(self, ensemble: Particles, row: Row) -> tuple[Particles, Any]:
        """The ensemble at the end of a row, and a status."""
        return ensemble, Status.OK

    def init(self, model: Model, key: Key = None) -> Particles:
        gaussian_observation(model, self)
        points = model.draw_prior(require_key(key, self), self.n).unweighted(type(self).__name__)
        return Particles(points, angles=model.dynamics.angles)

    def belief(self, carry: Particles) -> Particles:
        return carry

    def advance(
        self, model: Model, carry: Particles, row: Row, key: Key, observing: bool
    ) -> tuple[Particles, Info]:
        dynamics, key, zero = model.dynamics, require_key(key, self), jnp.zeros_like(row.dt)
        if not observing:
            members, status = self.move(model, key, carry.points.T, row, None)
            return Particles(members.T, angles=carry.angles), Info(zero, status)
        assert isinstance(dynamics, AbstractContinuousDynamics)

        def cross(span: Span, state: Steered) -> Steered:
            keys = split(
                key if dynamics.step_bound == 1 else jax.random.fold_in(key, span.number), 3
            )
            members, early = self.move(model, keys[0], state[0], row, span.half(False))
            members, term, status = self.steer(
                model, keys[1], members, row.at(span.middle), span.share
            )
            members, late = self.move(model, keys[2], members, row, span.half(True))
            return members, state[1] + term, first_failure(state[2], early, status, late)

        count, start = count_spans(model, row, carry.points), (carry.points.T, zero, jnp.int32(0))
        return self.report(model, row, dynamics.cover(row, count, cross, start))

    @compiled
    def update(
        self, model: Model, carry: Particles, row: Row, key: Key = None
    ) -> tuple[Particles, Info]:
        whole = jnp.ones_like(row.dt)
        members, term, status = self.steer(
            model, require_key(key, self), carry.points.T, row, whole
        )
        status = first_failure(model.observation.density_status(row), status)
        return self.report(model, row, (members, term, status))

    def steer(
        self, model: Model, key: PRNGKeyArray, members: Members, row: Row, share: Array
    ) -> Steered:
        """Take in this share of the row's log-likelihood."""
        misfit = gaussian_observation(model, self).misfit(row)

        def step(state: tuple[Array, Array], s: Array, length_at: Any, index: Array) -> Any:
            members, term = state
            first = Forecast.of(misfit, members)
            length = length_at(share * first.rate / _HEUN_PACE)
            h = share * length
            noise = self.noise(jax.random.fold_in(key, index), first, h)
            ahead = computed_once(members + h * self.velocity(members, first, noise))
            second = Forecast.of(misfit, ahead)
            members = (members + ahead + h * self.velocity(ahead, second, noise)) / 2
            return (members, term + h / 2 * (first.log_likelihood + second.log_likelihood)), length

        start = unwrapped(members, model.dynamics.angles), jnp.zeros_like(share)
        (members, term), status = cross_unit_interval(step, start, jnp.ones_like(share))
        return members, term, status

    def report(self, model: Model, row: Row, steered: Steered) -> tuple[Particles, Info]:
        members, term, status = steered
        angles = model.dynamics.angles
        ensemble, found = self.finish(Particles(members.T, angles=angles), row)
        ensemble = Particles(wrap(ensemble.points, angles), angles=angles)
        diagnostics = {"spread": safe_sqrt(ensemble.var.mean())}
        return ensemble, Info(term, first_failure(found, status), diagnostics)


def centred(values: Float[Array, "k n"]) -> Float[Array, "k n"]:
    return values - row_means(values)[:, None]


def unwrapped(members: Members, angles: tuple[int, ...]) -> Members:
    """The members with each angle within half a turn of its mean."""
    if not angles:
        return members
    ensemble = Particles(members.T, angles=angles)
    return ensemble.mean[:, None] + ensemble.deviations.T


def _unbiased(values: Float[Array, "k n"]) -> float:
    return values.shape[1] / (values.shape[1] - 1)
