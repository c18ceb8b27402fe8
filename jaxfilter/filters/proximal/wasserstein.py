"""The Wasserstein metric on Gaussians (Jordan, Kinderlehrer and Otto 1998)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ...distributions import Gaussian
from ...distributions.covariance import AbstractCovariance, as_covariance
from ...numerics.linalg import (
    clipped_root,
    eliminate,
    identity_like,
    matmul,
    matvec,
    sandwich,
    small_cholesky,
    symmetrise,
    whitening,
)
from ...numerics.spectra import square_root
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import all_finite
from ..gaussian.linearised import gaussian
from .functionals import ExpectedLoss, FreeEnergy, Quadratic
from .steps import AbstractMetric, Step, self_consistent

Matrix = Float[Array, "d d"]


class Wasserstein(AbstractMetric):
    """The cost of transport between Gaussians, at (x - x′)ᵀ M⁻¹ (x - x′) for each unit of mass.

    Down `FreeEnergy` it takes a step of dX = -M∇U dt + √(2θM) dW. Down `ExpectedLoss` it takes one
    of a Luenberger observer, whose spread is not an error covariance.

    Args:
        mobility: M, as a matrix, a diagonal or a number. It may be singular.
    """

    mobility: AbstractCovariance

    def __init__(self, mobility: Any = 1.0) -> None:
        self.mobility = as_covariance(mobility, "mobility")

    def step(self, functional: Any, start: Any, h: Float[Array, ""]) -> Step:
        if not (isinstance(functional, FreeEnergy | ExpectedLoss) and isinstance(start, Gaussian)):
            serves = "FreeEnergy or ExpectedLoss, and a Gaussian (Entropic takes grids and clouds)"
            self.refuse(functional, start, serves)
        reach = h * self.matrix(start.size)
        if isinstance(functional, ExpectedLoss):
            end, status = self_consistent(lambda u: slide(u, start, reach), functional, start)
            return Step(end, first_failure(self.status(), status))

        def closed_form(potential: Quadratic) -> Step:
            return slide(potential, start, reach, functional.temperature)

        end, status = self_consistent(closed_form, functional.energy, start)
        cold = flag(~(functional.temperature >= 0), Status.INVALID_SETTING)
        return Step(end, first_failure(self.status(), cold, status))

    def matrix(self, size: int) -> Matrix:
        return self.mobility.sized(size, "mobility").dense()

    def status(self) -> Array:
        return flag(~self.mobility.is_valid(), Status.INVALID_COVARIANCE)


def slide(
    potential: Quadratic | None, start: Gaussian, reach: Matrix, temperature: Any = None
) -> Step:
    """The step down a quadratic potential, and with a `temperature` down entropy too.

    `reach` is the length of the step times the mobility.
    """
    mean, cov, status = start.mean, start.cov, Status.OK
    if potential is not None:
        identity = identity_like(cov)
        inverse, _ = eliminate(identity + matmul(reach, potential.hessian), identity)
        convex = all_finite(
            small_cholesky(identity + sandwich(clipped_root(reach).T, potential.hessian))
        )
        reach = symmetrise(matmul(inverse, reach))
        mean, cov = mean - matvec(reach, potential.slope_at(mean)), sandwich(inverse, cov)
        mean, status = mean + jnp.where(convex, 0, jnp.nan), flag(~convex, Status.NO_MINIMUM)
    if temperature is not None:
        cov = _spread(cov, temperature * reach)
    return Step(gaussian(mean, symmetrise(cov)), status)


def _spread(cov: Matrix, heat: Matrix) -> Matrix:
    """L (½ I + (¼ I + L⁻¹ N L⁻ᵀ)^½)² Lᵀ, in a form that never inverts the covariance L Lᵀ."""
    root = clipped_root(cov / 4 + heat)
    geometric_mean = sandwich(root, square_root(sandwich(whitening(root), cov)))
    return cov / 2 + heat + geometric_mean
