"""Averages of what a filter still remembers of its prior, which rare paths may dominate.

Under a sharp sensor nearly every path forgets at once, and the mean belongs to the few that leave
the state in doubt. Paths therefore live in independent islands, and an island is resampled
whenever few of its paths still matter. From then on its observations are also steered to keep up
the doubt. Weights undo both, so the averages stay unbiased.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.linalg import leading_sum, matmul, safe_sqrt
from ..numerics.loops import any_in_batch, chunk_bytes
from ..numerics.random import row_keys, split
from ..numerics.resampling import systematic
from .estimates import Estimate
from .paths import Paths, Stepper, per_probability
from .quotients import (
    as_state_function,
    complement,
    extreme_eigenvalue,
    ratio,
    slope_at_extremal,
    variance,
)

_FEWEST_ISLANDS, _USUAL_ISLANDS, _SMALL_ISLAND, _LARGE_ISLAND = 16, 32, 128, 1024
# An island is resampled once its effective size falls below this share.
_EFFECTIVE_SHARE = 0.25


class Sample(NamedTuple):
    """Each array has the islands along its last axis.

    Attributes:
        sums: The weighted sums that were asked for.
        masses: What to divide them by: the total weight, up to an island's first resampling.
        spreads: The mean square departure of the guide's weights from one, up to the same time.
        resamplings: How often the island was resampled.
    """

    sums: Any
    masses: Float[Array, " islands"]
    spreads: Float[Array, " islands"]
    resamplings: Float[Array, " islands"]

    def mean(self, sums: Float[Array, "*batch islands"]) -> Estimate:
        return Estimate.of(sums, self.masses)


class Spectrum(NamedTuple):
    """The share of each mode's variance that the filter keeps, largest first, and the top mode."""

    shares: Float[Array, " modes"]
    standard_error: Float[Array, ""]
    extremal: Float[Array, " k"]
    spread: Float[Array, ""]


class Sampler(eqx.Module):
    """Paths from one prior, in chunks of islands that keep k tangents of k states within memory."""

    stepper: Stepper
    prior: Float[Array, " k"]
    key: PRNGKeyArray
    chunks: int = eqx.field(static=True)
    islands: int = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, stepper: Stepper, prior: Array, key: PRNGKeyArray, count: int) -> None:
        self.stepper, self.prior, self.key = stepper, prior, key
        islands = min(max(count // _SMALL_ISLAND, _FEWEST_ISLANDS), _USUAL_ISLANDS, count // 2)
        islands = max(islands, count // _LARGE_ISLAND)
        self.size = 2 * math.ceil(count / (2 * islands))
        most = max(chunk_bytes() // (8 * self.size * len(prior) * (len(prior) + 1)), 1)
        self.islands = max(n for n in range(1, min(most, islands) + 1) if islands % n == 0)
        self.chunks = islands // self.islands

    def by_island(self, values: Float[Array, "*batch n"]) -> Float[Array, "*batch islands size"]:
        return values.reshape(*values.shape[:-1], self.islands, self.size)

    def weighted(self, paths: Paths, values: Float[Array, "*batch n"]) -> Array:
        """Each island's sum, under the model's own prior."""
        weights = jnp.broadcast_to(paths.weights[1], values.shape)
        return self.by_island(weights * values).sum(-1)

    def run(
        self,
        directions: Float[Array, "directions k"],
        reduce: Callable[[Paths], Any],
        *others: Float[Array, " k"],
    ) -> Sample:
        """`reduce(paths)` gives sums by island. Filters from the `others` priors run too."""
        start = Paths.start(jnp.stack([self.prior, *others]), directions, self.islands * self.size)
        lengths = jnp.sum(ratio(directions**2, self.prior[None]), axis=1)
        lengths *= jnp.all((directions == 0) | (self.prior[None] > 0), axis=1).astype(lengths.dtype)
        scales = lax.stop_gradient(ratio(jnp.ones_like(lengths), safe_sqrt(lengths)))

        def run_chunk(key: PRNGKeyArray) -> Sample:
            noise_key, choice_key = split(key)

            def block(number: Array, state: tuple[Paths, Array, Array]) -> tuple[Any, ...]:
                paths, *rest = self._selected(number, state, scales, choice_key)
                return self.stepper.block(number, paths, noise_key, self.islands), *rest

            zeros = jnp.zeros((2, self.islands), self.prior.dtype)
            state = self.stepper.begin(start), zeros, zeros[0]
            paths, tallies, resamplings = self.stepper.each_block(block, state)
            masses, spreads = self._tallies(paths, tallies, resamplings)
            return Sample(reduce(paths), masses, spreads, resamplings)

        keys = row_keys(self.key, 0, self.chunks)
        if self.chunks == 1:
            return run_chunk(keys[0])
        stacked = lax.map(jax.checkpoint(run_chunk, prevent_cse=False), keys)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1), stacked)

    def _tallies(self, paths: Paths, tallies: Array, resamplings: Array) -> Array:
        """Each island's mass and spread, which stop changing at its first resampling."""
        squares = (lax.stop_gradient(paths.weights[0]) - 1) ** 2 / self.size
        current = self.by_island(jnp.stack([paths.weights[1], squares])).sum(-1)
        return jnp.where(resamplings[None] > 0, tallies, current)

    def _selected(
        self, number: Array, state: tuple[Paths, Array, Array], scales: Array, key: PRNGKeyArray
    ) -> tuple[Paths, Array, Array]:
        paths, tallies, resamplings = state
        logs, doubts = _outlook(*lax.stop_gradient((paths, scales, self.stepper.left(number))))
        logs = self.by_island(logs)
        worth = jnp.nan_to_num(jnp.exp(logs - logs.max(-1, keepdims=True)))
        needed = worth.sum(-1) ** 2 < _EFFECTIVE_SHARE * self.size * jnp.sum(worth**2, -1)

        counts = resamplings + needed.astype(resamplings.dtype)

        def resampled() -> tuple[Paths, Array, Array]:
            steered = jnp.repeat(counts > 0, self.size)[None] & (worth > 0).reshape(1, -1)
            probs = paths.probs.at[:, 0].set(jnp.where(steered, doubts, paths.probs[:, 0]))
            drawn = jax.vmap(systematic)(
                split(jax.random.fold_in(key, number), self.islands), jnp.log(worth)
            )
            places = self.by_island(jnp.arange(worth.size, dtype=drawn.dtype))
            places = jnp.where(needed[:, None], places[:, :1] + drawn, places).ravel()
            undoing = jnp.where(needed[:, None], ratio(worth.mean(-1, keepdims=True), worth), 1)
            weights = jnp.vstack([paths.weights[:1], paths.weights[1:] * undoing.reshape(1, -1)])
            chosen = jax.tree.map(
                lambda x: x[..., places], paths._replace(probs=probs, weights=weights)
            )
            return chosen, self._tallies(paths, tallies, resamplings), counts

        return lax.cond(any_in_batch(counts.any()), resampled, lambda: state)

    def spectrum(self) -> Spectrum:
        """Of the Fisher information that the filter keeps about its prior."""

        def reduce(paths: Paths) -> Array:
            scales = ratio(jnp.sqrt(paths.weights[1:2]), safe_sqrt(paths.own))
            roots = self.by_island(paths.tangents * scales[:, None])
            return jnp.einsum("yigp,yjgp->ijg", roots, roots)

        sample = self.run(complement(self.prior) * safe_sqrt(self.prior)[None], reduce)
        _, top, shares = extreme_eigenvalue(sample.sums.sum(-1) / sample.masses.sum(), -1)
        error = sample.mean(jnp.einsum("ijg,i,j->g", sample.sums, top, top)).standard_error
        extremal = as_state_function(self.prior, top)
        return Spectrum(shares[::-1], error, extremal, jnp.sqrt(sample.spreads.mean()))

    def quotient(self, g: Float[Array, " k"]) -> Float[Array, ""]:
        """The share of the variance of g(X₀) that the filter keeps, from the same noise."""

        def reduce(paths: Paths) -> Array:
            tangent = paths.tangents[:, 0]
            return self.weighted(paths, leading_sum(tangent * per_probability(tangent, paths.own)))

        sample = self.run((self.prior * (g - jnp.sum(self.prior * g)))[None], reduce)
        return sample.sums.sum() / (sample.masses.sum() * variance(self.prior, g))

    def log_share(self) -> tuple[Float[Array, ""], Spectrum]:
        """The logarithm of the largest share, which alone is differentiable, and the spectrum."""
        found = lax.stop_gradient(self).spectrum()
        # The extremal is stationary, so the slope needs one tangent where the value needs k - 1.
        slope = slope_at_extremal(jnp.log(self.quotient(found.extremal)))
        return jnp.log(jnp.minimum(found.shares[0], 1)) + slope, found


def _outlook(
    paths: Paths, scales: Float[Array, " directions"], signals: Float[Array, "k m"]
) -> tuple[Float[Array, " n"], Float[Array, "k n"]]:
    """What each path may yet add, and a guide that leads it toward doubt by the horizon.

    `signals` is h times the root of the time left. Both are exact, to leading order, for two states
    that never jump: the best paths bring the filter's log-odds to zero along a straight line.
    """
    squares = leading_sum(jnp.moveaxis(paths.tangents * scales[None, :, None], 1, 0) ** 2)
    parts, sizes = ratio(squares, paths.own), jnp.sqrt(squares)
    information = leading_sum(parts)
    # The information lies on the states that rival the filter's favourite.
    rivals, between = ratio(parts, information[None]), ratio(sizes, leading_sum(sizes)[None])
    affinity = ratio(leading_sum(sizes), jnp.sqrt(information))
    odds = -2 * jnp.log(jnp.where(affinity > 0, jnp.minimum(affinity, 1), 1))
    reach = leading_sum(matmul(signals.T, rivals - paths.own) ** 2) / 2
    covered = jnp.minimum(odds, reach)
    haste = ratio(covered, reach)
    worth = jnp.log(paths.weights[1]) + jnp.log(information) + covered * (2 - haste) / 4
    return worth, between + haste[None] * (rivals - between)
