"""Gains: approximate solutions of -∇·(p ∇χ) = (h - ĥ) p from samples of p."""

import abc
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from ...numerics.bases import hermite_products, powers_up_to
from ...numerics.linalg import (
    epsilon,
    inner,
    invert_gram,
    matmul,
    matvec,
    row_means,
    safe_sqrt,
    sandwich,
    short_sum,
    small_cholesky,
)
from ...numerics.status import poison
from ...numerics.trees import (
    as_count,
    as_float,
    as_function,
    as_setting,
    cast,
    compiled,
    float_type,
)
from ..ensemble.steering import Members, centred

# From centred values (k, n), and points (d, n) or None for the samples themselves, to (k, d, n).
Solver = Callable[[Float[Array, "k n"], Members | None], Float[Array, "k d n"]]

_MOST_KERNEL_POINTS = 20_000
_MOST_POLYNOMIALS = 500
# Polynomials level off beyond this many standard deviations, or a stray particle would run away.
_POLYNOMIAL_REACH = 4.0


class AbstractGain(eqx.Module):
    @abc.abstractmethod
    def solver(self, members: Members) -> Solver:
        """The work that depends on the samples alone, which have a column each."""

    def __call__(self, points: Any, values: Any) -> Float[Array, "n d ..."]:
        """∇χ at each of `points`, `(n, d)` or `(n,)`, given h there as `(n,)` or `(n, m)`."""
        points, values = as_float(points, "points"), as_float(values, "values")
        if not (0 < points.ndim <= 2 and 0 < values.ndim <= 2 and len(points) == len(values) > 1):
            raise ValueError(
                "`points` and `values` need a row for each of two samples or more; got shapes "
                f"{points.shape} and {values.shape}."
            )
        return _solve_once(*cast((self, points, values), float_type(points, values)))


@compiled
def _solve_once(gain: AbstractGain, points: Array, values: Array) -> Array:
    solve = gain.solver(points.reshape(len(points), -1).T)
    gradients = solve(centred(values.reshape(len(values), -1).T), None).T
    return gradients if values.ndim == 2 else gradients[..., 0]


class ConstantGain(AbstractGain):
    """∇χ = Cov(x, h), the same at every point. It is exact for a Gaussian and a linear h."""

    def solver(self, members: Members) -> Solver:
        deviations = centred(members) / (members.shape[1] - 1)

        def solve(values: Array, at: Array | None) -> Array:
            gain = inner(values, deviations)
            return jnp.broadcast_to(gain[..., None], (len(values), *members.shape))

        return solve


class GalerkinGain(AbstractGain):
    """χ as the best combination of basis functions.

    Args:
        degree: The basis is the polynomials up to this degree in the standardised components.
            Those above the first level off beyond four standard deviations.
        basis: In their place, a function of one state that returns a vector.
    """

    degree: int = eqx.field(static=True)
    basis: Callable[..., Any] | None

    def __init__(self, degree: int = 3, basis: Callable[..., Any] | None = None) -> None:
        self.degree = as_count(degree, "degree")
        self.basis = None if basis is None else as_function(basis, "basis", "x")

    def solver(self, members: Members) -> Solver:
        size, count = members.shape
        if self.basis is None and math.comb(size + self.degree, size) > _MOST_POLYNOMIALS:
            raise ValueError(
                f"Degree {self.degree} in {size} dimensions makes over {_MOST_POLYNOMIALS} "
                "polynomials. Lower `degree`, or use ConstantGain() or DiffusionMapGain()."
            )
        centre, scale, standardise = _standardiser(members)

        powers = powers_up_to(size, self.degree if self.basis is None else 1)

        def functions(z: list[Array]) -> list[Array]:
            if self.basis is None:
                return z + hermite_products([_levelled(each) for each in z], powers[size:])
            values = jax.vmap(self.basis, 1, -1)(centre[:, None] + scale[:, None] * jnp.stack(z))
            return list(jnp.asarray(values).reshape(-1, count).astype(members.dtype))

        basis = jnp.stack(functions(list(standardise(members))))
        # Each axis holds the slopes of just the functions that vary along it.
        varying = (powers > 0).T if self.basis is None else np.ones((size, len(basis)), bool)
        picks = [jnp.asarray(np.eye(len(basis))[:, kept], basis.dtype) for kept in varying]

        def slopes_at(points: Members) -> list[Float[Array, "..."]]:
            z = list(standardise(points))

            def along(k: int) -> Array:
                _, slopes = jax.jvp(
                    lambda own: functions([*z[:k], own, *z[k + 1 :]]), [z[k]], [jnp.ones_like(z[k])]
                )
                return jnp.stack(list(itertools.compress(slopes, varying[k])))

            return [along(k) for k in range(size)]

        slopes = slopes_at(members)
        grams = (sandwich(p, inner(slope, slope)) for p, slope in zip(picks, slopes, strict=True))
        gram = functools.reduce(jnp.add, grams)
        energy = jnp.diagonal(gram)
        ridge = jnp.where(energy == 0, 1, 64 * epsilon(gram) * energy)
        inverse = invert_gram(small_cholesky(gram + jnp.diag(ridge))) * (count / (count - 1))

        def solve(values: Array, at: Array | None) -> Array:
            weights = matmul(inner(values, basis), inverse)
            parts = zip(scale, picks, slopes if at is None else slopes_at(at), strict=True)
            return jnp.stack([matmul(s * matmul(weights, p), part) for s, p, part in parts], 1)

        return solve


class DiffusionMapGain(AbstractGain):
    """A kernel solution that needs no basis (Taghvaei, Mehta and Meyn 2020).

    The plain formula gives a stray particle a gain that grows with its distance, and drives it
    away. Here it fades into the constant gain instead. Time and memory grow as n², and it takes
    up to 20,000 particles.

    Args:
        bandwidth: ε in the kernel exp(-|x - y|² / 4ε). By default the components are standardised,
            and ε is (d + 1) / log n. The pathwise filter needs √ε to span the gaps between the
            outermost particles, so it seldom gains from less.
    """

    bandwidth: Float[Array, ""] | None

    def __init__(self, bandwidth: Any = None) -> None:
        self.bandwidth = as_setting(bandwidth, "bandwidth")

    def solver(self, members: Members) -> Solver:
        size, count = members.shape
        if count > _MOST_KERNEL_POINTS:
            raise ValueError(
                f"DiffusionMapGain takes up to {_MOST_KERNEL_POINTS:,} particles; got {count:,}. "
                "Use GalerkinGain()."
            )
        centre, scale, _ = _standardiser(members)
        if self.bandwidth is None:
            widths = scale * math.sqrt((size + 1) / math.log(count))
        else:
            widths = jnp.broadcast_to(poison(self.bandwidth**0.5, self.bandwidth <= 0), (size,))

        def place(points: Array) -> Array:
            """Coordinates in which ε is 1."""
            return (points - centre[:, None]) / jnp.where(widths == 0, 1, widths)[:, None]

        def log_kernel(at: Array) -> Float[Array, "n n"]:
            return -short_sum((at.T[:, None, :] - own.T[None, :, :]) ** 2) / 4

        own = place(members)
        kernel = jnp.exp(log_kernel(own))
        damping = lax.rsqrt(matvec(kernel, jnp.ones_like(own[0])))
        degrees = damping * matvec(kernel, damping)
        shares = degrees / degrees.sum()
        # The chance that the walk stays put is about 1/n in a crowd, and 1 for a stray.
        isolation = damping**2 / degrees
        ridge = epsilon(kernel) ** 0.5 * isolation

        def laplacian(x: Array) -> Array:
            # The equation times the degrees is symmetric, so conjugate gradients solve it in n².
            level = degrees * (jnp.sum(shares * x) + ridge * x)
            return degrees * x - damping * matvec(kernel, damping * x) + level

        diagonal = lax.stop_gradient(degrees * (1 + ridge + shares) - damping**2)

        def potential(h: Array) -> Array:
            right = degrees * (h - jnp.sum(shares * h))
            options = {"tol": epsilon(h) ** 0.6, "maxiter": 2 * count, "M": lambda x: x / diagonal}
            return h + cg(laplacian, right, **options)[0]

        def solve(values: Array, at: Array | None) -> Array:
            rows = kernel
            if at is not None:
                rows = log_kernel(place(at))
                rows = jnp.exp(rows - lax.stop_gradient(rows.max(axis=1, keepdims=True)))
            r = jax.vmap(potential)(values)
            products = (r[:, None] * own[None]).reshape(-1, count)
            stacked = jnp.vstack([jnp.ones_like(r[:1]), own, r, products]) * damping[None, :]
            sums = inner(stacked, rows)
            _, x, r, both = jnp.split(sums / sums[:1], [1, 1 + size, 1 + size + len(r)])
            spread = both.reshape(len(r), size, count) - r[:, None] * x[None]
            gradients, fallback = spread * widths[None, :, None] / 2, ConstantGain().solver(members)
            trust = (1 - isolation[None, None, :]) ** 4
            return trust * gradients + (1 - trust) * fallback(values, None)

        return solve


def _levelled(z: Array) -> Array:
    return z * jnp.sqrt(jnp.sqrt(jnp.sqrt(1 / (1 + (z / _POLYNOMIAL_REACH) ** 8))))


def _standardiser(members: Members) -> tuple[Array, Array, Callable[[Array], Array]]:
    """Each component's mean and standard deviation, and the map that takes them to 0 and 1."""
    centre, scale = row_means(members), safe_sqrt(row_means(centred(members) ** 2))
    # Members that coincide differ from their mean by rounding alone.
    scale = jnp.where(scale > 8 * epsilon(scale) * jnp.abs(centre), scale, 0)
    inverse = jnp.where(scale == 0, 0, 1 / jnp.where(scale == 0, 1, scale))
    return centre, scale, lambda points: (points - centre[:, None]) * inverse[:, None]
