"""Approximation by an exact filter."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...distributions import Gaussian, TiltedGaussian
from ...models import Model, Row
from ...models.continuous import Span
from ...numerics.bases import Polynomials, polynomials
from ...numerics.fusion import computed_once
from ...numerics.linalg import matmul, matvec, short_sum, solve_definite, whitening
from ...numerics.status import first_failure
from ...numerics.trees import as_count, compiled
from ..base import Info, Key
from ..continuous import diffusion_of
from ..flowing import Moment, Slope
from . import family
from .family import Law, System, Untilted
from .moments import AbstractMomentFilter, bucy_closure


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
        model = eqx.tree_at(lambda model: model.prior, model, carry)
        base, info = self.flow(model, family.base_of(carry), row, dynamics, observing)
        after = family.rebased(carry, base, row.t)
        untilted = Untilted(dynamics, after, Span.of(row).end, row)
        matrix = jax.jacfwd(untilted.drift)(base.mean)
        system = System(matrix, untilted.intensity(base.mean), jnp.zeros_like(matrix))
        status = first_failure(family.membership(untilted, system, carry, False), info.status)
        return after, family.tilted_report(carry, after, Info(info.log_likelihood, status))

    def close(self, law: Gaussian, now: Moment) -> Slope:
        assert now.dynamics is not None
        member = family.rebased(self.init(now.model), law, now.t)
        untilted = Untilted(now.dynamics, member, now.t, now.row)
        losses = jnp.zeros_like(law.mean[0]), jnp.zeros_like(law.mean), jnp.zeros_like(law.cov)
        if isinstance(member, TiltedGaussian):
            losses = self._fit(member, untilted)
        return bucy_closure(law, untilted, losses, now, self)

    @compiled
    def update(self, model: Model, carry: Law, row: Row, key: Key = None) -> tuple[Law, Info]:
        return family.observe_member(model, carry, row)

    def _fit(self, law: TiltedGaussian, untilted: Untilted) -> tuple[Array, Array, Array]:
        """The value, gradient and Hessian, at the base's mean, of the quadratic nearest to U."""
        lattice, centre, root, weights = law.quadrature(self.n)
        points = centre[:, None] + matmul(root, lattice.nodes(root.dtype))
        losses, basis = computed_once(jax.vmap(untilted.loss, 1)(points)), Polynomials(lattice, 2)
        level, middle = jnp.sum(weights * losses), basis.sums(weights)
        fit = solve_definite(basis.covariance(weights), basis.sums(weights * (losses - level)))
        whiten = whitening(root)

        def quadratic(x: Array) -> Array:
            return level + short_sum(fit * (polynomials(matvec(whiten, x - centre), 2) - middle))

        mean = law.base.mean
        return quadratic(mean), jax.grad(quadratic)(mean), jax.hessian(quadratic)(mean)
