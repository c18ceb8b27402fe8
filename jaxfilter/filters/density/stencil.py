"""A diffusion as a Markov chain on an even grid (Kushner and Dupuis 2001)."""

import functools
import itertools
import math
from collections.abc import Iterator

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
from ...numerics.fusion import computed_once
from ...numerics.linalg import epsilon
from ...numerics.uniformisation import uniformise
from .priors import spacings

Offset = tuple[int, ...]


class Stencil(eqx.Module):
    """The chain on the flattened grid, where every jump is a shift that XLA can vectorise.

    Attributes:
        arrivals: For each shift, the rate of jumps into each node from that far back.
        leaving: The total rate of the jumps that stay within the box.
        noises: By axis and in spacings squared, the model's diffusion, and then what the chain adds
            to it where drift outruns it across a cell.
        skewed: Whether a rate would have to be negative.
    """

    arrivals: dict[int, Float[Array, " n"]]
    leaving: Float[Array, " n"]
    noises: Float[Array, "twice n"]
    skewed: Bool[Array, ""]

    def evolve(
        self, masses: Float[Array, " n"], duration: Array, watched: Float[Array, " n"]
    ) -> tuple[Float[Array, " n"], Float[Array, ""]]:
        """The chain's exact flow, and about the most mass on `watched` along the way."""
        halo, count = max(map(abs, self.arrivals)), len(masses)

        def change(masses: Array) -> Array:
            padded = computed_once(jnp.pad(masses, halo))
            moves = (-self.leaving, *self.arrivals.values()), (0, *self.arrivals)
            terms = (
                rate * padded[halo - shift :][:count] for rate, shift in zip(*moves, strict=True)
            )
            return functools.reduce(jnp.add, terms)

        return uniformise(change, self.leaving.max(), duration, masses, watched)


def build_stencil(
    dynamics: AbstractDiffusion, axes: tuple[Array, ...], t: Array, row: Row
) -> Stencil:
    size, shape = len(axes), tuple(len(axis) for axis in axes)
    steps, nodes = spacings(axes), mesh(axes)

    def intensity(x: Array) -> Array:
        return dynamics.intensity_at(x, t, row) / (steps[:, None] * steps[None, :])

    drifts = jax.vmap(lambda x: dynamics.drift_at(x, t, row) / steps, out_axes=1)(nodes)
    if depends_on(intensity, nodes[0]):
        noise = jax.vmap(intensity, out_axes=2)(nodes)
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
    skewed, own = jnp.array(False), [noise[k, k] + 0 * drifts[k] for k in range(size)]
    added = [jnp.maximum(jnp.abs(drifts[k]) - spare[k], 0) for k in range(size)]
    for k in range(size):
        skewed |= jnp.any(spare[k] < -max(1e-6, 16 * epsilon(nodes)) * noise[k, k])
        for way in (1, -1):
            rates[tuple(way * unit[k])] = (
                jnp.maximum(spare[k], jnp.abs(drifts[k])) + way * drifts[k]
            ) / 2

    arrivals, leaving = {}, jnp.zeros_like(drifts[0])
    for offset, rate in rates.items():
        for shift, sources in _shifts(tuple(map(int, offset)), shape, dynamics.angles):
            kept = jnp.where(sources, rate, 0)
            arrivals[shift] = arrivals.get(shift, 0) + jnp.roll(kept, shift)
            leaving += kept
    return Stencil(arrivals, leaving, lax.stop_gradient(jnp.stack(own + added)), skewed)


def _shifts(
    offset: Offset, shape: tuple[int, ...], angles: tuple[int, ...]
) -> Iterator[tuple[int, Bool[Array, " n"]]]:
    """Each shift that a jump makes on the flattened grid, and the nodes from which it does.

    A jump out of the box wraps on an angle, and is dropped otherwise.
    """
    choices = [
        (step, step - step * n) if k in angles and step else (step,)
        for k, (step, n) in enumerate(zip(offset, shape, strict=True))
    ]
    for steps in itertools.product(*choices):
        targets = (lax.broadcasted_iota(jnp.int32, shape, k) + step for k, step in enumerate(steps))
        inside = [(target >= 0) & (target < n) for target, n in zip(targets, shape, strict=True)]
        shift = sum(step * math.prod(shape[k + 1 :]) for k, step in enumerate(steps))
        yield shift, functools.reduce(jnp.logical_and, inside).ravel()
