"""Rules for expectations under a law that has been brought to mean 0 and covariance I."""

import functools
import statistics
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .linalg import matvec
from .trees import as_count

_MAX_NODE_ENTRIES = 10**8
_LATTICE_REACH = 7.0


def gauss_hermite(size: int, order: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for the standard normal law, with `order` nodes per axis.

    Without an order, the rule has 2·size² + 1 nodes and is exact to degree five.
    """
    count = 2 * size**2 if order is None else as_count(order, "order") ** size
    if size * count > _MAX_NODE_ENTRIES:
        raise ValueError(
            f"Quadrature in {size} dimensions needs too many nodes. Lower `order`, or average "
            "over samples."
        )
    if order is not None:
        nodes, weights = np.polynomial.hermite_e.hermegauss(order)
        index = np.indices((order,) * size).reshape(size, -1).T
        return nodes[index], (weights / weights.sum())[index].prod(axis=1)
    axes = np.sqrt(3) * np.eye(size)
    i, j = np.triu_indices(size, 1)
    half = np.vstack([axes, axes[i] + axes[j], axes[i] - axes[j]])
    weights = np.r_[np.full(size, (4 - size) / 18), np.full(2 * len(i), 1 / 36)]
    return np.vstack([np.zeros(size), half, -half]), np.r_[1 - 2 * weights.sum(), weights, weights]


def positive_rule(size: int, order: int | None) -> tuple[np.ndarray, np.ndarray]:
    """A rule with no negative weight, which a minimiser could exploit. It is exact for cubics."""
    if order is not None or size <= 7:
        return gauss_hermite(size, order or (5 if size <= 4 else 3))
    axes = np.sqrt(size) * np.eye(size)
    return np.vstack([axes, -axes]), np.full(2 * size, 0.5 / size)


@functools.cache
def even_normal_points(size: int, n: int) -> np.ndarray:
    """`n` columns spread evenly through the standard normal law of one or two components."""
    levels = (np.arange(n) + 0.5) / n
    if size == 1:
        return np.array([list(map(statistics.NormalDist().inv_cdf, levels))])
    # A sunflower: each ring has its share of the mass, and turns by the golden angle.
    angles = np.arange(n) * np.pi * (3 - np.sqrt(5))
    return np.sqrt(-2 * np.log1p(-levels)) * np.array([np.cos(angles), np.sin(angles)])


class Lattice(NamedTuple):
    """`n` even nodes per axis, out to seven standard deviations.

    Unlike Gauss-Hermite nodes, they also resolve several modes.
    """

    size: int
    n: int

    @property
    def axis(self) -> np.ndarray:
        return np.linspace(-_LATTICE_REACH, _LATTICE_REACH, self.n)

    @property
    def spacing(self) -> float:
        return 2 * _LATTICE_REACH / (self.n - 1)

    def nodes(self, dtype: Any) -> Float[Array, "d n"]:
        return jnp.asarray(self.axis[self._indices()], dtype)

    def defects(self, weights: Float[Array, " n"]) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The mass on the rim, and how far odd and even nodes disagree.

        For smooth modes, the error of the rule is about the fourth power of the latter.
        """
        indices = self._indices()
        rim = ((indices == 0) | (indices == self.n - 1)).any(axis=0)
        gauges = jnp.asarray(np.vstack([rim, 1 - 2 * (indices % 2)]), weights.dtype)
        sums = matvec(gauges, weights)
        return sums[0], jnp.abs(sums[1:]).max()

    def _indices(self) -> np.ndarray:
        return np.indices((self.n,) * self.size).reshape(self.size, -1)
