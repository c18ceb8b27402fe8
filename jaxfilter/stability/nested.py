"""How the variance of the backward map decays: its dissipation, and the cumulative constant."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..metrics import chi_squared
from ..models import Model
from ..numerics.loops import any_in_batch, map_in_chunks
from ..numerics.random import Stream, row_keys, split, stream
from ..numerics.status import Status, first_failure, flag, outcome
from ..numerics.trees import as_count, as_float, compiled
from .arguments import as_prior, check
from .backward import deviations, map_terms, map_variance, mismatch, read_pair, sample_map, tilted
from .chain import Chain
from .estimates import Estimate
from .paths import Paths, Stepper, Steps, as_paths, pair_sums
from .sampler import Sample, Sampler
from .steps import run_status, steps_for

# The quadrature takes about √steps times, or if they are traced serves up to this many.
_TRACED_STEPS = 96
# A plain average costs so much less than a nested one that it takes this many times the paths.
_PLAIN_PATHS = 32
# Outer paths are not resampled, so they serve only where the plain ones seldom have to be.
_MOST_RESAMPLINGS = 1.0


class Dissipation(eqx.Module):
    """The two sides of E^ν χ²_T - var_ν(y₀) = ∫ E^ν π(ΓY + |V|²) dt, each an `Estimate`.

    Attributes:
        loss: The left side.
        dissipated: The right side.
        by_jumps: Its part from ΓY, which the state's own noise dissipates.
        by_observations: Its part from |V|².
        status: A `Status` code. After a failure the figures are NaN.
    """

    loss: Estimate
    dissipated: Estimate
    by_jumps: Estimate
    by_observations: Estimate
    status: Int[Array, "*batch"]


class VarianceDecay(eqx.Module):
    """The outcome of `variance_decay`. The first four are each an `Estimate`.

    Attributes:
        cumulative_constant: The mean of C, the sum of the filter's constant at the start of each
            period.
        variance: The variance of the backward map under ν.
        variance_bound: E^ν[exp(-τC) χ²_T], which `variance` does not exceed.
        chi2: E^μ χ²_T.
        chi2_bound: exp(-T c(T)) χ²₀ / min(μ / ν), which `chi2` does not exceed.
        status: A `Status` code. After a failure the figures are NaN.
    """

    cumulative_constant: Estimate
    variance: Estimate
    variance_bound: Estimate
    chi2: Estimate
    chi2_bound: Float[Array, "*batch"]
    status: Int[Array, "*batch"]


def dissipation(
    model: Model,
    true_prior: Any,
    horizon: Any = 1.0,
    *,
    key: Any,
    paths: int = 512,
    inner: int = 64,
    steps: int | None = None,
    throw: bool = True,
) -> Dissipation:
    """Where the variance goes, along the BSDE (Y, V) that runs back from γ to the backward map.

    At five or more Gauss-Legendre times on each of `paths` paths, Y and V come from two
    independent runs of `inner` paths, whose product stands for each square. The other arguments are
    those of `backward_map`.
    """
    true_prior, horizon = as_prior(true_prior, model), as_float(horizon, "horizon", scalar=True)
    chain, truth = read_pair(model, true_prior, "dissipation")
    counts = as_paths(paths), as_paths(inner, "inner")
    found = _dissipation(chain, truth, horizon, key, *counts, steps_for(chain, horizon, steps))
    if throw:
        check(found.status, model, true_prior)
    return found


@compiled
def _dissipation(
    chain: Chain, truth: Array, horizon: Array, key: Any, outer: int, inner: int, steps: Steps
) -> Dissipation:
    horizon, priors = horizon.astype(truth.dtype), jnp.stack([chain.prior, truth])
    plain_key, key = split(stream(key, Stream.STABILITY))

    def solution(filters: Array, left: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        """Y - 1 and V, given the two filters and the time that is left."""

        def excess(z: Array) -> tuple[Array, Array]:
            laws = tilted(filters, chain.centred_levels, z)
            start = Paths.start(laws, deviations(laws[0]), inner)
            # Not normalised by so few weights, which would be biased.
            paths = Stepper(chain, left, steps).follow(start, key)
            y = jnp.mean(paths.weights[1:2] * map_terms(paths, laws[1] - laws[0]), axis=1)
            return y, y

        return jax.jacfwd(excess, has_aux=True)(jnp.zeros_like(chain.levels[0]))[::-1]

    def integrands(inputs: tuple[Array, PRNGKeyArray]) -> Array:
        t, (outer_key, inner_key) = inputs[0], split(inputs[1])
        start = Paths.start(priors, priors[:0], outer)
        paths = Stepper(chain, t, steps).follow(start, outer_key)

        def along(index: Array) -> Array:
            filters, keys = paths.probs[:, 1:, index].T, row_keys(inner_key, 2 * index, 2)
            y, v = jax.vmap(lambda key: solution(filters, horizon - t, key))(keys)
            products = chain.carre_du_champ(y[0], y[1]), jnp.sum(v[0] * v[1], axis=1)
            return jnp.sum(filters[:1] * jnp.stack(products), axis=1)

        size = 16 * inner * (len(truth) + 3) * len(truth) * (1 + chain.levels.shape[1])
        values = map_in_chunks(along, jnp.arange(outer, dtype=jnp.int32), size)
        return pair_sums(paths.weights[1:2] * values.T)

    count = math.isqrt(max(steps if isinstance(steps, int) else _TRACED_STEPS, 32))
    nodes, weights = (jnp.asarray(x, truth.dtype) for x in np.polynomial.legendre.leggauss(count))

    def integrals() -> Array:
        parts = lax.map(integrands, (horizon * (nodes + 1) / 2, split(key, count)))
        return horizon / 2 * jnp.sum(weights[:, None, None] * parts, axis=0)

    sample = sample_map(_plain(chain, horizon, plain_key, outer, steps), truth)
    coarse = flag(not isinstance(steps, int) and steps > _TRACED_STEPS, Status.TOO_FEW_STEPS)
    refused = first_failure(run_status(chain, horizon, steps, ()), coarse, _nesting_status(sample))
    parts = _unless(refused, integrals, jnp.zeros((2, outer // 2), truth.dtype))
    sums, chi2s = sample.sums
    excess = sample.mean(sums).value[:, None]
    linearised = chain.prior[:, None] * excess * (2 * sums - excess * sample.masses[None])
    pairs = jnp.full_like(parts[0], 2)
    figures = (
        sample.mean(chi2s[0] - linearised.sum(0)),
        *(Estimate.of(part, pairs) for part in (parts.sum(0), *parts)),
    )
    status = first_failure(refused, run_status(chain, horizon, steps, figures))
    return outcome(Dissipation, figures, status)


def _plain(chain: Chain, horizon: Array, key: PRNGKeyArray, outer: int, steps: Steps) -> Sampler:
    return Sampler(Stepper(chain, horizon, steps), chain.prior, key, _PLAIN_PATHS * outer)


def _unless(refused: Array, work: Callable[[], Array], otherwise: Array) -> Array:
    return lax.cond(any_in_batch(refused == 0), work, lambda: otherwise)


def _nesting_status(sample: Sample) -> Int[Array, ""]:
    return flag(sample.resamplings.mean() > _MOST_RESAMPLINGS, Status.RARE_PATHS)


def variance_decay(
    model: Model,
    true_prior: Any,
    tau: Any = 1.0,
    periods: int = 1,
    *,
    key: Any,
    paths: int = 512,
    inner: int = 256,
    steps: int | None = None,
    throw: bool = True,
) -> VarianceDecay:
    """The bounds that the filter's Poincaré constant puts on forgetting by T = `periods` · `tau`.

    The constant is evaluated at the filter's own belief at the start of each period, on each of
    `paths` paths, from `inner` more. `steps` cover the whole of T. The other arguments are those
    of `backward_map`.
    """
    true_prior, tau = as_prior(true_prior, model), as_float(tau, "tau", scalar=True)
    chain, truth = read_pair(model, true_prior, "variance_decay")
    periods = as_count(periods, "periods")
    counts = periods, as_paths(paths), as_paths(inner, "inner")
    found = _variance_decay(chain, truth, tau, key, *counts, steps_for(chain, periods * tau, steps))
    if throw:
        check(found.status, model, true_prior)
    return found


@compiled
def _variance_decay(
    chain: Chain,
    truth: Array,
    tau: Array,
    key: Any,
    periods: int,
    outer: int,
    inner: int,
    steps: Steps,
) -> VarianceDecay:
    tau, priors = tau.astype(truth.dtype), jnp.stack([chain.prior, truth])
    plain_key, key = split(stream(key, Stream.STABILITY))
    each = 16 * -(-steps // (16 * periods))
    stepper = Stepper(chain, tau, each)

    def log_share(sampler: Sampler) -> Array:
        # A belief on one state has no constant, and contributes none.
        value = sampler.log_share()[0]
        return jnp.where(jnp.isfinite(value), value, 0)

    def period(paths: Paths, key: PRNGKeyArray) -> tuple[Paths, Array]:
        outer_key, inner_key = split(key)

        def along(index: Array) -> Array:
            key = jax.random.fold_in(inner_key, index)
            return log_share(Sampler(stepper, paths.own[:, index], key, inner))

        size = 8 * inner * (len(truth) + 1) * len(truth)
        logs = map_in_chunks(along, jnp.arange(outer, dtype=jnp.int32), size)
        return stepper.follow(paths, outer_key), logs

    def nested() -> Array:
        start = Paths.start(priors, priors[1:] - priors[:1], outer)
        paths, logs = lax.scan(period, start, split(key, periods))
        return jnp.stack(
            [paths.weights[1], logs.sum(0), mismatch(paths, jnp.ones(1, tau.dtype))[1]]
        )

    horizon = periods * tau
    plain = _plain(chain, horizon, plain_key, outer, steps)
    sample = sample_map(plain, truth)
    refused = first_failure(run_status(chain, horizon, steps, ()), _nesting_status(sample))
    weights, logs, chi2s = _unless(refused, nested, jnp.zeros((3, outer), tau.dtype))
    figures = (
        Estimate.of(pair_sums(-weights * logs / tau), pair_sums(weights)),
        map_variance(chain.prior, sample),
        Estimate.of(pair_sums(weights * jnp.exp(logs) * chi2s), pair_sums(weights)),
        sample.mean(sample.sums[1][1]),
    )
    status = first_failure(refused, run_status(chain, horizon, steps, figures))
    bound = jnp.exp(log_share(plain)) * bound_factor(truth, chain.prior)
    return outcome(VarianceDecay, (*figures, bound), status)


def bound_factor(truth: Float[Array, " k"], prior: Float[Array, " k"]) -> Float[Array, ""]:
    """χ²₀ / min(μ / ν), which times exp(-T c) bounds E^μ χ²_T."""
    ratios = jnp.where(prior > 0, truth / jnp.where(prior > 0, prior, 1), jnp.inf)
    return chi_squared(truth, prior) / ratios.min()
