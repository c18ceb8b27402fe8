"""Answers found without any filtering recursion, and small models that several tests share."""

from types import SimpleNamespace

import jax
import numpy as np
from scipy import linalg, stats

import jaxfilter as jf


def joint_gaussian(system, ys):
    """Filtered moments and likelihood terms, by conditioning the joint law of all the rows.

    F, Q and b may have a leading time axis, whose entry k leads into row k; H, R and c likewise.
    """
    ys = np.reshape(ys, (len(ys), -1))
    (length, m), d = ys.shape, len(system.mean)

    def over_time(name, shape):
        return np.broadcast_to(getattr(system, name, 0.0), (length, *shape))

    F, Q, b = over_time("F", (d, d)), over_time("Q", (d, d)), over_time("b", (d,))
    H, R, c = over_time("H", (m, d)), over_time("R", (m, m)), over_time("c", (m,))
    lags = np.eye(length * d)
    for k in range(1, length):
        lags[k * d : (k + 1) * d, (k - 1) * d : k * d] = -F[k]
    unroll, design = np.linalg.inv(lags), linalg.block_diag(*H)
    mean = unroll @ np.concatenate([system.mean, *b[1:]])
    cov = unroll @ linalg.block_diag(system.cov, *Q[1:]) @ unroll.T
    residual = (ys - c).ravel() - design @ mean
    data_cov = design @ cov @ design.T + linalg.block_diag(*R)

    means, covs, totals = [], [], [0.0]
    for k in range(length):
        seen, state = np.flatnonzero(~np.isnan(residual[: (k + 1) * m])), slice(k * d, (k + 1) * d)
        block, cross = data_cov[np.ix_(seen, seen)], cov[state] @ design[seen].T
        means.append(mean[state] + cross @ np.linalg.solve(block, residual[seen]))
        covs.append(cov[state, state] - cross @ np.linalg.solve(block, cross.T))
        totals.append(
            stats.multivariate_normal.logpdf(residual[seen], cov=block) if len(seen) else 0
        )
    covs = np.array(covs)
    return SimpleNamespace(
        mean=np.array(means),
        cov=covs,
        var=np.diagonal(covs, axis1=1, axis2=2),
        log_likelihoods=np.diff(totals),
        log_likelihood=totals[-1],
    )


def enumerate_paths(prior, transitions, likelihoods):
    """The last filtered law and the log-likelihood of a finite chain, from every path's weight."""
    weights = np.asarray(prior) * likelihoods[0]
    for transition, likelihood in zip(transitions, likelihoods[1:], strict=True):
        weights = weights[..., None] * transition * likelihood
    last = weights.reshape(-1, len(prior)).sum(axis=0)
    return last / last.sum(), np.log(last.sum())


def central_difference(f, x, step=1e-5):
    x = np.asarray(x, float)
    shifts = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(f(x + shift) - f(x - shift)) / (2 * step) for shift in shifts], x.shape)


def assert_mean_near(samples, expected, bias=0.0):
    """Independent estimates agree with `expected` within 4.5 standard errors, plus a known bias."""
    samples = np.asarray(samples)
    error = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    np.testing.assert_array_less(
        np.abs(samples.mean(axis=0) - expected), 4.5 * error + bias + 1e-12
    )


def random_system(seed, d, m, noise_rank=None):
    rng = np.random.default_rng(seed)

    def covariance(size, rank):
        root = rng.normal(size=(size, rank))
        return root @ root.T / rank

    F = rng.normal(size=(d, d))
    return SimpleNamespace(
        mean=rng.normal(size=d),
        cov=covariance(d, 2 * d),
        F=0.8 * F / np.abs(np.linalg.eigvals(F)).max(),
        Q=0.3 * covariance(d, noise_rank or 2 * d),
        H=rng.normal(size=(m, d)) / np.sqrt(d),
        R=covariance(m, 2 * m) + 0.2 * np.eye(m),
    )


def as_model(system):
    return jf.Model(
        jf.Gaussian(system.mean, system.cov),
        jf.LinearDynamics(system.F, system.Q, offset=getattr(system, "b", None)),
        jf.LinearObservation(system.H, system.R, offset=getattr(system, "c", None)),
    )


def random_walk(level=1.0, noise=1.0):
    return jf.zoo.local_level(level, noise, prior_mean=0.0, prior_variance=1.0)


def noise_data(seed, length, m, missing=0.0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random((length, m)) < missing, np.nan, rng.normal(size=(length, m)))


def assert_lowers(fn, *arguments):
    program = jax.export.export(jax.jit(fn), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    assert "callback" not in program
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert [line for line in products if "HIGHEST" not in line] == []
