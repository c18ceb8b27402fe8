"""Methods whose belief follows an ordinary differential equation along the observed path.

With the samples of Z joined by straight lines, this is the Stratonovich form, which is pathwise.
An observation at one time is taken in by the same equation, while the state stands still.
"""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..models import Model, Row
from ..models.continuous import AbstractDiffusion
from ..models.resolution import count_spans
from ..numerics.pacing import MOST_STEPS, integrate
from ..numerics.status import Status, first_failure
from ..numerics.trees import compiled
from .base import Info, Key
from .continuous import AbstractContinuousFilter, diffusion_of


class Moment(NamedTuple):
    """A time within a row. Either `dynamics` or `observing` may be absent."""

    model: Model
    row: Row
    t: Array
    dynamics: AbstractDiffusion | None
    observing: bool


class Slope(NamedTuple):
    """Changes per whole row, and the rate in the same unit that a step must resolve."""

    carry: Any
    log_likelihood: Float[Array, ""]
    rate: Float[Array, ""]


class AbstractFlowingFilter(AbstractContinuousFilter):
    @abc.abstractmethod
    def slope(self, carry: Any, now: Moment) -> Slope: ...

    @abc.abstractmethod
    def probes(self, carry: Any) -> Float[Array, "n d"]:
        """A few states that are typical of the belief."""

    def tidy(self, model: Model, carry: Any) -> Any:
        """The same belief, made ready for the next step."""
        return carry

    def inspect(self, before: Any, after: Any) -> tuple[Any, dict[str, Array]]:
        """The status and diagnostics of a carry."""
        return Status.OK, {}

    def advance(
        self, model: Model, carry: Any, row: Row, key: Key, observing: bool
    ) -> tuple[Any, Info]:
        return self.flow(model, carry, row, diffusion_of(model, self), observing)

    @compiled
    def update(self, model: Model, carry: Any, row: Row, key: Key = None) -> tuple[Any, Info]:
        carry, info = self.flow(model, carry, row, None, True)
        status = first_failure(model.observation.density_status(row), info.status)
        return carry, Info(info.log_likelihood, status, info.diagnostics)

    def flow(
        self,
        model: Model,
        carry: Any,
        row: Row,
        dynamics: AbstractDiffusion | None,
        observing: bool,
    ) -> tuple[Any, Info]:
        def field(state: tuple[Any, Array], s: Array) -> tuple[tuple[Any, Array], Array]:
            t = row.t if dynamics is None else row.t_prev.astype(s.dtype) + s * row.dt
            slope = self.slope(state[0], Moment(model, row.at(t), t, dynamics, observing))
            return (slope.carry, slope.log_likelihood), slope.rate

        def tidy(state: tuple[Any, Array]) -> tuple[Any, Array]:
            return self.tidy(model, state[0]), state[1]

        pace = pace_of(model, row, dynamics is not None, self.probes(carry) if observing else None)
        start = carry, jnp.zeros_like(row.dt)
        (after, term), status = integrate(field, start, *pace, tidy)
        found, diagnostics = self.inspect(*lax.stop_gradient((carry, after)))
        return after, Info(term, first_failure(found, status), diagnostics)


def pace_of(
    model: Model, row: Row, moving: bool, probes: Float[Array, "n d"] | None
) -> tuple[Float[Array, ""], int]:
    """The longest step as a share of the row, and a bound on the number of steps."""
    if not moving:
        return jnp.ones_like(row.dt), MOST_STEPS
    assert isinstance(model.dynamics, AbstractDiffusion)
    bound = max(MOST_STEPS, 4 * model.dynamics.step_bound)
    return 1 / count_spans(model, row, probes).astype(row.dt.dtype), bound
