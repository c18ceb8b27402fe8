"""What the methods that work in continuous time share."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..distributions import AbstractDistribution, Particles
from ..models import Model, Row
from ..models.continuous import AbstractDiffusion, Span
from ..models.observations import AbstractGaussianObservation
from ..numerics.derivatives import depends_on
from ..numerics.loops import all_in_batch
from ..numerics.status import Status, first_failure
from ..numerics.trees import cast, compiled, float_type, take
from .base import AbstractFilter, Info, Key

_PRIOR_DRAWS = 2**16


class AbstractContinuousFilter(AbstractFilter):
    """Takes in `Increments` as the state moves, and other observations in `update`."""

    @property
    def follows_paths(self) -> bool:
        return True

    @abc.abstractmethod
    def advance(
        self, model: Model, carry: Any, row: Row, key: Key, observing: bool
    ) -> tuple[Any, Info]:
        """Cross the row's gap, with its increment if `observing`."""

    @compiled
    def predict(self, model: Model, carry: Any, row: Row, key: Key = None) -> Any:
        return self.advance(model, carry, row, key, False)[0]

    @compiled
    def step(self, model: Model, carry: Any, row: Row, key: Key = None) -> tuple[Any, Info]:
        if model.is_observed_continuously:
            status = model.observation.density_status(row)
            carry, info = self.advance(model, carry, row, key, True)
        else:
            status, (carry, info) = Status.OK, AbstractFilter.step(self, model, carry, row, key)
        term = jnp.where(row.observed.any(), info.log_likelihood, 0)
        return carry, Info(term, first_failure(status, info.status), info.diagnostics)

    def _checked_prediction(
        self, model: Model, carry: Any, row: Row, key: Key
    ) -> tuple[Any, Int[Array, ""]]:
        moved, info = self.advance(model, carry, row, key, False)
        return moved, info.status


def diffusion_of(model: Model, user: object) -> AbstractDiffusion:
    if not isinstance(model.dynamics, AbstractDiffusion):
        raise TypeError(
            f"{type(user).__name__} needs an SDE or a LinearSDE, but `model.dynamics` is a "
            f"{type(model.dynamics).__name__}. ParticleFilter serves any model, and Wonham a chain."
        )
    return model.dynamics


def gaussian_observation(model: Model, user: object) -> AbstractGaussianObservation:
    name = type(user).__name__
    other = "BranchingFilter" if model.observation.accrues else "ParticleFilter"
    if model.states is not None:
        raise TypeError(f"{name} needs a vector state, not a finite chain. Use ParticleFilter.")
    if not isinstance(model.observation, AbstractGaussianObservation):
        raise TypeError(
            f"{name} needs an observation with Gaussian noise, not a "
            f"{type(model.observation).__name__}. {other} serves any model."
        )
    return model.observation


def known_prior(model: Model, key: Key, user: object) -> AbstractDistribution:
    """The prior as a law with moments. One that can only be sampled is sampled."""
    name = type(user).__name__
    if model.is_diffuse:
        raise TypeError(f"{name} takes no diffuse prior. Use Kalman, or give it a finite `cov`.")
    if isinstance(model.prior, AbstractDistribution):
        return cast(model.prior, float_type(model))
    if key is None:
        raise TypeError(
            f"This prior can only be sampled, so {name} needs `key=jax.random.key(0)`. A "
            "jf.Gaussian or a jf.GridDensity needs none, and adds no sampling error."
        )
    points, score = model.draw_prior(key, _PRIOR_DRAWS)
    log_weights = jnp.zeros_like(points[:, 0]) if score is None else score.astype(points.dtype)
    return Particles(points, log_weights, angles=model.dynamics.angles)


def around(mean: Float[Array, " d"], var: Float[Array, " d"]) -> Float[Array, "5 d"]:
    """The mean, and states up to two standard deviations from it."""
    reaches = jnp.arange(-2, 3, dtype=mean.dtype)[:, None]
    return lax.stop_gradient(mean[None, :] + reaches * jnp.sqrt(jnp.abs(var))[None, :])


def usual_row(rows: Row) -> Row:
    """A fully observed row with the gap of the regular rows."""
    first = take(rows, 0)
    regular = jnp.zeros(rows.dt.shape, bool) if rows.regular is None else rows.regular
    gap, count = rows.dt[jnp.argmax(regular)], jnp.maximum(regular.sum(), 1)
    gap += jnp.where(regular, rows.dt - gap, 0).sum() / count.astype(gap.dtype)
    return Row(jnp.zeros_like(first.y), first.t_prev, first.t, lax.stop_gradient(gap), first.u)


def varies_by_row(fn: Callable[[Row], Any], row: Row) -> bool:
    """Whether `fn` reads the row's times or input."""
    times = row.t_prev, row.t, eqx.filter(row.u, eqx.is_array)
    return depends_on(lambda t_prev, t, u: fn(Row(row.y, t_prev, t, row.dt, u)), *times)


def reusing[Output](
    plan: Any,
    fits: Any,
    span: Span,
    usual: Callable[[Any], Output],
    otherwise: Callable[[], Output],
) -> Output:
    """`usual(plan)` if it `fits` and has the span's `share`, or else the equal `otherwise()`."""
    if plan is None or fits is None:
        return otherwise()
    return lax.cond(all_in_batch(fits & (span.share == plan.share)), lambda: usual(plan), otherwise)


def with_plan[Plan](method: Plan, plan: Any) -> Plan:
    return eqx.tree_at(lambda m: m.plan, method, plan, is_leaf=lambda leaf: leaf is None)
