"""The filter of the solenoid, by its action on test functions."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...distributions import Cubature
from ...distributions.grid import mesh
from ...models import Model, Solenoid
from ...numerics.trees import as_float, as_sizes
from .base import AbstractTransferFilter, Layer, Resolutions, Sizes, dynamics_of, even_angles, turn


class ChebyshevFilter(AbstractTransferFilter):
    """The exact filter of a `Solenoid`, with no horizon.

    The posterior soon has no density in z. It is held as signed weights on Chebyshev nodes, which
    give the means of smooth functions.

    Args:
        n: The number of angles, and of nodes for each of Re z and Im z.
        tol: The largest diagnostic `error`: how far the first moments or the row's log-likelihood
            lie from those at three quarters of the resolution.

    Example:
        >>> model = jf.zoo.solenoid()
        >>> xs, ys = jf.simulate(model, 50, key=jax.random.key(0))
        >>> jf.filter(jf.ChebyshevFilter(), model, ys).mean.shape
        (50, 3)
    """

    n: tuple[int, ...] = eqx.field(static=True)
    tol: Float[Array, ""]

    def __init__(self, n: Any = (48, 20), tol: Any = 1e-4) -> None:
        self.n = as_sizes(n, "n", minimum=4)
        self.tol = as_float(tol, "tol", scalar=True)
        if len(self.n) != 2:
            raise ValueError(f"`n` must be a pair: angles, and nodes on each axis of z; got {n}.")

    def sizes(self, model: Model) -> tuple[Sizes, Sizes]:
        dynamics_of(model, Solenoid, self, "FourierFilter serves a TorusMap")
        fine = self.n[0], self.n[1], self.n[1]
        return fine, tuple(3 * count // 4 for count in fine)

    def lay(self, model: Model, shape: Sizes, dtype: Any) -> Layer:
        # Fejér's rule: the integral of each node's Lagrange polynomial.
        integrals = np.array([0 if k % 2 else 2 / (1 - k**2) for k in range(shape[1])])
        weights = integrals @ _coefficients(shape[1])
        return Layer(solid_volumes(shape[0], weights, dtype))

    def nodes(self, layer: Layer) -> Float[Array, "n d"]:
        (angles, count, _), dtype = layer.masses.shape, layer.masses.dtype
        axis = jnp.asarray(_nodes(count), dtype)
        return mesh([turn(angles, dtype), axis, axis])

    def transfer(self, model: Model, layer: Layer) -> Layer:
        solenoid, (angles, count, _), dtype = model.dynamics, layer.masses.shape, layer.masses.dtype
        assert isinstance(solenoid, Solenoid)
        halves = turn(angles, dtype) / 2
        sources = jnp.concatenate([halves, halves + math.pi])
        halved = jnp.tensordot(jnp.asarray(_halving(angles), dtype), layer.masses, 1)
        axis = solenoid.contraction * jnp.asarray(_nodes(count), dtype)
        images = solenoid.centres(sources[:, None]).T[..., None] + axis[None, None]
        orders = jnp.arange(count, dtype=dtype)[None, None, None]
        polynomials = jnp.cos(orders * jnp.arccos(images)[..., None])
        real, imaginary = jnp.tensordot(polynomials, jnp.asarray(_coefficients(count), dtype), 1)
        spread = jnp.einsum("aik,aij,ajl->akl", real, halved, imaginary)
        return Layer(spread[:angles] + spread[angles:])

    def belief(self, carry: Resolutions) -> Cubature:
        return Cubature(self.nodes(carry.fine), carry.fine.masses.ravel(), angles=0, signed=True)


def solid_volumes(angles: int, weights: np.ndarray, dtype: Any) -> Float[Array, "angles n n"]:
    """The product rule over even angles and a rule with these `weights` on each axis of z."""
    square = jnp.asarray(2 * np.pi / angles * np.outer(weights, weights), dtype)
    return jnp.broadcast_to(square, (angles, *square.shape))


def _nodes(count: int) -> np.ndarray:
    return np.polynomial.chebyshev.chebpts1(count)


def _coefficients(count: int) -> np.ndarray:
    """Column j holds the Chebyshev series of node j's Lagrange polynomial."""
    return np.linalg.inv(np.polynomial.chebyshev.chebvander(_nodes(count), count - 1))


def _halving(count: int) -> np.ndarray:
    """Fourier interpolation of masses on even angles, to both halves of each angle."""
    angles = even_angles(count)
    modes = np.arange(-((count - 1) // 2), (count + 1) // 2)
    waves = np.exp(1j * np.outer(np.r_[angles / 2, angles / 2 + np.pi], modes))
    return np.real(waves @ np.exp(-1j * np.outer(modes, angles))) / (2 * count)
