"""The proximal filter on Gaussians (Halder and Georgiou 2017; Lambert, Bonnabel and Bach 2023)."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...distributions import Gaussian
from ...models import LinearSDE, Model, Row
from ...models.continuous import AbstractDiffusion, Span
from ...models.observations import is_linear
from ...numerics.angles import wrap
from ...numerics.integrators import linear_flow
from ...numerics.linalg import (
    cholesky,
    clipped_root,
    eliminate,
    identity_like,
    invert_gram,
    matmul,
    matvec,
    row_sum_norm,
    sandwich,
    whitening,
)
from ...numerics.quadrature import positive_rule
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_count
from ..base import Key
from ..continuous import (
    around,
    diffusion_of,
    gaussian_observation,
    known_prior,
    usual_row,
    varies_by_row,
    with_plan,
)
from ..gaussian.averages import Nodes, mean_motion
from ..gaussian.linearised import Linearised, gaussian, observe
from .base import AbstractProximalFilter, Progress, as_update, in_small_steps, paced
from .drift import Drift
from .functionals import ExpectedLoss, FreeEnergy, Quadratic
from .information import BAYES, KL, FisherRao
from .steps import AbstractMetric, Step
from .transforms import stationary_cov
from .wasserstein import Wasserstein, slide

Matrix = Float[Array, "d d"]

# A step that adds the share r to a variance adds r / 4 of that too little.
_PACE, _LEAST_PART = 1 / 32, 2.0**-10


class Estimate(eqx.Module):
    """The carry. `spread` is an observer's own, and `origin` the mean of the prior."""

    law: Gaussian
    spread: Matrix | None
    origin: Float[Array, " d"]

    @property
    def mean(self) -> Float[Array, " d"]:
        return self.law.mean


class _Stationary(NamedTuple):
    """P∞⁻¹ and A⁻¹."""

    precision: Matrix
    inverse: Matrix
    exists: Bool[Array, ""]


class ProximalGaussian(AbstractProximalFilter):
    """One Gaussian, predicted by a Wasserstein step and updated under `metric`.

    The drift moves the law, averaged over it if it is nonlinear, and a step down the entropy then
    spreads it. The noise may be singular. On a linear model, `KL()` and `FisherRao()` converge to
    `KalmanBucy` at first order in the step.

    Args:
        metric: `KL()`, `FisherRao()` or `Wasserstein()`. The last is a Luenberger observer, for a
            linear sensor. The result then holds the variance of the observer's error, and its
            own, smaller spread is the diagnostic `observer_spread`.
        substeps: Divides each step of the dynamics.
        order: As in `ExpectedLoss`.
        stationary: Descend the free energy of the stationary law, which each step then keeps
            exactly. It needs a stable `LinearSDE` whose noise reaches every direction.

    Example:
        >>> out = jf.filter(jf.ProximalGaussian(), jf.zoo.oscillator(), [0.02], ts=[0.01])
        >>> print(f"{out.var[0, 0]:.3f}")
        0.914
    """

    metric: AbstractMetric
    substeps: int = eqx.field(static=True)
    order: int | None = eqx.field(static=True)
    stationary: bool = eqx.field(static=True)
    plan: _Stationary | None = eqx.field(repr=False)

    def __init__(
        self,
        metric: AbstractMetric = BAYES,
        substeps: int = 1,
        order: int | None = None,
        stationary: bool = False,
    ) -> None:
        self.metric = as_update(metric, self, KL | FisherRao | Wasserstein)
        self.substeps = as_count(substeps, "substeps")
        self.order = None if order is None else as_count(order, "order", minimum=2)
        self.stationary = bool(stationary)
        self.plan = None

    def for_rows(self, model: Model, rows: Row, carry: Estimate | None) -> "ProximalGaussian":
        row = usual_row(rows)
        if not self.stationary or varies_by_row(lambda row: self._stationary(model, row), row):
            return self
        return with_plan(self, self._stationary(model, row))

    def init(self, model: Model, key: Key = None) -> Estimate:
        angles, prior = diffusion_of(model, self).angles, known_prior(model, key, self)
        is_observer = isinstance(self.metric, Wasserstein)
        if is_observer and not is_linear(model.observation):
            raise TypeError("An observer under Wasserstein() needs a linear sensor. Use KL().")
        law = gaussian(wrap(prior.mean, angles), prior.cov)
        return Estimate(law, law.cov if is_observer else None, law.mean)

    def belief(self, carry: Estimate) -> Gaussian:
        return carry.law

    def probes(self, carry: Estimate) -> Float[Array, "n d"]:
        return around(carry.law.mean, carry.law.var)

    def diffuse(self, model: Model, carry: Estimate, row: Row, span: Span) -> Step:
        dynamics = diffusion_of(model, self)
        well, exists = self._well(model, row) if self.stationary else (None, True)

        def predict(carry: Estimate, part: Array) -> Step:
            mean, h = carry.mean, part * span.length
            push, matrix, intensity = self._motion(dynamics, carry.law, span.middle, row)
            if well is not None:
                # The drift gives up what the step down the potential will bring.
                push += matvec(intensity, well.slope_at(mean)) / 2
                matrix += matmul(intensity, well.hessian) / 2
            change, shift, _ = linear_flow(matrix, push, jnp.zeros_like(matrix), h)

            def step(cov: Matrix) -> Step:
                pushed = gaussian(mean + shift, sandwich(identity_like(cov) + change, cov))
                return slide(well, pushed, h * intensity / 2, temperature=1)

            law, status = step(carry.law.cov)
            spread = None if carry.spread is None else step(carry.spread).end.cov
            return Step(_holding(carry, law, spread, dynamics.angles), status)

        def rate(carry: Estimate) -> Array:
            heat = span.length * dynamics.intensity_at(carry.mean, span.middle, row) / 2
            whiten = whitening(clipped_root(carry.law.cov + _LEAST_PART * heat))
            return row_sum_norm(sandwich(whiten, heat)) / _PACE

        carry, status = paced(predict, rate, carry)
        return Step(carry, first_failure(flag(~jnp.asarray(exists), Status.NOT_STATIONARY), status))

    def observe(self, model: Model, carry: Estimate, row: Row, share: Array) -> Progress:
        law, spread, metric = carry.law, carry.spread, self.metric
        if is_linear(model.observation):
            # On a quadratic loss, the KL step is Kalman's update.
            end, info = observe(model, law, row, share)
            evidence, status = info.log_likelihood, info.status
            seen = Linearised.at(gaussian_observation(model, self), law.mean, row)
            curvature = matmul(seen.matrix.T, seen.matrix)
            loss = ExpectedLoss(Quadratic(law.mean, -seen.pull, curvature))
        else:
            observation, curvature = model.observation, None
            loss = ExpectedLoss(lambda x: -observation.log_likelihoods(x[None], row), self.order)
            (end, status), evidence = BAYES.step_with_evidence(loss, law, share)

        def size(law: Gaussian) -> Array:
            def squared(hessian: Array) -> Array:
                squeeze = share * matmul(law.cov, hessian)
                return jnp.abs(jnp.sum(squeeze * squeeze.T))

            def at(x: Array) -> Array:
                return squared(jax.hessian(loss.at)(x))

            if curvature is not None:
                return jnp.sqrt(squared(curvature))
            return jnp.sqrt(loss.under(law.mean, clipped_root(law.cov), at))

        moved = Status.OK
        if isinstance(metric, FisherRao):
            end, moved = in_small_steps(
                model, lambda law, part: metric.step(loss, law, part * share), size, law
            )
        elif isinstance(metric, Wasserstein):
            assert spread is not None and curvature is not None
            # The gain also lets the sensor's noise in, which the observer's own spread leaves out.
            noise = share * sandwich(metric.matrix(law.size), curvature)
            end, moved = metric.step(loss, gaussian(law.mean, law.cov + noise), share)
            spread = metric.step(loss, gaussian(law.mean, spread), share).end.cov
        carry = _holding(carry, end, spread, model.dynamics.angles)
        return carry, evidence, first_failure(status, moved)

    def inspect(self, model: Model, carry: Estimate, row: Row) -> tuple[Status, dict[str, Array]]:
        drift = Drift(diffusion_of(model, self), Span.of(row).end, row, carry.origin)
        if self.stationary:
            well, _ = self._well(model, row)
            theta = jnp.trace(invert_gram(cholesky(well.hessian))) / carry.law.size
            energy = theta * FreeEnergy(well, order=self.order)(carry.law)
        else:
            energy = FreeEnergy(drift.potential, order=self.order)(carry.law)
            energy = drift.temperature * energy + jnp.where(drift.is_elliptic, 0, jnp.nan)
        spread = {} if carry.spread is None else {"observer_spread": carry.spread}
        return Status.OK, {"free_energy": energy} | spread

    def _motion(
        self, dynamics: AbstractDiffusion, law: Gaussian, t: Array, row: Row
    ) -> tuple[Array, Matrix, Matrix]:
        """E f, E ∇f and E Q."""
        if isinstance(dynamics, LinearSDE):
            drift = Drift(dynamics, t, row, law.mean)
            return drift(law.mean), jax.jacfwd(drift)(law.mean), drift.intensity
        nodes = Nodes.of(law, positive_rule(law.size, self.order))
        push, slopes, intensity = mean_motion(dynamics, law, nodes, t, row)
        return push, matmul(slopes, whitening(nodes.root)), intensity

    def _stationary(self, model: Model, row: Row) -> _Stationary:
        if not isinstance(model.dynamics, LinearSDE) or model.dynamics.angles:
            raise TypeError("`stationary=True` needs a LinearSDE without angles.")
        drift = Drift(model.dynamics, row.dt, row, jnp.zeros(model.size, row.dt.dtype))
        matrix = jax.jacfwd(drift)(drift.centre)
        cov, exists = stationary_cov(matrix, drift.intensity)
        inverse, _ = eliminate(matrix, identity_like(matrix))
        return _Stationary(invert_gram(cholesky(cov)), inverse, exists)

    def _well(self, model: Model, row: Row) -> tuple[Quadratic, Bool[Array, ""]]:
        """Minus the log density of the stationary law."""
        precision, inverse, exists = self.plan or self._stationary(model, row)
        zero = jnp.zeros_like(inverse[0])
        rest = -matvec(inverse, diffusion_of(model, self).drift_at(zero, row.dt, row))
        return Quadratic(rest, zero, precision), exists


def _holding(
    carry: Estimate, law: Gaussian, spread: Matrix | None, angles: tuple[int, ...]
) -> Estimate:
    return Estimate(gaussian(wrap(law.mean, angles), law.cov), spread, carry.origin)
