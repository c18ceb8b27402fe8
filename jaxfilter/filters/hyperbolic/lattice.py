"""The filter of an invertible map on points that it permutes."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...distributions import Cubature, GridDensity
from ...distributions.grid import mesh
from ...models import Model, Solenoid, TorusMap
from ...numerics.trees import as_float, as_sizes
from .base import AbstractTransferFilter, Layer, Resolutions, Sizes, dynamics_of, turn
from .chebyshev import solid_volumes
from .fourier import even_torus, torus_axes, torus_density

_TORUS_NODES = {1: 4096, 2: 256, 3: 64}
_SOLENOID_NODES = 2049, 10


class LatticeFilter(AbstractTransferFilter):
    """The density of an invertible `TorusMap` or a `Solenoid`, for pictures and total variation.

    Its values at the nodes are exact, but the map stretches detail past them within a number of
    rows that grows as log n. The filter then fails with `PAST_HORIZON`.

    Args:
        n: For a torus, the nodes on each axis; by default 256 in two dimensions. For a solenoid, an
            odd number of angles and the nodes on each axis of z; by default (2049, 10).
        tol: The largest diagnostic `error`: how far the first moments or the row's log-likelihood
            lie from those on a coarser lattice.

    Example:
        >>> model = jf.zoo.cat_map()
        >>> xs, ys = jf.simulate(model, 30, key=jax.random.key(0))
        >>> jf.Status(int(jf.filter(jf.LatticeFilter(), model, ys, throw=False).status)).name
        'PAST_HORIZON'
    """

    n: tuple[int, ...] | None = eqx.field(static=True)
    tol: Float[Array, ""]

    def __init__(self, n: Any = None, tol: Any = 1e-3) -> None:
        self.n = None if n is None else as_sizes(n, "n", minimum=5)
        self.tol = as_float(tol, "tol", scalar=True)

    def sizes(self, model: Model) -> tuple[Sizes, Sizes]:
        if isinstance(model.dynamics, Solenoid):
            angles, count = ((self.n or ()) + _SOLENOID_NODES[len(self.n or ()) :])[:2]
            if angles % 2 == 0 or len(self.n or ()) > 2:
                raise ValueError(
                    "For a solenoid `n` must be an odd number of angles, which doubling permutes, "
                    f"or a pair of that and the nodes on each axis of z; got {self.n}."
                )
            return (angles, count, count), (_coarser(angles), count - 1, count - 1)
        torus = dynamics_of(model, TorusMap, self, "It also takes a Solenoid")
        if torus.degree != 1:
            raise TypeError(
                "LatticeFilter needs an invertible map, with a determinant of ±1. FourierFilter "
                "gives the density of an expanding one."
            )
        count, *others = self.n or (_TORUS_NODES.get(torus.size, 16),)
        if others:
            raise ValueError(f"For a torus `n` must be one number; got {self.n}.")
        return (count,) * torus.size, (_coarser(count),) * torus.size

    def lay(self, model: Model, shape: Sizes, dtype: Any) -> Layer:
        if isinstance(model.dynamics, TorusMap):
            return even_torus(shape, dtype)
        nodes, weights = np.polynomial.legendre.leggauss(shape[1])
        axis = jnp.asarray(nodes, dtype)
        points = mesh([turn(shape[0], dtype), axis, axis])
        return Layer(solid_volumes(shape[0], weights, dtype), points)

    def nodes(self, layer: Layer) -> Float[Array, "n d"]:
        return mesh(torus_axes(layer.masses)) if layer.points is None else layer.points

    def transfer(self, model: Model, layer: Layer) -> Layer:
        masses, count, dynamics = layer.masses, len(layer.masses), model.dynamics
        if isinstance(dynamics, TorusMap):
            inverse = np.linalg.inv(dynamics.matrix).round().astype(int)
            return Layer(masses.ravel()[_sources(inverse, count)])
        assert isinstance(dynamics, Solenoid)
        assert layer.points is not None
        # Each angle keeps its place in the arrays, so that rounding never moves it.
        sources, angles = _sources(np.array([[(count + 1) // 2]]), count), turn(count, masses.dtype)
        points = layer.points.reshape(count, -1, 3)
        centres = dynamics.centres(angles[sources, None])[:, None]
        fibres = centres + dynamics.contraction * points[sources, :, 1:]
        return Layer(masses[sources], jnp.dstack([points[..., :1], fibres]).reshape(-1, 3))

    def belief(self, carry: Resolutions) -> GridDensity | Cubature:
        masses, points = carry.fine
        if points is None:
            return torus_density(masses, signed=False)
        return Cubature(points, masses.ravel(), angles=0)


def _coarser(count: int) -> int:
    """Odd, and sharing no factor with `count`, so that the two lattices alias different modes."""
    return next(n for n in range(4 * count // 5 - 1 | 1, 0, -2) if np.gcd(n, count) == 1)


def _sources(inverse: np.ndarray, count: int) -> np.ndarray:
    """The flat index of each node's preimage."""
    places = np.indices((count,) * len(inverse)) - count // 2
    sources = (np.tensordot(inverse, places, 1) + count // 2) % count
    return np.asarray(np.ravel_multi_index(tuple(sources), places.shape[1:]), np.int32)
