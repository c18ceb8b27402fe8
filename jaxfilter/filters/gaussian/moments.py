"""Filters that close the equations of the mean and covariance."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...distributions import Gaussian, TiltedGaussian
from ...models import Model, Row
from ...models.continuous import Span
from ...numerics.angles import wrap
from ...numerics.linalg import (
    clipped_root,
    invert_lower,
    matmul,
    matvec,
    short_sum,
    solve_definite,
    symmetrise,
)
from ...numerics.quadrature import gauss_hermite, polynomials
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_count, compiled
from ..base import Info, Key
from ..continuous import diffusion_of, gaussian_observation, known_prior
from ..flowing import AbstractFlowingFilter, Moment, Slope
from . import family
from .family import Law, System, Untilted
from .linearised import Linearised, gaussian, observe

_ORDERS = {1: 20, 2: 10, 3: 6, 4: 4, 5: 3}


class AbstractMomentFilter(AbstractFlowingFilter):
    def init(self, model: Model, key: Key = None) -> Any:
        diffusion_of(model, self)
        prior = known_prior(model, key, self)
        return gaussian(wrap(prior.mean, model.dynamics.angles), prior.cov)

    def belief(self, carry: Law) -> Law:
        return carry

    def tidy(self, model: Model, carry: Gaussian) -> Gaussian:
        return gaussian(wrap(carry.mean, model.dynamics.angles), symmetrise(carry.cov))


class ExtendedKalmanBucy(AbstractMomentFilter):
    """The Kalman-Bucy filter of the model linearised at the mean, by autodiff.

    An observation at one time gets the extended Kalman update. Any prior is replaced by the
    Gaussian with its moments.
    """

    def slope(self, carry: Gaussian, now: Moment) -> Slope:
        assert now.dynamics is not None
        untilted = Untilted(now.dynamics, carry, now.t, now.row)
        flat = jnp.zeros_like(carry.mean[0]), jnp.zeros_like(carry.mean), jnp.zeros_like(carry.cov)
        return _bucy_slope(carry, untilted, *flat, now, self)

    @compiled
    def update(
        self, model: Model, carry: Gaussian, row: Row, key: Key = None
    ) -> tuple[Gaussian, Info]:
        gaussian_observation(model, self)
        return observe(model, carry, row)


class FittedBenes(AbstractMomentFilter):
    """Approximation by an exact filter, for a model that is near the family of `Benes`.

    It needs the same `TiltedGaussian` prior, and a drift that is affine less Q∇φ. The function
    U = ∂φ/∂t + Lφ - ½ Γφ may be anything: it is replaced by its least-squares quadratic under
    the current belief. Inside the family this is exact.

    Args:
        n: The nodes of that fit on each axis. By default 128, 48, 24 or 16 in 1 to 4 dimensions.
    """

    n: int | None = eqx.field(static=True)

    def __init__(self, n: int | None = None) -> None:
        self.n = None if n is None else as_count(n, "n", minimum=15)

    def init(self, model: Model, key: Key = None) -> Law:
        return family.first_member(model, self)

    def advance(
        self, model: Model, carry: Law, row: Row, key: Key, observing: bool
    ) -> tuple[Law, Info]:
        family.require_even_noise(model, row, self)
        dynamics = diffusion_of(model, self)
        base, info = self.flow(model, family.base_of(carry), row, dynamics, observing)
        after = family.rebased(carry, base, row.t)
        untilted = Untilted(dynamics, after, Span.of(row).end, row)
        matrix = jax.jacfwd(untilted.drift)(base.mean)
        system = System(matrix, untilted.intensity(base.mean), jnp.zeros_like(matrix))
        status = first_failure(
            family.membership(untilted, lambda: system, carry, False), info.status
        )
        return after, family.tilted_report(carry, after, Info(info.log_likelihood, status))

    def slope(self, carry: Gaussian, now: Moment) -> Slope:
        assert now.dynamics is not None
        law = family.rebased(self.init(now.model), carry, now.t)
        untilted = Untilted(now.dynamics, law, now.t, now.row)
        fitted = untilted.loss if isinstance(law, Gaussian) else self._fit(law, untilted)
        parts = fitted, jax.grad(fitted), jax.jacfwd(jax.grad(fitted))
        return _bucy_slope(carry, untilted, *(part(carry.mean) for part in parts), now, self)

    @compiled
    def update(self, model: Model, carry: Law, row: Row, key: Key = None) -> tuple[Law, Info]:
        return family.observe_member(model, carry, row)

    def _fit(self, law: TiltedGaussian, untilted: Untilted) -> Any:
        """The quadratic nearest to U. It is flat in a direction in which the state is known."""
        cloud = law.quadrature(self.n)
        centre, root = lax.stop_gradient((cloud.mean, clipped_root(cloud.cov)))
        known = jnp.diagonal(root) == 0
        whiten = jnp.where(
            known[:, None], 0, invert_lower(root + jnp.diag(known.astype(root.dtype)))
        )

        def basis(x: Array) -> Array:
            z = matvec(whiten, x - centre)
            return polynomials(z, 2) - polynomials(jnp.zeros_like(z), 2)

        values, losses = (
            jax.vmap(basis, out_axes=1)(cloud.points),
            jax.vmap(untilted.loss)(cloud.points),
        )
        level, middle = jnp.sum(cloud.weights * losses), matvec(values, cloud.weights)
        centred = values - middle[:, None]
        weighted = centred * cloud.weights[None, :]
        gram = matmul(weighted, centred.T)
        gram += jnp.diag((jnp.diagonal(gram) == 0).astype(gram.dtype))
        fit = solve_definite(gram, matvec(weighted, losses - level))
        return lambda x: level + short_sum(fit * (basis(x) - middle))


class AssumedDensityFilter(AbstractMomentFilter):
    """The Gaussian assumed-density filter: the exact moment equations, averaged over a Gaussian.

    It is the projection filter of degree 2, needs no derivatives, and takes any likelihood.

    Args:
        order: The Gauss-Hermite nodes on each axis. By default 20, 10, 6, 4 or 3 in 1 to 5
            dimensions, and beyond those a rule on 2d² + 1 nodes.
        pathwise: If false, `Increments` are taken in by Euler steps of the Itô form, one to a
            row, which converge only if the data have the roughness of Brownian motion.
    """

    order: int | None = eqx.field(static=True)
    pathwise: bool = eqx.field(static=True)

    def __init__(self, order: int | None = None, pathwise: bool = True) -> None:
        self.order = None if order is None else as_count(order, "order", minimum=3)
        self.pathwise = bool(pathwise)

    def advance(
        self, model: Model, carry: Gaussian, row: Row, key: Key, observing: bool
    ) -> tuple[Gaussian, Info]:
        dynamics = diffusion_of(model, self)
        if self.pathwise or not observing:
            return self.flow(model, carry, row, dynamics, observing)
        carry, info = self._ito_update(model, carry, row.at(Span.of(row).start))
        carry, moved = self.flow(model, carry, row, dynamics, False)
        return carry, Info(info.log_likelihood, first_failure(info.status, moved.status))

    def slope(self, carry: Gaussian, now: Moment) -> Slope:
        white, deviations, weights = self._nodes(carry)
        points, dt = (carry.mean[:, None] + deviations).T, now.row.dt
        mean, cov, term, rate = *map(jnp.zeros_like, (carry.mean, carry.cov)), 0 * dt, 0 * dt
        if (dynamics := now.dynamics) is not None:
            drifts = jax.vmap(lambda x: dynamics.drift_at(x, now.t, now.row), out_axes=1)(points)
            noises = jax.vmap(
                lambda x: dynamics.intensity_at(x, now.t, now.row).ravel(), out_axes=1
            )(points)
            drift = matvec(drifts, weights)
            spread = matmul((drifts - drift[:, None]) * weights[None, :], deviations.T)
            mean, cov = (
                dt * drift,
                dt * (spread + spread.T + matvec(noises, weights).reshape(cov.shape)),
            )
        if now.observing:
            log_likelihoods = now.model.observation.log_likelihoods(points, now.row)
            term = jnp.sum(weights * log_likelihoods)
            tilts = weights * (log_likelihoods - term)
            mean += matvec(deviations, tilts)
            cov += matmul(deviations * tilts[None, :], deviations.T)
            shift, squeeze = matvec(white, tilts), matmul(white * tilts[None, :], white.T)
            rate = jnp.sqrt(jnp.sum(lax.stop_gradient(squeeze**2 + shift[None, :] ** 2 / 16)))
        return Slope(gaussian(mean, cov), term, rate)

    def _ito_update(self, model: Model, law: Gaussian, row: Row) -> tuple[Gaussian, Info]:
        misfit = gaussian_observation(model, self).misfit(row)
        _, deviations, weights = self._nodes(law)
        residuals = jax.vmap(misfit, 1, 1)(law.mean[:, None] + deviations)
        innovation = matvec(residuals, weights)
        signals = innovation[:, None] - residuals
        weighted = deviations * weights[None, :]
        gain, tilts = matmul(weighted, signals.T), matvec(signals.T, innovation)
        cov = law.cov - matmul(gain, gain.T) + matmul(weighted * tilts[None, :], deviations.T)
        status = flag(matvec(signals**2, weights).sum() > 1, Status.TOO_STIFF)
        return gaussian(law.mean + matvec(gain, innovation), cov), Info(
            misfit.log_density(innovation), status
        )

    def _nodes(
        self, law: Gaussian
    ) -> tuple[Float[Array, "d n"], Float[Array, "d n"], Float[Array, " n"]]:
        """The standard nodes, the same as deviations from the mean, and their weights."""
        rule = gauss_hermite(law.size, self.order or _ORDERS.get(law.size))
        white, weights = (jnp.asarray(part.T, law.mean.dtype) for part in rule)
        return white, matmul(clipped_root(law.cov), white), weights


def _bucy_slope(
    law: Gaussian,
    untilted: Untilted,
    loss: Array,
    push: Array,
    curvature: Array,
    now: Moment,
    user: object,
) -> Slope:
    """The Kalman-Bucy equations, with mass lost at a rate of this value, gradient and Hessian."""
    mean, cov, dt = law.mean, law.cov, now.row.dt
    term, pull, curvature = -dt * loss, -dt * push, dt * curvature
    if now.observing:
        seen = Linearised.at(gaussian_observation(now.model, user), mean, now.row)
        term, pull = term + seen.value, pull + seen.pull
        curvature += matmul(seen.matrix.T, seen.matrix)
    spread, squeeze = matmul(jax.jacfwd(untilted.drift)(mean), cov), matmul(cov, curvature)
    shift = matvec(cov, pull)
    change = dt * (spread + spread.T + untilted.intensity(mean)) - matmul(squeeze, cov)
    rate = jnp.sqrt(
        jnp.abs(lax.stop_gradient(jnp.sum(squeeze * squeeze.T) + short_sum(pull * shift) / 16))
    )
    return Slope(
        gaussian(dt * untilted.drift(mean) + shift, change), term - jnp.trace(squeeze) / 2, rate
    )
