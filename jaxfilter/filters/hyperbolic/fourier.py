"""The filter of a torus map in Fourier modes."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...distributions import GridDensity
from ...distributions.grid import mesh
from ...models import Model, TorusMap
from ...numerics.trees import as_count, as_float
from .base import AbstractTransferFilter, Layer, Resolutions, Sizes, dynamics_of, turn


class FourierFilter(AbstractTransferFilter):
    """The exact filter of a `TorusMap`, with no horizon.

    The map permutes Fourier modes. Those that it carries past the cut-off barely return, so the
    moments of smooth functions stay right for any number of rows. For an expanding map, such as
    doubling, the density is right too. Otherwise the belief is `signed`: use only its moments.

    Args:
        n: The highest mode kept on each axis. The grid has 3n nodes on each.
        tol: The largest diagnostic `error`: how far the circular moments or the row's
            log-likelihood lie from those at three quarters of the resolution.

    Example:
        >>> model = jf.zoo.cat_map(concentration=2.0)
        >>> xs, ys = jf.simulate(model, 200, key=jax.random.key(0))
        >>> bool(jf.filter(jf.FourierFilter(), model, ys).diagnostics["error"].max() < 1e-4)
        True
    """

    n: int = eqx.field(static=True)
    tol: Float[Array, ""]

    def __init__(self, n: int = 32, tol: Any = 1e-4) -> None:
        self.n = as_count(n, "n", minimum=4)
        self.tol = as_float(tol, "tol", scalar=True)

    def sizes(self, model: Model) -> tuple[Sizes, Sizes]:
        torus = dynamics_of(model, TorusMap, self, "ChebyshevFilter serves a Solenoid")
        # Otherwise a mode could leave at both resolutions, and come back unnoticed.
        if np.abs(np.abs(np.linalg.eigvals(torus.matrix)) - 1).min() < 1e-3:
            raise TypeError(
                "FourierFilter needs a hyperbolic map, with no eigenvalue of size 1. LatticeFilter "
                "serves any invertible one."
            )
        size, least = torus.size, 4 * int(np.abs(torus.matrix).sum(0).max())
        if size > 1 and self.n < least:
            raise ValueError(f"For this matrix, FourierFilter needs `n` of {least} or more.")
        return (3 * self.n,) * size, (3 * (3 * self.n // 4),) * size

    def lay(self, model: Model, shape: Sizes, dtype: Any) -> Layer:
        return even_torus(shape, dtype)

    def nodes(self, layer: Layer) -> Float[Array, "n d"]:
        return mesh(torus_axes(layer.masses))

    def transfer(self, model: Model, layer: Layer) -> Layer:
        assert isinstance(model.dynamics, TorusMap)
        shape, modes = layer.masses.shape, jnp.fft.rfftn(layer.masses)
        sources, mirrored, factors = _mode_map(np.array(model.dynamics.matrix), shape[0])
        moved = modes.ravel()[sources]
        moved = jnp.where(mirrored, moved.conj(), moved) * jnp.asarray(factors, modes.dtype)
        return Layer(jnp.fft.irfftn(moved, shape))

    def belief(self, carry: Resolutions) -> GridDensity:
        masses = carry.fine.masses
        return torus_density(jnp.maximum(masses, 0) if carry.smooth else masses, not carry.smooth)


def _mode_map(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mode k comes from Bᵀk: its place in a real transform, whether mirrored, and a factor."""
    whole = np.fft.fftfreq(count, 1 / count).round().astype(int)
    axes = [whole] * (len(matrix) - 1) + [np.arange(count // 2 + 1)]
    modes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    sources = modes @ matrix
    kept = (np.abs(modes).max(-1) <= count // 3) & (2 * np.abs(sources).max(-1) < count)
    # The transform counts angles from the first node, and the map from zero.
    phases = np.exp(2j * np.pi * (count // 2) / count * (sources - modes).sum(-1))
    mirrored = sources[..., -1] < 0
    sources = np.where(mirrored[..., None], -sources, sources) % count
    places = np.ravel_multi_index(tuple(np.moveaxis(sources, -1, 0)), kept.shape, mode="clip")
    return np.asarray(places, np.int32), mirrored, kept * phases


def even_torus(shape: Sizes, dtype: Any) -> Layer:
    return Layer(jnp.full(shape, math.prod(2 * math.pi / count for count in shape), dtype))


def torus_axes(masses: Array) -> tuple[Array, ...]:
    return tuple(turn(count, masses.dtype) for count in masses.shape)


def torus_density(masses: Array, signed: bool) -> GridDensity:
    density = masses / even_torus(masses.shape, masses.dtype).masses
    return GridDensity(torus_axes(masses), density, angles=range(masses.ndim), signed=signed)
