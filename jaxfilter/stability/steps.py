"""How many time steps the sampled paths of a chain need."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..numerics.loops import any_in_batch
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import all_finite, as_count, compiled, known_integer
from .arguments import horizon_status
from .chain import Chain
from .paths import MOST_STEPS, Paths, Stepper, Steps

_FEWEST_STEPS = 32
# The most that one step may hold of the squared range of h, and of the fastest jump rate.
_SENSOR_PER_STEP, _JUMPS_PER_STEP = 0.3, 0.1
# The standard deviation of the weights to aim for, and the paths that measure it.
_SPREAD, _PILOT_PATHS = 0.27, 256
# Steps that a user fixes may be this much longer than those chosen here.
_LENIENCE = 2


def steps_for(chain: Chain, horizon: Array, steps: Any) -> Steps:
    """The user's `steps`, or else enough: as a plain integer, unless the arguments are traced."""
    if steps is not None:
        return as_count(steps, "steps")
    chosen = _chosen(chain, horizon)
    count = known_integer(chosen)
    # Beyond the limit, one step is enough to report the status.
    return chosen if count is None else max(count, 1)


def run_status(chain: Chain, horizon: Array, steps: Steps, figures: Any) -> Int[Array, ""]:
    short = _needed(chain, horizon) > _LENIENCE * jnp.asarray(steps).astype(horizon.dtype)
    return first_failure(
        chain.status,
        horizon_status(horizon),
        flag(short | (steps == 0), Status.TOO_FEW_STEPS),
        flag(~all_finite(figures), Status.NOT_FINITE),
    )


def _contrast(chain: Chain) -> Float[Array, ""]:
    return 4 * jnp.sum(chain.centred_levels**2, axis=1).max()


def _needed(chain: Chain, horizon: Array) -> Float[Array, ""]:
    pace = jnp.maximum(_contrast(chain) / _SENSOR_PER_STEP, chain.fastest / _JUMPS_PER_STEP)
    return lax.stop_gradient(pace * horizon)


def _rounded(needed: Float[Array, ""]) -> Int[Array, ""]:
    """32, 48, 64, 96, …, so that nearby models share a program; none if there are too many."""
    needed = jnp.maximum(needed, _FEWEST_STEPS)
    grain = jnp.exp2(jnp.floor(jnp.log2(needed)) - 1)
    count = jnp.round(grain * jnp.ceil(needed / grain - 1e-3))
    return jnp.where(count <= MOST_STEPS, count, 0).astype(jnp.int32)


@compiled
def _chosen(chain: Chain, horizon: Array) -> Int[Array, ""]:
    chain, horizon = lax.stop_gradient((chain, horizon.astype(chain.prior.dtype)))
    valid = (chain.status == 0) & (horizon_status(horizon) == 0)
    count = jnp.where(valid, _rounded(_needed(chain, horizon)), 0)
    length, aim = count.astype(horizon.dtype), math.log1p(_SPREAD**2)

    def measured() -> Array:
        # The variance of the log weights falls as 1 / steps.
        start = Paths.start(chain.prior[None], chain.prior[None][:0], _PILOT_PATHS)
        pilot = Stepper(chain, horizon, count).follow(start, jax.random.key(0))
        wanted = length * jnp.maximum(jnp.log(pilot.weights[0]).var() / aim, 1)
        return _rounded(jnp.minimum(wanted, MOST_STEPS))

    # Each step adds at most half the square of the signal's variance to that of the log weights.
    doubtful = (count > 0) & ((horizon * _contrast(chain) / 4) ** 2 / 2 > aim * length)
    return jnp.where(doubtful, lax.cond(any_in_batch(doubtful), measured, lambda: count), count)
