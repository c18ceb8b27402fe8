"""Dynamics on finitely many states."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from ..distributions import Draw
from ..distributions.weighted import are_probabilities
from ..numerics.derivatives import tangent_only
from ..numerics.integrators import exponential
from ..numerics.linalg import diagonal
from ..numerics.status import Status, flag
from .coefficients import Coefficient, as_coefficient, value_at
from .continuous import AbstractContinuousDynamics, steps_for
from .dynamics import AbstractDynamics, departure
from .row import Row


class AbstractChain(AbstractDynamics):
    @property
    def angles(self) -> tuple[int, ...]:
        return ()

    @property
    @abc.abstractmethod
    def coefficient(self) -> Coefficient:
        """The matrix that the user gave."""

    @abc.abstractmethod
    def valid_rows(self, matrix: Float[Array, "k k"]) -> Bool[Array, " k"]: ...

    def _is_valid(self, matrix: Float[Array, "k k"]) -> Bool[Array, ""]:
        return self.valid_rows(matrix).all()

    @abc.abstractmethod
    def _probabilities(self, matrix: Float[Array, "k k"], row: Row) -> Float[Array, "k k"]: ...

    def matrix_at(self, row: Row | None) -> Float[Array, "k k"] | None:
        """The user's matrix; None if it varies and there is no row."""
        matrix = self.coefficient
        if row is not None:
            matrix = value_at(matrix, "matrix", departure(row))
        if callable(matrix):
            return None
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"{type(self).__name__} needs a square matrix; got {matrix.shape}.")
        return matrix

    def transition_matrix(self, row: Row) -> Float[Array, "k k"]:
        """The probability of moving from state i to state j, at [i, j]. NaN if invalid."""
        matrix = self.matrix_at(row)
        assert matrix is not None
        probs = self._probabilities(matrix, row)
        return probs / jnp.where(self._is_valid(matrix), probs.sum(1, keepdims=True), jnp.nan)

    def propagate(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        probs = self.transition_matrix(row)
        totals = jnp.cumsum(lax.stop_gradient(probs), axis=1)
        thresholds = (totals / totals[:, -1:])[points]
        uniform = jax.random.uniform(key, (len(points), 1), probs.dtype)
        moved = jnp.sum(thresholds <= uniform, axis=1, dtype=points.dtype)
        chosen = probs[points, moved]
        # Integers cannot hold NaN, so an invalid matrix shows in the score.
        return Draw(moved, tangent_only(jnp.log(chosen)) + 0 * chosen)

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        matrix = self.matrix_at(row)
        return flag(matrix is not None and ~self._is_valid(matrix), Status.INVALID_PROBABILITIES)


class MarkovChain(AbstractChain):
    """A finite chain that takes one step per row.

    Args:
        matrix: `matrix[i, j]` is the probability of moving from i to j. It may be a function
            of `(t, u)`.
    """

    matrix: Coefficient

    def __init__(self, matrix: Any) -> None:
        self.matrix = as_coefficient(matrix, "matrix")

    @property
    def coefficient(self) -> Coefficient:
        return self.matrix

    def valid_rows(self, matrix: Float[Array, "k k"]) -> Bool[Array, " k"]:
        return jax.vmap(are_probabilities)(matrix)

    def _probabilities(self, matrix: Float[Array, "k k"], row: Row) -> Float[Array, "k k"]:
        return matrix


class JumpProcess(AbstractChain, AbstractContinuousDynamics):
    """A finite chain in continuous time, discretised exactly over each gap.

    Args:
        rate_matrix: `rate_matrix[i, j]` is the rate of jumps from i to j, and each row sums to
            zero. A function of `(t, u)` keeps, over each gap, its value at the start.
    """

    rate_matrix: Coefficient

    def __init__(self, rate_matrix: Any) -> None:
        self.rate_matrix = as_coefficient(rate_matrix, "rate_matrix")

    @property
    def coefficient(self) -> Coefficient:
        return self.rate_matrix

    def count_steps(self, row: Row) -> Int[Array, ""]:
        return steps_for(self.fastest_rate(row) * row.dt)

    def fastest_rate(self, row: Row) -> Float[Array, ""]:
        matrix = self.matrix_at(row)
        assert matrix is not None
        return jnp.abs(diagonal(matrix)).max()

    def valid_rows(self, matrix: Float[Array, "k k"]) -> Bool[Array, " k"]:
        # The chain that is offered a jump at twice each state's rate has these probabilities.
        rates = jnp.abs(diagonal(matrix))[:, None]
        scale = jnp.where(rates == 0, jnp.finfo(matrix.dtype).tiny, 2 * rates)
        return jax.vmap(are_probabilities)(
            jnp.eye(len(matrix), dtype=matrix.dtype) + matrix / scale
        )

    def _probabilities(self, matrix: Float[Array, "k k"], row: Row) -> Float[Array, "k k"]:
        balanced = matrix - jnp.diag(matrix.sum(1))
        return jnp.maximum(exponential(balanced, row.dt), 0)
