"""The Gaussian assumed-density filter."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ...distributions import Gaussian
from ...models import Model, Row
from ...models.continuous import Span
from ...numerics.linalg import inner, matmul, matvec, whitening
from ...numerics.quadrature import gauss_hermite
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_count
from ..base import Info, Key
from ..continuous import diffusion_of, gaussian_observation
from ..flowing import Moment, Slope
from .averages import Nodes, mean_motion
from .linearised import gaussian
from .moments import AbstractMomentFilter, Closure

_ORDERS = {1: 20, 2: 10, 3: 6, 4: 4, 5: 3}


class AssumedDensityFilter(AbstractMomentFilter):
    """The exact equations of the mean and covariance, averaged over a Gaussian.

    It is the projection filter of degree 2, and takes any likelihood.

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

    def close(self, law: Gaussian, now: Moment) -> Slope:
        root, white, points, weights = nodes = self._nodes(law)
        shift, matrix, noise = jnp.zeros_like(law.mean), jnp.zeros_like(root), jnp.zeros_like(root)
        term, rate = jnp.zeros_like(now.row.dt), jnp.zeros_like(now.row.dt)
        if now.dynamics is not None:
            motion = mean_motion(now.dynamics, law, nodes, now.t, now.row)
            shift, matrix, noise = (now.row.dt * part for part in motion)
        if now.observing:
            log_likelihoods = now.model.observation.log_likelihoods(points.T, now.row)
            term = jnp.sum(weights * log_likelihoods)
            tilts = weights * (log_likelihoods - term)
            push, squeeze = matvec(white, tilts), inner(white * tilts[None, :], white)
            shift, matrix = shift + matvec(root, push), matrix + matmul(root, squeeze) / 2
            rate = jnp.sqrt(jnp.sum(lax.stop_gradient(squeeze**2 + push[None, :] ** 2 / 16)))
        return Slope(Closure(shift, matmul(matrix, whitening(root)), noise), term, rate)

    def _ito_update(self, model: Model, law: Gaussian, row: Row) -> tuple[Gaussian, Info]:
        misfit = gaussian_observation(model, self).misfit(row)
        root, white, points, weights = self._nodes(law)
        residuals, deviations = jax.vmap(misfit, 1, 1)(points), matmul(root, white)
        innovation = matvec(residuals, weights)
        signals, weighted = innovation[:, None] - residuals, deviations * weights[None, :]
        gain, tilts = matmul(weighted, signals.T), matvec(signals.T, innovation)
        cov = law.cov - matmul(gain, gain.T) + matmul(weighted * tilts[None, :], deviations.T)
        status = flag(matvec(signals**2, weights).sum() > 1, Status.TOO_STIFF)
        info = Info(misfit.log_density(innovation), status)
        return gaussian(law.mean + matvec(gain, innovation), cov), info

    def _nodes(self, law: Gaussian) -> Nodes:
        return Nodes.of(law, gauss_hermite(law.size, self.order or _ORDERS.get(law.size)))
