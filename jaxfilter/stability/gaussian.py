"""The Poincaré constant of the Kalman-Bucy filter.

Let B₂ be the share of the prior's covariance that the observations explain, and B₁ the share that
they explain together with the last state. On Hermite polynomials of degree k, the filter keeps
B₁ ⊗ … ⊗ B₁ - B₂ ⊗ … ⊗ B₂ of a variance. The worst degree need not be the first.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..models import Model
from ..numerics.linalg import (
    clipped_root,
    epsilon,
    identity_like,
    inverse_root,
    matmul,
    sandwich,
    whitening,
)
from ..numerics.riccati import riccati_flow
from ..numerics.status import Status, first_failure, flag, outcome, raise_if_failed
from ..numerics.trees import as_count, as_float, compiled, is_traced
from .arguments import horizon_status
from .linear import Linear, read_linear
from .quotients import (
    extreme_eigenvalue,
)

_MOST_MONOMIALS, _MOST_DEGREES = 1200, 300


class GaussianConstant(eqx.Module):
    """The Poincaré constant of a linear Gaussian model.

    Attributes:
        value: The constant c; if `degree` was given, that of polynomials up to it, which is at
            least c.
        linear: The constant of linear functions alone, which governs an error in the prior's mean.
        lower_bound: A number that c is not below. It equals `value` unless `degree` was too low.
        degree: The degree of the extremal polynomial.
        status: A `Status` code. After a failure the figures are NaN.
    """

    value: Float[Array, "*batch"]
    linear: Float[Array, "*batch"]
    lower_bound: Float[Array, "*batch"]
    degree: Int[Array, "*batch"]
    status: Int[Array, "*batch"]

    @property
    def standard_error(self) -> Float[Array, "*batch"]:
        return 0 * lax.stop_gradient(self.value)


def linear_gaussian(
    model: Model, tau: Any = 1.0, *, degree: int | None = None, throw: bool = True
) -> GaussianConstant:
    """The exact constant of a `LinearSDE` with a Gaussian prior and a linear sensor.

    Args:
        model: The model, observed through `Increments`.
        tau: The horizon.
        degree: The highest degree of polynomial to try. By default degrees are tried until no
            higher one can matter. A traced model of several components needs it.
        throw: Whether a failure raises `FilterError`, where it is not traced.

    Example:
        >>> sensor = jf.Increments(jf.LinearObservation(1.5, 1.0))
        >>> model = jf.Model(jf.Gaussian(0.0, 1.0), jf.LinearSDE(-0.25, 0.5**0.5), sensor)
        >>> found = jf.stability.closed_forms.linear_gaussian(model, 0.5)
        >>> print(f"{found.value:.3f} at degree {found.degree}; linear {found.linear:.3f}")
        1.818 at degree 2; linear 2.303
    """
    system, tau = read_linear(model, "linear_gaussian"), as_float(tau, "tau", scalar=True)
    shares, size = _shares(system, tau), len(system.drift)
    if degree is not None:
        degree = as_count(degree, "degree")
        if not _affordable(size, degree):
            raise ValueError(
                f"`degree` may be up to {_MOST_DEGREES} and have up to {_MOST_MONOMIALS:,} "
                f"monomials; got {degree} in {size} components."
            )
        best = _best_among(shares, tuple(range(1, degree + 1)))
    elif size == 1:
        best = None
    elif is_traced(known := lax.stop_gradient(shares)):
        raise ValueError(
            "The model is traced, so the degree cannot be searched for. Call "
            "closed_forms.linear_gaussian(model, tau, degree=...)."
        )
    else:
        best = _search(known)
        best = _best_among(shares, (int(best[1]),)) if is_traced(shares) else best
    found = _constant(shares, tau, best, degree)
    if throw:
        raise_if_failed(found.status)
    return found


class _Shares(NamedTuple):
    """Where the prior is standard: B₂, B₁ - B₂, and for its own digits I - B₂.

    `tied` says that the last state fixes some direction of the first, which makes c zero.
    """

    observed: Float[Array, "d d"]
    extra: Float[Array, "d d"]
    left: Float[Array, "d d"]
    tied: Array
    status: Int[Array, ""]


@compiled
def _shares(system: Linear, tau: Array) -> _Shares:
    drift, intensity, sensor, root, status = system
    flow = riccati_flow(drift.T, matmul(sensor.T, sensor), intensity, tau.astype(drift.dtype))
    information = sandwich(root.T, flow.reach)
    shrink = inverse_root(identity_like(information) + information)
    carried, left = matmul(matmul(flow.transition.T, root), shrink), matmul(shrink, shrink.T)
    link = matmul(whitening(clipped_root(flow.cost + matmul(carried, carried.T))), carried)
    correlations = matmul(link.T, link)
    tied = extreme_eigenvalue(correlations, -1)[0] >= 1 - 64 * epsilon(link)
    status = first_failure(status, horizon_status(tau), flag(jnp.all(root == 0), Status.POINT_MASS))
    return _Shares(matmul(left, information), sandwich(shrink, correlations), left, tied, status)


def _affordable(size: int, degree: int) -> bool:
    return degree <= _MOST_DEGREES and math.comb(size + degree - 1, degree) <= _MOST_MONOMIALS


def _search(shares: _Shares) -> tuple[np.ndarray, np.ndarray]:
    """The most that any degree keeps, and that degree."""
    observed, extra = (np.nan_to_num(np.asarray(x, float)) for x in shares[:2])
    norms, best = np.asarray(_norms(shares), float), (-np.inf, 1)
    for degree, kept in enumerate(_kept_by_degree(observed, extra, np), 1):
        best = max(best, (np.linalg.eigvalsh(kept)[-1], degree))
        if shares.tied or shares.status or not _tail_bound(norms, degree + 1, np) > best[0]:
            break
        if not _affordable(len(extra), degree + 1):
            raise ValueError(
                f"Polynomials beyond degree {degree} may be forgotten more slowly, and are too "
                f"many to try. closed_forms.linear_gaussian(model, tau, degree={degree}) brackets "
                "the constant between its `lower_bound` and `value`."
            )
    return np.asarray(best[0], shares.extra.dtype), np.asarray(best[1], np.int32)


@compiled
def _best_among(shares: _Shares, degrees: tuple[int, ...]) -> tuple[Array, Array]:
    powers = itertools.islice(_kept_by_degree(shares.observed, shares.extra, jnp), max(degrees))
    values = [extreme_eigenvalue(m, -1)[0] for k, m in enumerate(powers, 1) if k in degrees]
    return jnp.stack(values).max(), jnp.asarray(degrees)[jnp.stack(values).argmax()]


@compiled
def _norms(shares: _Shares) -> Float[Array, " 3"]:
    """-log ‖B₁‖, -log ‖B₂‖ and ‖B₁ - B₂‖."""

    def fall(share: Array, rest: Array) -> Array:
        norm, gap = extreme_eigenvalue(share, -1)[0], extreme_eigenvalue(rest, 0)[0]
        tiny, small = jnp.finfo(norm.dtype).tiny ** 0.5, norm < 0.5
        gap = jnp.maximum(jnp.where(small, 0.5, gap), tiny)
        return jnp.where(small, -jnp.log(jnp.maximum(norm, tiny)), -jnp.log1p(-gap))

    observed, extra, left = shares[:3]
    falls = fall(observed + extra, left - extra), fall(observed, left)
    return jnp.stack([*falls, extreme_eigenvalue(extra, -1)[0]])


def _scalar_peak(norms: Any, least: int, xp: Any) -> tuple[Any, Any]:
    """The largest of ‖B₁ - B₂‖ (‖B₁‖ᵏ - ‖B₂‖ᵏ) / (‖B₁‖ - ‖B₂‖) over k ≥ `least`, and its k."""
    fall, faster = norms[0], xp.maximum(norms[1] - norms[0], xp.finfo(norms.dtype).eps * norms[0])
    below = xp.maximum(xp.floor(xp.log1p(faster / fall) / faster), least)
    degrees = xp.stack([below, below + 1])
    values = xp.exp(-fall * (degrees - 1)) * xp.expm1(-faster * degrees) / xp.expm1(-faster)
    return norms[2] * values.max(), degrees[xp.argmax(values)]


def _tail_bound(norms: Any, least: int, xp: Any) -> Any:
    """What the degrees from `least` on can keep."""
    return xp.minimum(xp.exp(-least * norms[0]), _scalar_peak(norms, least, xp)[0])


@compiled
def _constant(shares: _Shares, tau: Array, best: Any, highest: int | None) -> GaussianConstant:
    norms = _norms(shares)
    kept, degree = best or _scalar_peak(norms, 1, jnp)
    most = kept if highest is None else jnp.maximum(kept, _tail_bound(norms, highest + 1, jnp))
    most = jnp.where(shares.tied, 1, most)
    kept = jnp.stack([most if highest is None else kept, norms[2], most])
    rates = jnp.maximum(jnp.log(1 / kept), 0) / tau.astype(kept.dtype)
    status = first_failure(
        shares.status,
        flag(norms[2] <= 0, Status.UNDERFLOW),
        flag(jnp.isnan(rates).any(), Status.NOT_FINITE),
    )
    degree = jnp.minimum(degree, 2**30).astype(jnp.int32)
    return outcome(GaussianConstant, rates, status, degree=degree)


def _kept_by_degree(observed: Any, extra: Any, xp: Any) -> Iterator[Any]:
    """The difference of the tensor powers on symmetric tensors, built up with no subtraction."""
    kept, power = extra, observed
    for degree in itertools.count(2):
        yield kept
        lowered, weights = _lowerings(len(extra), degree)
        weights = xp.asarray(weights, extra.dtype)

        def times(
            previous: Any, factor: Any, lowered: Any = lowered, weights: Any = weights
        ) -> Any:
            rows = xp.einsum("ai,ij,aib->bja", weights, factor, previous[lowered])
            return xp.einsum("bj,bja->ab", weights, rows[lowered, np.arange(len(factor))])

        kept, power = times(kept, observed + extra) + times(power, extra), times(power, observed)


@functools.lru_cache(maxsize=64)
def _lowerings(size: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """For each monomial and variable: the monomial with one such factor less, and √(its share)."""
    choose = functools.partial(itertools.combinations_with_replacement, range(size))
    places = {term: place for place, term in enumerate(choose(degree - 1))}
    lowered = np.zeros((math.comb(size + degree - 1, degree), size), np.int32)
    shares = np.zeros(lowered.shape)
    for row, term in enumerate(choose(degree)):
        for i in set(term):
            lowered[row, i] = places[term[: term.index(i)] + term[term.index(i) + 1 :]]
            shares[row, i] = term.count(i) / degree
    return lowered, np.sqrt(shares)
