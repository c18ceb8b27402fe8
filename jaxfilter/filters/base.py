"""What a method supplies to the driver."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..models import Model, Row
from ..numerics.loops import branch, checkpointed_scan
from ..numerics.random import Keys, split
from ..numerics.status import Status, first_failure
from ..numerics.trees import compiled

Key = PRNGKeyArray | None
# Evaluates `fn(method, model, rows)` before the call is compiled, or gives None if it is traced.
Survey = Callable[[Callable[..., Array]], Any]
Recorder = Callable[[Any], Any]


class Info(eqx.Module):
    """What one step reports.

    Args:
        log_likelihood: The log density of the row's observation, given the earlier ones.
        status: A `Status` code. The driver itself looks for NaN.
        diagnostics: Named arrays, which the result stacks over the rows.
    """

    log_likelihood: Float[Array, "*batch"]
    status: Int[Array, "*batch"]
    diagnostics: dict[str, Any]

    def __init__(
        self,
        log_likelihood: Any,
        status: Any = Status.OK,
        diagnostics: dict[str, Any] | None = None,
    ) -> None:
        self.log_likelihood = jnp.asarray(log_likelihood)
        self.status = jnp.asarray(status, jnp.int32)
        self.diagnostics = diagnostics or {}


class AbstractFilter(eqx.Module):
    """A filtering method, which holds only its settings.

    Supply `init`, `belief`, and either `step` or both `predict` and `update`. A `key` is None
    when the caller gave none.
    """

    @property
    def follows_paths(self) -> bool:
        """Whether it takes in `Increments` along each gap, or only at the end."""
        return False

    @abc.abstractmethod
    def init(self, model: Model, key: Key = None) -> Any:
        """The carry that stands for the prior."""

    @abc.abstractmethod
    def belief(self, carry: Any) -> Any:
        """The law that a carry stands for: any pytree with `mean` and `var`."""

    def predict(self, model: Model, carry: Any, row: Row, key: Key = None) -> Any:
        """Move the carry from `row.t_prev` to `row.t`."""
        raise NotImplementedError(f"{type(self).__name__} must define `predict` or `step`.")

    def update(self, model: Model, carry: Any, row: Row, key: Key = None) -> tuple[Any, Info]:
        """Condition the carry on `row.y`."""
        raise NotImplementedError(f"{type(self).__name__} must define `update` or `step`.")

    @compiled
    def step(self, model: Model, carry: Any, row: Row, key: Key = None) -> tuple[Any, Info]:
        """Take in one row: a prediction if `row.transition`, and then an update."""
        first, second = (None, None) if key is None else split(key)
        moved, status = branch(
            row.transition,
            lambda: self._checked_prediction(model, carry, row, first),
            lambda: (carry, jnp.int32(Status.OK)),
        )
        carry, info = self.update(model, moved, row, second)
        status = first_failure(status, info.status)
        return carry, Info(info.log_likelihood, status, info.diagnostics)

    def _checked_prediction(
        self, model: Model, carry: Any, row: Row, key: Key
    ) -> tuple[Any, Int[Array, ""]]:
        return self.predict(model, carry, row, key), jnp.int32(Status.OK)

    def prepare(self, model: Model) -> Model:
        """Work done once per call. The other methods receive what it returns."""
        return model

    def sized(self, survey: Survey, carry: Any) -> "AbstractFilter":
        """The method, with any sizes that follow from the values of the model and the times."""
        return self

    def refined(self, status: Status) -> "AbstractFilter | None":
        """A larger method to try, after the sizes that `sized` chose have failed in this way."""
        return None

    def for_rows(self, model: Model, rows: Row, carry: Any) -> "AbstractFilter":
        """The method, holding what a call's rows can share. `carry` is None unless resuming."""
        return self

    def run(
        self, model: Model, carry: Any, rows: Row, keys: Keys | None, record: Recorder
    ) -> tuple[Any, tuple[Any, Info]]:
        """Take in a block of rows. Return the last carry, and each `record(carry)` and info."""

        def step(carry: Any, inputs: tuple[Row, Key]) -> tuple[Any, tuple[Any, Info]]:
            carry, info = self.step(model, carry, *inputs)
            return carry, (record(carry), info)

        return checkpointed_scan(step, carry, (rows, keys))
