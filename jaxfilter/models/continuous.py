"""The interfaces of dynamics in continuous time."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from ..distributions import Draw
from ..distributions.covariance import Factored, apply, densify
from ..numerics.derivatives import depends_on
from ..numerics.fusion import computed_once
from ..numerics.linalg import matmul
from ..numerics.loops import repeat
from ..numerics.products import weighted_total
from ..numerics.random import normal
from .dynamics import AbstractDynamics
from .row import Row

# A gap that rounding has left just above a multiple of the step takes no extra one.
_SHRINK, SLACK = 1 - 1e-6, 1e-3
STEP_LIMIT = 2**30
# Dynamics without a step of their own take ten to a time constant, up to this many in a gap.
_STEPS_PER_TIME_CONSTANT, _MOST_STEPS = 10, 1024


class Span(NamedTuple):
    """One of the equal steps that cover a gap. `share` is its part of the gap."""

    number: Int[Array, ""]
    start: Float[Array, ""]
    length: Float[Array, ""]
    share: Float[Array, ""]

    @classmethod
    def of(cls, row: Row, index: int | Array = 0, count: int | Array = 1) -> "Span":
        index, parts = jnp.asarray(index, jnp.int32), jnp.asarray(count).astype(row.dt.dtype)
        length = row.dt / parts
        start = row.t_prev.astype(length.dtype) + index.astype(length.dtype) * length
        return cls(index, start, length, 1 / parts)

    @property
    def middle(self) -> Float[Array, ""]:
        return self.start + self.length / 2

    @property
    def end(self) -> Float[Array, ""]:
        return self.start + self.length

    def as_gap(self, row: Row) -> Row:
        """The row with this length, for dynamics whose coefficients hold over the whole gap."""
        return Row(row.y, row.t_prev, row.t, self.length, row.u)

    def half(self, second: bool) -> "Span":
        start = self.middle if second else self.start
        return Span(2 * self.number + int(second), start, self.length / 2, self.share / 2)


class AbstractContinuousDynamics(AbstractDynamics):
    """Dynamics that a method can follow within a gap."""

    @abc.abstractmethod
    def count_steps(self, row: Row) -> Int[Array, ""]:
        """How many steps resolve the gap."""

    @property
    def step_bound(self) -> int:
        return _MOST_STEPS

    def cross(
        self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row, span: Span
    ) -> Draw:
        """Move each point over one span of the row's gap."""
        return self.propagate(key, points, span.as_gap(row))

    def span(self, row: Row, count: Int[Array, ""], number: int | Array = 0) -> Span:
        """One of `count` spans, or of as many as the bound allows."""
        if self.step_bound == 1:
            return Span.of(row)
        return Span.of(row, number, jnp.minimum(count, self.step_bound))

    def cover[Carry](
        self, row: Row, count: Int[Array, ""], body: Callable[[Span, Carry], Carry], carry: Carry
    ) -> Carry:
        """Apply `body(span, carry)` to each span of the gap in turn."""
        if self.step_bound == 1:
            return body(Span.of(row), carry)
        steps = jnp.minimum(count, self.step_bound)
        return repeat(lambda i, c: body(self.span(row, count, i), c), steps, self.step_bound, carry)


class AbstractDiffusion(AbstractContinuousDynamics):
    """dX = f dt + G dW. The time `t` lies within the gap of `row`."""

    @abc.abstractmethod
    def drift_at(self, x: Float[Array, " d"], t: Array, row: Row) -> Float[Array, " d"]: ...

    @abc.abstractmethod
    def diffusion_at(self, x: Float[Array, " d"], t: Array, row: Row) -> Float[Array, "..."]:
        """G, where a number or a vector stands for a diagonal matrix."""

    def intensity_at(self, x: Float[Array, " d"], t: Array, row: Row) -> Float[Array, "d d"]:
        """Q = G Gᵀ."""
        return Factored(densify(self.diffusion_at(x, t, row), len(x))).dense()

    def intensities(self, columns: Float[Array, "d n"], t: Array, row: Row) -> Float[Array, "..."]:
        """Q for the state in each column, stacked; or a stack of one if they are all the same."""

        def at(x: Array) -> Array:
            return self.intensity_at(x, t, row)

        return jax.vmap(at, 1)(columns if depends_on(at, columns[:, 0]) else columns[:, :1])

    def mean_intensity(
        self, columns: Float[Array, "d n"], weights: Float[Array, " n"], t: Array, row: Row
    ) -> Float[Array, "d d"]:
        stack = self.intensities(columns, t, row)
        return stack[0] if len(stack) == 1 else weighted_total(weights, stack)

    def drifts(self, columns: Float[Array, "d n"], t: Array, row: Row) -> Float[Array, "d n"]:
        """f for the state in each column."""
        return jax.vmap(lambda x: self.drift_at(x, t, row), 1, 1)(computed_once(columns))

    def kicks(
        self, key: PRNGKeyArray, columns: Float[Array, "d n"], t: Array, row: Row
    ) -> Float[Array, "d n"]:
        """G ξ for the state in each column, with ξ standard normal."""

        def matrix_at(x: Array) -> Array:
            return self.diffusion_at(x, t, row)

        (size, count), matrix = columns.shape, matrix_at(columns[:, 0])
        # Single-precision draws are five times faster, and far finer than any scheme's error.
        shocks = normal(key, (matrix.shape[1] if matrix.ndim == 2 else size, count), jnp.float32)
        shocks = shocks.astype(columns.dtype)
        if depends_on(matrix_at, columns[:, 0]):
            return jax.vmap(lambda x, shock: apply(matrix_at(x), shock), 1, 1)(columns, shocks)
        return matmul(matrix, shocks) if matrix.ndim == 2 else matrix.reshape(-1, 1) * shocks


def whole_steps(ratio: Float[Array, ""]) -> Int[Array, ""]:
    """A gap's length in steps, rounded up."""
    steps = jnp.ceil(jnp.nan_to_num(lax.stop_gradient(ratio)) * _SHRINK - SLACK)
    return jnp.clip(steps, 1, 1.5 * STEP_LIMIT).astype(jnp.int32)


def steps_for(time_constants: Float[Array, ""]) -> Int[Array, ""]:
    return whole_steps(_STEPS_PER_TIME_CONSTANT * time_constants)
