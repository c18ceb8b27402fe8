"""Transfer operators, and Birkhoff's contraction of Hilbert's distance by positive ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..metrics import hilbert_distance
from ..models import Model
from ..models.maps import AbstractMap
from ..numerics.status import poison
from ..numerics.trees import (
    as_float,
    as_function,
    cast,
    compiled,
    describe,
    float_type,
    known_integer,
)


class Contraction(NamedTuple):
    """The `diameter` D of a matrix's image, and the `coefficient` tanh(D / 4)."""

    diameter: Float[Array, ""]
    coefficient: Float[Array, ""]


def birkhoff_contraction(matrix: Any) -> Contraction:
    """The least κ with H(pT, qT) ≤ κ H(p, q) for a non-negative matrix T (Birkhoff 1957).

    Bayes' rule leaves H unchanged, so for a transition matrix each step of the filter shrinks H by
    κ too, whatever is observed. A zero in a column that is not all zero makes κ = 1.

    Example:
        >>> found = jf.stability.birkhoff_contraction([[0.8, 0.2], [0.2, 0.8]])
        >>> print(f"{found.coefficient:.2f}")
        0.60
    """
    matrix = as_float(matrix, "matrix")
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"`matrix` must be a matrix; got shape {matrix.shape}.")
    wrong = ~(jnp.isfinite(matrix) & (matrix >= 0))
    if known_integer(wrong.any()):
        i, j = np.argwhere(wrong)[0]
        value = lax.stop_gradient(matrix)[i, j]
        raise ValueError(
            f"`matrix` must be finite and non-negative; matrix[{i}, {j}] is {value:g}."
        )
    return poison(_contraction(matrix), wrong.any())


@compiled
def _contraction(matrix: Array) -> Contraction:
    used = matrix.max(1) > 0
    widths = lax.map(lambda row: jnp.where(used, hilbert_distance(row, matrix), 0).max(), matrix)
    diameter = jnp.where(used, widths, 0).max()
    return Contraction(diameter, jnp.tanh(diameter / 4))


def transfer_operator(model: Any, density: Callable[..., Any]) -> Callable[[Any], Array]:
    """The function 𝒫p: the density of f(X), where X has the density p.

    Args:
        model: A `TorusMap` or a `Solenoid`, or a `Model` with one.
        density: p, as a function of one state.

    Example:
        >>> wave = jf.stability.transfer_operator(jf.TorusMap(2), lambda x: jax.numpy.cos(2 * x[0]))
        >>> print(f"{wave([1.0]):.4f}")
        0.5403
    """
    dynamics = model.dynamics if isinstance(model, Model) else model
    if not isinstance(dynamics, AbstractMap):
        raise TypeError(f"`model` must be a TorusMap or a Solenoid; got {describe(dynamics)}.")
    density = as_function(density, "density", "x")

    def transferred(x: Any) -> Array:
        x = jnp.atleast_1d(as_float(x, "x"))
        if x.shape != (dynamics.size,):
            raise ValueError(f"`x` must have shape ({dynamics.size},); got {x.shape}.")
        return _transfer(dynamics, density, x)

    return transferred


@compiled
def _transfer(dynamics: AbstractMap, density: Any, x: Array) -> Array:
    dynamics, x = cast((dynamics, x), float_type(dynamics, x))
    return poison(dynamics.transfer(density, x), dynamics.status() != 0)
