"""Hyperbolic maps without noise, whose transfer operators are known."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from ..distributions import Draw
from ..numerics.angles import wrap
from ..numerics.derivatives import tangent_only
from ..numerics.linalg import matmul
from ..numerics.status import Status, flag
from ..numerics.trees import as_float, is_traced
from .dynamics import AbstractDynamics
from .row import Row

# Safe primes, modulo which doubling and the cat map have periods of half their size or more.
_MODULI = {
    np.dtype(np.float32): (1_042_619, jnp.int32),
    np.dtype(np.float64): (1_099_511_627_339, jnp.int64),
}
_LARGEST_ROW, _MOST_PREIMAGES = 1000, 1000


class AbstractMap(AbstractDynamics):
    """xₖ = f(xₖ₋₁)."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of components."""

    @abc.abstractmethod
    def images(self, points: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """f at each point."""

    @abc.abstractmethod
    def transfer(self, density: Callable[[Array], Any], x: Float[Array, " d"]) -> Float[Array, ""]:
        """The density of f(X) at `x`, given that of X."""

    def propagate(self, key: PRNGKeyArray, points: Shaped[Array, "n ..."], row: Row) -> Draw:
        if points.shape[1] != self.size:
            raise ValueError(
                f"This {type(self).__name__} moves {self.size} components, but the prior has "
                f"{points.shape[1]}."
            )
        return Draw(self.images(points))


class TorusMap(AbstractMap):
    """x ↦ B x on a torus of angles, in radians. Orbits are exact, on a very fine lattice.

    Args:
        matrix: B, a square matrix of integers with a non-zero determinant. `[[2, 1], [1, 1]]` is
            the cat map, and 2 the doubling map.
    """

    matrix: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def __init__(self, matrix: Any) -> None:
        if is_traced(matrix):
            raise TypeError("TorusMap's `matrix` holds fixed integers, so it cannot be traced.")
        values = np.atleast_2d(np.asarray(matrix, float))
        if values.shape != (len(values),) * 2 or not np.all(values == np.round(values)):
            raise ValueError(f"TorusMap needs a square matrix of integers; got {matrix}.")
        if not np.abs(values).sum(1).max() <= _LARGEST_ROW:
            raise ValueError(f"The sizes in a row of `matrix` may add up to {_LARGEST_ROW:,}.")
        if round(np.linalg.det(values)) == 0:
            raise ValueError(f"TorusMap needs a non-zero determinant; got {matrix}.")
        self.matrix = tuple(map(tuple, values.astype(int).tolist()))

    @property
    def size(self) -> int:
        return len(self.matrix)

    @property
    def angles(self) -> tuple[int, ...]:
        return tuple(range(self.size))

    @property
    def degree(self) -> int:
        """The number of preimages of each point."""
        return abs(round(np.linalg.det(self.matrix)))

    @property
    def expands(self) -> bool:
        """Whether it stretches every direction, which smooths densities."""
        return bool(np.abs(np.linalg.eigvals(self.matrix)).min() > 1 + 1e-6)

    def images(self, points: Float[Array, "n d"]) -> Float[Array, "n d"]:
        # Rounded orbits of a chaotic map are no orbits, so the arithmetic is in integers.
        modulus, integer = _MODULI[np.dtype(points.dtype)]
        matrix, unit = np.array(self.matrix), 2 * math.pi / modulus
        places = jnp.round(wrap(lax.stop_gradient(points), self.angles) / unit).astype(integer)
        moved = (matmul(places, jnp.asarray(matrix.T, integer)) + modulus // 2) % modulus
        smooth = matmul(points, jnp.asarray(matrix.T, points.dtype))
        exact = unit * (moved - modulus // 2).astype(points.dtype)
        return jnp.where(jnp.isfinite(smooth), exact, jnp.nan) + tangent_only(smooth)

    def transfer(self, density: Callable[[Array], Any], x: Float[Array, " d"]) -> Float[Array, ""]:
        if self.degree > _MOST_PREIMAGES:
            raise ValueError(
                f"A point may have {_MOST_PREIMAGES:,} preimages; got {self.degree:,}."
            )
        inverse = np.linalg.inv(self.matrix)
        # The preimages of the origin are the group that the columns of the inverse generate.
        steps = np.round(self.degree * inverse.T).astype(int)
        shifts = np.zeros((1, self.size), int)
        for step in steps:
            multiples = np.arange(self.degree)[:, None, None] * step
            shifts = np.unique((shifts + multiples).reshape(-1, self.size) % self.degree, axis=0)
        sources = matmul(x[None], jnp.asarray(inverse.T, x.dtype))
        sources += jnp.asarray(2 * math.pi * shifts / self.degree, x.dtype)
        return jax.vmap(density)(wrap(sources, self.angles)).mean(axis=0)


DOUBLING = TorusMap(2)


class Solenoid(AbstractMap):
    """(θ, z) ↦ (2θ, r exp(iθ) + s z), for the state (θ, Re z, Im z) with |Re z|, |Im z| ≤ 1.

    Args:
        radius: r.
        contraction: s. It needs 0 < s < r and r + s < 1.
    """

    radius: Float[Array, ""]
    contraction: Float[Array, ""]

    def __init__(self, radius: Any = 0.5, contraction: Any = 0.25) -> None:
        self.radius = as_float(radius, "radius", scalar=True)
        self.contraction = as_float(contraction, "contraction", scalar=True)

    @property
    def size(self) -> int:
        return 3

    @property
    def angles(self) -> tuple[int, ...]:
        return (0,)

    def centres(self, angles: Float[Array, "n 1"]) -> Float[Array, "n 2"]:
        """Where z = 0 goes from each angle."""
        return self.radius * jnp.hstack([jnp.cos(angles), jnp.sin(angles)])

    def images(self, points: Float[Array, "n d"]) -> Float[Array, "n d"]:
        angles, fibres = points[:, :1], points[:, 1:]
        return jnp.hstack(
            [DOUBLING.images(angles), self.centres(angles) + self.contraction * fibres]
        )

    def transfer(self, density: Callable[[Array], Any], x: Float[Array, " d"]) -> Float[Array, ""]:
        def from_angle(angle: Array) -> Array:
            fibre = (x[1:] - self.centres(angle[None])[0]) / self.contraction
            inside = jnp.abs(fibre).max() <= 1
            value = density(jnp.concatenate([angle, jnp.where(inside, fibre, 0)]))
            return jnp.where(inside, value, 0) / self.contraction**2

        return DOUBLING.transfer(from_angle, x[:1])

    def status(self, row: Row | None = None) -> Int[Array, ""]:
        r, s = self.radius, self.contraction
        return flag(~((s > 0) & (s < r) & (r + s < 1)), Status.INVALID_SOLENOID)
