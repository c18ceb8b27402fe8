"""The exact filters in continuous time: Kalman-Bucy, and Beneš's with its relatives."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...distributions import Gaussian
from ...models import LinearSDE, Model, Row
from ...models.continuous import Span
from ...models.resolution import count_spans, varies_within
from ...numerics.angles import wrap
from ...numerics.kernels import Kernel, gaussian_kernel
from ...numerics.linalg import matmul
from ...numerics.status import Status
from ...numerics.trees import compiled
from ..base import Info, Key
from ..continuous import (
    AbstractContinuousFilter,
    around,
    diffusion_of,
    gaussian_observation,
    reusing,
    usual_row,
    varies_by_row,
    with_plan,
)
from . import family
from .family import Law, System, Untilted
from .linearised import Linearised, gaussian


class _Plan(NamedTuple):
    """The system, if it never changes, and its kernel for the usual span."""

    system: System
    kernel: Kernel
    share: Float[Array, ""]


class AbstractExactFilter(AbstractContinuousFilter):
    """Each span applies the exact solution for a straight piece of path."""

    plan: eqx.AbstractVar[_Plan | None]

    def belief(self, carry: Law) -> Law:
        return carry

    def for_rows(self, model: Model, rows: Row, carry: Law | None) -> "AbstractExactFilter":
        law = self.init(model) if carry is None else carry
        row, observing = usual_row(rows), model.is_observed_continuously

        def coefficients(row: Row) -> tuple[System, Array]:
            system = self._untilted(model, law, Span.of(row).middle, row).system(law.mean)
            return system, self._curvature(model, system, law.mean, row, observing)

        if len(rows.y) == 1 or varies_by_row(coefficients, row):
            return self
        system, curvature = coefficients(row)
        span = Span.of(row)
        if not self._is_steady(model, law, row, observing):
            span = diffusion_of(model, self).span(row, self._count(model, law, row, observing))
        kernel = gaussian_kernel(*system[:2], curvature, span.length)
        return with_plan(self, _Plan(system, kernel, span.share))

    def advance(
        self, model: Model, carry: Law, row: Row, key: Key, observing: bool
    ) -> tuple[Law, Info]:
        family.require_even_noise(model, row, self)
        dynamics = diffusion_of(model, self)

        def system_at(untilted: Untilted, x: Array) -> System:
            return untilted.system(x) if self.plan is None else self.plan.system

        def cross(span: Span, state: tuple[Gaussian, Array]) -> tuple[Gaussian, Array]:
            (base, term), now = state, row.at(span.middle)
            untilted = self._untilted(model, carry, span.middle, row)
            loss, push = jax.value_and_grad(untilted.loss)(base.mean)
            term, pull = term - span.length * loss, -push
            if observing:
                seen = Linearised.at(gaussian_observation(model, self), base.mean, now)
                term, pull = term + span.share * seen.value, pull + seen.pull / row.dt

            def by(kernel: Kernel) -> tuple[Array, Array, Array]:
                return kernel(base.cov, untilted.drift(base.mean), pull)

            def afresh() -> tuple[Array, Array, Array]:
                system = system_at(untilted, base.mean)
                curvature = self._curvature(model, system, base.mean, now, observing)
                return by(gaussian_kernel(*system[:2], curvature, span.length))

            fits = row.regular
            if observing and fits is not None:
                fits &= row.observed.all()
            plan = self.plan if observing == model.is_observed_continuously else None
            shift, cov, log_mass = reusing(plan, fits, span, lambda plan: by(plan.kernel), afresh)
            return gaussian(wrap(base.mean + shift, dynamics.angles), cov), term + log_mass

        start = family.base_of(carry), jnp.zeros_like(row.dt)
        if self._is_steady(model, carry, row, observing):
            base, term = cross(Span.of(row), start)
        else:
            base, term = dynamics.cover(
                row, self._count(model, carry, row, observing), cross, start
            )
        after, status = family.rebased(carry, base, row.t), Status.OK
        if not (isinstance(dynamics, LinearSDE) and isinstance(carry, Gaussian)):
            untilted = self._untilted(model, after, Span.of(row).end, row)
            status = family.membership(untilted, system_at(untilted, base.mean), carry, True)
        return after, family.tilted_report(carry, after, Info(term, status))

    @compiled
    def update(self, model: Model, carry: Law, row: Row, key: Key = None) -> tuple[Law, Info]:
        return family.observe_member(model, carry, row)

    def _count(self, model: Model, law: Law, row: Row, observing: bool) -> Array:
        return count_spans(model, row, around(law.mean, law.var) if observing else None)

    def _untilted(self, model: Model, law: Law, t: Array, row: Row) -> Untilted:
        return Untilted(diffusion_of(model, self), law, t, row)

    def _curvature(
        self, model: Model, system: System, x: Array, row: Row, observing: bool
    ) -> Float[Array, "d d"]:
        """Λ = S + Hᵀ R⁻¹ H."""
        if not observing:
            return system.curvature
        matrix = Linearised.at(gaussian_observation(model, self), x, row).matrix
        return system.curvature + matmul(matrix.T, matrix) / row.dt

    def _is_steady(self, model: Model, law: Law, row: Row, observing: bool) -> bool:
        """Whether no coefficient changes within a gap, which one span then crosses exactly."""
        x = family.base_of(law).mean

        def coefficients(t: Array) -> tuple[object, ...]:
            untilted = self._untilted(model, law, t, row)
            seen = model.observation.log_likelihoods(x[None], row.at(t)) if observing else ()
            return untilted.drift(x), untilted.intensity(x), untilted.loss(x), seen

        return not varies_within(coefficients, row)


class KalmanBucy(AbstractExactFilter):
    """The exact filter of a `LinearSDE` with a linear observation (Kalman and Bucy 1961).

        dm = (F m + c) dt + P Hᵀ R⁻¹ (dZ - H m dt),    dP/dt = F P + P Fᵀ + Q - P Hᵀ R⁻¹ H P

    Both are solved exactly along the straight lines that join the samples of Z, so no gap is too
    long and no sensor too sharp.

    Example:
        >>> observation = jf.Increments(jf.LinearObservation(1.0, 1.0))
        >>> model = jf.Model(jf.Gaussian(0.0, 0.0), jf.LinearSDE(0.0, 1.0), observation)
        >>> print(f"{jf.filter(jf.KalmanBucy(), model, [0.3]).var[0, 0]:.4f}")  # tanh(1)
        0.7616
    """

    plan: _Plan | None = eqx.field(default=None, repr=False, kw_only=True)

    def init(self, model: Model, key: Key = None) -> Law:
        if not (isinstance(model.dynamics, LinearSDE) and isinstance(model.prior, Gaussian)):
            raise TypeError(
                "KalmanBucy needs a LinearSDE and a Gaussian prior. Use Kalman in discrete time, "
                "and ExtendedKalmanBucy, Benes or GridFilter for an SDE."
            )
        return family.first_member(model, self)


class Benes(AbstractExactFilter):
    """The exact filter of the family of Beneš (1981), Daum (1986) and Yau (1994).

    The prior is a `TiltedGaussian`, exp(φ) N(m, P), and so is every belief. The observation is
    linear, the noise Q does not depend on the state, the drift less Q∇φ is affine, and
    ∂φ/∂t + Lφ - ½ Γφ is quadratic. The last two are probed by autodiff at every row, wherever the
    belief lies, and a model that breaks them fails with `NOT_IN_FAMILY`.

    Example:
        >>> out = jf.filter(jf.Benes(), jf.zoo.benes(), [0.1, -0.05], ts=[0.1, 0.2])
        >>> type(out.state.carry).__name__
        'TiltedGaussian'
    """

    plan: _Plan | None = eqx.field(default=None, repr=False, kw_only=True)

    def init(self, model: Model, key: Key = None) -> Law:
        return family.first_member(model, self)
