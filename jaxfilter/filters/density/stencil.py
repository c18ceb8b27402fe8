"""A diffusion as a Markov chain on an even grid (Kushner and Dupuis 2001)."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ...distributions.grid import mesh
from ...models import Row
from ...models.continuous import AbstractDiffusion
from ...numerics.linalg import epsilon
from ...numerics.uniformisation import uniformise
from .priors import spacings

Offset = tuple[int, ...]


class Stencil(eqx.Module):
    """The chain on the grid. A jump out of the box wraps on an angle, and is dropped otherwise.

    Attributes:
        arrivals: For each offset, the rate of jumps into each node from that far back. It is one
            number if it is the same everywhere.
        leaving: The total rate of the jumps that are kept.
        noises: By axis and in spacings squared, the model's diffusion, and then what the chain adds
            to it where drift outruns it across a cell.
        skewed: Whether a rate would have to be negative.
    """

    arrivals: dict[Offset, Float[Array, "..."]]
    leaving: Float[Array, "..."]
    noises: Float[Array, "twice n"]
    skewed: Bool[Array, ""]
    angles: tuple[int, ...] = eqx.field(static=True)

    def evolve(
        self, masses: Float[Array, "*shape"], duration: Array, watched: Float[Array, "*shape"]
    ) -> tuple[Float[Array, "*shape"], Float[Array, ""], Int[Array, ""]]:
        """The chain's exact flow, about the most mass on `watched` along the way, and a status."""

        def change(masses: Array) -> Array:
            framed = _framed(masses, self.angles)
            terms = (rate * _behind(framed, offset) for offset, rate in self.arrivals.items())
            return sum(terms, -self.leaving * masses)

        return uniformise(change, self.leaving.max(), duration, masses, watched)


def build_stencil(
    dynamics: AbstractDiffusion, axes: tuple[Array, ...], t: Array, row: Row
) -> Stencil:
    size, shape = len(axes), tuple(len(axis) for axis in axes)
    steps, nodes = spacings(axes), mesh(axes)
    drifts = dynamics.drifts(nodes.T, t, row) / steps[:, None]
    noise = dynamics.intensities(nodes.T, t, row) / jnp.outer(steps, steps)[None]
    noise = noise[0] if len(noise) == 1 else jnp.moveaxis(noise, 0, 2)

    unit, rates = np.eye(size, dtype=int), {}
    spare = [noise[k, k] for k in range(size)]
    if jax.eval_shape(lambda x: dynamics.diffusion_at(x, t, row), nodes[0]).ndim == 2:
        for (k, j), sign in itertools.product(itertools.combinations(range(size), 2), (1, -1)):
            shared = jnp.maximum(sign * noise[k, j], 0)
            spare[k], spare[j] = spare[k] - shared, spare[j] - shared
            for way in (1, -1):
                rates[tuple(way * (unit[k] + sign * unit[j]))] = shared / 2
    skewed, own = jnp.array(False), [noise[k, k] + 0 * drifts[k] for k in range(size)]
    added = [jnp.maximum(jnp.abs(drifts[k]) - spare[k], 0) for k in range(size)]
    for k in range(size):
        skewed |= jnp.any(spare[k] < -max(1e-6, 16 * epsilon(nodes)) * noise[k, k])
        for way in (1, -1):
            rates[tuple(way * unit[k])] = (
                jnp.maximum(spare[k], jnp.abs(drifts[k])) + way * drifts[k]
            ) / 2

    arrivals, leaving = {}, jnp.zeros(shape, nodes.dtype)
    inside = _framed(jnp.ones_like(leaving), dynamics.angles)
    for jump, rate in rates.items():
        offset, rate = tuple(map(int, jump)), rate.reshape(shape if rate.ndim else ())
        arrivals[offset] = _behind(_framed(rate, dynamics.angles), offset) if rate.ndim else rate
        leaving += rate * _behind(inside, tuple(-step for step in offset))
    noises = lax.stop_gradient(jnp.stack(own + added))
    return Stencil(arrivals, leaving, noises, skewed, dynamics.angles)


def _framed(values: Array, angles: tuple[int, ...]) -> Array:
    """The values with a node more at each end of each axis: zero, or the far end of an angle."""
    wraps = [int(k in angles) for k in range(values.ndim)]
    wrapped = jnp.pad(values, [(w, w) for w in wraps], "wrap") if angles else values
    # Unlike padding, this is not fused into its readers, which it would stop from vectorising.
    frame = jnp.zeros([n + 2 for n in values.shape], values.dtype)
    return lax.dynamic_update_slice(frame, wrapped, [1 - w for w in wraps])


def _behind(framed: Array, offset: Offset) -> Array:
    """For each node, the value at the node that reaches it by this offset."""
    ends = zip(offset, framed.shape, strict=True)
    return framed[tuple(slice(1 - step, n - 1 - step) for step, n in ends)]
