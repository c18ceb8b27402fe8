"""How many steps a gap needs when the state is observed all through it."""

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
from .observations import AbstractGaussianObservation
from .row import Row

_PROBES = 7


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

    def contrast(a: Array, b: Array) -> Float[Array, ""]:
        gaps = short_sum((a - b) ** 2) if a.ndim == 2 else jnp.abs(a - b)
        return jnp.where(jnp.isnan(gaps), 0, gaps).max()

    if isinstance(dynamics, JumpProcess):
        signals = _signals(model, points, row, span.middle)
        pace = contrast(signals, signals[:1]) * dynamics.fastest_rate(row) * row.dt
    else:
        assert isinstance(dynamics, LinearSDE)
        points = points[:: -(-len(points) // _PROBES)]
        noise = dynamics.diffusion_at(points[0], span.start, row) * jnp.sqrt(row.dt)
        # Signs with no pattern, so that no sensor is blind to every one of the steps.
        shape = len(points), noise.shape[1] if noise.ndim == 2 else points.shape[1]
        signs = jnp.asarray(np.random.default_rng(0).choice([-1, 1], shape), points.dtype)
        moved = points + jax.vmap(apply, (None, 0))(noise, signs)
        signals = _signals(model, points, row, span.middle)
        pace = contrast(signals, _signals(model, moved, row, span.middle))
    if depends_on(lambda t: _signals(model, points, row, t), span.start):
        for share in (0.0, 0.3, 1.0):
            pace = jnp.maximum(
                pace, contrast(signals, _signals(model, points, row, span.start + share * row.dt))
            )
    return jnp.maximum(count, jnp.minimum(steps_for(jnp.sqrt(pace)), dynamics.step_bound))


def _signals(model: Model, points: Array, row: Row, t: Array) -> Array:
    """What a row sees of each state: its whitened mean, or without one its log weight."""
    observation, row = model.observation, row.at(t)
    if not isinstance(observation, AbstractGaussianObservation):
        return observation.log_likelihoods(points, row)
    whitener = observation.misfit(row).whitener
    return jax.vmap(lambda x: whitener(jnp.where(row.observed, observation.expected(x, row), 0)))(
        points
    )
