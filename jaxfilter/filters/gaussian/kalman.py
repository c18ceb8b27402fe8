"""The Kalman filter."""

from typing import Any

from ...distributions import Gaussian
from ...distributions.covariance import Dense, Diffuse
from ...models import Model, Row
from ...models.linear import AbstractLinearDynamics
from ...models.observations import is_linear
from ...numerics.random import Keys
from ...numerics.trees import cast, compiled, float_type
from ..base import AbstractFilter, Info, Key, Recorder
from . import recursion
from .diffuse import Flat
from .recursion import Moments
from .spread import Spread
from .steady import can_settle, run_in_blocks


class Kalman(AbstractFilter):
    """The exact filter for linear Gaussian models.

    With S = H P Hᵀ + R and K = P Hᵀ S⁻¹, an update adds K (y - H m) to the mean and takes
    K S Kᵀ from the covariance. It works on square roots, so it stays accurate in float32 and
    accepts singular covariances and diffuse priors. The diagnostics hold the `innovations`.

    Example:
        >>> out = jf.filter(jf.Kalman(), jf.zoo.local_level(1.0, 1.0, 0.0, 1.0), [1.0])
        >>> print(f"{out.mean[0, 0]:.1f} {out.var[0, 0]:.1f} {out.log_likelihood:.4f}")
        0.5 0.5 -1.5155
    """

    def init(self, model: Model, key: Key = None) -> Moments:
        prior = cast(_gaussian_prior(model), float_type(model))
        covariance, flat = prior.covariance, None
        if isinstance(covariance, Diffuse):
            covariance, flat = covariance.finite, Flat.of(covariance.flat)
        return Moments(prior.mean, Spread.of(covariance).square(), flat)

    def belief(self, carry: Moments) -> Gaussian:
        covariance = Dense(carry.spread.cov)
        if carry.flat is None:
            return Gaussian(carry.mean, covariance)
        return Gaussian(carry.mean, Diffuse(covariance, carry.flat.directions))

    @compiled
    def predict(self, model: Model, carry: Moments, row: Row, key: Key = None) -> Moments:
        moved = recursion.predict(model, carry, recursion.move_into(model, row, len(carry.mean)))
        return moved._replace(spread=moved.spread.square())

    @compiled
    def update(
        self, model: Model, carry: Moments, row: Row, key: Key = None
    ) -> tuple[Moments, Info]:
        carry, _, info = recursion.update(model, carry, row)
        return carry, info

    @compiled
    def step(self, model: Model, carry: Moments, row: Row, key: Key = None) -> tuple[Moments, Info]:
        carry, _, info = recursion.step(model, carry, row)
        return carry, info

    def run(
        self, model: Model, carry: Moments, rows: Row, keys: Keys | None, record: Recorder
    ) -> tuple[Moments, tuple[Any, Info]]:
        if can_settle(model, rows):
            return run_in_blocks(model, carry, rows, record)
        return super().run(model, carry, rows, keys, record)


def _gaussian_prior(model: Model) -> Gaussian:
    """The prior, once the model is known to be linear and Gaussian."""
    for name, fits, wanted in [
        ("dynamics", isinstance(model.dynamics, AbstractLinearDynamics), "linear dynamics"),
        ("observation", is_linear(model.observation), "a LinearObservation"),
        ("prior", isinstance(model.prior, Gaussian), "a jf.Gaussian prior"),
    ]:
        if not fits:
            part = getattr(model, name)
            raise TypeError(
                f"Kalman needs {wanted}, but `model.{name}` is a "
                f"{type(getattr(part, 'law', part)).__name__}. ParticleFilter serves any model."
            )
    assert isinstance(model.prior, Gaussian)
    return model.prior
