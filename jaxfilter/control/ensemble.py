"""Where members start, and what can be read from the simulator's response to them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..numerics.linalg import cholesky, cross, identity_like, inverse_root, matmul
from ..numerics.random import split
from ..numerics.trees import all_finite
from .problem import Problem


def fewest_members(problem: Problem, size: int) -> int:
    """A simplex fits a linear map. Mirrored pairs also cancel the even terms of any other."""
    return size + 1 if problem.is_linear else 2 * size


def white_points(n: int, size: int, dtype: Any) -> Float[Array, "n size"]:
    """Fixed points whose mean is zero and covariance the identity, mirrored if n allows."""
    if n % 2 or n < 2 * size:
        basis = _cosines(n, size)
    else:
        half = np.eye(size) if n <= 2 * size else _cosines(n // 2, size)
        basis = np.vstack([half, -half]) / math.sqrt(2)
    return jnp.asarray(math.sqrt(n - 1) * basis, dtype)


def require_members(n: int, problem: Problem, with_inputs: bool) -> None:
    size = len(problem.Q) + with_inputs * len(problem.R)
    if n <= size:
        parts = "state and the input have" if with_inputs else "state has"
        raise ValueError(
            f"A dual EnKF needs more members than the {parts} components ({size}), or their "
            f"covariance is singular; got n={n}."
        )


def working_temperature(problem: Problem, given: Float[Array, ""] | None) -> Float[Array, ""]:
    """Low by default, to stay near the linearisation, unless noise would drown the members."""
    default = 1.0 if problem.is_sampled else 0.01
    return jnp.asarray(default, problem.Q.dtype) if given is None else given


def terminal_root(problem: Problem) -> tuple[Float[Array, "d d"], Bool[Array, ""]]:
    """A factor of P_T⁻¹, or else the identity, and whether it is a valid start."""
    definite = all_finite(cholesky(problem.terminal))
    start = jnp.where(definite, problem.terminal, identity_like(problem.terminal))
    # Over an infinite horizon every start leads to the same limit.
    return inverse_root(start), definite | (problem.horizon is None)


def regress(
    problem: Problem,
    points: Float[Array, "n d"],
    root: Float[Array, "d d"],
    t: Any,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "d d"]:
    """The estimate of A·root from unforced calls at `points @ root.T`. A key gives each its own."""
    keys = None if key is None else split(key, len(points))
    members, rest = matmul(points, root.T), jnp.zeros_like(problem.R[0])
    slopes = jax.vmap(problem.field, (0, None, None, 0))(members, t, rest, keys)
    return cross(slopes, points) / (len(points) - 1)


def _cosines(n: int, size: int) -> np.ndarray:
    """Orthonormal columns that sum to zero."""
    return math.sqrt(2 / n) * np.cos(
        np.outer(np.arange(n) + 0.5, np.arange(1, size + 1)) * np.pi / n
    )
