"""The filter's Poincaré constant by minimising over terminal functions, as a cross-check."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..models import Model
from ..numerics.linalg import leading_sum, matvec, safe_sqrt
from ..numerics.random import Stream, split, stream
from ..numerics.status import first_failure, outcome
from ..numerics.trees import as_count, as_float, compiled
from .arguments import check
from .backward import deviations
from .chain import Chain, constant_status, read_chain
from .networks import Network, train
from .paths import Paths, Stepper, Steps, as_paths, per_probability
from .quotients import (
    ratio,
)
from .sampler import Sample, Sampler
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
    size, start_key, train_key = len(chain.prior), *split(jax.random.fold_in(key, Stream.STABILITY))
    stepper = Stepper(chain, tau, steps)

    def batch(key: PRNGKeyArray) -> Sampler:
        return Sampler(*lax.stop_gradient((stepper, chain.prior)), key, _BATCH)

    def sample_with(network: Network, sampler: Sampler) -> Sample:
        """With the sums of Y₀ and of the variance of F."""

        def reduce(paths: Paths) -> tuple[Array, Array]:
            if deterministic:
                values = network(jnp.eye(size, dtype=tau.dtype))[:, None]
            else:
                values = _on_posteriors(network, paths, sampler.prior)
            centred = values - leading_sum(paths.own * values)[None]
            y0 = leading_sum(paths.tangents * centred[:, None])
            spread = leading_sum(paths.own * centred**2)
            return sampler.weighted(paths, y0), sampler.weighted(paths, spread)

        return sampler.run(deviations(sampler.prior), reduce)

    def rate(sample: Sample, prior: Array) -> Array:
        y0, spread = (sample.mean(sums).value for sums in sample.sums)
        return jnp.log(spread / jnp.sum(prior * y0**2))

    def loss(network: Network, key: PRNGKeyArray) -> Array:
        return rate(sample_with(network, batch(key)), batch(key).prior)

    network = Network.start(size if deterministic else 2 * size, start_key, tau.dtype)
    network, losses = train(loss, network, train_key, optimizer, iterations)

    sample = sample_with(network, Sampler(stepper, chain.prior, key, count))
    y0, spread = sample.sums
    mean = sample.mean(y0).value
    relative = 2 * matvec(y0.T, chain.prior * mean) / jnp.sum(chain.prior * mean**2)
    error = sample.mean(relative - spread / sample.mean(spread).value).standard_error
    figures = rate(sample, chain.prior) / tau, error / tau
    status = first_failure(constant_status(chain, tau), run_status(chain, tau, steps, figures))
    return outcome(DirectConstant, (*figures, losses / tau), status)


def _on_posteriors(network: Network, paths: Paths, prior: Array) -> Float[Array, "k n"]:
    """F at each last state, which makes the first's posterior prior · (1 + scores + shifts)."""
    roots = safe_sqrt(prior)[None, :, None]
    shifts = roots * per_probability(paths.tangents, paths.own[:, None])
    # The shifts are small, and reach the network on a scale of their own.
    scales = safe_sqrt(jnp.sum(paths.own[:, None] * shifts**2, axis=(0, 1), keepdims=True))
    known = jnp.broadcast_to(roots * paths.scores[None], shifts.shape)
    return scales[0] * jax.vmap(network)(jnp.hstack([known, ratio(shifts, scales)]))
