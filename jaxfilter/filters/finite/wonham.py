"""Wonham's filter."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...distributions import Categorical
from ...models import JumpProcess, Model, Row
from ...models.chains import AbstractChain
from ...models.continuous import Span
from ...numerics.linalg import matmul
from ...numerics.status import Status
from ...numerics.trees import cast, float_type
from ..base import Key
from ..continuous import reusing, usual_row, varies_by_row, with_plan
from ..splitting import AbstractSplittingFilter, weigh_masses


class _Plan(NamedTuple):
    matrix: Float[Array, "k k"]
    share: Float[Array, ""]


class Wonham(AbstractSplittingFilter):
    """The filter of a finite chain (Wonham 1965).

    Under `Increments` each step weighs by half its likelihood, moves by the exact transition
    matrix, and weighs by the other half. Probabilities stay positive at any gap. With any other
    observation, or a `MarkovChain`, it is the exact forward recursion.

    Example:
        >>> model = jf.zoo.hidden_markov([[-1.0, 1.0], [1.0, -1.0]], [-2.0, 2.0], [0.5, 0.5])
        >>> out = jf.filter(jf.Wonham(), model, [0.2, 0.3], ts=[0.1, 0.2])
        >>> print(f"{out.probs[-1, 1]:.2f}")
        0.83
    """

    plan: _Plan | None = eqx.field(default=None, repr=False, kw_only=True)

    def init(self, model: Model, key: Key = None) -> Categorical:
        _chain(model)
        probs = cast(model.prior, float_type(model))
        assert isinstance(probs, Categorical)
        return Categorical(probs.probs / probs.probs.sum())

    def belief(self, carry: Categorical) -> Categorical:
        return carry

    def for_rows(self, model: Model, rows: Row, carry: Categorical | None) -> "Wonham":
        chain, row = _chain(model), usual_row(rows)
        if not isinstance(chain, JumpProcess) or varies_by_row(chain.matrix_at, row):
            return self
        span = Span.of(row)
        if model.is_observed_continuously:
            span = chain.span(row, self.count(model, self.init(model), row, True))
        return with_plan(self, _Plan(_transition(chain, row, span), span.share))

    def nodes(self, carry: Categorical) -> Int[Array, " k"]:
        return carry.nodes

    def weigh(
        self, carry: Categorical, log_weights: Float[Array, " k"]
    ) -> tuple[Categorical, Float[Array, ""]]:
        probs, term = weigh_masses(carry.probs, log_weights)
        return Categorical(probs), term

    def leaps(self, model: Model, carry: Categorical, row: Row) -> bool:
        return True

    def move(
        self, model: Model, carry: Categorical, row: Row, span: Span
    ) -> tuple[Categorical, Int[Array, ""]]:
        def by(matrix: Array) -> Array:
            return matmul(carry.probs[None, :], matrix)[0]

        probs = reusing(
            self.plan,
            row.regular,
            span,
            lambda plan: by(plan.matrix),
            lambda: by(_transition(_chain(model), row, span)),
        )
        return Categorical(probs), jnp.int32(Status.OK)


def _transition(chain: AbstractChain, row: Row, span: Span) -> Float[Array, "k k"]:
    return chain.transition_matrix(span.as_gap(row))


def _chain(model: Model) -> AbstractChain:
    if not isinstance(model.dynamics, AbstractChain):
        raise TypeError(
            "Wonham needs a JumpProcess or a MarkovChain, but `model.dynamics` is a "
            f"{type(model.dynamics).__name__}. ParticleFilter serves any model."
        )
    return model.dynamics
