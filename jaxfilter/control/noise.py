"""Measuring the noise of a black-box simulator."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ..numerics.linalg import cross, diagonal, epsilon, psd_root
from ..numerics.random import normal, split
from ..numerics.status import Status, flag
from .problem import Problem
from .simulators import Sampler
from .survey import first_sizes

_DRAWS = 10_000
_COMPARED_KEYS = 4


def measure_noise(
    problem: Problem, key: PRNGKeyArray | None
) -> tuple[Problem, Int[Array, ""], int]:
    """The problem with its diffusion and offset filled in, a status, and the calls made."""
    if not isinstance(problem.dynamics, Sampler):
        return problem, jnp.int32(Status.OK), 0
    draw_key, test_key = split(jax.random.key(1) if key is None else key)
    x, u = map(jnp.zeros_like, problem.equilibrium)
    draws = jax.vmap(lambda key: problem.field(x, 0, u, key))(split(draw_key, _DRAWS))
    mean = draws.mean(axis=0)
    # Measured from one draw, a component without noise has exactly no variance.
    shifted = draws - draws[:1]
    centred = shifted - shifted.mean(axis=0, keepdims=True)
    cov = cross(centred, centred) / (_DRAWS - 1)
    # Only a mean that chance cannot explain counts against the equilibrium.
    drift = jnp.where(mean**2 > 36 * diagonal(cov) / _DRAWS, mean, 0)
    offset = problem.field(x, 0, u) - drift
    diffusion = problem.diffusion
    if diffusion is None:
        diffusion = psd_root(problem.dynamics.dt * cov)
    measured = eqx.tree_at(
        lambda p: (p.dynamics.offset, p.diffusion),
        problem,
        (offset, diffusion),
        is_leaf=lambda leaf: leaf is None,
    )
    status = flag(_noise_varies(problem, test_key), Status.NOT_ADDITIVE)
    return measured, status, _DRAWS + 1 + 2 * _COMPARED_KEYS


def _noise_varies(problem: Problem, key: PRNGKeyArray) -> Bool[Array, ""]:
    """Whether the difference between two calls depends on the key that they share."""
    keys, sizes = split(key, _COMPARED_KEYS + 1), first_sizes(problem)
    point = epsilon(sizes) ** 0.2 * sizes * normal(keys[0], sizes.shape, sizes.dtype)
    x, u = jnp.split(point, [len(problem.Q)])
    ahead = jax.vmap(lambda key: problem.field(x, problem.horizon or 0, u, key))(keys[1:])
    changes = ahead - jax.vmap(lambda key: problem.field(-x, 0, -u, key))(keys[1:])
    slack = 1e-2 * jnp.abs(changes).max() + 100 * epsilon(x) * jnp.abs(ahead).max(axis=0)
    return jnp.any(jnp.ptp(changes, axis=0) > slack)
