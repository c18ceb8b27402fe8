"""Laying a prior on an even grid."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ...distributions import (
    AbstractDistribution,
    Gaussian,
    GridDensity,
    Particles,
    TiltedGaussian,
    Trajectories,
)
from ...distributions.covariance import Dense
from ...distributions.grid import mesh
from ...numerics.linalg import clipped_root, diagonal, invert_lower, matmul, matvec

# Sampled at the nodes, a Gaussian keeps its moments down to about this width in spacings.
_NARROWEST = 0.6
_TURNS = range(-2, 3)


def per_axis(counts: tuple[int, ...], size: int) -> tuple[int, ...]:
    if len(counts) not in (1, size):
        raise ValueError(f"`n` must be one number or {size}; got {counts}.")
    return counts * (size // len(counts))


def spacings(axes: tuple[Array, ...]) -> Float[Array, " d"]:
    return jnp.stack([(axis[-1] - axis[0]) / (len(axis) - 1) for axis in axes])


def are_even(law: GridDensity) -> Bool[Array, ""]:
    def is_even(k: int, axis: Array, step: Array) -> Array:
        ends = jnp.append(axis, axis[0] + 2 * math.pi) if k in law.angles else axis
        return jnp.abs(jnp.diff(ends) / step - 1).max() < 0.01

    checks = map(is_even, range(law.size), law.axes, spacings(law.axes))
    return jnp.stack(list(checks)).all()


def masses_on(
    prior: AbstractDistribution,
    axes: tuple[Array, ...],
    angles: tuple[int, ...] = (),
    shear: Float[Array, "d d"] | None = None,
) -> Float[Array, "..."]:
    """The probability at each node. Whatever the grid misses lands on its edge."""
    steps, nodes = spacings(axes), mesh(axes)

    def unsheared(x: Array) -> Array:
        return x if shear is None else matvec(invert_lower(shear), x)

    if isinstance(prior, Particles | Trajectories):
        return _deposit(jax.vmap(unsheared)(prior.points), prior.weights, axes, angles)
    turns = np.zeros((1, len(axes)))
    if isinstance(prior, Gaussian):
        prior = _widened(prior, steps)
    elif isinstance(prior, TiltedGaussian):
        prior = eqx.tree_at(lambda law: law.base, prior, _widened(prior.base, steps))
    if not (isinstance(prior, GridDensity) and prior.angles):
        choices = (_TURNS if k in angles else [0] for k in range(len(axes)))
        turns = 2 * math.pi * np.array(list(itertools.product(*choices)))
    assert isinstance(prior, Gaussian | TiltedGaussian | GridDensity)
    images = (nodes if shear is None else matmul(nodes, shear.T))[None] + jnp.asarray(
        turns, nodes.dtype
    )[:, None]
    masses = jnp.exp(jax.vmap(jax.vmap(prior.log_prob))(images)).sum(axis=0) * steps.prod()
    missed = lax.stop_gradient(1 - masses.sum())
    # Quadrature alone leaves a small part unexplained, so a far mode is also sought directly.
    missed = jnp.where(missed > 0.05, missed, 0)
    if not isinstance(prior, Gaussian):
        open_ends = jnp.asarray(
            [jnp.inf if k in angles else 0 for k in range(len(axes))], nodes.dtype
        )
        low, high = nodes[0] - steps - open_ends, nodes[-1] + steps + open_ends
        outside = lax.stop_gradient(prior).expect(
            lambda x: jnp.any((unsheared(x) < low) | (unsheared(x) > high)).astype(x.dtype)
        )
        missed = jnp.maximum(missed, outside)
    masses = masses.at[0].add(missed)
    return (masses / masses.sum()).reshape([len(axis) for axis in axes])


def _widened(law: Gaussian, steps: Float[Array, " d"]) -> Gaussian:
    """The law, blurred if it is too narrow for the nodes, as a known state is."""
    floor = _NARROWEST * steps
    narrow = diagonal(clipped_root(lax.stop_gradient(law.cov))) < floor
    return Gaussian(law.mean, Dense(law.cov + jnp.diag(jnp.where(narrow, floor**2, 0))))


def _deposit(
    points: Array, weights: Array, axes: tuple[Array, ...], angles: tuple[int, ...]
) -> Array:
    """Share each point among the corners of its cell, which keeps the mean."""
    shape, sides = [len(axis) for axis in axes], []
    for k, (axis, step) in enumerate(zip(axes, spacings(axes), strict=True)):
        place = (points[:, k] - axis[0]) / step
        place = place if k in angles else jnp.clip(place, 0, len(axis) - 1)
        below = jnp.floor(place)
        index, share = below.astype(jnp.int32), place - below
        sides.append([(index % len(axis), 1 - share), ((index + 1) % len(axis), share)])
    masses = jnp.zeros(shape, points.dtype)
    for corner in itertools.product(*sides):
        indices, shares = zip(*corner, strict=True)
        masses = masses.at[indices].add(math.prod(shares, start=weights))
    return masses
