"""The filter's Poincaré constant by minimising over terminal functions, as a cross-check."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..models import Model
from ..numerics.linalg import leading_sum, matvec
from ..numerics.loops import join_blocks
from ..numerics.random import Stream, split, stream
from ..numerics.status import first_failure, poison
from ..numerics.trees import as_count, as_float, compiled
from .backward import deviations
from .chain import Chain, check, constant_status, read_chain
from .information import Sampler, per_probability
from .networks import Network, train
from .paths import Estimate, Paths, Stepper, Steps, as_paths, pair_sums
from .steps import run_status, steps_for

_BATCH = 256


class DirectConstant(eqx.Module):
    """The outcome of `minimise_poincare_quotient`.

    Attributes:
        value: The rate that the best function found attains. It is at least the constant.
        standard_error: Its Monte Carlo error.
        history: The same rate on each training batch.
        status: A `Status` code. After a failure the figures are NaN.
    """

    value: Float[Array, "*batch"]
    standard_error: Float[Array, "*batch"]
    history: Float[Array, "*batch iterations"]
    status: Int[Array, "*batch"]


def minimise_poincare_quotient(
    model: Model,
    tau: Any = 1.0,
    *,
    key: Any,
    optimizer: optax.GradientTransformation | None = None,
    iterations: int = 1000,
    deterministic: bool = False,
    paths: int = 4096,
    steps: int | None = None,
    throw: bool = True,
) -> DirectConstant:
    """An upper bound on `poincare_constant` that uses no eigenproblem.

    A network F(X_τ, Z) of the posterior of the first state is trained on fresh paths to maximise
    var(Y₀) / E var(F). It is then judged on the paths that `poincare_constant` draws from the same
    key, so the difference of the two has little noise.

    Args:
        model: A `JumpProcess` observed through `Increments`.
        tau: The horizon.
        key: A random key.
        optimizer: By default Adam, with a learning rate that falls from 0.02 to zero.
        iterations: The number of training batches.
        deterministic: Let F depend on the last state alone, which is in general not enough.
        paths: The least number of paths to judge it on.
        steps: The number of time steps. By default it follows the rates and the sensor.
        throw: Whether a failure raises `FilterError`, where it is not traced.
    """
    chain, tau = read_chain(model, "minimise_poincare_quotient"), as_float(tau, "tau", scalar=True)
    settings = optimizer, as_count(iterations, "iterations"), bool(deterministic), as_paths(paths)
    found = _minimise(chain, tau, key, *settings, steps_for(chain, tau, steps))
    if throw:
        check(found.status, model)
    return found


@compiled
def _minimise(
    chain: Chain,
    tau: Array,
    key: Any,
    optimizer: Any,
    iterations: int,
    deterministic: bool,
    count: int,
    steps: Steps,
) -> DirectConstant:
    tau, key = tau.astype(chain.prior.dtype), stream(key, Stream.STABILITY)
    size, stepper = len(chain.prior), Stepper.over(chain, tau, steps)
    start_key, train_key = split(jax.random.fold_in(key, Stream.STABILITY))

    def totals(network: Network, paths: Paths, prior: Array) -> tuple[Array, Array, Array]:
        """Each pair's weighted Y₀ and variance of F, and its weight."""
        # The posterior of the first state, over its prior, is 1 + scores + shifts.
        shifts = per_probability(paths.tangents, paths.own[:, None])
        if deterministic:
            values = network(jnp.eye(size, dtype=tau.dtype))[:, None]
        else:
            # What the last state adds to the posterior is small, and is given a scale of its own.
            known = jnp.broadcast_to(paths.scores[None], shifts.shape)
            features = (
                jnp.hstack([known, shifts / scale]) * jnp.tile(prior, 2)[None, :, None] ** 0.5
            )
            values = jax.vmap(network)(features)
        centred, weights = values - leading_sum(paths.own * values)[None], paths.weights[1]
        y0 = leading_sum(paths.tangents * centred[:, None])
        spread = leading_sum(paths.own * centred**2)
        return pair_sums(weights[None] * y0), pair_sums(weights * spread), pair_sums(weights)

    def kept(y0: Array, spread: Array, weights: Array, prior: Array) -> Array:
        return jnp.sum(prior * y0.sum(1) ** 2) / (spread.sum() * weights.sum())

    fixed, prior = lax.stop_gradient((stepper, chain.prior))

    def batch(key: PRNGKeyArray) -> Paths:
        return fixed.follow(Paths.start(prior[None], deviations(prior), _BATCH), steps, key)

    def loss(network: Network, key: PRNGKeyArray) -> Array:
        return -jnp.log(kept(*totals(network, batch(key), prior), prior))

    pilot = batch(start_key)
    squares = pilot.tangents * per_probability(pilot.tangents, pilot.own[:, None])
    scale = jnp.sqrt(jnp.sum(prior * squares.sum(0).mean(1)))
    network = Network.start(size if deterministic else 2 * size, start_key, tau.dtype)
    network, losses = train(loss, network, train_key, optimizer, iterations)

    def reduce(paths: Paths) -> tuple[Array, ...]:
        y0, spread, weights = totals(network, paths, chain.prior)
        return y0.T, spread, weights, paths.spread[None]

    sampler = Sampler(stepper, chain.prior, steps, key, count)
    y0, spread, weights, unevenness = join_blocks(
        sampler.each_chunk(deviations(chain.prior), reduce)
    )
    mean = y0.sum(0)
    relative = 2 * matvec(y0, chain.prior * mean) / jnp.sum(chain.prior * mean**2)
    relative -= spread / spread.sum()
    figures = (
        -jnp.log(kept(y0.T, spread, weights, chain.prior)) / tau,
        Estimate.of(relative * weights.sum(), weights).standard_error / tau,
        losses / tau,
    )
    status = first_failure(
        constant_status(chain, tau), run_status(chain, tau, steps, unevenness.mean(), figures[:2])
    )
    return DirectConstant(*poison(figures, status != 0), status)
