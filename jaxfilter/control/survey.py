"""Measuring a black box near its equilibrium: its slopes, and how far they hold.

No one step size suits every plant. Each state and input is therefore tried at a ladder of sizes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..numerics.linalg import diagonal, epsilon
from .local import Local
from .problem import Problem

_RUNGS, _RUNG_RATIO = 6, 8.0
_LINEAR = 0.01


class Survey(NamedTuple):
    """The local model at t = 0. Vectors hold the states and then the inputs.

    Attributes:
        steps: The sizes whose differences best match derivatives.
        ranges: The largest sizes tried over which the simulator is linear to 1%.
        resolved: Whether there were such sizes.
    """

    local: Local
    steps: Float[Array, " k"]
    ranges: Float[Array, " k"]
    resolved: Bool[Array, ""]
    calls: int


def survey(problem: Problem) -> Survey:
    sizes, calls = first_sizes(problem), difference_calls(problem)
    if problem.is_linear:
        return Survey(differences(problem, 0, sizes), sizes, sizes, jnp.array(True), calls)
    last = (problem.horizon or 0) - problem.is_discrete
    times = jnp.array([0.0] if problem.horizon is None else [0, 0.38 * last, last], sizes.dtype)
    steps, ranges, resolved = jax.vmap(lambda t: _climb(problem, t, lax.stop_gradient(sizes)))(
        times
    )
    steps, ranges = lax.stop_gradient(steps.min(axis=0) * sizes), ranges.min(axis=0) * sizes
    calls += 2 * _RUNGS * len(sizes) * len(times)
    return Survey(differences(problem, 0, steps), steps, ranges, resolved.all(), calls)


def first_sizes(problem: Problem) -> Float[Array, " k"]:
    """Departures that cost little, but stand well clear of the equilibrium's rounding."""
    weights = jnp.concatenate([jnp.maximum(diagonal(problem.Q), 1), diagonal(problem.R)])
    weights = jnp.where(weights > 0, weights, 1)
    return jnp.maximum(
        0.3 * lax.rsqrt(weights), 0.03 * jnp.abs(jnp.concatenate(problem.equilibrium))
    )


def differences(problem: Problem, t: Any, sizes: Float[Array, " k"]) -> Local:
    """The model from central differences, or one-sided ones if it is known to be linear."""
    size = len(problem.Q)
    if problem.is_linear:
        values = _respond(problem, t, jnp.vstack([jnp.zeros_like(sizes), jnp.diag(sizes)]))
        rest, slopes = values[0], (values[1:] - values[:1]).T / sizes[None, :]
    else:
        rest, slopes = (
            _respond(problem, t, jnp.zeros_like(sizes[None]))[0],
            _central(problem, t, sizes),
        )
    return Local(rest, slopes[:, :size], slopes[:, size:])


def difference_calls(problem: Problem) -> int:
    return (1 if problem.is_linear else 2) * (len(problem.Q) + len(problem.R)) + 1


def probe(
    problem: Problem, t: Any, steps: Float[Array, " k"], x: Float[Array, " d"] | None = None
) -> tuple[Float[Array, " d"], Float[Array, "d m"]]:
    """f(x, 0), and B at x from the response to each input: m + 1 calls."""
    sizes = steps[len(problem.Q) :]
    inputs = jnp.vstack([jnp.zeros_like(sizes), jnp.diag(sizes)])
    x = jnp.zeros_like(problem.Q[0]) if x is None else x
    slopes = jax.vmap(problem.field, (None, None, 0))(x, t, inputs)
    return slopes[0], (slopes[1:] - slopes[:1]).T / sizes[None, :]


def _climb(problem: Problem, t: Array, sizes: Float[Array, " k"]) -> tuple[Array, Array, Array]:
    """The best and the widest linear fraction of each size, and whether each has one."""
    ladder = _RUNG_RATIO ** -jnp.arange(_RUNGS, dtype=sizes.dtype)
    tried = ladder[:, None] * sizes[None, :]
    slopes = lax.stop_gradient(jax.vmap(lambda sizes: _central(problem, t, sizes))(tried))
    audible = tried[1:] > 64 * epsilon(sizes) * jnp.abs(jnp.concatenate(problem.equilibrium))[None]
    gaps = jnp.where(audible, _gaps(problem, slopes, tried), jnp.inf)
    linear = gaps <= _LINEAR
    widest = jnp.argmax(linear, axis=0)
    # Further down, the slopes agree ever better until rounding takes over.
    turning = jnp.concatenate([gaps[1:] >= gaps[:-1], jnp.ones_like(linear[:1])])
    best = jnp.argmax(turning & (jnp.arange(_RUNGS - 1)[:, None] >= widest[None, :]), axis=0)
    return ladder[best], ladder[widest], linear.any(axis=0)


def _respond(problem: Problem, t: Any, points: Float[Array, "n k"]) -> Float[Array, "n d"]:
    size = len(problem.Q)
    return jax.vmap(problem.field, (0, None, 0))(points[:, :size], t, points[:, size:])


def _central(problem: Problem, t: Any, sizes: Float[Array, " k"]) -> Float[Array, "d k"]:
    ahead, behind = jnp.split(
        _respond(problem, t, jnp.vstack([jnp.diag(sizes), -jnp.diag(sizes)])), 2
    )
    return (ahead - behind).T / (2 * sizes[None, :])


def _gaps(
    problem: Problem, slopes: Float[Array, "rungs d k"], tried: Float[Array, "rungs k"]
) -> Float[Array, "pairs k"]:
    """How far each slope moves from one rung to the next, against all the terms of its row."""
    size, rounding = len(problem.Q), 0
    if problem.is_discrete:
        # What matters is the change in a step, and the state's own rounding blurs that.
        slopes -= jnp.eye(*slopes.shape[1:], dtype=slopes.dtype)[None]
        states = jnp.abs(problem.equilibrium[0])[None, :] + tried[1:, :size]
        rounding = (epsilon(tried) * states * tried[:1, :1] / tried[1:, :1])[:, :, None]
    terms = slopes * tried[None, :1, :]
    magnitudes = jnp.abs(jnp.nan_to_num(terms, posinf=0, neginf=0)).sum(axis=2, keepdims=True)
    scale = jnp.maximum(magnitudes[1:], magnitudes[:-1])
    gaps = jnp.maximum(jnp.abs(terms[1:] - terms[:-1]) - rounding, 0) / jnp.where(
        scale > 0, scale, 1
    )
    return jnp.nan_to_num(gaps, nan=jnp.inf, posinf=jnp.inf).max(axis=1)
