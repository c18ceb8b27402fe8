"""Nonlinear dynamics in continuous time."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from ..distributions import Draw
from ..distributions.covariance import apply
from ..numerics.angles import as_angles, wrap
from ..numerics.integrators import heun, runge_kutta
from ..numerics.linalg import safe_sqrt
from ..numerics.loops import repeat
from ..numerics.random import normal
from ..numerics.status import Status, flag, poison
from ..numerics.trees import as_count, as_float, as_function, as_length, is_traced
from .coefficients import Coefficient, as_optional, check_matrix, evaluate
from .dynamics import AbstractDynamics
from .row import Row

# A gap that rounding has left just above a multiple of dt takes no extra step.
_SHRINK, _SLACK = 1 - 1e-6, 1e-3
_STEP_LIMIT = 2**30


class SDE(AbstractDynamics):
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
        needed = max(math.ceil(longest / self.dt - _SLACK / 2), 1)
        if needed > _STEP_LIMIT:
            raise ValueError(
                f"A gap of {longest:g} needs over 2³⁰ steps of dt={self.dt:g}. Check the unit of "
                "`ts`, and `t0`."
            )
        # Unused steps are skipped, and a coarse bound lets other times reuse the program.
        bound = 4 ** math.ceil(math.log2(needed) / 2)
        return SDE(self.drift, self.diffusion, dt=self.dt, max_steps=bound, angles=self.angles)

    def propagate(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        if self.max_steps is None:
            gap = None if is_traced(row.dt) else float(row.dt)
            return self.for_gaps(gap).propagate(key, points, row)
        count = self._count(row)
        h = row.dt / count.astype(row.dt.dtype)

        # Steps add up apart from the start, which would round small ones away.
        def field(offsets: Array, t: Array) -> Array:
            def drift(x: Array) -> Array:
                return evaluate(self.drift, "SDE's `drift`", x.shape, x.dtype, x, t, row.u)

            return jax.vmap(drift)(points + offsets)

        def step(index: Array, offsets: Array) -> Array:
            t = row.t_prev.astype(h.dtype) + index.astype(h.dtype) * h
            if self.diffusion is None:
                return runge_kutta(field, offsets, t, h)
            kick = self._kick(
                self.diffusion, jax.random.fold_in(key, index), points + offsets, t, row.u
            )
            return heun(field, offsets, t, h, safe_sqrt(h) * kick)

        offsets = jnp.zeros_like(points)
        if self.max_steps == 1:
            offsets = step(jnp.int32(0), offsets)
        else:
            offsets = repeat(step, jnp.minimum(count, self.max_steps), self.max_steps, offsets)
        return Draw(poison(wrap(points + offsets, self.angles), count > self.max_steps))

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        if row is None or self.max_steps is None:
            return super().status(row)
        return flag(self._count(row) > self.max_steps, Status.TOO_MANY_STEPS)

    def _count(self, row: Row) -> Int[Array, ""]:
        ratio = lax.stop_gradient(row.dt) / self.dt
        return jnp.clip(jnp.ceil(ratio * _SHRINK - _SLACK), 1, 1.5 * _STEP_LIMIT).astype(jnp.int32)

    @staticmethod
    def _kick(
        diffusion: Coefficient, key: PRNGKeyArray, points: Array, t: Array, u: Any
    ) -> Float[Array, "n d"]:
        """G ξ for each point, with ξ standard normal."""
        count, size = points.shape

        def matrix_at(x: Array) -> Array:
            value = diffusion(x, t, u) if callable(diffusion) else diffusion
            matrix = as_float(value, "diffusion").astype(x.dtype)
            check_matrix(matrix, "SDE's `diffusion`", size, None)
            return matrix

        shape = jax.eval_shape(matrix_at, points[0]).shape
        shocks = normal(key, (count, shape[1] if len(shape) == 2 else size), points.dtype)
        return jax.vmap(lambda x, shock: apply(matrix_at(x), shock))(points, shocks)
