"""A diffusion as a Markov chain on an even grid (Kushner and Dupuis 2001)."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ...distributions.grid import mesh
from ...models import Row
from ...models.continuous import AbstractDiffusion
from ...numerics.derivatives import depends_on
from ...numerics.linalg import epsilon
from ...numerics.uniformisation import uniformise
from .priors import spacings

Offset = tuple[int, ...]


class Stencil(eqx.Module):
    """The rates of jumps by each offset, at the node of departure.

    Attributes:
        rates: An array over the grid for each offset, or one number.
        leaving: The total rate of the jumps that stay within the box.
        upwind: Where drift outruns diffusion across a cell, so that accuracy is of first order.
        skewed: Whether a rate would have to be negative.
    """

    rates: tuple[Float[Array, "..."], ...]
    leaving: Float[Array, "..."]
    upwind: Bool[Array, "..."]
    skewed: Bool[Array, ""]
    offsets: tuple[Offset, ...] = eqx.field(static=True)
    angles: tuple[int, ...] = eqx.field(static=True)

    def evolve(self, masses: Float[Array, "*shape"], duration: Array) -> Float[Array, "*shape"]:
        """The chain's exact flow, which keeps mass and sign over any duration."""

        def change(masses: Array) -> Array:
            moves = zip(self.rates, self.offsets, strict=True)
            arrivals = (_shift(rate * masses, offset, self.angles) for rate, offset in moves)
            return sum(arrivals, -self.leaving * masses)

        return uniformise(change, self.leaving.max(), duration, masses)


def build_stencil(
    dynamics: AbstractDiffusion, axes: tuple[Array, ...], t: Array, row: Row
) -> Stencil:
    size, shape = len(axes), tuple(len(axis) for axis in axes)
    steps, nodes = spacings(axes), mesh(axes)

    def intensity(x: Array) -> Array:
        return dynamics.intensity_at(x, t, row) / (steps[:, None] * steps[None, :])

    drifts = jax.vmap(lambda x: dynamics.drift_at(x, t, row) / steps, out_axes=1)(nodes)
    drifts = drifts.reshape(size, *shape)
    if depends_on(intensity, nodes[0]):
        noise = jax.vmap(intensity, out_axes=2)(nodes).reshape(size, size, *shape)
    else:
        noise = intensity(nodes[0])

    unit, rates = np.eye(size, dtype=int), {}
    spare = [noise[k, k] for k in range(size)]
    if jax.eval_shape(lambda x: dynamics.diffusion_at(x, t, row), nodes[0]).ndim == 2:
        for (k, j), sign in itertools.product(itertools.combinations(range(size), 2), (1, -1)):
            shared = jnp.maximum(sign * noise[k, j], 0)
            spare[k], spare[j] = spare[k] - shared, spare[j] - shared
            for way in (1, -1):
                rates[tuple(way * (unit[k] + sign * unit[j]))] = shared / 2
    skewed, upwind = jnp.array(False), jnp.zeros(shape, bool)
    for k in range(size):
        skewed |= jnp.any(spare[k] < -max(1e-6, 16 * epsilon(nodes)) * noise[k, k])
        upwind |= jnp.abs(drifts[k]) > spare[k]
        for way in (1, -1):
            rates[tuple(way * unit[k])] = (
                jnp.maximum(spare[k], jnp.abs(drifts[k])) + way * drifts[k]
            ) / 2

    offsets = tuple(tuple(map(int, offset)) for offset in rates)
    everywhere, angles = jnp.ones(shape, nodes.dtype), dynamics.angles
    leaving = sum(
        rate * _shift(everywhere, tuple(-step for step in offset), angles)
        for offset, rate in zip(offsets, rates.values(), strict=True)
    )
    return Stencil(tuple(rates.values()), jnp.asarray(leaving), upwind, skewed, offsets, angles)


def _shift(values: Array, offset: Offset, angles: tuple[int, ...]) -> Array:
    """Move every value by `offset`. What leaves the box is dropped, unless it wraps."""
    for axis in angles:
        values = jnp.roll(values, offset[axis], axis)
    padding = [(0, 0, 0) if k in angles else (step, -step, 0) for k, step in enumerate(offset)]
    return lax.pad(values, jnp.zeros((), values.dtype), padding)
