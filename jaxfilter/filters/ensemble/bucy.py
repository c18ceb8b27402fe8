"""The ensemble Kalman-Bucy filters."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ...distributions import Particles
from ...models import Model, Row
from ...models.continuous import Span
from ...numerics.linalg import (
    has_clear_pivots,
    inner,
    invert_gram,
    matmul,
    small_cholesky,
)
from ...numerics.pacing import integrate
from ...numerics.random import normal
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_count, as_float, describe
from ..continuous import diffusion_of
from ..flowing import pace_of
from .steering import AbstractSteeredFilter, Forecast, Members, centred, unwrapped


class PerturbedForm(eqx.Module):
    """dx = f dt + G dW + K (dZ - h dt - R^½ dV), with a centred V of each member's own."""


class SquareRootForm(eqx.Module):
    """dx = f dt + G dW + K (dZ - ½ (h + ĥ) dt) (Bergemann and Reich 2012)."""


class TransportForm(eqx.Module):
    """The square-root form with ½ Q P⁻¹ (x - m) dt in place of G dW, so that it draws no noise.

    On a linear model its moments follow Kalman-Bucy from those of the first ensemble. It needs a
    diffusion, more members than components, and a prior with a density.
    """


Form = PerturbedForm | SquareRootForm | TransportForm
_SQUARE_ROOT = SquareRootForm()


class EnsembleKalmanBucy(AbstractSteeredFilter):
    """An ensemble steered by the gain K = Cov(x, h) R⁻¹.

    It is consistent for linear Gaussian models only. It needs no derivatives and, but for the
    transport form, forms no state covariance. The diagnostics hold the `spread`.

    Args:
        n: The number of members.
        form: `SquareRootForm()`, `PerturbedForm()` or `TransportForm()`.
        inflation: Multiplies the deviations from the mean after each row that has data.
    """

    n: int = eqx.field(static=True)
    form: Form
    inflation: Float[Array, ""]

    def __init__(self, n: int, form: Form = _SQUARE_ROOT, inflation: Any = 1.0) -> None:
        if not isinstance(form, Form):
            raise TypeError(
                "`form` must be jf.SquareRootForm(), jf.PerturbedForm() or jf.TransportForm(); "
                f"got {describe(form)}."
            )
        self.n = as_count(n, "n", minimum=2)
        self.form = form
        self.inflation = as_float(inflation, "inflation", scalar=True)

    def noise(self, key: PRNGKeyArray, forecast: Forecast, length: Array) -> Any:
        if not isinstance(self.form, PerturbedForm):
            return None
        draws = normal(key, forecast.signals.shape, jnp.float32).astype(length.dtype)
        return centred(draws) * lax.rsqrt(length)

    def velocity(self, members: Members, forecast: Forecast, noise: Any) -> Members:
        signals, deviations = forecast.signals, centred(members) / (self.n - 1)
        errors = forecast.innovation[:, None] + (-signals / 2 if noise is None else noise - signals)
        if len(members) * len(signals) <= self.n * (len(members) + len(signals)):
            return matmul(inner(deviations, signals), errors)
        return matmul(deviations, matmul(signals.T, errors))

    def move(
        self, model: Model, key: PRNGKeyArray, members: Members, row: Row, span: Span | None
    ) -> tuple[Members, Any]:
        if not isinstance(self.form, TransportForm):
            return AbstractSteeredFilter.move(self, model, key, members, row, span)
        dynamics = diffusion_of(model, self.form)
        if self.n <= len(members):
            raise ValueError(
                f"TransportForm needs more members than the {len(members)} components; got "
                f"{self.n}. SquareRootForm takes any number."
            )
        pace = pace_of(model, row, span is None, None)
        _, start, length, _ = span or Span.of(row)

        def field(members: Array, s: Array) -> tuple[Array, Array]:
            t, deviations = start + s * length, centred(members)
            noise = dynamics.mean_intensity(members, jnp.full_like(members[0], 1 / self.n), t, row)
            precision = invert_gram(small_cholesky(inner(deviations, deviations) / (self.n - 1)))
            growth = length * matmul(noise, precision)
            spreading = matmul(growth, deviations) / 2
            return length * dynamics.drifts(members, t, row) + spreading, jnp.trace(growth)

        members = unwrapped(members, dynamics.angles)
        deviations = lax.stop_gradient(centred(members))
        cov = inner(deviations, deviations)
        flat = ~has_clear_pivots(small_cholesky(cov), cov) & jnp.isfinite(cov).all()
        members, status = integrate(field, members, *pace)
        return members, first_failure(flag(flat, Status.DEGENERATE), status)

    def finish(self, ensemble: Particles, row: Row) -> tuple[Particles, Any]:
        growth = jnp.where(row.observed.any(), self.inflation - 1, 0)
        points = ensemble.points + growth * ensemble.deviations
        return Particles(points), flag(~(self.inflation > 0), Status.INVALID_SETTING)
