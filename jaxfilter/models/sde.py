"""Nonlinear dynamics in continuous time."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from ..distributions import Draw
from ..numerics.angles import as_angles, wrap
from ..numerics.fusion import computed_once
from ..numerics.integrators import heun, runge_kutta
from ..numerics.linalg import safe_sqrt
from ..numerics.status import Status, flag, poison
from ..numerics.trees import as_count, as_float, as_function, as_length
from .coefficients import Coefficient, as_optional, check_matrix, evaluate
from .continuous import SLACK, STEP_LIMIT, AbstractDiffusion, Span, whole_steps
from .row import Row

# The bound on the steps of one that is called by hand, outside the driver.
_UNBOUNDED = 2**20


class SDE(AbstractDiffusion):
    """The Itô equation dX = drift(X, t, u) dt + G dW, or without G an ODE.

    A gap is covered in ⌈gap / dt⌉ equal steps: classical Runge-Kutta for an ODE, and stochastic
    Heun otherwise. The latter has weak order 2 for a constant G, and 1 in general.

    Args:
        drift: `drift(x, t, u)` for one state.
        diffusion: G: a `(d, k)` matrix, a diagonal, a number, or a function `G(x, t, u)`.
        dt: The longest step.
        max_steps: The most steps that one gap may take. Needed only when `ts` is traced.
        angles: The components that wrap.
    """

    drift: Callable[..., Any]
    diffusion: Coefficient | None
    dt: float = eqx.field(static=True)
    max_steps: int | None = eqx.field(static=True)
    angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        drift: Callable[..., Any],
        diffusion: Any = None,
        *,
        dt: float,
        max_steps: int | None = None,
        angles: Any = (),
    ) -> None:
        self.drift = as_function(drift, "drift", "x, t, u")
        self.diffusion = as_optional(diffusion, "diffusion", "x, t, u")
        self.dt = as_length(dt, "dt")
        self.max_steps = None if max_steps is None else as_count(max_steps, "max_steps")
        self.angles = as_angles(angles)

    def for_gaps(self, longest: float | None) -> "SDE":
        if self.max_steps is not None:
            return self
        if longest is None:
            raise ValueError(
                "The times are traced, so SDE cannot count its steps. Give it `max_steps`, at "
                "least the longest gap divided by `dt`, or pass concrete `ts`."
            )
        needed = max(math.ceil(longest / self.dt - SLACK / 2), 1)
        if needed > STEP_LIMIT:
            raise ValueError(
                f"A gap of {longest:g} needs over 2³⁰ steps of dt={self.dt:g}. Check the unit of "
                "`ts`, and `t0`."
            )
        # Unused steps are skipped, and a coarse bound lets other times reuse the program.
        bound = 4 ** math.ceil(math.log2(needed) / 2)
        return SDE(self.drift, self.diffusion, dt=self.dt, max_steps=bound, angles=self.angles)

    @property
    def step_bound(self) -> int:
        return self.max_steps or _UNBOUNDED

    def count_steps(self, row: Row) -> Int[Array, ""]:
        return whole_steps(row.dt / self.dt)

    def drift_at(self, x: Float[Array, " d"], t: Array, row: Row) -> Float[Array, " d"]:
        return evaluate(self.drift, "SDE's `drift`", x.shape, x.dtype, x, t, row.u)

    def diffusion_at(self, x: Float[Array, " d"], t: Array, row: Row) -> Float[Array, "..."]:
        value = self.diffusion(x, t, row.u) if callable(self.diffusion) else self.diffusion
        matrix = as_float(0.0 if value is None else value, "diffusion").astype(x.dtype)
        check_matrix(matrix, "SDE's `diffusion`", len(x), None)
        return matrix

    def propagate(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        # Steps add up apart from the start, which would round small ones away.
        def step(span: Span, offsets: Array) -> Array:
            return self._step(jax.random.fold_in(key, span.number), points.T, offsets, row, span)

        offsets = self.cover(row, self.count_steps(row), step, jnp.zeros_like(points.T))
        return Draw(wrap((points.T + offsets).T, self.angles))

    def cross(
        self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row, span: Span
    ) -> Draw:
        offsets = self._step(key, points.T, jnp.zeros_like(points.T), row, span)
        return Draw(wrap(computed_once(points.T + offsets).T, self.angles))

    def cover[Carry](
        self, row: Row, count: Int[Array, ""], body: Callable[[Span, Carry], Carry], carry: Carry
    ) -> Carry:
        return poison(super().cover(row, count, body, carry), count > self.step_bound)

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        if row is None:
            return super().status(row)
        return flag(self.count_steps(row) > self.step_bound, Status.TOO_MANY_STEPS)

    def _step(
        self, key: PRNGKeyArray, columns: Array, offsets: Array, row: Row, span: Span
    ) -> Array:
        """A step of states that have a column each, the way round that vectorises best."""

        def field(offsets: Array, t: Array) -> Array:
            return self.drifts(columns + offsets, t, row)

        if self.diffusion is None:
            return runge_kutta(field, offsets, span.start, span.length)
        kicks = safe_sqrt(span.length) * self.kicks(key, columns + offsets, span.start, row)
        return heun(field, offsets, span.start, span.length, kicks)
