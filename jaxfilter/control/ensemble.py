"""Where members start, and how widely they spread."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..numerics.linalg import cholesky, epsilon, identity_like, inverse_root
from ..numerics.trees import all_finite
from .problem import Problem
from .survey import Survey, survey

_USUAL_SCALE = 0.1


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


class Heat(NamedTuple):
    """How widely to spread the members, given a `temperature` or else by the survey."""

    problem: Problem
    survey: Survey
    temperature: Float[Array, ""] | None

    def scale(self, extents: Float[Array, " k"]) -> Any:
        """√temperature, for members whose states, and any inputs, reach `extents` at 1."""
        if self.temperature is not None:
            return jnp.sqrt(self.temperature)
        if self.problem.is_linear:
            return 1.0
        origin = jnp.concatenate(self.problem.equilibrium)[: len(extents)]
        audible = jnp.max(30 * epsilon(origin) ** 0.5 * jnp.abs(origin) / extents)
        linear = jnp.min(self.survey.ranges[: len(extents)] / extents)
        return jnp.minimum(jnp.maximum(_USUAL_SCALE, audible), linear)


def make_heat(problem: Problem, temperature: Float[Array, ""] | None, own_noise: bool) -> Heat:
    if own_noise and temperature is None:
        # Each member's own noise would drown a narrow ensemble.
        temperature = jnp.ones((), problem.Q.dtype)
    return Heat(problem, survey(problem), temperature)


def terminal_root(problem: Problem, h: float = 0.0) -> tuple[Float[Array, "d d"], Bool[Array, ""]]:
    """A factor of the first covariance, for steps of length `h`, and whether it is valid."""
    definite = all_finite(cholesky(problem.terminal))
    start = jnp.where(definite, problem.terminal, identity_like(problem.terminal))
    if problem.horizon is not None:
        return inverse_root(start), definite
    # Every start leads to the same limit, so take one that the first steps do not overshoot.
    return inverse_root(start + 2 * h * problem.Q), jnp.array(True)


def _cosines(n: int, size: int) -> np.ndarray:
    """Orthonormal columns that sum to zero."""
    return math.sqrt(2 / n) * np.cos(
        np.outer(np.arange(n) + 0.5, np.arange(1, size + 1)) * np.pi / n
    )
