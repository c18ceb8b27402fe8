"""Distances between two laws on the same points.

Each takes two arrays of probabilities along the last axis, or two beliefs that have `weights`,
and broadcasts over the other axes. Points where both laws vanish are skipped. χ² and KL also take
two single Gaussians.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..distributions import Gaussian
from ..distributions.weighted import AbstractWeighted
from ..numerics.linalg import (
    cholesky,
    diagonal,
    identity_like,
    invert_lower,
    matvec,
    sandwich,
    short_sum,
)
from ..numerics.trees import as_float, cast, float_type, known_integer

# Within this relative difference, the terms of KL come from their series.
_CLOSE = 0.01


def chi_squared(p: Any, q: Any) -> Float[Array, "*batch"]:
    """Σ (p - q)² / q. It is infinite if q vanishes where p does not."""
    if isinstance(p, Gaussian) and isinstance(q, Gaussian):
        return _between_gaussians(p, q)[0]
    p, q = _pair(p, q)
    terms = (p - q) * ((p - q) / jnp.where(q == 0, 1, q))
    return short_sum(jnp.where((q == 0) & (p > 0), jnp.inf, terms))


def kl_divergence(p: Any, q: Any) -> Float[Array, "*batch"]:
    """Σ p log(p / q), accurate however close the laws. It is infinite if q is 0 and p not."""
    if isinstance(p, Gaussian) and isinstance(q, Gaussian):
        return _between_gaussians(p, q)[1]
    p, q = _pair(p, q)
    both = (p != 0) & (q != 0)
    above, below = jnp.where(both, p, 1), jnp.where(both, q, 1)
    close = jnp.abs(above - below) < _CLOSE * below
    # Each term of Σ p log(p / q) - p + q is non-negative, so nothing cancels between them.
    excess = jnp.where(close, above - below, 0) / below
    series = below * excess**2 * sum((-excess) ** k / ((k + 1) * (k + 2)) for k in range(7))
    logs = _log_ratio(above, below)
    terms = jnp.where(close, series, above * logs - (above - below))
    return short_sum(jnp.where(both, terms, jnp.where(p > 0, jnp.inf, q + p)))


def total_variation(p: Any, q: Any) -> Float[Array, "*batch"]:
    """½ Σ |p - q|.

    Example:
        >>> print(f"{jf.metrics.total_variation([0.5, 0.5], [0.9, 0.1]):.1f}")
        0.4
    """
    p, q = _pair(p, q)
    return short_sum(jnp.abs(p - q)) / 2


def l2_distance(p: Any, q: Any, f: Any) -> Float[Array, "*batch"]:
    """|p(f) - q(f)|², for the values of `f` at each point: a vector, or a matrix of rows."""
    p, q = _pair(p, q)
    f = as_float(f, "f").astype(p.dtype)
    if f.ndim not in (1, 2) or len(f) != p.shape[-1]:
        raise ValueError(f"`f` needs a row for each of {p.shape[-1]} points; got shape {f.shape}.")
    return short_sum(jnp.tensordot(p - q, f.reshape(len(f), -1), 1, precision="highest") ** 2)


def hilbert_distance(p: Any, q: Any) -> Float[Array, "*batch"]:
    """max log(p / q) - min log(p / q), at any normalisation. Infinite if the supports differ."""
    p, q = _pair(p, q)
    both = (p != 0) & (q != 0)
    above, below = jnp.where(both, p, 1), jnp.where(both, q, 1)
    logs = _log_ratio(above, below)
    width = jnp.where(both, logs, -jnp.inf).max(-1) - jnp.where(both, logs, jnp.inf).min(-1)
    return jnp.where(jnp.any((p == 0) != (q == 0), axis=-1), jnp.inf, jnp.maximum(width, 0))


def _between_gaussians(p: Gaussian, q: Gaussian) -> tuple[Array, Array]:
    """χ² and KL. They are NaN if the second covariance is singular."""
    if p.mean.shape != q.mean.shape or p.mean.ndim != 1:
        raise ValueError(
            f"`p` and `q` must be single Gaussians of one size; got means of shapes {p.mean.shape} "
            f"and {q.mean.shape}. For stacks, use jax.vmap."
        )
    p, q = cast((p, q), float_type(p, q))
    whitener = invert_lower(cholesky(q.cov))
    shift, excess = matvec(whitener, p.mean - q.mean), sandwich(whitener, p.cov - q.cov)
    changes = jnp.linalg.eigvalsh(excess) if len(excess) > 1 else excess[0]
    # The changes keep the digits of close covariances, and the factors those of distant ones.
    close = changes.min() > -0.5
    mild = jnp.where(close, changes, 0)
    log_det = 2 * short_sum(jnp.log(diagonal(cholesky(p.cov)) * diagonal(whitener)))
    log_det = jnp.where(jnp.isnan(log_det), -jnp.inf, log_det)
    loss = jnp.where(close, short_sum(mild - jnp.log1p(mild)), short_sum(changes) - log_det)
    pulled = matvec(invert_lower(cholesky(identity_like(excess) - excess)), shift)
    spread = loss - short_sum(changes + jnp.log1p(-changes))
    chi2 = jnp.expm1(short_sum(pulled**2) + spread / 2)
    return jnp.where(changes.max() >= 1, jnp.inf, chi2), (short_sum(shift**2) + loss) / 2


def _log_ratio(above: Array, below: Array) -> Array:
    """The quotient keeps every digit of close values, and the difference cannot overflow."""
    apart = jnp.log(above) - jnp.log(below)
    near = jnp.abs(apart) < 1
    return jnp.where(near, jnp.log(jnp.where(near, above, below) / below), apart)


def _pair(p: Any, q: Any) -> tuple[Array, Array]:
    if isinstance(p, AbstractWeighted) and isinstance(q, AbstractWeighted):
        alike = p.nodes.shape[-2:] == q.nodes.shape[-2:]
        if not alike or known_integer(jnp.any(p.nodes != q.nodes)):
            raise ValueError("`p` and `q` must lie on the same points.")
    p, q = (
        law.weights if isinstance(law, AbstractWeighted) else as_float(law, name)
        for name, law in [("p", p), ("q", q)]
    )
    if min(p.ndim, q.ndim) < 1 or p.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"`p` and `q` must end in axes of one length; got {p.shape} and {q.shape}."
        )
    first, second = jnp.broadcast_arrays(*cast((p, q), float_type(p, q)))
    return first, second
