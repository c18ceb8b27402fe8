"""How many steps a gap needs when the state is observed all through it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from ..distributions.covariance import apply
from ..numerics.derivatives import depends_on
from ..numerics.linalg import short_sum
from .chains import JumpProcess
from .continuous import AbstractContinuousDynamics, Span, steps_for
from .linear import LinearSDE
from .model import Model
from .observations import AbstractGaussianObservation, is_linear
from .row import Row

_LINEAR_PROBES, _PROBES = 7, 64
_REACHES = -4, -2, 2, 4


def count_spans(model: Model, row: Row, points: Shaped[Array, "n ..."] | None) -> Int[Array, ""]:
    """Enough for the dynamics and, given states at which it is observed, for the sensor too.

    An `SDE` has a step of its user's choice, and keeps it.
    """
    dynamics = model.dynamics
    assert isinstance(dynamics, AbstractContinuousDynamics)
    count = dynamics.count_steps(row)
    if points is None or not isinstance(dynamics, LinearSDE | JumpProcess):
        return count
    model, row, points = lax.stop_gradient((model, row, points))
    dynamics, span = model.dynamics, Span.of(row)
    gaussian = isinstance(model.observation, AbstractGaussianObservation)
    linear = is_linear(model.observation)
    if isinstance(dynamics, LinearSDE):
        points = points[:: -(-len(points) // (_LINEAR_PROBES if linear else _PROBES))]

    def contrast(others: Array, t: Array) -> Float[Array, ""]:
        change = _signals(model, others, row, t) - signals
        gaps = short_sum(change**2) if gaussian else jnp.abs(change)
        return jnp.where(jnp.isnan(gaps), 0, gaps).max()

    signals = _signals(model, points, row, span.middle)
    if isinstance(dynamics, JumpProcess):
        pace = contrast(points[:1], span.middle) * dynamics.fastest_rate(row) * row.dt
    else:
        assert isinstance(dynamics, LinearSDE)
        drifts, kicks = _trial_steps(dynamics, points, row)
        pace = contrast(points + kicks, span.middle)
        # Any other may hold a jump or a wall, which matters to every path that can reach it.
        for reach in () if linear else _REACHES:
            pace = jnp.maximum(pace, contrast(points + drifts + reach * kicks, span.middle) / 16)
    if varies_within(lambda t: _signals(model, points, row, t), row):
        for share in (0.0, 0.3, 1.0):
            pace = jnp.maximum(pace, contrast(points, span.start + share * row.dt))
    return jnp.maximum(count, jnp.minimum(steps_for(jnp.sqrt(pace)), dynamics.step_bound))


def varies_within(fn: Callable[[Array], Any], row: Row) -> bool:
    """Whether `fn` reads a time within the row's gap."""
    return depends_on(fn, jax.ShapeDtypeStruct((), row.dt.dtype))


def _trial_steps(dynamics: LinearSDE, points: Array, row: Row) -> tuple[Array, Array]:
    """For each point, its drift over the gap, and noise of one standard deviation."""
    start = Span.of(row).start
    noise = dynamics.diffusion_at(points[0], start, row) * jnp.sqrt(row.dt)
    # Signs with no pattern, so that no sensor is blind to every one of the steps.
    shape = len(points), noise.shape[1] if noise.ndim == 2 else points.shape[1]
    signs = jnp.asarray(np.random.default_rng(0).choice([-1, 1], shape), points.dtype)
    drifts = row.dt * dynamics.drifts(points.T, start, row).T
    return drifts, jax.vmap(apply, (None, 0))(noise, signs)


def _signals(model: Model, points: Array, row: Row, t: Array) -> Array:
    """What a row sees of each state: its whitened mean, or without one its log weight."""
    observation, row = model.observation, row.at(t)
    if not isinstance(observation, AbstractGaussianObservation):
        return observation.log_likelihoods(points, row)
    whitener = observation.misfit(row).whitener
    expected = jax.vmap(lambda x: observation.expected(x, row))(points)
    return jax.vmap(whitener)(jnp.where(row.observed[None, :], expected, 0))
