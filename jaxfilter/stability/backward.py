"""The backward map of two filters (Kim, Joshi and Mehta 2024), and the decay of its variance.

The model's prior is ν and the true one μ. With γ the ratio of their filters at the horizon, the
backward map is y₀(x) = E^ν[γ(X_T) | X₀ = x].
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..distributions import Categorical
from ..metrics import chi_squared
from ..models import Model
from ..numerics.linalg import leading_sum, matvec, safe_sqrt
from ..numerics.random import Stream, stream
from ..numerics.status import Status, first_failure, flag, outcome
from ..numerics.trees import as_float, compiled
from .arguments import as_prior, check, underflow
from .chain import Chain, read_chain
from .estimates import Estimate
from .paths import Paths, Stepper, Steps, as_paths, per_probability
from .sampler import Sample, Sampler
from .steps import run_status, steps_for


class BackwardMap(eqx.Module):
    """The outcome of `backward_map`. Each `Estimate` has a `value` and a `standard_error`.

    Attributes:
        y0: The backward map at each state. Its mean under ν is 1, and under μ is 1 + `chi2`.
        v0: The martingale part of its BSDE at time 0: how y0 responds to each component of a
            whitened increment. At a later time, restart from the two filters there.
        variance: The variance of y0 under ν.
        chi2: The χ² of the two filters at the horizon, averaged under μ.
        jensen_bound: The same average under ν, which `variance` does not exceed.
        key_estimate: √(variance · initial_chi2), which `chi2` does not exceed.
        initial_chi2: The χ² of μ against ν.
        status: A `Status` code. After a failure the figures are NaN.
    """

    y0: Estimate
    v0: Estimate
    variance: Estimate
    chi2: Estimate
    jensen_bound: Estimate
    key_estimate: Float[Array, "*batch"]
    initial_chi2: Float[Array, "*batch"]
    status: Int[Array, "*batch"]


def backward_map(
    model: Model,
    true_prior: Any,
    horizon: Any = 1.0,
    *,
    key: Any,
    paths: int = 4096,
    steps: int | None = None,
    throw: bool = True,
) -> BackwardMap:
    """What the filters' mismatch at the horizon says of the first state, and the bounds it gives.

    Args:
        model: A `JumpProcess` observed through `Increments`. Its prior is the wrong one, ν.
        true_prior: μ, as probabilities or a `Categorical`. It must vanish where ν does.
        horizon: The time T.
        key: A random key.
        paths: The least number of observation paths.
        steps: The number of time steps. By default it follows the rates and the sensor.
        throw: Whether a failure raises `FilterError`, where it is not traced.

    Example:
        >>> model = jf.zoo.hidden_markov([[-1.0, 1.0], [2.0, -2.0]], [2.0, 0.0], [0.5, 0.5])
        >>> found = jf.stability.backward_map(model, [0.9, 0.1], 0.2, key=jax.random.key(0))
        >>> bool(found.variance.value < found.jensen_bound.value)
        True
    """
    true_prior = as_prior(true_prior, model)
    chain, truth = read_pair(model, true_prior, "backward_map")
    horizon, count = as_float(horizon, "horizon", scalar=True), as_paths(paths)
    found = _backward_map(chain, truth, horizon, key, count, steps_for(chain, horizon, steps))
    if throw:
        check(found.status, model, true_prior)
    return found


def read_pair(model: Model, true_prior: Categorical, user: str) -> tuple[Chain, Float[Array, " k"]]:
    """The chain, with a status that covers both priors, and the true prior."""
    return _with_truth(read_chain(model, user), true_prior)


@compiled
def _with_truth(chain: Chain, truth: Categorical) -> tuple[Chain, Array]:
    probs = truth.probs.astype(chain.prior.dtype)
    outside = flag(jnp.any((probs > 0) & (chain.prior == 0)), Status.NOT_DOMINATED)
    status = first_failure(chain.status, truth.status(), outside)
    return chain._replace(status=status), probs / probs.sum()


def deviations(prior: Float[Array, " k"]) -> Float[Array, "k k"]:
    """The directions from the prior to each point mass."""
    return jnp.eye(len(prior), dtype=prior.dtype) - prior[None]


def mismatch(paths: Paths, mix: Float[Array, " directions"]) -> tuple[Array, Array]:
    """γ - 1 and χ² on each path. `mix` of the directions leads to the last filter's prior."""
    terms = jnp.moveaxis(paths.tangents * mix[None, :, None], 1, 0)
    evidence = per_probability(paths.weights[-1], paths.weights[1])[None]
    # The tangents hold a small difference that subtraction would lose, unless they cancel too.
    small = leading_sum(jnp.abs(terms)) < evidence * paths.own
    precise = per_probability(leading_sum(terms), jnp.where(small, evidence, 1))
    difference = jnp.where(small, precise, paths.probs[:, -1] - paths.own)
    excess = per_probability(difference, paths.own)
    return excess, leading_sum(difference * excess)


def map_terms(paths: Paths, change: Float[Array, " k"]) -> Float[Array, "k n"]:
    """What each path adds to y₀ - 1, if it carries the `deviations`, and `change` is μ - ν."""
    return leading_sum(paths.tangents * mismatch(paths, change)[0][:, None])


def sample_map(sampler: Sampler, truth: Float[Array, " k"]) -> Sample:
    """With the sums of y₀ - 1, and of χ² under ν and under μ."""
    change = truth - sampler.prior

    def reduce(paths: Paths) -> tuple[Array, Array]:
        chi2s = sampler.by_island(paths.weights[1:] * mismatch(paths, change)[1][None]).sum(-1)
        return sampler.weighted(paths, map_terms(paths, change)), chi2s

    return sampler.run(deviations(sampler.prior), reduce, truth)


def tilted(laws: Float[Array, "n k"], levels: Float[Array, "k m"], z: Array) -> Array:
    """Each law after an instantaneous increment `z`."""
    masses = laws * jnp.exp(matvec(levels, z))[None]
    return masses / masses.sum(1, keepdims=True)


def map_variance(prior: Float[Array, " k"], sample: Sample) -> Estimate:
    """The variance of y₀ under the prior, with the error of its linearisation."""
    sums = sample.sums[0]
    linear = sample.mean(matvec(sums.T, prior * sample.mean(sums).value))
    return Estimate(linear.value, 2 * linear.standard_error)


@compiled
def _backward_map(
    chain: Chain, truth: Array, horizon: Array, key: PRNGKeyArray, count: int, steps: Steps
) -> BackwardMap:
    horizon, key = horizon.astype(truth.dtype), stream(key, Stream.STABILITY)
    stepper = Stepper(chain, horizon, steps)

    def after(z: Array) -> tuple[tuple[Array, Array], Sample]:
        priors = tilted(jnp.stack([chain.prior, truth]), chain.centred_levels, z)
        sample = sample_map(Sampler(stepper, priors[0], key, count), priors[1])
        excess = sample.mean(sample.sums[0]).value
        return (sample.sums[0] - excess[:, None] * sample.masses[None], excess), sample

    (residuals, slopes), sample = jax.jacfwd(after, has_aux=True)(jnp.zeros_like(chain.levels[0]))
    (sums, chi2s), variance = sample.sums, map_variance(chain.prior, sample)
    excess, initial = sample.mean(sums), chi_squared(truth, chain.prior)
    figures = (
        Estimate(1 + excess.value, excess.standard_error),
        Estimate(slopes, sample.mean(residuals.mT).standard_error),
        variance,
        sample.mean(chi2s[1]),
        sample.mean(chi2s[0]),
        safe_sqrt(variance.value) * safe_sqrt(initial),
        initial,
    )
    status = first_failure(
        run_status(chain, horizon, steps, figures),
        underflow(variance.value + (initial == 0).astype(initial.dtype)),
    )
    return outcome(BackwardMap, figures, status)
