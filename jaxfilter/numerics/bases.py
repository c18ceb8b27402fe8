"""Sets of functions tabulated on a lattice, and their sums against weights."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .linalg import matmul, matvec
from .quadrature import Lattice


def polynomials(z: Float[Array, "d ..."], degree: int) -> Float[Array, "b ..."]:
    """The polynomials of degrees 1 to `degree` that are orthonormal under the standard normal."""
    return jnp.stack(hermite_products(list(z), powers_up_to(len(z), degree)))


def hermite_products(components: Sequence[Array], powers: np.ndarray) -> list[Array]:
    """For each row of `powers`, the product of the components' polynomials of those degrees."""
    table = [_hermite(component, int(powers.max(initial=1))) for component in components]
    factors = ((table[k][p] for k, p in enumerate(row) if p) for row in powers)
    return [functools.reduce(jnp.multiply, each) for each in factors]


def hermite_functions(count: int, z: np.ndarray) -> np.ndarray:
    """The first orthonormal Hermite functions at `z`, and two derivatives: `(3, count, len(z))`."""
    values = np.array([0 * z, *_hermite(2**0.5 * z, count)]) * np.pi**-0.25 * np.exp(-(z**2) / 2)
    k = np.arange(count)[:, None]
    slopes = np.sqrt(k / 2) * values[:-2] - np.sqrt((k + 1) / 2) * values[2:]
    return np.stack([values[1:-1], slopes, (z**2 - 2 * k - 1) * values[1:-1]])


def contract(array: Array, tables: Sequence[Any]) -> Array:
    """Sum each of the last axes of `array` against the first axis of its table."""
    for axis, table in reversed(list(enumerate(tables, array.ndim - len(tables)))):
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        matrix = table.reshape(len(table), -1).astype(array.dtype)
        # Products with no transposed operand have by far the fastest kernels on CPU.
        if math.prod(after) == 1:
            array = matmul(array.reshape(-1, len(table)), jnp.asarray(matrix))
        elif math.prod(before) == 1:
            array = matmul(jnp.asarray(matrix.T), array.reshape(len(table), -1))
        else:
            stack = array.reshape(-1, len(table), math.prod(after))
            array = jnp.einsum("jk,ikl->ijl", matrix.T, stack, precision="highest")
        array = array.reshape(*before, *table.shape[1:], *after)
    return array


class Tabulated(NamedTuple):
    """Any functions c, with their first and second derivatives, at every node."""

    values: Float[Array, "b n"]
    derivatives: Float[Array, "b k n"]

    @classmethod
    def of(cls, fn: Callable[[Array], Array], nodes: Float[Array, "d n"]) -> "Tabulated":
        def derivatives(z: Array) -> Array:
            second = jax.jacfwd(jax.jacfwd(fn))(z)
            return jnp.hstack([jax.jacfwd(fn)(z), second.reshape(len(second), -1)])

        return cls(jax.vmap(fn, 1, -1)(nodes), jax.vmap(derivatives, 1, -1)(nodes))

    def combine(self, coefficients: Float[Array, " b"]) -> Float[Array, " n"]:
        return matmul(coefficients[None, :], self.values)[0]

    def sums(self, weights: Float[Array, " n"]) -> Float[Array, " b"]:
        return matvec(self.values, weights)

    def covariance(self, weights: Float[Array, " n"]) -> Float[Array, "b b"]:
        centred = self.values - self.sums(weights)[:, None]
        return matmul(centred * weights[None, :], centred.T)

    def generated(self, weights: Array, first: Array, second: Array) -> Float[Array, " b"]:
        """Σ w (a·∇c + B : ∇²c), given the d rows of a and the d² of B, which may be one column."""
        rows = jnp.vstack([first * weights[None, :], second * weights[None, :]])
        return matvec(self.derivatives.reshape(len(self.values), -1), rows.ravel())


class Polynomials(NamedTuple):
    """`Tabulated` for `polynomials`, which factorise by axis and so cost far less."""

    lattice: Lattice
    degree: int

    def combine(self, coefficients: Float[Array, " b"]) -> Float[Array, " n"]:
        size, picks = self.lattice.size, self._picks()
        tensor = matvec(jnp.asarray(picks.T, coefficients.dtype), coefficients)
        return contract(tensor.reshape((self.degree + 1,) * size), [self._table()] * size).ravel()

    def sums(self, weights: Float[Array, " n"]) -> Float[Array, " b"]:
        return matvec(
            jnp.asarray(self._picks(), weights.dtype), self._moments(weights, self._table())
        )

    def covariance(self, weights: Float[Array, " n"]) -> Float[Array, "b b"]:
        table, size, width = self._table(), self.lattice.size, self.degree + 1
        pairs = (table[:, None] * table[None, :]).reshape(width**2, -1)
        powers = np.vstack([np.zeros(size, int), powers_up_to(size, self.degree)])
        places = (width * powers[:, None] + powers[None, :]) @ (width**2) ** np.arange(size)[::-1]
        gram = self._moments(weights, pairs)[places.astype(np.int32)]
        return gram[1:, 1:] - gram[1:, :1] * gram[:1, 1:]

    def generated(self, weights: Array, first: Array, second: Array) -> Float[Array, " b"]:
        def moments(rows: Array) -> Array:
            if rows.shape[1] == 1:
                return jnp.outer(rows, self._moments(weights, self._table())).ravel()
            return self._moments(rows * weights[None, :], self._table())

        size, same = self.lattice.size, np.eye(self.degree + 1)
        lowered = np.diag(np.sqrt(np.arange(1, self.degree + 1)), -1)
        slopes = [
            functools.reduce(np.kron, [lowered if j == k else same for j in range(size)])
            for k in range(size)
        ]
        operators = slopes + [a @ b for a in slopes for b in slopes]
        matrix = np.hstack([self._picks() @ operator for operator in operators])
        return matvec(
            jnp.asarray(matrix, weights.dtype), jnp.append(moments(first), moments(second))
        )

    def _table(self) -> np.ndarray:
        return np.array(_hermite(self.lattice.axis, self.degree))

    def _picks(self) -> np.ndarray:
        """Which product of one polynomial per axis each function is."""
        shape = (self.degree + 1,) * self.lattice.size
        places = np.ravel_multi_index(tuple(powers_up_to(len(shape), self.degree).T), shape)
        return np.eye(math.prod(shape))[places]

    def _moments(self, weights: Array, table: np.ndarray) -> Float[Array, " k"]:
        size, n = self.lattice.size, len(self.lattice.axis)
        return contract(weights.reshape(-1, *(n,) * size), [table.T] * size).ravel()


def _hermite(z: Any, degree: int) -> list[Any]:
    table = [z**0, z]
    for k in range(1, degree):
        table.append((z * table[k] - k**0.5 * table[k - 1]) * (k + 1) ** -0.5)
    return table


def powers_up_to(size: int, degree: int) -> np.ndarray:
    """The power of each component in each polynomial, the linear ones first."""
    choose = functools.partial(itertools.combinations_with_replacement, range(size))
    terms = (axes for k in range(1, degree + 1) for axes in choose(k))
    return np.array([np.bincount(axes, minlength=size) for axes in terms])
