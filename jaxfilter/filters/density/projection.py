"""The projection filter onto an exponential family."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ...distributions import Particles
from ...models import Model
from ...numerics.angles import wrap
from ...numerics.bases import Polynomials, Tabulated, polynomials
from ...numerics.fusion import computed_once
from ...numerics.linalg import (
    clipped_root,
    diagonal,
    invert_lower,
    matmul,
    matvec,
    sandwich,
    short_sum,
    small_cholesky,
    solve_definite,
)
from ...numerics.quadrature import Lattice, gauss_hermite
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_count, as_function
from ..base import Key
from ..continuous import around, diffusion_of, known_prior
from ..flowing import AbstractFlowingFilter, Moment, Slope

_NODES_PER_AXIS = {1: 96, 2: 41, 3: 25}
_MOST_NODES, _HIGHEST_DEGREE = 2**20, 8
_NEWTON_STEPS = 40

Basis = Polynomials | Tabulated


class Member(eqx.Module):
    """The carry: a density exp(θᵀc(z)) on the lattice of z, where x = centre + root z.

    `worst_rim` is the most mass that the outermost nodes have held after any step.
    """

    natural: Float[Array, " b"]
    centre: Float[Array, " d"]
    root: Float[Array, "d d"]
    worst_rim: Float[Array, ""]
    angles: tuple[int, ...] = eqx.field(static=True)

    def points(self, lattice: Lattice) -> Float[Array, "n d"]:
        return (self.centre[:, None] + matmul(self.root, lattice.nodes(self.root.dtype))).T


class ProjectionFilter(AbstractFlowingFilter):
    """The filter projected on an exponential family, in one to three dimensions.

    The density is exp(θᵀc), with c all polynomials up to `degree`, and θ follows the projection
    in the Fisher metric (Brigo, Hanzon and Le Gland 1999). Degree 4 can hold two modes. Nodes cover
    seven standard deviations and follow the belief, which is a weighted `Particles` on them. The
    diagnostic `boundary_mass` is the probability on the outermost nodes.

    Args:
        n: The nodes on each axis. By default 96, 41 or 25.
        degree: An even number. Degree 2 is the Gaussian assumed-density filter.
        statistics: In place of polynomials, a function `c(x)` that returns a vector without a
            constant. The nodes then stay where the prior puts them.
    """

    n: int | None = eqx.field(static=True)
    degree: int = eqx.field(static=True)
    statistics: Callable[..., Any] | None

    def __init__(
        self, n: int | None = None, degree: int = 4, statistics: Callable[..., Any] | None = None
    ) -> None:
        self.n = None if n is None else as_count(n, "n", minimum=15)
        self.degree = as_count(degree, "degree", minimum=2)
        self.statistics = None if statistics is None else as_function(statistics, "statistics", "x")
        if self.degree % 2:
            raise ValueError(f"`degree` must be even for the density to decay; got {degree}.")

    def init(self, model: Model, key: Key = None) -> Member:
        """The member with the prior's expectations of the statistics, by Newton's method."""
        prior, angles = known_prior(model, key, self), diffusion_of(model, self).angles
        frame = Member(
            prior.mean[:0], prior.mean, clipped_root(prior.cov), 0 * prior.mean[0], angles
        )
        basis, whiten = self._basis(frame), invert_lower(frame.root)
        target = prior.expect(
            lambda x: self._statistics(frame, matvec(whiten, wrap(x - frame.centre, angles)))
        )

        def improve(_: Any, natural: Array) -> Array:
            levels, weights = _density(basis, natural)
            step = solve_definite(basis.covariance(weights), target - basis.sums(weights))
            return natural + step / jnp.maximum(_relative_change(basis, step, levels, weights), 1)

        normal = -jnp.sum(self._lattice(frame).nodes(whiten.dtype) ** 2, axis=0) / 2
        weights = jax.nn.softmax(normal)
        tilts = weights * (normal - jnp.sum(weights * normal))
        start = solve_definite(basis.covariance(weights), basis.sums(tilts))
        natural = lax.stop_gradient(lax.fori_loop(0, _NEWTON_STEPS, improve, start))
        # Two more steps, from the solution, give its first and second derivatives.
        return replace(frame, natural=lax.fori_loop(0, 2, improve, natural))

    def belief(self, carry: Member) -> Particles:
        points = wrap(carry.points(self._lattice(carry)), carry.angles)
        return Particles(points, self._basis(carry).combine(carry.natural), angles=carry.angles)

    def slope(self, carry: Member, now: Moment) -> Slope:
        basis, points = self._basis(carry), carry.points(self._lattice(carry))
        levels, weights = _density(basis, carry.natural)
        change, term, stiffness = jnp.zeros_like(carry.natural), *jnp.zeros(2, weights.dtype)
        if (dynamics := now.dynamics) is not None:
            whiten = invert_lower(carry.root)
            drifts = computed_once(matmul(whiten, dynamics.drifts(points.T, now.t, now.row)))
            noises = dynamics.intensities(points.T, now.t, now.row)
            noises = jax.vmap(lambda noise: sandwich(whiten, noise).ravel(), 0, 1)(noises)
            change += now.row.dt * basis.generated(weights, drifts, noises / 2)
            spread = jnp.sum(short_sum(noises[:: len(whiten) + 1].T) * weights)
            stiffness += now.row.dt * self.degree / 4 * spread
        if now.observing:
            log_likelihoods = computed_once(now.model.observation.log_likelihoods(points, now.row))
            term = jnp.sum(weights * log_likelihoods)
            change += basis.sums(weights * (log_likelihoods - term))
        change = solve_definite(basis.covariance(weights), change)
        still = jax.tree.map(jnp.zeros_like, carry)
        rate = stiffness + _relative_change(basis, change, levels, weights)
        return Slope(replace(still, natural=change), term, rate)

    def probes(self, carry: Member) -> Float[Array, "n d"]:
        return around(carry.centre, short_sum(carry.root**2))

    def tidy(self, model: Model, carry: Member) -> Member:
        """Move the nodes to the belief. Polynomials stay polynomials, so the density is kept."""
        weights = _density(self._basis(carry), carry.natural)[1]
        rim = self._lattice(carry).defects(weights)[0]
        worst_rim = lax.stop_gradient(jnp.fmax(carry.worst_rim, rim))
        if self.statistics is not None:
            return replace(carry, worst_rim=worst_rim)
        linear = Polynomials(self._lattice(carry), 1)
        shift, stretch = linear.sums(weights), small_cholesky(linear.covariance(weights))
        probes, shares = (
            jnp.asarray(a.T, shift.dtype) for a in gauss_hermite(len(shift), self.degree + 1)
        )
        moved = polynomials(shift[:, None] + matmul(stretch, probes), self.degree)
        natural = matvec(polynomials(probes, self.degree), shares * matvec(moved.T, carry.natural))
        centre = wrap(carry.centre + matvec(carry.root, shift), carry.angles)
        return Member(natural, centre, matmul(carry.root, stretch), worst_rim, carry.angles)

    def inspect(self, before: Member, after: Member) -> tuple[Int[Array, ""], dict[str, Array]]:
        rim, ripple = self._lattice(after).defects(_density(self._basis(after), after.natural)[1])
        status = first_failure(
            flag(jnp.any(diagonal(before.root) == 0), Status.DEGENERATE),
            flag(
                after.worst_rim > 3e-4,
                Status.NOT_NORMALISABLE if self.statistics is None else Status.UNRESOLVED,
            ),
            flag(ripple > 0.2, Status.UNRESOLVED),
        )
        return status, {"boundary_mass": rim}

    def _lattice(self, carry: Member) -> Lattice:
        size = len(carry.centre)
        lattice = Lattice(size, self.n or _NODES_PER_AXIS.get(size, 0))
        if size > 3 or lattice.n**size > _MOST_NODES or self.degree > _HIGHEST_DEGREE:
            raise ValueError(
                "ProjectionFilter takes up to 3 dimensions, 2²⁰ nodes and degree "
                f"{_HIGHEST_DEGREE}; the state has {size} components. Use AssumedDensityFilter."
            )
        return lattice

    def _statistics(self, carry: Member, z: Float[Array, " d"]) -> Float[Array, " b"]:
        if self.statistics is None:
            return polynomials(z, self.degree)
        values = self.statistics(carry.centre + matvec(carry.root, z))
        return jnp.ravel(jnp.asarray(values)).astype(z.dtype)

    def _basis(self, carry: Member) -> Basis:
        lattice = self._lattice(carry)
        if self.statistics is None:
            return Polynomials(lattice, self.degree)
        return Tabulated.of(lambda z: self._statistics(carry, z), lattice.nodes(carry.root.dtype))


def _density(basis: Basis, natural: Array) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """The log density at the nodes, less its peak, and their weights."""
    levels = basis.combine(natural)
    levels -= lax.stop_gradient(levels.max())
    heights = computed_once(jnp.exp(levels))
    return levels, heights * (1 / heights.sum())


def _relative_change(basis: Basis, step: Array, levels: Array, weights: Array) -> Float[Array, ""]:
    """How much a step changes the log density, against its depth below the peak."""
    changes = basis.combine(step)
    return lax.stop_gradient(jnp.max(jnp.abs(changes - jnp.sum(weights * changes)) / (2 - levels)))
