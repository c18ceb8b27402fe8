"""The optimal control problem that is dual to filtering (Kim and Mehta 2024).

A control U steers -dY = (AY + h·(U + V)) dt - V·dZ back from Y = F at the horizon. Its cost is
var(Y₀) + E ∫ (ΓY + |U + V|²) dt, which is the mean square error of ρ(Y₀) - ∫U·dZ as an estimate
of F(X). U, V and Z are in units that make the observation noise white with unit intensity.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..models import Model
from ..numerics.integrators import runge_kutta
from ..numerics.linalg import matvec
from ..numerics.loops import repeat
from ..numerics.status import Status, first_failure, flag, poison
from ..numerics.trees import as_float, as_function, compiled
from .arguments import check, horizon_status
from .chain import Chain, read_chain, valid_chain
from .quotients import (
    variance,
)

_FEWEST_STEPS, _MOST_STEPS, _STEPS_PER_JUMP = 256, 2**20, 20


class OpenLoop(NamedTuple):
    """The `cost` of a control, `y0`, and the `offset` ρ(Y₀) of the estimate that it defines."""

    cost: Float[Array, ""]
    y0: Float[Array, " k"]
    offset: Float[Array, ""]


def dual_cost(model: Model, terminal: Any, control: Any = 0.0, tau: Any = 1.0) -> OpenLoop:
    """The cost of a control that does not depend on the observations.

    Args:
        model: A `JumpProcess` observed through `Increments`.
        terminal: F, with a value for each state.
        control: U: a number, a vector with an entry for each sensor, or a function of the time.
        tau: The horizon.

    Example:
        >>> model = jf.zoo.hidden_markov([[0.0, 0.0], [0.0, 0.0]], [1.0, -1.0], [0.5, 0.5])
        >>> print(f"{jf.stability.dual_cost(model, [1.0, -1.0], -0.5).cost:.3f}")
        0.500
    """
    chain, tau = read_chain(model, "dual_cost"), as_float(tau, "tau", scalar=True)
    control = as_function(control, "control", "t") if callable(control) else as_float(control, "U")
    found, status = _dual_cost(chain, per_state(terminal, chain, "terminal"), control, tau)
    check(status, model)
    return found


@compiled
def _dual_cost(chain: Chain, terminal: Array, control: Any, tau: Array) -> tuple[OpenLoop, Array]:
    tau, sensors = tau.astype(terminal.dtype), chain.levels.shape[1]
    needed = jnp.maximum(_FEWEST_STEPS, jnp.ceil(_STEPS_PER_JUMP * chain.fastest * tau))
    count = lax.stop_gradient(jnp.where(needed <= _MOST_STEPS, needed, 1))

    def field(state: tuple[Array, Array], left: Array) -> tuple[Array, Array]:
        y, to_go = state
        u = jnp.asarray(control(tau - left) if callable(control) else control).astype(y.dtype)
        if u.shape not in [(), (sensors,)]:
            raise ValueError(
                f"`control` must be a number or have shape ({sensors},); got {u.shape}."
            )
        u = jnp.broadcast_to(u, (sensors,))
        running = chain.carre_du_champ(y, y) + jnp.sum(u**2)
        return matvec(chain.rates, y) + matvec(chain.levels, u), matvec(
            chain.rates, to_go
        ) + running

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        return runge_kutta(field, state, index.astype(tau.dtype) * tau / count, tau / count)

    y0, to_go = repeat(step, count.astype(jnp.int32), _MOST_STEPS, (terminal, 0 * terminal))
    cost = variance(chain.prior, y0) + jnp.sum(chain.prior * to_go)
    too_long = flag(needed > _MOST_STEPS, Status.GAP_TOO_LONG)
    status = first_failure(chain.status, horizon_status(tau), too_long)
    return poison(OpenLoop(cost, y0, jnp.sum(chain.prior * y0)), status != 0), status


def dual_feedback(model: Model, probs: Any, y: Any, v: Any = 0.0) -> Float[Array, " m"]:
    """The optimal control U = -cov(h, Y) - π(V), given the filter's `probs`, Y and V.

    `v` has a row for each state and a column for each sensor.
    """
    chain = valid_chain(model, "dual_feedback")
    probs, y = per_state(probs, chain, "probs"), per_state(y, chain, "y")
    v = as_float(v, "v").astype(y.dtype)
    v = v[:, None] if v.ndim == 1 else v
    if v.shape not in [(), chain.levels.shape]:
        raise ValueError(f"`v` must have shape {chain.levels.shape}; got {v.shape}.")
    return feedback(chain.levels, probs, y, jnp.broadcast_to(v, chain.levels.shape))


def feedback(levels: Array, probs: Array, y: Array, v: Array) -> Array:
    return -matvec((levels * (y - jnp.sum(probs * y))[:, None] + v).T, probs)


def per_state(values: Any, chain: Chain, name: str) -> Float[Array, " k"]:
    values = as_float(values, name).astype(chain.prior.dtype)
    if values.shape != chain.prior.shape:
        raise ValueError(f"`{name}` must have shape {chain.prior.shape}; got {values.shape}.")
    return values
