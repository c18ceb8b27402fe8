"""Splitting-up on a grid."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ...distributions import AbstractDistribution, GridDensity
from ...distributions.grid import marginal, mesh
from ...models import Model, Row
from ...models.continuous import Span
from ...models.resolution import varies_within
from ...numerics.linalg import matvec, safe_sqrt, short_sum
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_float, as_sizes, is_traced
from ..base import Key
from ..continuous import (
    diffusion_of,
    known_prior,
    usual_row,
    varies_by_row,
    with_plan,
)
from ..splitting import AbstractSplittingFilter, weigh_masses
from .priors import masses_on, per_axis, spacings
from .stencil import Stencil, build_stencil

_NODES_PER_AXIS = {1: 401, 2: 101, 3: 41}
_MOST_NODES = 2**25
_REACH = 8.0
_RIM = 0.02


class Grid(eqx.Module):
    """The carry: the probability of each node.

    `blur` is the share of the spread that is the grid's, and `widest` the largest variances so far.
    """

    axes: tuple[Float[Array, "..."], ...]
    masses: Float[Array, "..."]
    blur: Float[Array, ""]
    widest: Float[Array, " d"]
    angles: tuple[int, ...] = eqx.field(static=True)

    def rim(self) -> Float[Array, "..."]:
        """1 at the nodes near an edge."""
        shape = self.masses.shape
        widths = [0 if k in self.angles else math.ceil(_RIM * n) for k, n in enumerate(shape)]
        inner = [n - 2 * w for n, w in zip(shape, widths, strict=True)]
        margins = [(w, w) for w in widths]
        return jnp.pad(jnp.zeros(inner, self.masses.dtype), margins, constant_values=1)

    def var(self) -> Float[Array, " d"]:
        def of(k: int) -> Array:
            masses, angles = marginal(self.masses, k, len(self.axes)), (0,) * (k in self.angles)
            return GridDensity.from_masses(self.axes[k : k + 1], masses, angles).var

        return jnp.concatenate([of(k) for k in range(len(self.axes))])


class _Plan(NamedTuple):
    """`stencil` is None if the dynamics change from row to row."""

    axes: tuple[Array, ...]
    columns: Float[Array, "d n"]
    stencil: Stencil | None


class GridFilter(AbstractSplittingFilter):
    """The density on an even grid in one to three dimensions, by splitting-up.

    The diffusion becomes a Markov chain on the nodes, whose flow is summed exactly. The density
    stays positive at any gap, and with all of `ys` NaN the method solves the Fokker-Planck
    equation. It is of second order in the spacing where diffusion outruns drift across a cell, and
    elsewhere adds diffusion of its own.

    Args:
        n: The nodes on each axis: one number, or one per axis. By default 401, 101 or 41.
        bounds: `(low, high)`, for all axes or for each. An angle always covers its whole turn. By
            default the box reaches 8 standard deviations of the prior, once one unit of time has
            added its noise.
        tol: The largest `boundary_mass`, which is the probability in the outer 2% of any axis.
        blur: The largest value of the diagnostic `blur`, which estimates the share of the variance
            that comes from the grid's own diffusion.

    Example:
        >>> model = jf.Model(
        ...     jf.Gaussian(1.0, 0.25), jf.LinearSDE(-1.0, 1.0), jf.LinearObservation(1.0, 1.0)
        ... )
        >>> out = jf.filter(jf.GridFilter(201, (-5, 5)), model, [float("nan")], ts=[1.0], t0=0.0)
        >>> print(f"{out.mean[0, 0]:.3f} {out.var[0, 0]:.3f}")
        0.368 0.466
    """

    n: tuple[int, ...] | None = eqx.field(static=True)
    bounds: Float[Array, "..."] | None
    tol: Float[Array, ""]
    blur: Float[Array, ""]
    plan: _Plan | None = eqx.field(repr=False)

    def __init__(self, n: Any = None, bounds: Any = None, tol: Any = 1e-4, blur: Any = 0.2) -> None:
        self.n = None if n is None else as_sizes(n, "n", minimum=5)
        self.bounds = None if bounds is None else as_float(bounds, "bounds")
        self.tol = as_float(tol, "tol", scalar=True)
        self.blur = as_float(blur, "blur", scalar=True)
        self.plan = None
        pairs = self.bounds is not None and self.bounds.shape[-1:] == (2,) and not is_traced(bounds)
        if pairs and not np.all(np.diff(np.asarray(bounds, float)) > 0):
            raise ValueError(f"Each of `bounds` must be (low, high) with low < high; got {bounds}.")

    def for_rows(self, model: Model, rows: Row, carry: Grid | None) -> "GridFilter":
        if self.bounds is None and not isinstance(model.prior, AbstractDistribution):
            raise TypeError("GridFilter needs `bounds` for a prior that can only be sampled.")
        row, dynamics = usual_row(rows), diffusion_of(model, self)
        axes = self._axes(model, row) if carry is None else carry.axes

        def build(row: Row) -> Stencil:
            return build_stencil(dynamics, axes, Span.of(row).middle, row)

        stencil = None if varies_by_row(build, row) else build(row)
        return with_plan(self, _Plan(axes, mesh(axes).T, stencil))

    def init(self, model: Model, key: Key = None) -> Grid:
        prior, angles = known_prior(model, key, self), diffusion_of(model, self).angles
        axes = self._axes(model, Row(prior.mean[:0])) if self.plan is None else self.plan.axes
        masses = masses_on(prior, axes, angles)
        grid = Grid(axes, masses, jnp.zeros_like(axes[0][0]), jnp.zeros_like(prior.mean), angles)
        return replace(grid, widest=lax.stop_gradient(grid.var()))

    def belief(self, carry: Grid) -> GridDensity:
        return GridDensity.from_masses(carry.axes, carry.masses, carry.angles)

    def nodes(self, carry: Grid) -> Float[Array, "n d"]:
        return mesh(carry.axes) if self.plan is None else self.plan.columns.T

    def weigh(self, carry: Grid, log_weights: Float[Array, " n"]) -> tuple[Grid, Float[Array, ""]]:
        masses, term = weigh_masses(carry.masses, log_weights)
        return replace(carry, masses=masses), term

    def leaps(self, model: Model, carry: Grid, row: Row) -> bool:
        dynamics = diffusion_of(model, self)
        return not varies_within(lambda t: build_stencil(dynamics, carry.axes, t, row), row)

    def move(self, model: Model, carry: Grid, row: Row, span: Span) -> tuple[Grid, Int[Array, ""]]:
        stencil = self.plan and self.plan.stencil
        stencil = stencil or build_stencil(diffusion_of(model, self), carry.axes, span.middle, row)
        masses, rim = stencil.evolve(carry.masses, span.length, carry.rim())
        var = lax.stop_gradient(replace(carry, masses=masses).var())
        moved = replace(carry, masses=masses, widest=jnp.maximum(carry.widest, var))
        blur = _blur(*lax.stop_gradient((moved, var, stencil.noises, span.length)))
        status = first_failure(
            self._check(carry, rim, flag(stencil.skewed, Status.SKEWED_GRID)),
            flag(blur > self.blur, Status.BLURRED),
        )
        return replace(moved, blur=blur), status

    def inspect(self, before: Grid, after: Grid) -> tuple[Int[Array, ""], dict[str, Array]]:
        var, boundary_mass = after.var(), jnp.vdot(after.rim(), after.masses)
        # A start that is known may be narrower than a cell, but the data must not make it so.
        pinched = (var < (spacings(after.axes) / 2) ** 2) & (var < 0.999 * after.widest)
        status = first_failure(
            self._check(after, boundary_mass), flag(pinched.any(), Status.UNRESOLVED)
        )
        return status, {"boundary_mass": boundary_mass, "blur": after.blur}

    def _check(self, grid: Grid, boundary_mass: Array, cause: Any = Status.OK) -> Int[Array, ""]:
        valid = jnp.all(spacings(grid.axes) > 0) & (self.tol > 0) & (self.blur > 0)
        return first_failure(
            flag(~valid, Status.INVALID_SETTING),
            cause,
            flag(boundary_mass > self.tol, Status.AT_BOUNDARY),
        )

    def _axes(self, model: Model, row: Row) -> tuple[Array, ...]:
        size, dynamics = model.size, diffusion_of(model, self)
        if size not in _NODES_PER_AXIS:
            raise ValueError(
                f"GridFilter works in up to 3 dimensions; the state has {size}. Use "
                "BranchingFilter or AssumedDensityFilter."
            )
        counts = per_axis(self.n or (_NODES_PER_AXIS[size],), size)
        if math.prod(counts) > _MOST_NODES:
            raise ValueError(f"`n` may give at most 2²⁵ nodes in all; got {self.n}.")
        bounds = self.bounds
        if bounds is None:
            prior = known_prior(model, None, self)
            noise = dynamics.intensity_at(prior.mean, Span.of(row).start, row).diagonal()
            reach = _REACH * safe_sqrt(prior.var + noise)
            bounds = jnp.stack([prior.mean - reach, prior.mean + reach], axis=1)
        if bounds.shape not in ((2,), (size, 2)):
            raise ValueError(f"`bounds` must have shape (2,) or ({size}, 2); got {bounds.shape}.")
        bounds = jnp.broadcast_to(bounds, (size, 2)).astype(row.dt.dtype)

        def axis(k: int, n: int) -> Array:
            if k in dynamics.angles:
                return jnp.asarray(np.pi * (2 * np.arange(n) + 1 - n) / n, bounds.dtype)
            return jnp.linspace(bounds[k, 0], bounds[k, 1], n, dtype=bounds.dtype)

        return tuple(axis(k, n) for k, n in enumerate(counts))


def _blur(
    grid: Grid, var: Float[Array, " d"], noises: Float[Array, "twice n"], duration: Array
) -> Float[Array, ""]:
    """The share relaxes to that of the incoming noise, as fast as noise renews the variance."""
    widths = var / spacings(grid.axes) ** 2 + 1 / 12
    own, added = short_sum(matvec(noises, grid.masses.ravel()).reshape(2, -1) / widths[None, :])
    renewed = -jnp.expm1(-duration * (own + added))
    return grid.blur + renewed * (jnp.where(added > 0, added / (own + added), 0) - grid.blur)
