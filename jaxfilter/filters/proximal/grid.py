"""The proximal filter on a grid."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ...distributions import AbstractDistribution, GridDensity, Particles
from ...distributions.grid import mesh
from ...models import Model, Row
from ...models.continuous import Span
from ...models.observations import AbstractGaussianObservation
from ...numerics.linalg import diagonal, identity_like, invert_lower, matmul, matvec, sandwich
from ...numerics.status import Status, first_failure, flag
from ...numerics.transport import GridKernel, safe_log
from ...numerics.trees import as_count, as_float, as_sizes
from ..base import Key, Survey
from ..continuous import diffusion_of, known_prior, reusing, usual_row, varies_by_row, with_plan
from ..density.box import Grid, as_bounds, even_axes, read_box
from ..density.priors import masses_on, spacings
from ..gaussian.linearised import Linearised
from .base import Progress, as_update, observe_masses
from .drift import Drift, require_even_noise
from .entropic import MOST_FROZEN, WITHOUT_ITERATION, Entropic, frozen_share
from .information import BAYES
from .nodes import TOO_FEW_NODES, AbstractEntropicFilter, as_transport, free_energy, frozen_after
from .steps import AbstractMetric, Step

Matrix = Float[Array, "d d"]

_NODES_PER_AXIS = {1: 256, 2: 128, 3: 40}
_MOST_PER_AXIS, _MOST_NODES, _LEAST_PER_AXIS = 4096, 2**22, 32
_MOST_RETRIED = {1: 1024, 2: 256, 3: 48}
_PROBES_PER_AXIS = 9


class Sheared(eqx.Module):
    """The carry: a grid over z, in which the noise is uncorrelated, and x = `shear` z.

    The grid's `blur` is the share of the recent motion that was too fine for it.
    """

    grid: Grid
    shear: Matrix | None
    origin: Float[Array, " d"]

    @property
    def columns(self) -> Float[Array, "d n"]:
        columns = mesh(self.grid.axes).T
        return columns if self.shear is None else matmul(self.shear, columns)

    @property
    def unshear(self) -> Matrix:
        return (
            jnp.diag(jnp.ones_like(self.origin)) if self.shear is None else invert_lower(self.shear)
        )


class _Plan(NamedTuple):
    """The nodes and, for dynamics that never change, V and |f| there and the usual kernel."""

    blank: Sheared
    columns: Float[Array, "d n"]
    potentials: Float[Array, "..."] | None
    speeds: Float[Array, "d n"] | None
    kernel: GridKernel | None
    share: Float[Array, ""]


class ProximalGrid(AbstractEntropicFilter):
    """The density on an even grid in one to three dimensions, by entropic Wasserstein steps.

    The density stays positive and keeps its mass, and the error is of first order in the step. The
    noise must reach every component, and must not depend on the state.

    Args:
        n: The nodes on each axis. By default they are as many as the step and the sensor need; or
            256, 128 or 40 if the model or the times are traced.
        bounds: As in `GridFilter`.
        metric: That of the update: `KL()` or `FisherRao()`.
        substeps: Divides each step of the dynamics.
        transport: That of the prediction, `Entropic(regularisation)`.
        tol: The largest `boundary_mass`.

    Example:
        >>> out = jf.filter(jf.ProximalGrid(bounds=(-3, 3)), jf.zoo.double_well(), [0.1], ts=[0.1])
        >>> print(f"{out.mean[0, 0]:.2f}")
        0.05
    """

    n: tuple[int, ...] | None = eqx.field(static=True)
    bounds: Float[Array, "..."] | None
    metric: AbstractMetric
    substeps: int = eqx.field(static=True)
    transport: Entropic
    tol: Float[Array, ""]
    plan: _Plan | None = eqx.field(repr=False)

    def __init__(
        self,
        n: Any = None,
        bounds: Any = None,
        metric: AbstractMetric = BAYES,
        substeps: int = 1,
        transport: Entropic = WITHOUT_ITERATION,
        tol: Any = 1e-4,
    ) -> None:
        self.n = None if n is None else as_sizes(n, "n", minimum=5)
        self.bounds = as_bounds(bounds)
        self.metric = as_update(metric, self)
        self.substeps = as_count(substeps, "substeps")
        self.transport = as_transport(transport)
        self.tol = as_float(tol, "tol", scalar=True)
        self.plan = None
        if self.n is not None and max(self.n) > _MOST_PER_AXIS:
            raise ValueError(f"`n` may be at most {_MOST_PER_AXIS:,} on an axis; got {n}.")

    def sized(self, survey: Survey, carry: Any) -> "ProximalGrid":
        if self.n is not None:
            return self
        if isinstance(carry, Sheared):
            return self._with_nodes(carry.grid.masses.shape)
        needed = survey(ProximalGrid._needed)
        if needed is None or not np.isfinite(needed).all():
            return self
        # Round sizes let nearby models share a program.
        counts = [8 * math.ceil(max(count, _LEAST_PER_AXIS) / 8) for count in needed]
        if max(counts) > _MOST_PER_AXIS or math.prod(counts) > _MOST_NODES:
            raise ValueError(
                f"These steps and this sensor need a grid of {' × '.join(map(str, counts))} nodes, "
                f"and ProximalGrid takes {_MOST_PER_AXIS:,} on an axis and 2²² in all. Narrow "
                "`bounds`, lengthen `dt`, or use GridFilter."
            )
        return self._with_nodes(counts)

    def refined(self, status: Status) -> "ProximalGrid | None":
        assert self.n is not None
        most = _MOST_RETRIED[len(self.n)]
        counts = tuple(max(n, min(n * (4 if len(self.n) == 1 else 2), most)) for n in self.n)
        return self._with_nodes(counts) if status in TOO_FEW_NODES and counts != self.n else None

    def for_rows(self, model: Model, rows: Row, carry: Sheared | None) -> "ProximalGrid":
        row = usual_row(rows)
        blank = self._blank(model, row) if carry is None else carry
        span, columns = self.usual_span(model, blank, row), blank.columns

        def build(row: Row) -> tuple[Array, Array, GridKernel]:
            drift = Drift(diffusion_of(model, self), Span.of(row).middle, row, blank.origin)
            potentials, kernel = drift.potentials(columns), self._kernel(blank, drift, span.length)
            g = -potentials.reshape(blank.grid.masses.shape) * int(drift.is_split) / 2
            kernel = kernel.tilted(g) if self.transport.is_direct else kernel
            return potentials, _speeds(blank, drift), kernel

        built = (None, None, None) if varies_by_row(build, row) else build(row)
        return with_plan(self, _Plan(blank, columns, *built, span.share))

    def init(self, model: Model, key: Key = None) -> Sheared:
        prior = known_prior(model, key, self)
        blank = self._blank(model, Row(prior.mean[:0])) if self.plan is None else self.plan.blank
        masses = masses_on(prior, blank.grid.axes, shear=blank.shear)
        return replace(blank, grid=Grid.of(blank.grid.axes, masses, ()))

    def belief(self, carry: Sheared) -> GridDensity | Particles:
        if carry.shear is None:
            return GridDensity.from_masses(carry.grid.axes, carry.grid.masses)
        return Particles(self.probes(carry), safe_log(carry.grid.masses.ravel()))

    def probes(self, carry: Any) -> Float[Array, "n d"]:
        return (carry.columns if self.plan is None else self.plan.columns).T

    def diffuse(self, model: Model, carry: Sheared, row: Row, span: Span) -> Step:
        drift, grid = Drift(diffusion_of(model, self), span.middle, row, carry.origin), carry.grid
        energies = self._potentials(carry, drift).reshape(grid.masses.shape) * int(drift.is_split)

        def by(kernel: Any) -> Step:
            masses, status = self.transport.transport(kernel, energies, 0, grid.masses)
            return Step(masses, jnp.asarray(status, jnp.int32))

        plan = self.plan if self.plan and self.plan.kernel is not None else None
        masses, status = reusing(
            plan,
            row.regular,
            span,
            lambda plan: by(plan.kernel),
            lambda: by(self._kernel(carry, drift, span.length)),
        )
        noise = lax.stop_gradient(span.length * sandwich(carry.unshear, drift.intensity))
        grid, var = grid.moved_to(masses)
        lost = frozen_share(jnp.sqrt(self.transport.ratio * diagonal(noise)) / spacings(grid.axes))
        speeds = _speeds(carry, drift) if plan is None else plan.speeds
        assert speeds is not None
        shifts, var = (
            span.length * matvec(speeds, masses.ravel()),
            var + spacings(grid.axes) ** 2 / 12,
        )
        grid = replace(grid, blur=frozen_after(grid.blur, lost, diagonal(noise), shifts, var))
        scales = jnp.sqrt(jnp.outer(diagonal(noise), diagonal(noise)))
        status = first_failure(
            self.validity(drift),
            flag(
                jnp.any(jnp.abs(noise / scales - identity_like(noise)) > 1e-3), Status.SKEWED_GRID
            ),
            grid.check(
                self.tol, grid.boundary_mass(), flag(grid.blur > MOST_FROZEN, Status.FROZEN)
            ),
            status,
        )
        return Step(replace(carry, grid=grid), status)

    def observe(self, model: Model, carry: Sheared, row: Row, share: Array) -> Progress:
        before = carry.grid
        masses, term, status = observe_masses(
            self.metric, model, self.probes(carry), before.masses, row, share
        )
        return replace(carry, grid=replace(before, masses=masses)), term, status

    def inspect(
        self, model: Model, carry: Sheared, row: Row
    ) -> tuple[Int[Array, ""], dict[str, Array]]:
        drift = Drift(diffusion_of(model, self), Span.of(row).end, row, carry.origin)
        grid, masses = lax.stop_gradient(carry.grid), carry.grid.masses.ravel()
        logs = safe_log(masses) - jnp.log(spacings(carry.grid.axes).prod())
        energy = free_energy(drift, self._potentials(carry, drift), masses, logs)
        boundary_mass = grid.boundary_mass()
        status = first_failure(
            self.validity(drift),
            grid.check(self.tol, boundary_mass),
            flag(grid.is_pinched(), Status.UNRESOLVED),
        )
        return status, {"free_energy": energy, "boundary_mass": boundary_mass}

    def _potentials(self, carry: Sheared, drift: Drift) -> Float[Array, " n"]:
        if self.plan is not None and self.plan.potentials is not None:
            return self.plan.potentials
        return drift.potentials(self.probes(carry).T)

    def _kernel(self, carry: Sheared, drift: Drift, h: Array) -> GridKernel:
        axes, unshear, columns = carry.grid.axes, carry.unshear, carry.columns
        widths = jnp.sqrt(self.transport.ratio * h * diagonal(sandwich(unshear, drift.intensity)))
        scaled = tuple((axis - axis[0]) / widths[k] for k, axis in enumerate(axes))
        if not drift.has_rest:
            return GridKernel.of(scaled)
        # The axes move in turn, so the middle of a path lies back along those that have moved.
        half = matmul(unshear, h / 2 * drift.rests(columns))
        shear = identity_like(unshear) if carry.shear is None else carry.shear

        def shift(k: Array) -> Array:
            signs = jnp.where(jnp.arange(len(axes), dtype=k.dtype) < k, -1, 1).astype(h.dtype)
            middles = columns + matmul(shear, signs[:, None] * half)
            return h * matmul(unshear, drift.rests(middles))[k] / widths[k]

        shifts = lax.map(shift, jnp.arange(len(axes), dtype=jnp.int32))
        return GridKernel.of(scaled, shifts.reshape(len(axes), *carry.grid.masses.shape))

    def _blank(self, model: Model, row: Row, n: tuple[int, ...] | None = None) -> Sheared:
        require_even_noise(model, row, self)
        box, dynamics = read_box(model, row, self.bounds, self), diffusion_of(model, self)
        centre, reach, shear = box.mean(axis=1), (box[:, 1] - box[:, 0]) / 2, None
        has_moments = isinstance(model.prior, AbstractDistribution)
        origin = known_prior(model, None, self).mean if has_moments else centre
        if len(box) > 1 and dynamics.diffusion_at(centre, row.dt, row).ndim == 2:
            root = Drift(dynamics, Span.of(row).start, row, centre).root
            pivots = jnp.where(diagonal(root) == 0, 1, diagonal(root))
            shear = jnp.tril(root / pivots[None, :], -1) + identity_like(root)
            centre = matvec(invert_lower(shear), centre)
            reach = matvec(jnp.abs(invert_lower(shear)), reach)
            box = jnp.stack([centre - reach, centre + reach], axis=1)
        axes = even_axes(box, n or self.n or (_NODES_PER_AXIS[len(box)],), (), _MOST_NODES)
        masses = jnp.zeros([len(axis) for axis in axes], box.dtype)
        return Sheared(Grid.of(axes, masses, ()), shear, origin)

    def _needed(self, model: Model, rows: Row) -> Float[Array, " d"]:
        """The nodes for Δx⁻² = 1 / 2θh + h max |R^-½ ∇c|², and for a narrow prior some more."""
        coarse = self._blank(model, usual_row(rows), (_PROBES_PER_AXIS,))
        row, span = self.shortest_step(model, coarse, rows)
        drift = Drift(diffusion_of(model, self), span.start, row, coarse.origin)
        noise = diagonal(sandwich(coarse.unshear, drift.intensity))
        density = jnp.where(span.length > 0, 1 / (self.transport.ratio * span.length * noise), 0)
        if isinstance(observation := model.observation, AbstractGaussianObservation):
            slopes = jax.vmap(lambda x: Linearised.at(observation, x, row).matrix, 1)(
                coarse.columns
            )
            slopes = slopes if coarse.shear is None else jnp.matmul(slopes, coarse.shear[None])
            sharpness = jnp.sum(slopes**2, axis=1)
            share = span.share if observation.accrues else 1
            sharpest = jnp.where(jnp.isfinite(sharpness), sharpness, 0).max(axis=0)
            density += jnp.where(rows.observed.any(), share * sharpest, 0)
        lengths = jnp.stack([axis[-1] - axis[0] for axis in coarse.grid.axes])
        usual = _NODES_PER_AXIS[len(lengths)]
        needed, prior = 1 + lengths * jnp.sqrt(density), getattr(model.prior, "cov", None)
        if prior is None:
            return jnp.maximum(needed, usual)
        for_prior = 2 * lengths / jnp.sqrt(diagonal(sandwich(coarse.unshear, prior)))
        # The first row of a stream may show no step yet.
        least = jnp.where(span.length > 0, jnp.minimum(for_prior, usual), usual)
        return jnp.maximum(needed, least)

    def _with_nodes(self, n: Any) -> "ProximalGrid":
        return ProximalGrid(n, self.bounds, self.metric, self.substeps, self.transport, self.tol)


def _speeds(carry: Sheared, drift: Drift) -> Float[Array, "d n"]:
    """|f| along each axis of the grid."""
    drifts = drift.dynamics.drifts(carry.columns, drift.t, drift.row)
    return jnp.nan_to_num(jnp.abs(matmul(carry.unshear, drifts)))
