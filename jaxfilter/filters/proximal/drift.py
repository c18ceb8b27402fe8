"""Splitting a drift into a gradient and a rest: f = -D∇V + r, with D = Q / 2 and V = U / θ."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...models import SDE, LinearSDE, Model, Row
from ...models.continuous import AbstractDiffusion
from ...numerics.derivatives import depends_on, is_smooth
from ...numerics.linalg import (
    clipped_root,
    has_clear_pivots,
    matvec,
    short_sum,
    whitening,
)
from ...numerics.loops import running_sum
from ..continuous import diffusion_of

_RAY_NODES, _CELL_NODES = 16, 3


class Drift(NamedTuple):
    """V is the work done against the drift along a straight line from `centre`.

    That is its potential if it has one. The rest is whatever V leaves, so the error of the
    quadrature costs nothing.
    """

    dynamics: AbstractDiffusion
    t: Array
    row: Row
    centre: Float[Array, " d"]

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " d"]:
        return self.dynamics.drift_at(x, self.t, self.row)

    @property
    def intensity(self) -> Float[Array, "d d"]:
        return self.dynamics.intensity_at(self.centre, self.t, self.row)

    @property
    def root(self) -> Float[Array, "d d"]:
        """The Cholesky factor of Q."""
        return clipped_root(self.intensity)

    @property
    def temperature(self) -> Float[Array, ""]:
        return jnp.trace(self.intensity) / (2 * len(self.centre))

    @property
    def is_elliptic(self) -> Bool[Array, ""]:
        return has_clear_pivots(self.root, self.intensity)

    @property
    def is_split(self) -> bool:
        """Whether V drives the step. Across a jump in f it would converge only as √h."""
        return is_smooth(self, self.centre)

    @property
    def has_rest(self) -> bool:
        return len(self.centre) > 1 or not self.is_split

    def potential(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return self._work(self.centre, x, 1 if isinstance(self.dynamics, LinearSDE) else _RAY_NODES)

    def potentials(self, columns: Float[Array, "d n"]) -> Float[Array, " n"]:
        """V at nodes that, in one dimension, rise. It is then summed cell by cell."""
        if len(columns) > 1:
            return jax.vmap(self.potential, 1)(columns)
        cells = jax.vmap(self._work, (1, 1, None))(columns[:, :-1], columns[:, 1:], _CELL_NODES)
        # From the middle outward, so that high walls do not round away the floor.
        middle = len(cells) // 2
        left, right = -running_sum(cells[:middle][::-1])[::-1], running_sum(cells[middle:])
        rises = jnp.concatenate([left, jnp.zeros_like(cells[:1]), right])
        return self.potential(columns[:, middle]) + rises

    def rests(self, columns: Float[Array, "d n"]) -> Float[Array, "d n"]:
        def rest(x: Array) -> Array:
            return self(x) + matvec(self.intensity, jax.grad(self.potential)(x)) / 2

        return jax.vmap(rest if self.is_split else self, 1, 1)(columns)

    def _work(self, start: Array, end: Array, count: int) -> Float[Array, ""]:
        places, weights = (
            jnp.asarray(a / 2, end.dtype) for a in np.polynomial.legendre.leggauss(count)
        )
        path = start[:, None] + (end - start)[:, None] * (places[None, :] + 0.5)
        whiten, mean = whitening(self.root), matvec(jax.vmap(self, 1, 1)(path), weights)
        return -2 * short_sum(matvec(whiten, mean) * matvec(whiten, end - start))


def require_even_noise(model: Model, row: Row, user: object) -> None:
    """Refuse the dynamics that an entropic step cannot follow."""
    dynamics, name = diffusion_of(model, user), type(user).__name__
    x = jax.ShapeDtypeStruct((model.size,), row.dt.dtype)
    if isinstance(dynamics, SDE) and dynamics.diffusion is None:
        raise TypeError(
            f"{name} needs noise in every component. Use ProximalGaussian or Liouville."
        )
    if depends_on(lambda x: dynamics.diffusion_at(x, row.dt, row), x):
        raise TypeError(
            f"{name} needs a `diffusion` that does not depend on the state. Use GridFilter or "
            "ProximalGaussian."
        )
    if dynamics.angles:
        raise TypeError(f"{name} takes no angles. Use GridFilter or ProximalGaussian.")
