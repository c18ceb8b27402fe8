"""The flat metrics: Euclid's on vectors, and L² on densities."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ...distributions import Categorical, GridDensity
from ...models import JumpProcess
from ...numerics.implicit import frozen, root_of, solve_iteratively
from ...numerics.lapack import invert
from ...numerics.linalg import epsilon, identity_like, matmul
from ...numerics.status import Status, flag
from ..density.priors import are_even, spacings
from .functionals import Dirichlet, ExpectedLoss, FreeEnergy, Penalised, as_scalar
from .steps import AbstractMetric, Step

_MOST_ITERATIONS, _PATIENCE = 10**6, 100


class Euclidean(AbstractMetric):
    """d = |x - x₀| on arrays. The functional is a smooth function, or `Penalised`."""

    def step(self, functional: Any, start: Any, h: Float[Array, ""]) -> Step:
        if callable(functional) and not isinstance(functional, ExpectedLoss | FreeEnergy):
            functional = Penalised(functional, lambda x, h: x)
        if not (isinstance(functional, Penalised) and isinstance(start, jax.Array)):
            self.refuse(functional, start, "a function or Penalised, and an array")
        smooth, prox = functional.smooth, functional.prox
        if smooth is None:
            return Step(prox(start, h))

        def slope(x: Array) -> Array:
            return x - start + h * jax.grad(lambda x: as_scalar(smooth(x)))(x)

        def move(x: Array, slope: Array, rate: Array) -> Array:
            return prox(x - rate * slope, rate * h)

        found = _forward_backward(
            frozen(slope, start), frozen(move, start, start, h), lax.stop_gradient(start)
        )
        rate = found.rate
        end = root_of(lambda x: (x - move(x, slope(x), rate)) / rate, found.x, solve_iteratively)
        return Step(end, flag(~found.done, Status.NO_MINIMUM))


class _Iterate(NamedTuple):
    """`least` is the smallest error so far, and `idle` counts the steps since, once `done`."""

    x: Array
    slope: Array
    rate: Array
    growth: Array
    done: Array
    number: Array
    least: Array
    idle: Array


def _forward_backward(
    slope: Callable[..., Array], move: Callable[..., Array], x: Array
) -> _Iterate:
    """Proximal gradient steps at a rate that follows the curvature seen, with no line search."""
    eps, origin = epsilon(x), x

    def norm(values: Array) -> Array:
        return jnp.linalg.norm(values.ravel())

    def iterate(last: _Iterate) -> _Iterate:
        x = move(last.x, last.slope, last.rate)
        now = slope(x)
        moved, turned = norm(x - last.x), norm(now - last.slope)
        rate = jnp.fmin(jnp.sqrt(1 + last.growth) * last.rate, moved / turned / 2)
        # The objective's curvature is at least one, so moved / rate bounds the error.
        done = moved <= last.rate * eps**0.75 * (norm(x) + norm(x - origin))
        # At a kink the rate collapses, and a move that is lost in rounding proves nothing.
        stalled = (moved <= 2 * eps * norm(x)) & (last.growth < 1)
        done |= stalled & (last.rate > eps**0.6)
        done &= (last.growth < 1.5) | (last.rate > 0.25)
        broken = ~jnp.isfinite(norm(x) + turned) | (rate < eps**2)
        done = last.done | (done & ~broken)
        # Small components go on until each has converged, or the rounding of others stops them.
        each = jnp.abs(x - last.x) <= last.rate * eps**0.75 * (jnp.abs(x) + jnp.abs(x - origin))
        error = jnp.where(done, moved / last.rate, jnp.inf)
        idle = jnp.where(done & (error >= last.least), last.idle + 1, 0)
        finished = broken | (done & each.all()) | (idle > _PATIENCE)
        number = jnp.where(finished, _MOST_ITERATIONS, last.number + 1)
        return _Iterate(
            x, now, rate, rate / last.rate, done, number, jnp.fmin(error, last.least), idle
        )

    two, zero = jnp.full((), 2, x.dtype), jnp.int32(0)
    first = _Iterate(x, slope(x), two * eps**0.5, two, jnp.array(False), zero, two * jnp.inf, zero)
    return lax.while_loop(lambda last: last.number < _MOST_ITERATIONS, iterate, first)


class L2(AbstractMetric):
    """d² = ∫ (ρ - ρ₀)², under which `Dirichlet` gives implicit steps of the heat equation.

    An even grid is periodic on its angles, and has no flux through its other edges. On a chain,
    each state counts in inverse proportion to its stationary probability.
    """

    def step(self, functional: Any, start: Any, h: Float[Array, ""]) -> Step:
        rates = functional.rate_matrix if isinstance(functional, Dirichlet) else None
        if rates is not None and isinstance(start, Categorical):
            if rates.shape != 2 * start.probs.shape:
                raise ValueError(f"`rate_matrix` needs shape {2 * start.probs.shape}.")
            return Step(moved_by(resolvent(rates, h), start), JumpProcess(rates).status())
        if (
            not (isinstance(functional, Dirichlet) and isinstance(start, GridDensity))
            or rates is not None
        ):
            serves = "Dirichlet() and a GridDensity, or Dirichlet(rate_matrix) and a Categorical"
            self.refuse(functional, start, serves)
        return Step(_heat(start, h), flag(~are_even(start), Status.UNEVEN_GRID))


def resolvent(rates: Float[Array, "k k"], h: Float[Array, ""]) -> Float[Array, "k k"]:
    """(I - hΛ)⁻¹, a transition matrix at every h."""
    inverse = invert(identity_like(rates) - h * (rates - jnp.diag(rates.sum(axis=1))))
    return jnp.where(inverse < 0, 0, inverse)


def moved_by(matrix: Float[Array, "k k"], law: Categorical) -> Categorical:
    probs = matmul(law.probs[None, :], matrix)[0]
    return Categorical(probs / probs.sum())


def _heat(law: GridDensity, h: Float[Array, ""]) -> GridDensity:
    """Solve (I - hΔ) ρ = ρ₀. Mirrored about its edges, any grid is periodic."""
    shape = law.density.shape
    margins = [(0, 0 if k in law.angles else n - 2) for k, n in enumerate(shape)]
    values, damping = jnp.pad(law.density, margins, "reflect"), jnp.ones_like(h)
    for k, (n, spacing) in enumerate(zip(values.shape, spacings(law.axes), strict=True)):
        waves = (2 * np.sin(math.pi * np.arange(n) / n)) ** 2
        waves = waves.reshape([n if j == k else 1 for j in range(len(shape))])
        damping += h / spacing**2 * jnp.asarray(waves, h.dtype)
    spectrum = jnp.fft.fftn(values)
    density = jnp.fft.ifftn(spectrum / damping.astype(spectrum.dtype)).real
    density = density[tuple(map(slice, shape))]
    density = density if law.signed else jnp.maximum(density, 0)
    return GridDensity(law.axes, density, angles=law.angles, signed=law.signed)
