"""What the proximal filters on nodes share."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ...models import LinearSDE, Model, Row
from ...models.continuous import Span, steps_for
from ...models.resolution import count_spans
from ...numerics.linalg import matmul, row_sum_norm, whitening
from ...numerics.loops import repeat
from ...numerics.products import dot
from ...numerics.status import Status, first_failure, flag
from ...numerics.trees import describe
from ..continuous import diffusion_of, usual_row
from .base import AbstractProximalFilter, Crossing, Progress, require_corrected
from .drift import Drift
from .entropic import Entropic

# The error of the variance grows as the square of the regularisation, and is 10% by here.
_MOST_REGULARISATION = 4
# Gaps too short for the nodes may make up this share of the time.
_SHORT_GAPS = 1e-3
# At the usual ten steps to a time constant, an implicit step would lag by 5%.
_FINER, _MOST_STEPS = 4, 2**16
TOO_FEW_NODES = Status.FROZEN, Status.UNRESOLVED


class AbstractEntropicFilter(AbstractProximalFilter):
    """Predicts by an entropic Wasserstein step, after the rest of the drift has moved the nodes."""

    transport: eqx.AbstractVar[Entropic]

    def count(self, model: Model, carry: object, row: Row, observing: bool) -> Int[Array, ""]:
        count = count_spans(model, row, self.probes(carry) if observing else None)
        if not isinstance(model.dynamics, LinearSDE):
            return count
        # A shear has no time constant, but it has one against the shape of the noise.
        drift = lax.stop_gradient(Drift(model.dynamics, row.dt, row, self.probes(carry)[0]))
        matrix = matmul(whitening(drift.root), matmul(jax.jacfwd(drift)(drift.centre), drift.root))
        time_constants = jnp.nan_to_num(row_sum_norm(matrix)) * row.dt
        return jnp.maximum(count, steps_for(_FINER * time_constants))

    def cover(
        self, model: Model, row: Row, count: Int[Array, ""], cross: Crossing, start: Progress
    ) -> Progress:
        if not isinstance(model.dynamics, LinearSDE):
            return super().cover(model, row, count, cross, start)
        # Other methods move exactly, and may stretch their steps. These would swell the variance.
        too_long = flag(count > _MOST_STEPS, Status.GAP_TOO_LONG)
        return repeat(
            lambda number, state: cross(Span.of(row, number, count), state),
            jnp.where(too_long == 0, count, 0),
            _MOST_STEPS,
            (*start[:2], first_failure(start[2], too_long)),
        )

    def usual_span(self, model: Model, carry: object, row: Row) -> Span:
        count = self.count(model, carry, row, model.is_observed_continuously)
        if isinstance(model.dynamics, LinearSDE):
            return self.part(Span.of(row, 0, jnp.where(count > _MOST_STEPS, 1, count)))
        return self.part(diffusion_of(model, self).span(row, count))

    def shortest_step(self, model: Model, carry: object, rows: Row) -> tuple[Row, Span]:
        """A row and a step as short as any that the nodes must resolve."""
        row, gaps = usual_row(rows), jnp.sort(rows.dt)
        short = gaps[jnp.argmax(jnp.cumsum(gaps) >= _SHORT_GAPS * gaps.sum())]
        row = Row(row.y, row.t_prev, row.t, gaps[-1], row.u)
        span = self.usual_span(model, carry, row)
        # Unequal gaps divide into steps of which some are shorter than the longest gap's.
        length = span.length * jnp.where(short < 0.99 * gaps[-1], 0.75, 1)
        return row, span._replace(length=jnp.minimum(length, short / self.substeps))

    def validity(self, drift: Drift) -> Int[Array, ""]:
        ratio = jnp.asarray(self.transport.ratio)
        return first_failure(
            flag(~((ratio > 0) & (ratio <= _MOST_REGULARISATION)), Status.INVALID_SETTING),
            flag(~drift.is_elliptic & jnp.isfinite(drift.intensity).all(), Status.SINGULAR_NOISE),
        )


def as_transport(transport: object) -> Entropic:
    if not isinstance(transport, Entropic):
        raise TypeError(f"`transport` must be jf.proximal.Entropic(); got {describe(transport)}.")
    return require_corrected(transport)


def frozen_after(
    frozen: Array, lost: Array, noise: Array, shifts: Array, var: Array
) -> Float[Array, ""]:
    """The share of the recent motion that the nodes have lost, after a step that loses `lost`.

    The step counts by how far its noise and its mean absolute shift change a law of this variance.
    """
    renewed = -jnp.expm1(-jnp.max(noise / var + shifts / jnp.sqrt(var)))
    return lax.stop_gradient(frozen + renewed * (lost - frozen))


def free_energy(
    drift: Drift, potentials: Array, masses: Array, log_densities: Array
) -> Float[Array, ""]:
    return drift.temperature * dot(masses, jnp.where(masses > 0, potentials + log_densities, 0))
