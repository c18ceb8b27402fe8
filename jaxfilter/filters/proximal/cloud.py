"""The proximal filter on a cloud of nodes that follows the belief."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ...distributions import AbstractDistribution, Gaussian, Particles
from ...distributions.weighted import AbstractWeighted
from ...models import Model, Row
from ...models.continuous import Span
from ...numerics.linalg import diagonal, matmul, matvec, whitening
from ...numerics.products import dot
from ...numerics.random import require_key
from ...numerics.status import Status, first_failure, flag
from ...numerics.transport import safe_log
from ...numerics.trees import as_count
from ..base import Key, Survey
from ..continuous import around, diffusion_of, known_prior, usual_row
from .base import Progress, as_update, observe_masses
from .drift import Drift, require_even_noise
from .entropic import (
    MOST_POINTS,
    MOST_RIM_MASS,
    WITHOUT_ITERATION,
    Entropic,
    Layout,
    landing,
    rim_mass,
)
from .information import BAYES
from .nodes import TOO_FEW_NODES, AbstractEntropicFilter, as_transport, free_energy, frozen_after
from .steps import AbstractMetric, Step

_NODES = {1: 256, 2: 1024}
_MOST_RETRIED = 2048
_LEAST_ESS = {1: 4, 2: 24}
_MOST_MISSED = 0.05
_MOST_FROZEN = 0.02


class Masses(eqx.Module):
    """The carry: nodes with a column each, their masses and volumes, and the mean of the prior.

    `frozen` is the share of the recent motion that was too fine for the nodes.
    """

    columns: Float[Array, "d n"]
    masses: Float[Array, " n"]
    log_volumes: Float[Array, " n"]
    origin: Float[Array, " d"]
    frozen: Float[Array, ""]
    needed: Float[Array, ""]
    status: Int[Array, ""]


class ProximalCloud(AbstractEntropicFilter):
    """Masses on nodes that follow the belief, in one or two dimensions, by entropic steps.

    It needs no box and draws nothing. Time grows as n², and the error is of first order in the
    step. The noise must reach every component, and must not depend on the state.

    Args:
        n: The number of nodes. By default it is what the step needs, and at least 256 or 1,024;
            or just those, if the model or the times are traced.
        metric: That of the update: `KL()` or `FisherRao()`.
        substeps: Divides each step of the dynamics.
        transport: That of the prediction, `Entropic(regularisation)`.
    """

    n: int | None = eqx.field(static=True)
    metric: AbstractMetric
    substeps: int = eqx.field(static=True)
    transport: Entropic

    def __init__(
        self,
        n: int | None = None,
        metric: AbstractMetric = BAYES,
        substeps: int = 1,
        transport: Entropic = WITHOUT_ITERATION,
    ) -> None:
        self.n = None if n is None else as_count(n, "n", minimum=16)
        self.metric = as_update(metric, self)
        self.substeps = as_count(substeps, "substeps")
        self.transport = as_transport(transport)

    def sized(self, survey: Survey, carry: Any) -> "ProximalCloud":
        if self.n is not None:
            return self
        needed = len(carry.masses) if isinstance(carry, Masses) else survey(ProximalCloud._needed)
        if needed is None or not math.isfinite(needed):
            return self
        if needed > MOST_POINTS:
            raise ValueError(
                f"These steps need {float(needed):,.0f} nodes, and ProximalCloud takes "
                f"{MOST_POINTS:,}. Lengthen `dt`, narrow the prior, or use ProximalGrid."
            )
        n = int(needed) if isinstance(carry, Masses) else 128 * math.ceil(needed / 128)
        return ProximalCloud(n, self.metric, self.substeps, self.transport)

    def refined(self, status: Status) -> "ProximalCloud | None":
        if status not in TOO_FEW_NODES or self.n is None or self.n >= _MOST_RETRIED:
            return None
        n = min(4 * self.n, _MOST_RETRIED)
        return ProximalCloud(n, self.metric, self.substeps, self.transport)

    def for_rows(self, model: Model, rows: Row, carry: Masses | None) -> "ProximalCloud":
        require_even_noise(model, usual_row(rows), self)
        return self

    def init(self, model: Model, key: Key = None) -> Masses:
        prior = known_prior(model, key, self)
        n, zero = self.n or _NODES.get(prior.size, 0), jnp.zeros_like(prior.mean[0])
        nodes, missed = _layout(prior, n), zero
        columns, log_volumes = nodes.columns, nodes.log_volumes
        if isinstance(prior, Gaussian):
            masses = jnp.exp(-1.5 * jnp.sum(nodes.white**2, axis=0))
        elif isinstance(prior, Particles):
            points, score = prior.represent(require_key(key, self), n)
            order = jnp.argsort(points[:, 0])
            columns, masses = points[order].T, jnp.exp(jnp.asarray(score)[order])
            log_volumes = jnp.full_like(masses, -jnp.inf)
        else:
            log_prob: Any = getattr(prior, "log_prob")  # noqa: B009
            masses = jnp.exp(jax.vmap(log_prob, 1)(columns) + log_volumes)
            var = matvec((columns - prior.mean[:, None]) ** 2, masses)
            missed = jnp.abs(jnp.append(var / prior.var, masses.sum()) - 1).max()
        status = flag(missed > _MOST_MISSED, Status.UNRESOLVED)
        return Masses(columns, masses / masses.sum(), log_volumes, prior.mean, zero, zero, status)

    def belief(self, carry: Masses) -> Particles:
        return Particles(carry.columns.T, safe_log(carry.masses))

    def probes(self, carry: Any) -> Float[Array, "n d"]:
        law = self.belief(carry) if isinstance(carry, Masses) else carry
        return around(law.mean, law.var)

    def diffuse(self, model: Model, carry: Masses, row: Row, span: Span) -> Step:
        dynamics, h, sources = diffusion_of(model, self), span.length, carry.columns
        # Measured from nearby, the potential stays small enough for single precision.
        drift = Drift(dynamics, span.middle, row, matvec(sources, carry.masses))
        noise = h * drift.intensity
        ahead = landing(lambda x: h * dynamics.drifts(x, span.middle, row), sources, carry.masses)
        shifts = matvec(jnp.abs(ahead - sources), carry.masses)
        nodes = Layout.around(ahead, carry.masses, noise, len(carry.masses))
        if drift.has_rest:
            sources += h * drift.rests(sources + h / 2 * drift.rests(sources))
        root = jnp.sqrt(self.transport.ratio * h) * drift.root
        masses, status = self.transport.transport(
            nodes.kernel(sources, whitening(root)),
            drift.potentials(nodes.columns) * int(drift.is_split),
            nodes.log_volumes,
            carry.masses,
        )
        needed = lax.stop_gradient(nodes.needed(diagonal(root).prod()))
        lost, var = (needed > len(masses)).astype(h.dtype), (nodes.root**2).sum(axis=1)
        frozen = frozen_after(carry.frozen, lost, diagonal(noise), shifts, var)
        status = first_failure(
            self.validity(drift),
            flag(frozen > _MOST_FROZEN, Status.FROZEN),
            flag(rim_mass(len(sources), masses) > MOST_RIM_MASS, Status.UNRESOLVED),
            status,
        )
        moved = Masses(
            nodes.columns, masses, nodes.log_volumes, carry.origin, frozen, needed, carry.status
        )
        return Step(moved, status)

    def observe(self, model: Model, carry: Masses, row: Row, share: Array) -> Progress:
        masses, term, status = observe_masses(
            self.metric, model, carry.columns.T, carry.masses, row, share
        )
        sparse = dot(masses, masses) * _LEAST_ESS[len(carry.columns)] > 1
        return (
            replace(carry, masses=masses),
            term,
            first_failure(status, flag(sparse, Status.UNRESOLVED)),
        )

    def inspect(
        self, model: Model, carry: Masses, row: Row
    ) -> tuple[Int[Array, ""], dict[str, Array]]:
        drift = Drift(diffusion_of(model, self), Span.of(row).end, row, carry.origin)
        logs = safe_log(carry.masses) - carry.log_volumes
        energy = free_energy(drift, drift.potentials(carry.columns), carry.masses, logs)
        boundary_mass = rim_mass(len(carry.columns), carry.masses)
        on_nodes = carry.log_volumes[0] > -jnp.inf
        status = first_failure(
            carry.status, flag(on_nodes & (boundary_mass > MOST_RIM_MASS), Status.UNRESOLVED)
        )
        diagnostics = {"free_energy": energy, "boundary_mass": boundary_mass}
        return status, diagnostics | {"nodes_needed": carry.needed}

    def _needed(self, model: Model, rows: Row) -> Float[Array, ""]:
        """Enough for the prior, widened by the noise that may gather between observations."""
        require_even_noise(model, usual_row(rows), self)
        if not isinstance(model.prior, AbstractDistribution):
            return jnp.asarray(jnp.nan)
        prior = known_prior(model, None, self)
        row, span = self.shortest_step(model, prior, rows)
        drift = Drift(diffusion_of(model, self), span.start, row, prior.mean)
        first, elapsed = _layout(prior, 1).root, jnp.cumsum(rows.dt)
        seen = lax.cummax(jnp.where(rows.observed.any(axis=1), elapsed, 0))
        unseen = jnp.max(elapsed - jnp.roll(seen, 1).at[0].set(0))
        cov = matmul(first, first.T)
        time = jnp.maximum(_spreading_time(drift, cov, unseen), jnp.minimum(elapsed[-1], 1))
        root = jnp.sqrt(self.transport.ratio * span.length) * drift.root
        needed = Layout.of(prior.mean, cov + time * drift.intensity, 1).needed(
            diagonal(root).prod()
        )
        return jnp.maximum(needed, _NODES[prior.size])


def _layout(prior: AbstractDistribution, n: int) -> Layout:
    if isinstance(prior, AbstractWeighted):
        return Layout.around(prior.nodes.T, prior.weights, 0, n)
    return Layout.of(prior.mean, prior.cov, n)


def _spreading_time(drift: Drift, cov: Float[Array, "d d"], longest: Array) -> Float[Array, ""]:
    """How long the noise widens a law before the drift holds it, up to `longest`."""

    def is_free(time: Array) -> Array:
        widths = jnp.sqrt(diagonal(cov + time * drift.intensity))
        below, above = (jax.vmap(drift)(drift.centre[None] + jnp.diag(s * widths)) for s in (-1, 1))
        return jnp.any(time * diagonal(below - above) < 1.5 * widths)

    times = longest * 0.8 ** jnp.arange(64, dtype=longest.dtype)
    return jnp.max(jnp.where(jax.vmap(is_free)(times), times, 0))
