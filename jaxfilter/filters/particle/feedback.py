"""The feedback particle filter."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array

from ...distributions import Particles
from ...models import Model, Row
from ...models.continuous import Span
from ...numerics.linalg import map_and_sum, short_sum
from ...numerics.random import require_key
from ...numerics.status import Status, flag
from ...numerics.trees import as_count, describe
from ..base import Info, Key
from ..continuous import gaussian_observation
from ..ensemble.steering import AbstractSteeredFilter, Forecast, Members, centred, unwrapped
from .gains import AbstractGain, DiffusionMapGain, GalerkinGain

_CUBIC = GalerkinGain()


class FeedbackParticleFilter(AbstractSteeredFilter):
    """Particles steered by their own innovations, with no weights (Yang, Mehta and Meyn 2013).

        dx = f dt + G dW + K(x) ∘ (dZ - ½ (h(x) + ĥ) dt) + Ω(x) dt

    K R solves the Poisson equation -∇·(p K R) = (h - ĥ) p, and Ω solves it for -½ K·∇h. With Ω,
    the particles follow Bayes' rule along any path, and take observations at single times too. The
    filter is as good as its gain. The diagnostics hold the `spread`.

    Args:
        n: The number of particles.
        gain: `GalerkinGain()`, `DiffusionMapGain()` or `ConstantGain()`.
        pathwise: If false, `Increments` are taken in by the Itô scheme: one Heun step to a row,
            with K and ĥ frozen and no Ω. It needs no derivative of h, and converges only if the
            data have the roughness of Brownian motion.
    """

    n: int = eqx.field(static=True)
    gain: AbstractGain
    pathwise: bool = eqx.field(static=True)

    def __init__(self, n: int, gain: AbstractGain = _CUBIC, pathwise: bool = True) -> None:
        if not isinstance(gain, AbstractGain):
            raise TypeError(f"`gain` must be like jf.GalerkinGain(); got {describe(gain)}.")
        self.n = as_count(n, "n", minimum=2)
        self.gain = gain
        self.pathwise = bool(pathwise)

    def velocity(self, members: Members, forecast: Forecast, noise: Any) -> Members:
        solve = self.gain.solver(members)
        gains = solve(forecast.signals, None)

        def stretch(x: Array, gain: Array) -> Array:
            slopes = jax.jacfwd(forecast.misfit)(x)
            return short_sum((slopes * gain).ravel()) / 2

        stretches = jax.vmap(stretch, (1, 2))(members, gains)
        correction = solve(centred(stretches[None]), None)[0]
        return _feedback(gains, forecast.innovation[:, None] - forecast.signals / 2) + correction

    def advance(
        self, model: Model, carry: Particles, row: Row, key: Key, observing: bool
    ) -> tuple[Particles, Info]:
        if self.pathwise or not observing:
            return AbstractSteeredFilter.advance(self, model, carry, row, key, observing)
        members, _ = self.move(model, require_key(key, self), carry.points.T, row, None)
        members = unwrapped(members, carry.angles)
        misfit = gaussian_observation(model, self).misfit(row.at(Span.of(row).end))
        forecast, solve = Forecast.of(misfit, members), self.gain.solver(members)

        def shift(at: Array | None) -> Array:
            residuals = jax.vmap(misfit, 1, 1)(members if at is None else at)
            return _feedback(
                solve(forecast.signals, at), (forecast.innovation[:, None] + residuals) / 2
            )

        first = shift(None)
        members += (first + shift(members + first)) / 2
        status = flag(forecast.squeeze > 1, Status.TOO_STIFF)
        return self.report(model, row, (members, misfit.log_density(forecast.innovation), status))

    def finish(self, ensemble: Particles, row: Row) -> tuple[Particles, Any]:
        width = self.gain.bandwidth if isinstance(self.gain, DiffusionMapGain) else None
        return ensemble, flag(width is not None and ~(width > 0), Status.INVALID_SETTING)


def _feedback(gains: Array, errors: Array) -> Members:
    return map_and_sum(lambda term: term, gains * errors[:, None, :])
