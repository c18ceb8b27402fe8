"""The projection filter onto an exponential family."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ...distributions import Particles
from ...models import Model, Row
from ...numerics.angles import wrap
from ...numerics.linalg import (
    clipped_root,
    diagonal,
    invert_lower,
    matmul,
    matvec,
    sandwich,
    small_cholesky,
    solve_definite,
)
from ...numerics.quadrature import Lattice, gauss_hermite, polynomials
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_count, as_function, float_type
from ..base import Key
from ..continuous import diffusion_of, known_prior, with_plan
from ..flowing import AbstractFlowingFilter, Moment, Slope

_NODES_PER_AXIS = {1: 96, 2: 41, 3: 25}
_MOST_ENTRIES = 10**8
_NEWTON_STEPS = 40


class Member(eqx.Module):
    """The carry: a density exp(θᵀc(z)) on the lattice of z, where x = centre + root z."""

    natural: Float[Array, " b"]
    centre: Float[Array, " d"]
    root: Float[Array, "d d"]
    angles: tuple[int, ...] = eqx.field(static=True)


class _Tables(NamedTuple):
    """The statistics at the nodes, with their gradients and Hessians in z."""

    values: Float[Array, "b n"]
    gradients: Float[Array, "b d n"]
    hessians: Float[Array, "b d d n"]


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
    plan: _Tables | None = eqx.field(repr=False)

    def __init__(
        self, n: int | None = None, degree: int = 4, statistics: Callable[..., Any] | None = None
    ) -> None:
        self.n = None if n is None else as_count(n, "n", minimum=15)
        self.degree = as_count(degree, "degree", minimum=2)
        self.statistics = None if statistics is None else as_function(statistics, "statistics", "x")
        self.plan = None
        if self.degree % 2:
            raise ValueError(f"`degree` must be even for the density to decay; got {degree}.")

    def for_rows(self, model: Model, rows: Row) -> "ProjectionFilter":
        if self.statistics is not None:
            return self
        size, dtype = model.size, float_type(model)
        blank = Member(jnp.zeros(0, dtype), jnp.zeros(size, dtype), jnp.eye(size, dtype=dtype), ())
        return with_plan(self, lax.optimization_barrier(self._tables(blank)))

    def init(self, model: Model, key: Key = None) -> Member:
        """The member with the prior's expectations of the statistics, by Newton's method."""
        prior, angles = known_prior(model, key, self), diffusion_of(model, self).angles
        frame = Member(prior.mean[:0], prior.mean, clipped_root(prior.cov), angles)
        values, whiten = self._tables(frame).values, invert_lower(frame.root)
        target = prior.expect(
            lambda x: self._statistics(frame, matvec(whiten, wrap(x - frame.centre, angles)))
        )

        def improve(_: Any, natural: Array, values: Array, target: Array) -> Array:
            weights = jax.nn.softmax(matvec(values.T, natural))
            centred, fisher = _fisher(values, weights)
            step = solve_definite(fisher, target - matvec(values, weights))
            return natural + step / jnp.maximum(_relative_change(centred, step, weights), 1)

        fixed = lax.stop_gradient((values, target))
        normal = -jnp.sum(self._nodes(frame) ** 2, axis=0) / 2
        centred, fisher = _fisher(fixed[0], jax.nn.softmax(normal))
        start = solve_definite(fisher, matvec(centred, jax.nn.softmax(normal) * normal))
        natural = lax.fori_loop(0, _NEWTON_STEPS, lambda i, x: improve(i, x, *fixed), start)
        # Two more steps, from the solution, give its first and second derivatives.
        natural = lax.fori_loop(0, 2, lambda i, x: improve(i, x, values, target), natural)
        return Member(natural, frame.centre, frame.root, angles)

    def belief(self, carry: Member) -> Particles:
        points = wrap(self._points(carry).T, carry.angles)
        return Particles(points, self._log_density(carry), angles=carry.angles)

    def slope(self, carry: Member, now: Moment) -> Slope:
        tables, points = self._tables(carry), self._points(carry).T
        weights = jax.nn.softmax(self._log_density(carry))
        centred, fisher = _fisher(tables.values, weights)
        change, term, stiffness = jnp.zeros_like(carry.natural), *jnp.zeros(2, weights.dtype)
        if (dynamics := now.dynamics) is not None:
            whiten = invert_lower(carry.root)

            def coefficients(x: Array) -> tuple[Array, Array]:
                noise = sandwich(whiten, dynamics.intensity_at(x, now.t, now.row))
                return matvec(whiten, dynamics.drift_at(x, now.t, now.row)), noise

            drifts, noises = jax.vmap(coefficients, out_axes=-1)(points)
            drifts, noises = drifts * weights[None], noises * weights[None, None]
            change += now.row.dt * (
                _sum(tables.gradients, drifts) + _sum(tables.hessians, noises) / 2
            )
            stiffness += now.row.dt * jnp.trace(noises).sum() * self.degree / 4
        if now.observing:
            log_likelihoods = now.model.observation.log_likelihoods(points, now.row)
            term = jnp.sum(weights * log_likelihoods)
            change += matvec(centred, weights * (log_likelihoods - term))
        change = solve_definite(fisher, change)
        still = jax.tree.map(jnp.zeros_like, carry)
        rate = stiffness + _relative_change(centred, change, weights)
        return Slope(eqx.tree_at(lambda member: member.natural, still, change), term, rate)

    def tidy(self, model: Model, carry: Member) -> Member:
        """Move the nodes to the belief. Polynomials stay polynomials, so the density is kept."""
        if self.statistics is not None:
            return carry
        nodes, weights = self._nodes(carry), jax.nn.softmax(self._log_density(carry))
        shift = matvec(nodes, weights)
        stretch = small_cholesky(_fisher(nodes, weights)[1])
        rule = gauss_hermite(len(shift), self.degree + 1)
        probes, shares = (jnp.asarray(part, shift.dtype) for part in rule)

        def projected(z: Array) -> Array:
            level = jnp.dot(carry.natural, polynomials(shift + matvec(stretch, z), self.degree))
            return level * polynomials(z, self.degree)

        natural = matvec(jax.vmap(projected, out_axes=1)(probes), shares)
        centre = wrap(carry.centre + matvec(carry.root, shift), carry.angles)
        return Member(natural, centre, matmul(carry.root, stretch), carry.angles)

    def inspect(self, carry: Member) -> tuple[Int[Array, ""], dict[str, Array]]:
        weights = jax.nn.softmax(self._log_density(lax.stop_gradient(carry)))
        rim, ripple = self._lattice(len(carry.centre)).defects(weights)
        status = first_failure(
            flag(jnp.any(diagonal(carry.root) == 0), Status.DEGENERATE),
            flag(rim > 1e-3, Status.NOT_NORMALISABLE),
            flag(ripple > 0.2, Status.UNRESOLVED),
        )
        return status, {"boundary_mass": rim}

    def _lattice(self, size: int) -> Lattice:
        n = self.n or _NODES_PER_AXIS.get(size, 0)
        if size > 3 or size**2 * (n * (self.degree + 1) / 2) ** size > _MOST_ENTRIES:
            raise ValueError(
                f"ProjectionFilter works in up to 3 dimensions, with moderate `n` and `degree`; "
                f"the state has {size}. AssumedDensityFilter takes more."
            )
        return Lattice.of(size, n)

    def _nodes(self, carry: Member) -> Float[Array, "d n"]:
        return jnp.asarray(self._lattice(len(carry.centre)).nodes, carry.centre.dtype)

    def _points(self, carry: Member) -> Float[Array, "d n"]:
        return carry.centre[:, None] + matmul(carry.root, self._nodes(carry))

    def _statistics(self, carry: Member, z: Float[Array, " d"]) -> Float[Array, " b"]:
        if self.statistics is None:
            return polynomials(z, self.degree)
        values = self.statistics(carry.centre + matvec(carry.root, z))
        return jnp.ravel(jnp.asarray(values)).astype(z.dtype)

    def _tables(self, carry: Member) -> _Tables:
        if self.plan is not None:
            return self.plan

        def values(z: Array) -> Array:
            return self._statistics(carry, z)

        parts = values, jax.jacfwd(values), jax.jacfwd(jax.jacfwd(values))
        return _Tables(*(jax.vmap(part, 1, -1)(self._nodes(carry)) for part in parts))

    def _log_density(self, carry: Member) -> Float[Array, " n"]:
        return matmul(carry.natural[None, :], self._tables(carry).values)[0]


def _fisher(values: Float[Array, "b n"], weights: Float[Array, " n"]) -> tuple[Array, Array]:
    """The centred statistics, and their covariance."""
    centred = values - matvec(values, weights)[:, None]
    return centred, matmul(centred * weights[None, :], centred.T)


def _sum(table: Array, coefficients: Array) -> Float[Array, " b"]:
    return matvec(table.reshape(len(table), -1), coefficients.ravel())


def _relative_change(centred: Array, step: Array, weights: Array) -> Float[Array, ""]:
    """How much a step changes the log density, against its depth below the peak."""
    centred, step, weights = lax.stop_gradient((centred, step, weights))
    depth = jnp.log(weights.max() / weights)
    return jnp.max(jnp.abs(matmul(step[None, :], centred)[0]) / (2 + depth))
