"""A density on a rectangular grid."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..numerics.angles import as_angles, wrap
from ..numerics.products import precisely
from ..numerics.trees import as_float
from .base import Draw
from .weighted import AbstractWeighted


def mesh(axes: Sequence[Array]) -> Float[Array, "*batch n d"]:
    """Every combination of one value from each axis, the last varying fastest."""
    sizes, batch = [axis.shape[-1] for axis in axes], axes[0].shape[:-1]
    spread = (
        jnp.broadcast_to(_along(axis, k, len(axes)), (*batch, *sizes))
        for k, axis in enumerate(axes)
    )
    return jnp.stack([values.reshape(*batch, -1) for values in spread], axis=-1)


def marginal(masses: Float[Array, "..."], axis: int, size: int) -> Float[Array, "*batch n"]:
    """The sum over all but one of the last `size` axes."""
    for other in reversed(range(size)):
        if other != axis:
            # As a product, this is several times faster on CPU than a reduction.
            place = -1 if other > axis else -2
            ones = jnp.ones(masses.shape[place], masses.dtype)
            masses = precisely(partial(jnp.tensordot, axes=(place, 0)), masses, ones, (place, 0))
    return masses


class GridDensity(AbstractWeighted):
    """A density on a rectangular grid, integrated by the trapezoid rule.

    Args:
        axes: Increasing coordinates: one vector, or a tuple with a vector for each component.
        density: The values at the nodes, in any normalisation, with an axis for each component.
        angles: The components that wrap. Their nodes lie within one turn, and none comes twice.
        signed: Whether negative values are valid, as in a truncated series. They count in
            expectations, and sampling leaves them out.
    """

    axes: tuple[Float[Array, "..."], ...]
    density: Float[Array, "..."]
    angles: tuple[int, ...] = eqx.field(static=True)
    signed: bool = eqx.field(static=True)

    def __init__(self, axes: Any, density: Any, *, angles: Any = (), signed: bool = False) -> None:
        self.density = as_float(density, "density")
        several = isinstance(axes, tuple | list) and jnp.asarray(axes[0]).ndim > 0
        self.axes = tuple(as_float(axis, "axes") for axis in (axes if several else [axes]))
        self.angles, self.signed = as_angles(angles), signed
        shapes = [axis.shape for axis in self.axes]
        if shapes != [(size,) for size in self.density.shape] or min(self.density.shape) < 2:
            raise ValueError(
                f"`density` needs one value per node, and each axis two nodes or more; got axes "
                f"of shapes {shapes} and a density of shape {self.density.shape}."
            )

    @classmethod
    def from_masses(
        cls, axes: tuple[Array, ...], masses: Array, angles: tuple[int, ...] = ()
    ) -> "GridDensity":
        return cls(axes, masses / cls(axes, masses, angles=angles).volumes, angles=angles)

    @property
    def size(self) -> int:
        return len(self.axes)

    @property
    def weights(self) -> Float[Array, "*batch n"]:
        masses = (self.density * self.volumes).reshape(*self.axes[0].shape[:-1], -1)
        return masses / masses.sum(-1, keepdims=True)

    def marginal(self, component: int) -> "GridDensity":
        """The normalised density of one component."""
        if not -self.size <= component < self.size:
            raise ValueError(f"`component` must be below {self.size}; got {component}.")
        component %= self.size
        masses = marginal(self.density * self.volumes, component, self.size)
        density = masses / masses.sum(-1, keepdims=True) / jnp.diff(self._edges(component))
        line = GridDensity(
            [0, 1], [0, 0], angles=[0] * (component in self.angles), signed=self.signed
        )
        return eqx.tree_at(lambda g: (g.axes, g.density), line, ((self.axes[component],), density))

    @property
    def mean(self) -> Float[Array, "*batch d"]:
        return self._by_component(AbstractWeighted.mean) if self.size > 1 else super().mean

    @property
    def var(self) -> Float[Array, "*batch d"]:
        return self._by_component(AbstractWeighted.var) if self.size > 1 else super().var

    def log_prob(self, x: Any) -> Float[Array, ""]:
        """The log density at `x`, interpolated linearly between nodes. It is -inf off the grid."""
        x, density = as_float(x, "x").reshape(self.size), self.density
        places, inside = [], jnp.array(True)
        for k, axis in enumerate(self.axes):
            value = x[k]
            if k in self.angles:
                value = axis[0] + (value - axis[0]) % (2 * math.pi)
                axis = jnp.append(axis, axis[0] + 2 * math.pi)
                density = jnp.concatenate([density, jax.lax.slice_in_dim(density, 0, 1, axis=k)], k)
            places.append(jnp.interp(value, axis, jnp.arange(len(axis), dtype=axis.dtype)))
            slack = 1e-4 * (axis[1] - axis[0])
            inside &= (value >= axis[0] - slack) & (value <= axis[-1] + slack)
        with jax.numpy_dtype_promotion("standard"):
            height = map_coordinates(density, places, order=1, mode="nearest")
        positive = inside & ~(height <= 0)
        total = jnp.sum(self.density * self.volumes)
        return jnp.where(positive, jnp.log(jnp.where(positive, height, total) / total), -jnp.inf)

    def draw(self, key: PRNGKeyArray, n: int) -> Draw:
        return AbstractWeighted.draw(self._unsigned(), key, n)

    def represent(self, key: PRNGKeyArray, n: int) -> Draw:
        return AbstractWeighted.represent(self._unsigned(), key, n)

    def status(self) -> Int[Array, ""]:
        return AbstractWeighted.status(self._unsigned())

    def _unsigned(self) -> "GridDensity":
        if not self.signed:
            return self
        return GridDensity(self.axes, jnp.maximum(self.density, 0), angles=self.angles)

    def _by_component(self, moment: Any) -> Float[Array, "*batch d"]:
        return jnp.concatenate([moment.fget(self.marginal(k)) for k in range(self.size)], axis=-1)

    @property
    def _vectors(self) -> Float[Array, "*batch n d"]:
        return mesh(self.axes)

    def with_weights(self, weights: Float[Array, " n"]) -> "GridDensity":
        density = weights.reshape(self.density.shape) / self.volumes
        return GridDensity(self.axes, density, angles=self.angles, signed=self.signed)

    @property
    def volumes(self) -> Float[Array, "..."]:
        """The size of each node's cell."""
        widths = (_along(jnp.diff(self._edges(k)), k, self.size) for k in range(self.size))
        return reduce(jnp.multiply, widths)

    def _edges(self, component: int) -> Float[Array, "*batch n"]:
        """Where each node's cell begins, and where the last one ends."""
        axis = self.axes[component]
        first, last = axis[..., :1], axis[..., -1:]
        margin = (first + 2 * math.pi - last) / 2 if component in self.angles else 0
        middles = (axis[..., 1:] + axis[..., :-1]) / 2
        return jnp.concatenate([first - margin, middles, last + margin], axis=-1)

    def _pick(self, key: PRNGKeyArray, indices: Int[Array, " n"]) -> Draw:
        edges = [self._edges(k) for k in range(self.size)]
        low = mesh([edge[:-1] for edge in edges])[indices]
        high = mesh([edge[1:] for edge in edges])[indices]
        points = low + (high - low) * jax.random.uniform(key, low.shape, low.dtype)
        return Draw(wrap(points, self.angles), super()._pick(key, indices).score)


def _along(values: Float[Array, "*batch n"], axis: int, size: int) -> Array:
    """`values` laid along one of `size` trailing axes."""
    shape = [values.shape[-1] if k == axis else 1 for k in range(size)]
    return values.reshape(*values.shape[:-1], *shape)
