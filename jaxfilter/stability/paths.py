"""Filters of a chain, and their derivatives by the prior, along sampled observation paths.

The observations come from the innovations of a guiding filter, so no jump is simulated and every
result is smooth in the model. Weights make that exact for the chain split into steps, which leaves
a bias of second order in the step. Paths lie along the last axis, in antithetic pairs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..numerics.fusion import computed_once
from ..numerics.linalg import leading_sum, matmul
from ..numerics.loops import checkpointed_scan, repeat
from ..numerics.random import normal
from ..numerics.trees import as_count
from .chain import Chain

Steps = int | Int[Array, ""]

MOST_STEPS = 2**16
# Filters are normalised once in a block of steps. Reverse mode recomputes the blocks of a long run.
_BLOCK, _STORED_STEPS = 16, 64


class Paths(NamedTuple):
    """Filters that share each observation path: the guide, the model's own, and any others.

    Attributes:
        probs: Each filter's probabilities.
        weights: The likelihood of the path under each filter's prior, against its sampling law.
        tangents: How the model's own filter changes along some directions of its prior.
        scores: How its log-likelihood does.
    """

    probs: Float[Array, "k filters n"]
    weights: Float[Array, "filters n"]
    tangents: Float[Array, "k directions n"]
    scores: Float[Array, "directions n"]

    @classmethod
    def start(
        cls, priors: Float[Array, "priors k"], directions: Float[Array, "directions k"], n: int
    ) -> "Paths":
        """The first of `priors` is the model's own. Each direction sums to zero."""
        laws = jnp.vstack([_guide(priors[0]), priors]).T
        probs, tangents = (jnp.repeat(x[..., None], n, axis=-1) for x in (laws, directions.T))
        return cls(probs, jnp.ones_like(probs[0]), tangents, jnp.zeros_like(tangents[0]))

    @property
    def own(self) -> Float[Array, "k n"]:
        return self.probs[:, 1]

    def through(self, linear: Callable[[Array], Array]) -> "Paths":
        """After a map that acts alike on the unnormalised filters and on their tangents."""
        count = self.probs.shape[1]
        masses = computed_once(linear(jnp.concatenate([self.probs, self.tangents], axis=1)))
        totals = computed_once(leading_sum(masses))
        probs = masses[:, :count] / totals[None, :count]
        # Taking out the part along the filter keeps a small tangent accurate.
        scores = totals[count:] / totals[1:2]
        tangents = masses[:, count:] / totals[None, 1:2] - scores[None] * probs[:, 1:2]
        return Paths(probs, self.weights * totals[:count], tangents, self.scores + scores)


class Stepper(eqx.Module):
    """The equal steps over one horizon. A traced number of them must be a multiple of 16."""

    half: Float[Array, "k k"]
    signals: Float[Array, "k m"]
    traced_steps: Int[Array, ""] | None
    fixed_steps: int = eqx.field(static=True)

    def __init__(self, chain: Chain, horizon: Float[Array, ""], steps: Steps) -> None:
        length = horizon / jnp.maximum(jnp.asarray(steps).astype(horizon.dtype), 1)
        self.half = chain.transition(length / 2)
        self.signals = chain.centred_levels * jnp.sqrt(length)
        self.fixed_steps, self.traced_steps = (
            (steps, None) if isinstance(steps, int) else (0, steps)
        )

    @property
    def _block_size(self) -> int:
        return max(size for size in range(1, _BLOCK + 1) if self.fixed_steps % size == 0)

    @property
    def _steps(self) -> Steps:
        return self.fixed_steps if self.traced_steps is None else self.traced_steps

    def left(self, number: Array) -> Float[Array, "k m"]:
        """h times the root of the time from the start of a block to the horizon."""
        steps = self._steps - self._block_size * number
        return self.signals * jnp.sqrt(steps.astype(self.signals.dtype))

    def follow(self, paths: Paths, key: PRNGKeyArray) -> Paths:
        """The paths one horizon later."""
        return self.each_block(lambda number, p: self.block(number, p, key), self.begin(paths))

    def begin(self, paths: Paths) -> Paths:
        """The half move that comes before the first likelihood."""
        probs, tangents = (_moved(x, self.half) for x in (paths.probs, paths.tangents))
        return paths._replace(probs=probs, tangents=tangents)

    def each_block[Carry](self, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        if self.traced_steps is not None:
            return repeat(body, self.traced_steps // _BLOCK, MOST_STEPS // _BLOCK, carry)
        numbers = jnp.arange(self.fixed_steps // self._block_size, dtype=jnp.int32)
        scan = lax.scan if self.fixed_steps <= _STORED_STEPS else checkpointed_scan
        return scan(lambda carry, number: (body(number, carry), None), carry, numbers)[0]

    def block(self, number: Array, paths: Paths, key: PRNGKeyArray, groups: int = 1) -> Paths:
        """The halves of each of `groups` equal runs of paths get opposite noise."""
        size, whole = self._block_size, matmul(self.half, self.half)

        def step(masses: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
            weighed = masses * _likelihoods(self.signals, masses[:, 0], inputs[1])[:, None]
            return _moved(weighed, jnp.where(inputs[0] == self._steps - 1, self.half, whole)), None

        # Single-precision draws are five times faster, and far finer than the steps' error.
        shape = size, self.signals.shape[1], groups, paths.probs.shape[-1] // (2 * groups)
        shocks = computed_once(normal(jax.random.fold_in(key, number), shape, jnp.float32))
        shocks = jnp.concatenate([shocks, -shocks], axis=-1).reshape(*shape[:2], -1)
        inputs = size * number + jnp.arange(size, dtype=jnp.int32), shocks
        body = jax.checkpoint(step, prevent_cse=False)
        return paths.through(lambda masses: lax.scan(body, masses, inputs)[0])


def _moved(masses: Float[Array, "k ..."], transition: Float[Array, "k k"]) -> Array:
    return matmul(transition.T, masses.reshape(len(masses), -1)).reshape(masses.shape)


def _likelihoods(
    signals: Float[Array, "k m"], guide: Float[Array, "k n"], shocks: Float[Array, "m n"]
) -> Float[Array, "k n"]:
    """Of each state, against the law of the step's increment: the guide's mean plus `shocks`."""
    expected = matmul(signals.T, guide) / leading_sum(guide)[None]
    shocks = shocks.astype(signals.dtype)
    if signals.shape[1] == 1:
        return jnp.exp((signals - expected) * (shocks - (signals - expected) / 2))
    logs = matmul(signals, shocks + expected) - jnp.sum(signals**2, 1, keepdims=True) / 2
    return jnp.exp(logs - leading_sum(expected * (shocks + expected / 2))[None])


def _guide(prior: Float[Array, " k"]) -> Float[Array, " k"]:
    """The prior with its small entries raised, so that paths from rare states are sampled."""
    floor = 0.5 / len(prior)
    raised = jnp.where((prior > 0) & (prior < floor), floor, prior)
    return raised / raised.sum()


def per_probability(above: Array, probs: Array) -> Array:
    """`ratio`, with a derivative that does not square a tiny probability."""
    usable = probs > jnp.finfo(probs.dtype).tiny * 8
    inverse = lax.stop_gradient(jnp.where(usable, 1 / probs, 0))
    return above * inverse / jnp.where(usable, probs * inverse, 1)


def as_paths(value: Any, name: str = "paths") -> int:
    count = as_count(value, name, minimum=4)
    if count % 2:
        raise ValueError(f"`{name}` must be even, since paths come in pairs; got {count}.")
    return count


def pair_sums(values: Float[Array, "*batch n"]) -> Float[Array, "*batch half"]:
    """Antithetic pairs, unlike their members, are independent."""
    first, second = jnp.split(values, 2, axis=-1)
    return first + second
