"""What to save, and what comes back."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..distributions import Categorical
from ..numerics.status import Status
from ..numerics.trees import as_count, as_function
from .times import Instant


class Save(eqx.Module):
    """What to keep beyond the means and variances.

    Args:
        cov: Keep the full covariances.
        beliefs: Keep the beliefs, stacked.
        fn: Keep `fn(belief)`, which may be any pytree of arrays.
        every: Keep rows 0, `every`, 2·`every`, … of all these, and of the means and variances.
    """

    cov: bool = eqx.field(static=True)
    beliefs: bool = eqx.field(static=True)
    fn: Callable[[Any], Any] | None
    every: int = eqx.field(static=True)

    def __init__(
        self,
        cov: bool = False,
        beliefs: bool = False,
        fn: Callable[[Any], Any] | None = None,
        every: int = 1,
    ) -> None:
        self.cov = bool(cov)
        self.beliefs = bool(beliefs)
        self.fn = None if fn is None else as_function(fn, "fn", "belief")
        self.every = as_count(every, "every")

    def record(self, belief: Any) -> dict[str, Any]:
        """The result's fields for one belief."""
        return {
            "mean": jnp.atleast_1d(belief.mean),
            "var": jnp.atleast_1d(belief.var),
            "probs": belief.probs if isinstance(belief, Categorical) else None,
            "cov": belief.cov if self.cov else None,
            "beliefs": belief if self.beliefs else None,
            "saved": None if self.fn is None else self.fn(belief),
        }


class State(eqx.Module):
    """Where a run stopped. Pass it to `filter` as `state=` to go on."""

    carry: Any
    key: PRNGKeyArray | None
    rows: Int[Array, "*batch"]
    time: Instant
    status: Int[Array, "*batch"]
    failed_at: Int[Array, "*batch"]

    @property
    def t(self) -> Array:
        """The time of the last row."""
        return self.time.t


class Result(eqx.Module):
    """The outcome of `filter`. After a failure, the rows from `failed_at` on are NaN.

    Attributes:
        mean: The mean of the state at each saved row, given the data up to it.
        var: Its variances.
        probs: The probability of each state, for a finite chain.
        cov: The covariances, if `Save` asked for them.
        beliefs: The stacked beliefs, likewise.
        saved: The values of `Save.fn`, likewise.
        log_likelihood: The log density of this call's rows, given the earlier ones.
        log_likelihoods: Its terms, one per row.
        diagnostics: The method's own figures, one per row.
        state: Where the run stopped.
    """

    mean: Float[Array, "*saved d"]
    var: Float[Array, "*saved d"]
    probs: Float[Array, "*saved k"] | None
    cov: Float[Array, "*saved d d"] | None
    beliefs: Any
    saved: Any
    log_likelihood: Float[Array, "*batch"]
    log_likelihoods: Float[Array, "*batch time"]
    diagnostics: dict[str, Any]
    state: State

    @property
    def status(self) -> Int[Array, "*batch"]:
        """The `Status` code of the first failure; 0 on success."""
        return self.state.status

    @property
    def failed_at(self) -> Int[Array, "*batch"]:
        """The row of the first failure, counted from the first call; -1 on success."""
        return self.state.failed_at

    @property
    def message(self) -> str:
        """The status in words."""
        return Status(int(self.status)).message
