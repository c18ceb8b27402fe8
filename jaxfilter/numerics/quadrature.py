"""Rules for expectations under a law that has been brought to mean 0 and covariance I."""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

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


class Lattice(NamedTuple):
    """Evenly spaced nodes, which unlike Gauss-Hermite nodes also resolve several modes.

    Attributes:
        nodes: One column for each.
        spacing: The distance between neighbours.
        gauges: A row that marks the outermost nodes, then rows of alternating signs by axis.
    """

    nodes: np.ndarray
    spacing: float
    gauges: np.ndarray

    @classmethod
    def of(cls, size: int, n: int) -> "Lattice":
        """`n` nodes per axis, out to seven standard deviations."""
        index = np.indices((n,) * size).reshape(size, -1)
        spacing = 2 * _LATTICE_REACH / (n - 1)
        rim = ((index == 0) | (index == n - 1)).any(axis=0)
        return cls(spacing * index - _LATTICE_REACH, spacing, np.vstack([rim, 1 - 2 * (index % 2)]))

    def defects(self, weights: Float[Array, " n"]) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The mass on the rim, and how far odd and even nodes disagree.

        For smooth modes, the error of the rule is about the fourth power of the latter.
        """
        sums = jnp.matmul(jnp.asarray(self.gauges, weights.dtype), weights, precision="highest")
        return sums[0], jnp.abs(sums[1:]).max()


def polynomials(z: Float[Array, " d"], degree: int) -> Float[Array, " b"]:
    """The polynomials of degrees 1 to `degree` that are orthonormal under the standard normal."""
    table = [jnp.ones_like(z), z]
    for k in range(1, degree):
        table.append((z * table[k] - k**0.5 * table[k - 1]) / (k + 1) ** 0.5)

    def product(axes: tuple[int, ...]) -> Array:
        factors = (table[axes.count(axis)][axis] for axis in sorted(set(axes)))
        return functools.reduce(jnp.multiply, factors)

    choose = functools.partial(itertools.combinations_with_replacement, range(len(z)))
    return jnp.stack([product(axes) for k in range(1, degree + 1) for axes in choose(k)])


def hermite_functions(count: int, z: np.ndarray) -> np.ndarray:
    """The first orthonormal Hermite functions at `z`, and two derivatives: `(3, count, len(z))`."""
    rows = [np.zeros_like(z), np.pi**-0.25 * np.exp(-(z**2) / 2)]
    for k in range(count):
        rows.append((2**0.5 * z * rows[-1] - k**0.5 * rows[-2]) / (k + 1) ** 0.5)
    table, k = np.array(rows), np.arange(count)[:, None]
    slopes = np.sqrt(k / 2) * table[:-2] - np.sqrt((k + 1) / 2) * table[2:]
    return np.stack([table[1:-1], slopes, (z**2 - 2 * k - 1) * table[1:-1]])
