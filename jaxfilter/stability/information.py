"""The Fisher information that a filter keeps about its prior, by Monte Carlo."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..numerics.linalg import leading_sum, safe_sqrt
from ..numerics.loops import chunk_bytes
from ..numerics.random import row_keys
from .chain import (
    as_state_function,
    complement,
    extreme_eigenvalue,
    ratio,
    slope_at_extremal,
    variance,
)
from .paths import Estimate, Paths, Stepper, Steps

_GROUPS = 128


class Sampler(eqx.Module):
    """Paths from one prior, in chunks whose size keeps k tangents of k states within memory."""

    stepper: Stepper
    prior: Float[Array, " k"]
    traced_steps: Int[Array, ""] | None
    key: PRNGKeyArray
    fixed_steps: int = eqx.field(static=True)
    chunks: int = eqx.field(static=True)
    groups: int = eqx.field(static=True)
    pairs: int = eqx.field(static=True)

    def __init__(
        self, stepper: Stepper, prior: Array, steps: Steps, key: PRNGKeyArray, count: int
    ) -> None:
        self.stepper, self.prior, self.key = stepper, prior, key
        fixed = isinstance(steps, int)
        self.fixed_steps, self.traced_steps = (steps, None) if fixed else (0, steps)
        # Independent groups of pairs give the standard error. Each lies within one chunk.
        groups = min(_GROUPS, count // 2)
        self.pairs = -(-count // (2 * groups))
        self.chunks = min(-(-count * 8 * len(prior) ** 2 // chunk_bytes()), groups)
        self.groups = math.ceil(count / (2 * self.pairs * self.chunks))

    def each_chunk(
        self, directions: Float[Array, "directions k"], reduce: Any, *others: Float[Array, " k"]
    ) -> Any:
        """`reduce(paths)` of each chunk, stacked. Filters from the `others` priors run too."""
        steps = self.fixed_steps if self.traced_steps is None else self.traced_steps
        start = Paths.start(
            jnp.stack([self.prior, *others]), directions, 2 * self.groups * self.pairs
        )

        def run(key: PRNGKeyArray) -> Any:
            return reduce(self.stepper.follow(start, steps, key))

        keys = row_keys(self.key, 0, self.chunks)
        if self.chunks == 1:
            return jax.tree.map(lambda leaf: leaf[None], run(keys[0]))
        return lax.map(jax.checkpoint(run, prevent_cse=False), keys)

    def spectrum(self) -> tuple[Array, ...]:
        """The largest share of a variance that the filter keeps, and its standard error; every
        mode's share; the extremal function; and the weights' mean square spread."""

        def by_group(x: Array) -> Array:
            return x.reshape(*x.shape[:-1], 2, self.groups, self.pairs)

        def reduce(paths: Paths) -> tuple[Array, ...]:
            scales = ratio(jnp.sqrt(paths.weights[1:2]), safe_sqrt(paths.own))
            roots = by_group(paths.tangents * scales[:, None])
            grams = jnp.einsum("yihgp,yjhgp->gij", roots, roots)
            return grams, by_group(paths.weights[1]).sum((0, 2)), paths.spread

        directions = complement(self.prior) * safe_sqrt(self.prior)[None]
        grams, weights, spreads = self.each_chunk(directions, reduce)
        grams, weights = grams.reshape(-1, *grams.shape[2:]), weights.ravel()
        kept, top, retained = extreme_eigenvalue(grams.sum(0) / weights.sum(), -1)
        error = Estimate.of(jnp.einsum("gij,i,j->g", grams, top, top), weights).standard_error
        return kept, error, retained[::-1], as_state_function(self.prior, top), spreads.mean()

    def share(self) -> Float[Array, ""]:
        """The largest share alone, which is differentiable."""
        kept, _, _, extremal, _ = lax.stop_gradient(self).spectrum()
        return kept + slope_at_extremal(self.quotient(extremal))

    def quotient(self, g: Float[Array, " k"]) -> Float[Array, ""]:
        """The share of the variance of g(X₀) that the filter keeps, on the same paths."""

        def reduce(paths: Paths) -> tuple[Array, Array]:
            tangent = paths.tangents[:, 0]
            # Dividing first keeps the derivative finite where both are tiny.
            kept = leading_sum(tangent * per_probability(tangent, paths.own))
            return jnp.sum(paths.weights[1] * kept), paths.weights[1].sum()

        direction = self.prior * (g - jnp.sum(self.prior * g))
        kept, weights = self.each_chunk(direction[None], reduce)
        return kept.sum() / (weights.sum() * variance(self.prior, g))


def per_probability(above: Array, probs: Array) -> Array:
    """`ratio`, leaving out states so unlikely that the square of their probability underflows."""
    return ratio(above, jnp.where(probs > 2 * jnp.finfo(probs.dtype).tiny ** 0.5, probs, 0))
