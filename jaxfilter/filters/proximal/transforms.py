"""The changes of variables that make a stable linear diffusion a gradient flow.

They follow Halder and Georgiou (2017).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...distributions.covariance import Factored, densify
from ...models.coefficients import check_matrix
from ...numerics.integrators import exponential
from ...numerics.linalg import (
    cholesky,
    identity_like,
    invert_gram,
    matmul,
    sandwich,
    small_cholesky,
    symmetrise,
)
from ...numerics.lyapunov import solve_lyapunov
from ...numerics.spectra import square_root
from ...numerics.status import Status, flag, poison, raise_if_failed
from ...numerics.trees import all_finite, as_float, cast, compiled, float_type

Matrix = Float[Array, "d d"]


class Frame(NamedTuple):
    """z = `transform` x follows dz = `matrix` z dt + noise, and settles at N(0, θI).

    `temperature` is θ, and `mobility` is the diffusion matrix over θ: the noise has the covariance
    2θ `mobility` dt.
    """

    transform: Matrix
    matrix: Matrix
    mobility: Matrix
    temperature: Float[Array, ""]


def equipartition(matrix: Any, diffusion: Any) -> Frame:
    """The coordinates in which dX = A X dt + G dW has the same stationary variance on every axis.

    Args:
        matrix: A, which must be stable.
        diffusion: G, as in `LinearSDE`. The noise must reach every direction.
    """
    return _checked(_frame(*_read(matrix, diffusion), None))


def symmetrisation(matrix: Any, diffusion: Any, t: Any) -> Frame:
    """The coordinates of `equipartition`, turned with the flow so that its matrix is symmetric.

    At time `t`, the law then descends `FreeEnergy(|z|² / 2, temperature)` under
    `Wasserstein(mobility)`. The mobility is minus the matrix, and not the identity.
    """
    return _checked(_frame(*_read(matrix, diffusion), as_float(t, "t", scalar=True)))


def stationary_cov(matrix: Matrix, intensity: Matrix) -> tuple[Matrix, Bool[Array, ""]]:
    """P∞, and whether it exists and is definite."""
    cov = solve_lyapunov(matrix.T, intensity)
    return cov, all_finite(cholesky(cov))


def _read(matrix: Any, diffusion: Any) -> tuple[Array, Array]:
    matrix, diffusion = as_float(matrix, "matrix"), as_float(diffusion, "diffusion")
    size = len(matrix) if matrix.ndim else len(jnp.atleast_1d(diffusion))
    check_matrix(matrix, "`matrix`", size, size)
    check_matrix(diffusion, "`diffusion`", size, None)
    return densify(matrix, size), densify(diffusion, size)


def _checked(found: tuple[Frame, Array]) -> Frame:
    raise_if_failed(found[1])
    return found[0]


@compiled
def _frame(*given: Any) -> tuple[Frame, Array]:
    matrix, diffusion, t = cast(given, float_type(given))
    cov, exists = stationary_cov(matrix, Factored(diffusion).dense())
    temperature = jnp.trace(cov) / len(cov)
    transform = root = identity_like(cov)
    # With mixed units, the second pass takes out the rounding of the first.
    for _ in range(2):
        factor = square_root(sandwich(transform, cov / temperature))
        root, transform = (
            matmul(root, factor),
            matmul(invert_gram(small_cholesky(factor)), transform),
        )
    matrix = matmul(matmul(transform, matrix), root)
    symmetric = symmetrise(matrix)
    if t is not None:
        turn = exponential(t * (symmetric - matrix), jnp.ones_like(t))
        transform, symmetric = matmul(turn, transform), symmetrise(sandwich(turn, symmetric))
        matrix = symmetric
    frame = Frame(transform, matrix, -symmetric, temperature)
    return poison(frame, ~exists), flag(~exists, Status.NOT_STATIONARY)
