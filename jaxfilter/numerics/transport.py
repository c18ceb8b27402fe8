"""Gaussian kernels exp(-½ |x - y|²) between two sets of nodes, never stored whole.

`flow` moves masses by the kernel times exp(g) at the targets, normalised for each source. `pull`
and `push` are the log-sum-exp over targets and over sources.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .bases import contract
from .devices import on_cpu
from .fusion import computed_once
from .linalg import epsilon, map_and_sum, matmul, matvec
from .loops import all_in_batch, split_into_blocks
from .rules import unless_differentiated

Values = Float[Array, "..."]


class PointKernel(NamedTuple):
    """Between any points, with a column each."""

    sources: Float[Array, "d n"]
    targets: Float[Array, "d m"]

    def pull(self, g: Float[Array, " m"]) -> Float[Array, " n"]:
        def block(sources: Array) -> Array:
            heights, top = self._heights(sources, g)
            return top + jnp.log(matvec(heights, jnp.ones_like(g)))

        blocks = self._blocks(self.sources.T, "edge")
        return lax.map(jax.checkpoint(block), blocks).ravel()[: self.sources.shape[1]]

    def push(self, a: Float[Array, " n"]) -> Float[Array, " m"]:
        return PointKernel(self.targets, self.sources).pull(a)

    def flow(self, masses: Float[Array, " n"], g: Float[Array, " m"]) -> Float[Array, " m"]:
        def add(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            heights, _ = self._heights(block[0], g)
            shares = block[1] / matvec(heights, jnp.ones_like(g))
            return total + matmul(shares[None, :], heights)[0], None

        blocks = self._blocks(self.sources.T, "edge"), self._blocks(masses, "constant")
        return lax.scan(jax.checkpoint(add), jnp.zeros_like(g), blocks)[0]

    def _heights(self, sources: Float[Array, "k d"], g: Array) -> tuple[Array, Array]:
        """The rows of the kernel times exp(g), each scaled to a peak of one, and the log peaks."""
        gaps = sources.T[:, :, None] - self.targets[:, None, :]
        logits = computed_once(g[None, :] - map_and_sum(jnp.square, gaps) / 2)
        top = jnp.maximum(lax.stop_gradient(logits).max(axis=1), _lowest(g))
        return computed_once(jnp.exp(jnp.maximum(logits, _lowest(g)) - top[:, None])), top

    def _blocks(self, rows: Array, padding: str) -> Array:
        count = -(-len(rows) * self.targets.shape[1] // _block_entries())
        size = -(-len(rows) // min(count, len(rows)))
        margins = [(0, -len(rows) % size)] + [(0, 0)] * (rows.ndim - 1)
        return split_into_blocks(jnp.pad(rows, margins, padding), size)


class GridKernel(NamedTuple):
    """From a grid to itself, one axis after another.

    Attributes:
        axes: The nodes of each axis.
        matrices: The kernel of each axis.
        shifts: For each axis, how far along it every node moves before it spreads; or None.
        still: Whether the shifts are nil, so that the kernel is a product of the matrices.
        tilt: exp(g) and its sums under the kernel, if they are known ahead.
    """

    axes: tuple[Values, ...]
    matrices: tuple[Values, ...]
    shifts: Values | None
    still: Bool[Array, ""]
    tilt: tuple[Values, Values] | None = None

    @classmethod
    def of(cls, axes: tuple[Array, ...], shifts: Array | None = None) -> "GridKernel":
        matrices = tuple(jnp.exp(-((axis[:, None] - axis[None, :]) ** 2) / 2) for axis in axes)
        still = jnp.array(True)
        if shifts is not None:
            # Shifts that are nil may still have a derivative.
            constant = unless_differentiated(
                lambda _: jnp.array(True), lambda _: jnp.array(False), shifts
            )
            still = constant & (jnp.abs(shifts).max() < epsilon(shifts) ** 0.6)
        return cls(axes, matrices, shifts, still)

    def tilted(self, g: Values) -> "GridKernel":
        """The kernel, ready to `flow` many times with this same g."""
        heights = computed_once(jnp.exp(g - lax.stop_gradient(g.max())))
        return self._replace(tilt=(heights, contract(heights, self.matrices)))

    def flow(self, masses: Values, g: Values) -> Values:
        if self.tilt is None:
            return self.tilted(g).flow(masses, g)
        heights, totals = self.tilt
        # Far up the potential these underflow, which is harmless while no mass is there.
        trusted = totals > _smallest(g)
        stranded = jnp.sum(jnp.where(trusted, 0, masses))

        def by_products() -> Values:
            shares = jnp.where(trusted, masses, 0) / jnp.where(trusted, totals, 1)
            return heights * contract(shares, self.matrices)

        def by_logarithms() -> Values:
            a = safe_log(masses) - self._by_lines(g, PointKernel.pull, reverse=True)
            return jnp.exp(g + self._by_lines(a, PointKernel.push, reverse=False))

        safe = self.still & (stranded <= epsilon(g) ** 2)
        return lax.cond(all_in_batch(safe), by_products, by_logarithms)

    def _by_lines(self, values: Values, reduce: Callable[..., Array], reverse: bool) -> Values:
        for k in sorted(range(values.ndim), reverse=reverse):
            axis, lines = self.axes[k][None, :], jnp.moveaxis(values, k, -1)
            shifts = jnp.zeros_like(values) if self.shifts is None else self.shifts[k]
            rows = [x.reshape(-1, axis.size) for x in (lines, jnp.moveaxis(shifts, k, -1))]
            reduced = lax.map(
                lambda line, axis=axis: reduce(PointKernel(axis + line[1][None, :], axis), line[0]),
                rows,
                batch_size=min(len(rows[0]), max(_block_entries() // axis.size**2, 1)),
            )
            values = jnp.moveaxis(reduced.reshape(lines.shape), -1, k)
        return values


def safe_log(masses: Values) -> Values:
    """A logarithm that is finite, and flat, where the mass is nil."""
    some = masses > jnp.finfo(masses.dtype).tiny
    return jnp.where(some | jnp.isnan(masses), jnp.log(jnp.where(some, masses, 1 + masses)), -1e6)


def _lowest(x: Array) -> float:
    return float(jnp.finfo(x.dtype).min) / 4


def _smallest(x: Array) -> float:
    """A number whose square, which derivatives divide by, is still a normal one."""
    return float(jnp.finfo(x.dtype).tiny) ** 0.45


def _block_entries() -> int:
    """A block fits a CPU's cache, and fills an accelerator."""
    return 2**16 if on_cpu() else 2**24
