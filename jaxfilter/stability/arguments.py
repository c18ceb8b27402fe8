"""Checks that the stability functions share."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..distributions import AbstractDistribution, Categorical
from ..filters.continuous import varies_by_row
from ..models import Model, Row
from ..models.faults import faulty_entry
from ..numerics.status import Status, flag, raise_if_failed
from ..numerics.trees import as_float, describe


def check(status: Array, model: Any, true_prior: Any = None) -> None:
    raise_if_failed(status, detail=partial(faulty_entry, model, true_prior=true_prior))


def unit_row(read: Any, dtype: Any, user: str) -> Row:
    """A row of unit length, for coefficients that `read(row)` must find constant."""
    row = Row(jnp.zeros(0, dtype), jnp.zeros((), dtype), jnp.ones((), dtype))
    if varies_by_row(read, row):
        raise TypeError(
            f"`{user}` needs a model that does not vary in time. `forgetting` serves any model."
        )
    return row


def horizon_status(horizon: Float[Array, ""]) -> Int[Array, ""]:
    return flag(~((horizon > 0) & jnp.isfinite(horizon)), Status.INVALID_HORIZON)


def as_prior(law: Any, model: Any) -> Any:
    """The `true_prior` of a model, where a chain's may be plain probabilities."""
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be a jf.Model; got {describe(model)}.")
    if model.states is None:
        if not hasattr(law, "sample"):
            raise TypeError(
                f"`true_prior` must be like jf.Gaussian(mean, cov); got {describe(law)}."
            )
        size = (
            jax.eval_shape(lambda: law.sample(jax.random.key(0))).size
            if not isinstance(law, AbstractDistribution)
            else law.size
        )
        if size != model.size:
            raise ValueError(f"`true_prior` has {size} components, but the model has {model.size}.")
        return law
    law = law if isinstance(law, Categorical) else Categorical(as_float(law, "true_prior"))
    if len(law.probs) != model.states:
        raise ValueError(
            f"`true_prior` has {len(law.probs)} states, but the model has {model.states}."
        )
    return law


def underflow(share: Float[Array, ""]) -> Int[Array, ""]:
    limits = jnp.finfo(share.dtype)
    return flag(share < limits.tiny / limits.eps, Status.UNDERFLOW)
