"""How the variance of the backward map decays: its dissipation, and the cumulative constant."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..metrics import chi_squared
from ..models import Model
from ..numerics.loops import map_in_chunks
from ..numerics.random import Stream, row_keys, split, stream
from ..numerics.status import poison
from ..numerics.trees import as_count, as_float, compiled
from .backward import (
    as_prior,
    deviations,
    map_sums,
    map_totals,
    map_variance,
    mismatch,
    read_pair,
    tilted,
)
from .chain import Chain, check
from .information import Sampler
from .paths import Estimate, Paths, Stepper, Steps, as_paths, pair_sums
from .steps import run_status, steps_for

_TIMES = 4
# A plain average costs so much less than a nested one that it takes this many times the paths.
_PLAIN_PATHS = 32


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

    At four Gauss-Legendre times on each of `paths` paths, Y and V come from two independent runs
    of `inner` paths, whose product stands for each square. The other arguments are those of
    `backward_map`.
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
            y = map_sums(Stepper.over(chain, left, steps).follow(start, steps, key))[0].sum(1)
            return y / inner, y / inner

        return jax.jacfwd(excess, has_aux=True)(jnp.zeros_like(chain.levels[0]))[::-1]

    def integrands(inputs: tuple[Array, PRNGKeyArray]) -> Array:
        t, (outer_key, inner_key) = inputs[0], split(inputs[1])
        start = Paths.start(priors, priors[:0], outer)
        paths = Stepper.over(chain, t, steps).follow(start, steps, outer_key)

        def along(index: Array) -> Array:
            filters, keys = paths.probs[:, 1:, index].T, row_keys(inner_key, 2 * index, 2)
            y, v = jax.vmap(lambda key: solution(filters, horizon - t, key))(keys)
            products = chain.carre_du_champ(y[0], y[1]), jnp.sum(v[0] * v[1], axis=1)
            return jnp.sum(filters[:1] * jnp.stack(products), axis=1)

        size = 16 * inner * (len(truth) + 3) * len(truth) * (1 + chain.levels.shape[1])
        values = map_in_chunks(along, jnp.arange(outer, dtype=jnp.int32), size)
        return pair_sums(paths.weights[1:2] * values.T)

    nodes, weights = (jnp.asarray(x, truth.dtype) for x in np.polynomial.legendre.leggauss(_TIMES))
    parts = lax.map(integrands, (horizon * (nodes + 1) / 2, split(key, _TIMES)))
    parts = horizon / 2 * jnp.sum(weights[:, None, None] * parts, axis=0)

    sums, totals, chi2s, spread = _plain(chain, truth, horizon, plain_key, outer, steps)
    excess = sums.sum(1, keepdims=True) / totals.sum()
    linearised = jnp.sum(chain.prior[:, None] * excess * (2 * sums - excess * totals[None]), axis=0)
    pairs = jnp.full_like(parts[0], 2)
    figures = (
        Estimate.of(chi2s[0] - linearised, totals),
        *(Estimate.of(part, pairs) for part in (parts.sum(0), *parts)),
    )
    status = run_status(chain, horizon, steps, spread, figures)
    return Dissipation(*poison(figures, status != 0), status)


def _plain(
    chain: Chain, truth: Array, horizon: Array, key: PRNGKeyArray, outer: int, steps: Steps
) -> tuple[Array, ...]:
    stepper = Stepper.over(chain, horizon, steps)
    return map_totals(Sampler(stepper, chain.prior, steps, key, _PLAIN_PATHS * outer), truth)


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
    plain_key, whole_key, key = split(stream(key, Stream.STABILITY), 3)
    each = 16 * -(-steps // (16 * periods))
    stepper = Stepper.over(chain, tau, each)

    def kept_by(sampler: Sampler) -> Array:
        # A belief on one state has no constant, and contributes none.
        kept = sampler.share()
        return jnp.where((kept > 0) & (kept < 1), kept, 1)

    def period(paths: Paths, key: PRNGKeyArray) -> tuple[Paths, Array]:
        outer_key, inner_key = split(key)

        def along(index: Array) -> Array:
            key = jax.random.fold_in(inner_key, index)
            return kept_by(Sampler(stepper, paths.own[:, index], each, key, inner))

        size = 8 * inner * (len(truth) + 1) * len(truth)
        kept = map_in_chunks(along, jnp.arange(outer, dtype=jnp.int32), size)
        return stepper.follow(paths, each, outer_key), jnp.log(kept)

    paths, logs = lax.scan(period, Paths.start(priors, priors[:0], outer), split(key, periods))
    weights, logs, horizon = paths.weights[1], logs.sum(0), periods * tau
    sums, totals, chi2s, spread = _plain(chain, truth, horizon, plain_key, outer, steps)
    whole = Stepper.over(chain, horizon, steps)
    kept = kept_by(Sampler(whole, chain.prior, steps, whole_key, _PLAIN_PATHS * outer))
    figures = (
        Estimate.of(pair_sums(-weights * logs / tau), pair_sums(weights)),
        map_variance(chain.prior, sums, totals),
        Estimate.of(pair_sums(weights * jnp.exp(logs) * mismatch(paths)[1]), pair_sums(weights)),
        Estimate.of(chi2s[1], totals),
    )
    status = run_status(chain, horizon, steps, spread, figures)
    bound = kept * bound_factor(truth, chain.prior)
    return VarianceDecay(*poison((*figures, bound), status != 0), status)


def bound_factor(truth: Float[Array, " k"], prior: Float[Array, " k"]) -> Float[Array, ""]:
    """χ²₀ / min(μ / ν), which times exp(-T c) bounds E^μ χ²_T."""
    ratios = jnp.where(prior > 0, truth / jnp.where(prior > 0, prior, 1), jnp.inf)
    return chi_squared(truth, prior) / ratios.min()
