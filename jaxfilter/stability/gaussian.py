"""The Poincaré constant of the Kalman-Bucy filter.

Let B₂ be the share of the prior's covariance that the observations explain, and B₁ the share that
they explain together with the last state. On Hermite polynomials of degree k, the filter keeps
B₁ ⊗ … ⊗ B₁ - B₂ ⊗ … ⊗ B₂ of a variance. The worst degree need not be the first.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..models import Model
from ..numerics.lapack import invert
from ..numerics.linalg import clipped_root, epsilon, identity_like, matmul, sandwich, whitening
from ..numerics.riccati import riccati_flow
from ..numerics.status import Status, first_failure, flag, outcome, raise_if_failed
from ..numerics.trees import as_count, as_float, compiled, is_traced, known_integer
from .chain import extreme_eigenvalue, horizon_status
from .linear import Linear, read_linear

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
    observed, extra, status = _shares(system, tau)
    if degree is not None:
        degrees, searched = tuple(range(1, as_count(degree, "degree") + 1)), degree
        if math.comb(len(extra) + degree - 1, degree) > _MOST_MONOMIALS or degree > _MOST_DEGREES:
            raise ValueError(
                f"`degree` may be up to {_MOST_DEGREES} and have up to {_MOST_MONOMIALS:,} "
                f"monomials; got {degree} in {len(extra)} components."
            )
    elif len(extra) == 1:
        degrees, searched = (), None
    else:
        known = lax.stop_gradient((observed, extra))
        if is_traced(known):
            raise ValueError("The model is traced, so `linear_gaussian` needs `degree`.")
        degrees, searched = (1,) if known_integer(status) else (_best_degree(*known),), None
    found = _constant(observed, extra, tau, status, degrees, searched)
    if throw:
        raise_if_failed(found.status)
    return found


@compiled
def _shares(system: Linear, tau: Array) -> tuple[Array, Array, Array]:
    """B₂ and B₁ - B₂, where the prior is standard, and a status."""
    drift, intensity, sensor, root, status = system
    flow = riccati_flow(drift.T, matmul(sensor.T, sensor), intensity, tau.astype(drift.dtype))
    information = sandwich(root.T, flow.reach)
    left = invert(identity_like(information) + information)
    carried = matmul(flow.transition.T, root)
    final = flow.cost + sandwich(carried, left)
    link = matmul(whitening(clipped_root(final)), matmul(carried, left))
    lone = flag(jnp.all(root == 0), Status.POINT_MASS)
    status = first_failure(status, horizon_status(tau), lone)
    return matmul(left, information), matmul(link.T, link), status


def _is_perfect(largest: Any, like: Array) -> Any:
    """Whether some direction of the first state can be recovered, which makes c zero."""
    return largest >= 1 - 64 * epsilon(like)


def _best_degree(observed: Array, extra: Array) -> int:
    low, gap = np.asarray(observed, float), np.asarray(extra, float)
    high, lower, spread = [np.linalg.eigvalsh(np.nan_to_num(b))[-1] for b in (low + gap, low, gap)]
    if _is_perfect(high, extra):
        return 1
    best = (-np.inf, 1)
    for degree, kept in enumerate(_kept_by_degree(low, gap, np), 1):
        best = max(best, (np.linalg.eigvalsh(np.nan_to_num(kept))[-1], degree))
        if _tail_bound(high, lower, spread, degree + 1, np) <= best[0] * (1 + 1e-9):
            break
        if math.comb(len(gap) + degree, degree + 1) > _MOST_MONOMIALS or degree >= _MOST_DEGREES:
            raise ValueError(
                f"Polynomials beyond degree {degree} may be forgotten more slowly, and are too "
                f"many to try. closed_forms.linear_gaussian(model, tau, degree={degree}) brackets "
                "the constant between its `lower_bound` and `value`."
            )
    return best[1]


def _scalar_peak(high: Any, low: Any, gap: Any, least: int, xp: Any) -> tuple[Any, Any]:
    """The largest of gap · (highᵏ - lowᵏ) / (high - low) over k ≥ `least`, and its k."""
    tiny, eps = xp.finfo(high.dtype).tiny, xp.finfo(high.dtype).eps
    high = xp.clip(high, tiny, 1 - eps)
    shortfall = xp.clip(1 - low / high, eps, 1 - eps)
    fall, faster = -xp.log(high), -xp.log1p(-shortfall)
    below = xp.maximum(xp.floor(xp.log1p(faster / fall) / faster), least)
    degrees = xp.stack([below, below + 1])
    values = gap * xp.exp(-fall * (degrees - 1)) * -xp.expm1(-faster * degrees) / shortfall
    return values.max(), degrees[xp.argmax(values)]


def _tail_bound(high: Any, low: Any, gap: Any, least: int, xp: Any) -> Any:
    """What degrees from `least` on can keep, given the norms of B₁, B₂ and their difference."""
    return xp.minimum(high**least, _scalar_peak(high, low, gap, least, xp)[0])


@compiled
def _constant(
    observed: Array,
    extra: Array,
    tau: Array,
    status: Array,
    degrees: tuple[int, ...],
    searched: int | None,
) -> GaussianConstant:
    tau = tau.astype(extra.dtype)
    high, low, gap = (extreme_eigenvalue(b, -1)[0] for b in (observed + extra, observed, extra))
    if degrees:
        powers = itertools.islice(enumerate(_kept_by_degree(observed, extra, jnp), 1), max(degrees))
        values = jnp.stack([extreme_eigenvalue(m, -1)[0] for k, m in powers if k in degrees])
        kept, degree = values.max(), jnp.asarray(degrees)[values.argmax()]
    else:
        kept, degree = _scalar_peak(high, low, gap, 1, jnp)
    most = kept
    if searched is not None:
        most = jnp.maximum(kept, _tail_bound(high, low, gap, searched + 1, jnp))
    most = jnp.where(_is_perfect(high, extra), 1, most)
    rates = jnp.log(1 / jnp.stack([most if searched is None else kept, gap, most])) / tau
    status = first_failure(
        status, flag(gap <= 0, Status.UNDERFLOW), flag(jnp.isnan(rates).any(), Status.NOT_FINITE)
    )
    degree = jnp.minimum(degree, 2**30).astype(jnp.int32)
    return outcome(GaussianConstant, jnp.maximum(rates, 0), status, degree=degree)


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
