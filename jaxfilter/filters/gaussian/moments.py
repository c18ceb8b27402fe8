"""Filters that close the equations of the mean and covariance: dP = (A P + P Aᵀ + Q) dt.

A step integrates P = Φ P₀ Φᵀ + C through Φ and C. Integrating P itself would let the error in a
vague direction swamp a sharp one.
"""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...distributions import Gaussian
from ...models import Model, Row
from ...models.continuous import AbstractDiffusion
from ...numerics.angles import wrap
from ...numerics.linalg import (
    diagonal,
    identity_like,
    matmul,
    matvec,
    sandwich,
    short_sum,
    symmetrise,
)
from ...numerics.trees import compiled
from ..base import Info, Key
from ..continuous import around, diffusion_of, gaussian_observation, known_prior
from ..flowing import AbstractFlowingFilter, Moment, Slope
from .family import Law, Untilted
from .linearised import Linearised, gaussian, observe

Matrix = Float[Array, "d d"]


class Closure(NamedTuple):
    """The change of the mean, A and Q, all per whole row."""

    shift: Float[Array, " d"]
    matrix: Matrix
    noise: Matrix


class _Stage(NamedTuple):
    mean: Float[Array, " d"]
    start: Matrix
    transition: Matrix
    added: Matrix

    @classmethod
    def of(cls, mean: Array, cov: Matrix) -> "_Stage":
        return cls(mean, cov, identity_like(cov), jnp.zeros_like(cov))

    @property
    def cov(self) -> Matrix:
        return sandwich(self.transition, self.start) + self.added


class AbstractMomentFilter(AbstractFlowingFilter):
    @abc.abstractmethod
    def close(self, law: Gaussian, now: Moment) -> Slope:
        """A slope that holds a `Closure`."""

    def init(self, model: Model, key: Key = None) -> Any:
        diffusion_of(model, self)
        prior = known_prior(model, key, self)
        return gaussian(wrap(prior.mean, model.dynamics.angles), prior.cov)

    def belief(self, carry: Law) -> Law:
        return carry

    def flow(
        self,
        model: Model,
        carry: Gaussian,
        row: Row,
        dynamics: AbstractDiffusion | None,
        observing: bool,
    ) -> tuple[Gaussian, Info]:
        stage = _Stage.of(carry.mean, carry.cov)
        stage, info = AbstractFlowingFilter.flow(self, model, stage, row, dynamics, observing)
        return gaussian(stage.mean, stage.start), info

    def slope(self, carry: _Stage, now: Moment) -> Slope:
        (shift, matrix, noise), term, rate = self.close(gaussian(carry.mean, carry.cov), now)
        spread, turn = matmul(matrix, carry.added), matmul(matrix, carry.transition)
        return Slope(
            _Stage(shift, jnp.zeros_like(turn), turn, spread + spread.T + noise), term, rate
        )

    def probes(self, carry: _Stage) -> Float[Array, "n d"]:
        return around(carry.mean, diagonal(carry.start))

    def tidy(self, model: Model, carry: _Stage) -> _Stage:
        return _Stage.of(wrap(carry.mean, model.dynamics.angles), symmetrise(carry.cov))


class ExtendedKalmanBucy(AbstractMomentFilter):
    """The Kalman-Bucy filter of the model linearised at the mean, by autodiff.

    An observation at one time gets the extended Kalman update. Any prior is replaced by the
    Gaussian with its moments.
    """

    def close(self, law: Gaussian, now: Moment) -> Slope:
        assert now.dynamics is not None
        lossless = jnp.zeros_like(law.mean[0]), jnp.zeros_like(law.mean), jnp.zeros_like(law.cov)
        return bucy_closure(law, Untilted(now.dynamics, law, now.t, now.row), lossless, now, self)

    @compiled
    def update(
        self, model: Model, carry: Gaussian, row: Row, key: Key = None
    ) -> tuple[Gaussian, Info]:
        gaussian_observation(model, self)
        return observe(model, carry, row)


def bucy_closure(
    law: Gaussian, untilted: Untilted, losses: tuple[Array, ...], now: Moment, user: object
) -> Slope:
    """The Kalman-Bucy equations, with mass lost at a rate of this value, gradient and Hessian."""
    mean, cov, dt = law.mean, law.cov, now.row.dt
    term, pull, curvature = -dt * losses[0], -dt * losses[1], dt * losses[2]
    if now.observing:
        seen = Linearised.at(gaussian_observation(now.model, user), mean, now.row)
        term, pull = term + seen.value, pull + seen.pull
        curvature += matmul(seen.matrix.T, seen.matrix)
    squeeze, shift = matmul(cov, curvature), matvec(cov, pull)
    closure = Closure(
        dt * untilted.drift(mean) + shift,
        dt * jax.jacfwd(untilted.drift)(mean) - squeeze / 2,
        dt * untilted.intensity(mean),
    )
    rate = jnp.abs(jnp.sum(squeeze * squeeze.T) + short_sum(pull * shift) / 16)
    return Slope(closure, term - jnp.trace(squeeze) / 2, jnp.sqrt(lax.stop_gradient(rate)))
