"""The robust filter (Clark 1978), in which the data enter through Z itself and not through dZ.

With u = Zᵀ R⁻¹ h, particles follow the drift f - Q∇u and gather the potential

    V = ½ Γu - Lu - ∂u/∂t - ½ hᵀ R⁻¹ h,

and exp(u) turns their law into the filter's. Here the stored weights include exp(u), so a window
restarts by setting Z to zero, and selection leaves it out. An estimate of ĥ is taken from both h
and dZ/dt, or the error of a step would grow with the sensor's offset.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ...distributions import Draw
from ...distributions.covariance import apply
from ...models import Increments, Model, Row
from ...models.continuous import AbstractDiffusion, Span
from ...models.generators import diffusion_carre_du_champ, diffusion_generator
from ...models.observations import Misfit
from ...numerics.angles import wrap
from ...numerics.derivatives import is_smooth
from ...numerics.fusion import computed_once
from ...numerics.integrators import heun
from ...numerics.linalg import matvec, safe_sqrt, short_sum
from ...numerics.populations import Moran
from ...numerics.resampling import tree
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_count, as_float, as_setting, take
from ..base import Key
from ..continuous import with_plan
from .bootstrap import AbstractParticleFilter, Scheme, as_scheme
from .branching import AbstractParticleSystem
from .cloud import Cloud

# By default a window ends once u has this variance over the particles.
_WIDEST_TILT = 0.25
_LEVEL_SAMPLE = 64
# Beyond this, the push of one step rivals its noise, and the trapezoid rule is badly biased.
_STIFFEST = 0.5


class Window(NamedTuple):
    """R⁻¹ Z, with Z counted from the window's start, and the time since then."""

    path: Float[Array, " m"]
    age: Float[Array, ""]


class _Gauge(NamedTuple):
    """u, with R⁻¹ Z held at `path` and h measured from `level`."""

    dynamics: AbstractDiffusion
    observation: Increments
    row: Row
    path: Float[Array, " m"]
    level: Float[Array, " m"]

    def signal(self, x: Array, t: Array) -> Float[Array, " m"]:
        signal = self.observation.observation.expected(x, self.row.at(t))
        return jnp.where(self.row.observed, signal - self.level, 0)

    def surprise(self, misfit: Misfit) -> Float[Array, " m"]:
        """The row's whitened misfit if h stood at `level`."""
        return misfit.whitener(self.observation.residual(self.row.dt * self.level, self.row))

    def tilt(self, x: Array, t: Array) -> Float[Array, ""]:
        return short_sum(self.path * self.signal(x, t))

    def drift(self, x: Array, t: Array) -> Float[Array, " d"]:
        push = matvec(self.dynamics.intensity_at(x, t, self.row), jax.grad(self.tilt)(x, t))
        return self.dynamics.drift_at(x, t, self.row) - push

    def spread(self, x: Array, t: Array) -> Float[Array, ""]:
        """Γu."""
        tilt = partial(self.tilt, t=t)
        return diffusion_carre_du_champ(self.dynamics, tilt, tilt, x, t, self.row)

    def potential(self, x: Array, t: Array) -> Float[Array, ""]:
        """V, plus the log density per unit time of the row if h stood at `level`."""
        misfit = self.observation.misfit(self.row.at(t))
        strength = short_sum(misfit.whitener(self.row.dt * self.signal(x, t)) ** 2)
        fit = misfit.log_density(self.surprise(misfit)) - strength / 2
        ageing = jax.jvp(partial(self.tilt, x), (t,), (jnp.ones_like(t),))[1]
        change = diffusion_generator(self.dynamics, partial(self.tilt, t=t), x, t, self.row)
        return self.spread(x, t) / 2 - change - ageing + fit / self.row.dt


class AbstractRobustFilter(AbstractParticleSystem):
    window: eqx.AbstractVar[Float[Array, ""] | None]
    plan: eqx.AbstractVar[Window | None]

    def for_rows(self, model: Model, rows: Row, carry: Cloud | None) -> "AbstractRobustFilter":
        return with_plan(self, Window(jnp.zeros_like(rows.y[0]), jnp.zeros_like(rows.dt[0])))

    def init(self, model: Model, key: Key = None) -> Cloud:
        return AbstractParticleFilter.init(self, model, key).but(memory=self.plan)

    def cross(
        self,
        model: Model,
        cloud: Cloud,
        row: Row,
        span: Span,
        select_key: PRNGKeyArray,
        move_key: PRNGKeyArray,
    ) -> tuple[Cloud, Float[Array, " n"]]:
        dynamics, observation = model.dynamics, model.observation
        if not (
            isinstance(dynamics, AbstractDiffusion)
            and isinstance(observation, Increments)
            and _has_derivatives(observation, cloud.points[0], row)
        ):
            return AbstractParticleSystem.cross(self, model, cloud, row, span, select_key, move_key)
        path, age = cloud.memory or Window(jnp.zeros_like(row.y), jnp.zeros_like(row.dt))
        first = _Gauge(
            dynamics, observation, row, jnp.where(row.observed, path, 0), jnp.zeros_like(path)
        )
        sample, log_weights = take(
            (cloud.points, cloud.log_weights), slice(0, None, -(-self.n // _LEVEL_SAMPLE))
        )
        levels = jnp.nan_to_num(jax.vmap(first.signal, (0, None), 1)(sample, span.middle))
        level = matvec(levels, jax.nn.softmax(jnp.nan_to_num(log_weights)))
        first = first._replace(level=lax.stop_gradient(level))
        tilts = jax.vmap(first.tilt, (0, None))(cloud.points, span.start)
        restart = self._restarts(cloud, tilts, age + span.length / 2)
        first = first._replace(path=jnp.where(restart, 0, first.path))
        tilts = jnp.where(restart, 0, tilts)
        cloud = cloud.selected(select_key, self.resampling, self.n, self.is_due(cloud), tilts)

        misfit = observation.misfit(row.at(span.middle))
        rise = span.length * apply(misfit.whitener.matrix.T, first.surprise(misfit))
        last, start = first._replace(path=first.path + rise), cloud.points.T

        def field(points: Array, share: Array) -> Array:
            gauge = first._replace(path=first.path + share * rise)
            t = span.start + share * span.length
            return span.length * jax.vmap(gauge.drift, (1, None), 1)(computed_once(points), t)

        kicks = safe_sqrt(span.length) * dynamics.kicks(move_key, start, span.start, row)
        end = computed_once(heun(field, start, jnp.zeros_like(age), jnp.ones_like(age), kicks))

        def gathered(start: Array, end: Array) -> Array:
            potentials = first.potential(start, span.start) + last.potential(end, span.end)
            tilt = last.tilt(end, span.end) - first.tilt(start, span.start)
            return span.length / 2 * potentials + tilt

        memory = cloud.memory and Window(last.path, jnp.where(restart, 0, age) + span.length)
        invalid = self.window is not None and ~(self.window > 0)
        stiff = span.length * jax.vmap(last.spread, (0, None))(sample, span.end).mean() > _STIFFEST
        status = first_failure(
            flag(invalid, Status.INVALID_SETTING), cloud.status, flag(stiff, Status.TOO_STIFF)
        )
        cloud = cloud.moved(Draw(wrap(end.T, dynamics.angles))).but(memory=memory, status=status)
        return cloud, jax.vmap(gathered, 1)(start, end)

    def _restarts(self, cloud: Cloud, tilts: Float[Array, " n"], age: Array) -> Array:
        if self.window is not None:
            return age > self.window
        tilts = lax.stop_gradient(jnp.where(cloud.log_weights == -jnp.inf, tilts[0], tilts))
        return ~(tilts.var() <= _WIDEST_TILT)


def _has_derivatives(observation: Increments, x: Array, row: Row) -> bool:
    """At a kink in x or a jump in t, V would need a delta function that autodiff cannot give."""
    joined = jnp.append(x, row.dt)
    return is_smooth(lambda z: observation.expected(z[:-1], row.at(z[-1])), joined)


class RobustParticleFilter(AbstractRobustFilter):
    """The particle form of the robust filter (Clark 1978; Clark and Crisan 2005).

    Integration by parts removes dZ from the weights, so the estimate is a continuous function of
    the observed path. It differentiates h twice. Where h may have a kink, and on any model but a
    diffusion seen through `Increments`, it is `BranchingFilter`.

    Args:
        n: The number of particles.
        resampling: As in `ParticleFilter`.
        threshold: Likewise.
        window: The time after which Z is counted anew, since the potential grows as its square.
            By default, that is whenever Zᵀ R⁻¹ h varies over the particles by more than ½.
        genealogy: As in `ParticleFilter`.
    """

    n: int = eqx.field(static=True)
    resampling: Scheme
    threshold: Float[Array, ""]
    window: Float[Array, ""] | None
    genealogy: bool = eqx.field(static=True)
    plan: Window | None = eqx.field(repr=False)

    def __init__(
        self,
        n: int,
        resampling: Scheme = tree,
        threshold: Any = 0.5,
        window: Any = None,
        genealogy: bool = False,
    ) -> None:
        self.n = as_count(n, "n")
        self.resampling = as_scheme(resampling)
        self.threshold = as_float(threshold, "threshold", scalar=True)
        self.window = as_setting(window, "window")
        self.genealogy = bool(genealogy)
        self.plan = None


class MoranFilter(AbstractRobustFilter):
    """The Moran system (Del Moral and Miclo 2000) of the robust filter.

    Particles jump onto each other at rates set by the potential, at every step, and the likelihood
    estimate is unbiased. The arguments are those of `RobustParticleFilter`.
    """

    n: int = eqx.field(static=True)
    window: Float[Array, ""] | None
    genealogy: bool = eqx.field(static=True)
    plan: Window | None = eqx.field(repr=False)

    def __init__(self, n: int, window: Any = None, genealogy: bool = False) -> None:
        self.n = as_count(n, "n")
        self.window = as_setting(window, "window")
        self.genealogy = bool(genealogy)
        self.plan = None

    @property
    def resampling(self) -> Scheme:
        return Moran()

    @property
    def threshold(self) -> Float[Array, ""]:
        return jnp.asarray(1.0)
