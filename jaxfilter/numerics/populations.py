"""Selections that change the total weight, or the number of particles."""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .offspring import as_ancestors, replace_some
from .random import split, uniform
from .status import Status, first_failure, flag
from .trees import as_count


class Selection(NamedTuple):
    """Each slot's parent and log weight. A parent's offspring keep its weight on average."""

    ancestors: Int[Array, " slots"]
    log_weights: Float[Array, " slots"]
    status: Int[Array, ""]


class AbstractPopulation(eqx.Module):
    def slots(self, n: int) -> int:
        """The length of the arrays that hold a population of about `n`."""
        return n

    @abc.abstractmethod
    def select(self, key: PRNGKeyArray, log_weights: Float[Array, " slots"], n: int) -> Selection:
        """The next generation."""


class RandomPopulation(AbstractPopulation):
    """Independent branching: a particle of weight w has ⌊nw + uniform⌋ offspring.

    Their number varies about n. Slots that stand empty have zero weight.

    Args:
        capacity: The number of slots. The default, a little over n + 4√n, overflows in about one
            selection of 10¹⁰ or fewer for n ≥ 100. Overflow and extinction set a status.
    """

    capacity: int | None = eqx.field(static=True)

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity = None if capacity is None else as_count(capacity, "capacity")

    def slots(self, n: int) -> int:
        if self.capacity is not None and self.capacity < n:
            raise ValueError(f"`capacity` must be at least n = {n}; got {self.capacity}.")
        # XLA vectorises a loop on CPU only if its threads get equal shares.
        return self.capacity or 48 * math.ceil((n + 4 * math.sqrt(n)) / 48)

    def select(self, key: PRNGKeyArray, log_weights: Float[Array, " slots"], n: int) -> Selection:
        slots, level = len(log_weights), jax.nn.logsumexp(log_weights) - math.log(n)
        shares, draws = jnp.exp(log_weights - level), uniform(key, (slots,), jnp.float32)
        extra = draws.astype(shares.dtype) < shares - jnp.floor(shares)
        counts = shares.astype(jnp.int32) + extra.astype(jnp.int32)
        total = counts.sum(dtype=jnp.int32)
        status = first_failure(
            flag(total > slots, Status.POPULATION_OVERFLOW),
            flag((total == 0) & jnp.isfinite(level), Status.EXTINCT),
        )
        weights = jnp.where(jnp.arange(slots, dtype=jnp.int32) < total, level, -jnp.inf)
        return Selection(as_ancestors(counts, log_weights, slots), weights, status)


class Moran(AbstractPopulation):
    """The jumps of a Moran system over one step, in which the particles gathered log weights v.

    Those below the mean weight jump away with probability 1 - exp(v), and those above it draw
    others to them in proportion to exp(v) - 1. A particle may jump onto itself.
    """

    def select(self, key: PRNGKeyArray, log_weights: Float[Array, " slots"], n: int) -> Selection:
        first, second = split(key)
        level = jax.nn.logsumexp(log_weights) - math.log(n)
        potentials = jnp.exp(log_weights - level)
        survival = jnp.minimum(potentials, 1)
        survivors = replace_some(first, survival, survival)
        excess: Any = jnp.maximum(potentials[survivors] - 1, 0)
        growth = 1 + excess.mean()
        ancestors = survivors[replace_some(second, 1 / growth, excess)]
        level += jnp.log(survival.mean() * growth)
        return Selection(ancestors, jnp.full_like(log_weights, level), jnp.int32(Status.OK))
