"""Splitting-up on a grid."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ...distributions import GridDensity
from ...distributions.grid import mesh
from ...models import Model, Row
from ...models.continuous import Span
from ...models.resolution import varies_within
from ...numerics.linalg import matvec, short_sum
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import as_float, as_sizes
from ..base import Key
from ..continuous import (
    diffusion_of,
    known_prior,
    usual_row,
    varies_by_row,
    with_plan,
)
from ..splitting import AbstractSplittingFilter, weigh_masses
from .box import Grid, as_bounds, even_axes, read_box
from .priors import masses_on, spacings
from .stencil import Stencil, build_stencil

_NODES_PER_AXIS = {1: 401, 2: 101, 3: 41}
_MOST_NODES = 2**25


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
        self.bounds = as_bounds(bounds)
        self.tol = as_float(tol, "tol", scalar=True)
        self.blur = as_float(blur, "blur", scalar=True)
        self.plan = None

    def for_rows(self, model: Model, rows: Row, carry: Grid | None) -> "GridFilter":
        row, dynamics = usual_row(rows), diffusion_of(model, self)
        axes = self._axes(model, row) if carry is None else carry.axes

        def build(row: Row) -> Stencil:
            return build_stencil(dynamics, axes, Span.of(row).middle, row)

        stencil = None if varies_by_row(build, row) else build(row)
        return with_plan(self, _Plan(axes, mesh(axes).T, stencil))

    def init(self, model: Model, key: Key = None) -> Grid:
        prior, angles = known_prior(model, key, self), diffusion_of(model, self).angles
        axes = self._axes(model, Row(prior.mean[:0])) if self.plan is None else self.plan.axes
        return Grid.of(axes, masses_on(prior, axes, angles), angles)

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
        masses, rim, evolved = stencil.evolve(carry.masses, span.length, carry.rim())
        moved, var = carry.moved_to(masses)
        blur = _blur(*lax.stop_gradient((moved, var, stencil.noises, span.length)))
        status = first_failure(
            carry.check(self.tol, rim, flag(stencil.skewed, Status.SKEWED_GRID)),
            evolved,
            flag(~(self.blur > 0), Status.INVALID_SETTING),
            flag(blur > self.blur, Status.BLURRED),
        )
        return replace(moved, blur=blur), status

    def inspect(self, before: Grid, after: Grid) -> tuple[Int[Array, ""], dict[str, Array]]:
        boundary_mass = after.boundary_mass()
        status = first_failure(
            after.check(self.tol, boundary_mass), flag(after.is_pinched(), Status.UNRESOLVED)
        )
        return status, {"boundary_mass": boundary_mass, "blur": after.blur}

    def _axes(self, model: Model, row: Row) -> tuple[Array, ...]:
        box, angles = read_box(model, row, self.bounds, self), model.dynamics.angles
        return even_axes(box, self.n or (_NODES_PER_AXIS[len(box)],), angles, _MOST_NODES)


def _blur(
    grid: Grid, var: Float[Array, " d"], noises: Float[Array, "twice n"], duration: Array
) -> Float[Array, ""]:
    """The share relaxes to that of the incoming noise, as fast as noise renews the variance."""
    widths = var / spacings(grid.axes) ** 2 + 1 / 12
    own, added = short_sum(matvec(noises, grid.masses.ravel()).reshape(2, -1) / widths[None, :])
    renewed = -jnp.expm1(-duration * (own + added))
    return grid.blur + renewed * (jnp.where(added > 0, added / (own + added), 0) - grid.blur)
