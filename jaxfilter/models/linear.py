"""Linear Gaussian dynamics, in discrete and continuous time."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from ..distributions import Draw
from ..distributions.covariance import AbstractCovariance, apply, as_covariance, densify
from ..numerics.angles import as_angles, wrap
from ..numerics.integrators import linear_flow
from ..numerics.linalg import identity_like, matmul, row_sum_norm
from .coefficients import (
    AbstractAffine,
    Coefficient,
    Noise,
    as_coefficient,
    as_noise,
    as_optional,
    check_matrix,
    dense_noise,
    noise_at,
    noise_status,
    value_at,
)
from .continuous import AbstractDiffusion, steps_for
from .dynamics import AbstractDynamics, departure
from .row import Row


class Transition(NamedTuple):
    """x ↦ matrix x + shift + noise. A matrix of rank 0 or 1 is diagonal."""

    matrix: Float[Array, "..."]
    shift: Float[Array, " d"]
    noise: AbstractCovariance


class AbstractLinearDynamics(AbstractDynamics, AbstractAffine):
    @abc.abstractmethod
    def transition(self, row: Row, size: int) -> Transition:
        """The move into `row`, for a state of `size` components."""

    def law_from(
        self, x: Float[Array, " d"], row: Row
    ) -> tuple[Float[Array, " d"], AbstractCovariance]:
        """The mean and covariance of the state that follows `x`."""
        matrix, shift, noise = self.transition(row, len(x))
        return apply(matrix, x) + shift, noise

    def propagate(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        matrix, shift, noise = self.transition(row, points.shape[1])
        moved = jax.vmap(lambda x: apply(matrix, x) + shift)(points)
        return Draw(wrap(moved + noise.noise(key, len(points)), self.angles))


class LinearDynamics(AbstractLinearDynamics):
    """xₖ = F xₖ₋₁ + B uₖ + b + noise of covariance Q. Each may be a function of `(t, u)`.

    Args:
        matrix: F. A number or a vector stands for a diagonal matrix.
        cov: Q, as a matrix, a vector of variances or one variance. It may be singular.
        input_matrix: B.
        offset: b.
        angles: The components that wrap.
    """

    matrix: Coefficient
    noise: Noise
    input_matrix: Coefficient | None
    offset: Coefficient | None
    angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        matrix: Any,
        cov: Any,
        input_matrix: Any = None,
        offset: Any = None,
        *,
        angles: Any = (),
    ) -> None:
        self.matrix = as_coefficient(matrix, "matrix")
        self.noise = as_noise(cov)
        self.input_matrix = as_optional(input_matrix, "input_matrix")
        self.offset = as_optional(offset, "offset")
        self.angles = as_angles(angles)

    @property
    def cov(self) -> Any:
        return dense_noise(self.noise, self.matrix)

    def transition(self, row: Row, size: int) -> Transition:
        noise = noise_at(self.noise, "dynamics.cov", size, departure(row))
        return Transition(*self.affine_at(size, size, departure(row)), noise)

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        return noise_status(self.noise, row and departure(row))


class LinearSDE(AbstractLinearDynamics, AbstractDiffusion):
    """dX = (A X + B u + b) dt + G dW, discretised exactly over each gap.

    A coefficient may be a function of `(t, u)`. It then keeps, over each gap, its value at the
    start; use `SDE` for one that changes within a gap.

    Args:
        matrix: A. A number or a vector stands for a diagonal matrix.
        diffusion: G, as a `(d, k)` matrix, or a diagonal likewise.
        input_matrix: B.
        offset: b.
        angles: The components that wrap.
    """

    matrix: Coefficient
    diffusion: Coefficient
    input_matrix: Coefficient | None
    offset: Coefficient | None
    angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        matrix: Any,
        diffusion: Any,
        input_matrix: Any = None,
        offset: Any = None,
        *,
        angles: Any = (),
    ) -> None:
        self.matrix = as_coefficient(matrix, "matrix")
        self.diffusion = as_coefficient(diffusion, "diffusion")
        self.input_matrix = as_optional(input_matrix, "input_matrix")
        self.offset = as_optional(offset, "offset")
        self.angles = as_angles(angles)

    def matrix_at(self, row: Row, size: int) -> Float[Array, "d d"]:
        return densify(self.affine_at(size, size, departure(row))[0], size)

    def transition(self, row: Row, size: int) -> Transition:
        matrix, forcing = self.affine_at(size, size, departure(row))
        intensity = self.intensity_at(forcing, row.t_prev, row)
        change, shift, cov = linear_flow(densify(matrix, size), forcing, intensity, row.dt)
        return Transition(identity_like(change) + change, shift, as_covariance(cov, "cov"))

    def drift_at(self, x: Float[Array, " d"], t: Array, row: Row) -> Float[Array, " d"]:
        matrix, forcing = self.affine_at(len(x), len(x), departure(row))
        return apply(matrix, x) + forcing

    def diffusion_at(self, x: Float[Array, " d"], t: Array, row: Row) -> Float[Array, "..."]:
        diffusion = value_at(self.diffusion, "diffusion", departure(row))
        check_matrix(diffusion, "LinearSDE's `diffusion`", len(x), None)
        return diffusion

    def count_steps(self, row: Row) -> Int[Array, ""]:
        # The square bounds the rates as A does, but depends far less on the units.
        matrix = lax.stop_gradient(value_at(self.matrix, "matrix", departure(row)))
        square = row_sum_norm(matmul(matrix, matrix)) if matrix.ndim == 2 else (matrix**2).max()
        return steps_for(square**0.5 * row.dt)
