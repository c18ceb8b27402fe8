"""The proximal Wonham recursion (Halder and Georgiou 2019)."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...distributions import Categorical
from ...models import JumpProcess, Model, Row
from ...models.continuous import Span
from ...numerics.trees import as_count
from ..base import Key
from ..continuous import reusing, usual_row, varies_by_row, with_plan
from ..finite import Wonham
from .base import AbstractProximalFilter, Progress, as_update, observe_masses
from .flat import moved_by, resolvent
from .information import BAYES
from .steps import AbstractMetric, Step


class _Plan(NamedTuple):
    resolvent: Float[Array, "k k"]
    share: Float[Array, ""]


class ProximalWonham(AbstractProximalFilter):
    """A `JumpProcess` filtered by an L² step down its Dirichlet form, and then an update.

    The prediction is p (I - hΛ)⁻¹. It stays on the simplex at any step, and is of first order.

    Args:
        metric: That of the update: `KL()` or `FisherRao()`.
        substeps: Divides each step of the dynamics.
    """

    metric: AbstractMetric
    substeps: int = eqx.field(static=True)
    plan: _Plan | None = eqx.field(repr=False)

    def __init__(self, metric: AbstractMetric = BAYES, substeps: int = 1) -> None:
        self.metric = as_update(metric, self)
        self.substeps = as_count(substeps, "substeps")
        self.plan = None

    def for_rows(self, model: Model, rows: Row, carry: Categorical | None) -> "ProximalWonham":
        chain, row = _chain(model), usual_row(rows)
        if varies_by_row(chain.matrix_at, row):
            return self
        count = self.count(model, self.init(model), row, model.is_observed_continuously)
        span = self.part(chain.span(row, count))
        return with_plan(self, _Plan(_resolvent(chain, row, span), span.share))

    def init(self, model: Model, key: Key = None) -> Categorical:
        _chain(model)
        return Wonham().init(model)

    def belief(self, carry: Categorical) -> Categorical:
        return carry

    def probes(self, carry: Categorical) -> Int[Array, " k"]:
        return carry.nodes

    def diffuse(self, model: Model, carry: Categorical, row: Row, span: Span) -> Step:
        def afresh() -> Categorical:
            return moved_by(_resolvent(_chain(model), row, span), carry)

        def usual(plan: _Plan) -> Categorical:
            return moved_by(plan.resolvent, carry)

        return Step(
            reusing(self.plan, row.regular, span, usual, afresh), model.dynamics.status(row)
        )

    def observe(self, model: Model, carry: Categorical, row: Row, share: Array) -> Progress:
        found = observe_masses(self.metric, model, carry.nodes, carry.probs, row, share)
        return Categorical(found[0]), found[1], found[2]


def _resolvent(chain: JumpProcess, row: Row, span: Span) -> Float[Array, "k k"]:
    return resolvent(jnp.asarray(chain.matrix_at(row)), span.length)


def _chain(model: Model) -> JumpProcess:
    if not isinstance(model.dynamics, JumpProcess):
        raise TypeError(
            f"ProximalWonham needs a JumpProcess, but `model.dynamics` is a "
            f"{type(model.dynamics).__name__}. Wonham takes a MarkovChain too."
        )
    return model.dynamics
