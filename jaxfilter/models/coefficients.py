"""Reading the matrices, covariances and functions that users give to a model."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..distributions.covariance import AbstractCovariance, apply, as_covariance
from ..numerics.status import Status, flag
from ..numerics.trees import as_float, as_function, cast
from ..numerics.unrolling import unrolled
from .external import External

Coefficient = Float[Array, "..."] | Callable[..., Any]
Noise = AbstractCovariance | Callable[..., Any]


class Context(NamedTuple):
    """The arguments of a coefficient that varies, and the precision to give it."""

    t: Any
    u: Any
    dtype: Any


def evaluate(
    fn: Callable[..., Any], name: str, shape: tuple[int, ...] | None, dtype: Any, *args: Any
) -> Array:
    """Call a user's function and check that it returns `shape`, or any vector if that is None."""
    if isinstance(fn, External):
        return fn.call(shape, dtype, args)
    value = unrolled(lambda: jnp.asarray(_call(fn, name, *args)))
    expected = (value.size,) if shape is None else shape
    if value.shape != expected and (value.ndim > 1 or not value.size == math.prod(expected) == 1):
        wanted = "a vector" if shape is None else f"shape {shape}"
        raise ValueError(f"{name} must return {wanted}; it returned shape {value.shape}.")
    if jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(value.dtype, jnp.inexact):
        raise TypeError(f"{name} must return an integer state, as the prior does.")
    return value.reshape(expected).astype(dtype)


def as_coefficient(value: Any, name: str, arguments: str = "t, u") -> Coefficient:
    if callable(value):
        return as_function(value, name, arguments)
    return _checked_rank(as_float(value, name), name)


def as_optional(value: Any, name: str, arguments: str = "t, u") -> Coefficient | None:
    return None if value is None else as_coefficient(value, name, arguments)


def as_noise(value: Any, name: str = "cov") -> Noise:
    return as_function(value, name, "t, u") if callable(value) else as_covariance(value, name)


def value_at(coefficient: Coefficient, name: str, context: Context) -> Float[Array, "..."]:
    if callable(coefficient):
        coefficient = _checked_rank(
            as_float(_call(coefficient, f"`{name}`", context.t, context.u), name), name
        )
    return coefficient.astype(context.dtype)


def noise_at(noise: Noise, name: str, size: int, context: Context) -> AbstractCovariance:
    if callable(noise):
        noise = as_covariance(_call(noise, f"`{name}`", context.t, context.u), name)
    return cast(noise, context.dtype).sized(size, name)


def noise_status(noise: Noise | None, context: Context | None) -> Int[Array, ""]:
    """Whether a covariance is valid. One that varies is judged only in a context."""
    if callable(noise):
        noise = None if context is None else as_covariance(noise(context.t, context.u), "cov")
    return flag(noise is not None and ~noise.is_valid(), Status.INVALID_COVARIANCE)


def dense_noise(noise: Noise, matrix: Coefficient | None = None) -> Any:
    """A covariance as a full matrix, or the function that gives it."""
    if callable(noise):
        return noise
    if noise.size is None and isinstance(matrix, jax.Array) and matrix.ndim:
        noise = noise.sized(len(matrix), "cov")
    return noise.dense()


def check_matrix(matrix: Array, name: str, rows: int | None, columns: int | None) -> int | None:
    """Check a matrix, where a scalar or a vector is diagonal, and return its number of rows."""
    actual = matrix.shape if matrix.ndim == 2 else (matrix.size if matrix.ndim else columns,) * 2
    wanted = (actual[0] if rows is None else rows, actual[1] if columns is None else columns)
    if actual != wanted and (matrix.ndim or columns is not None):
        hint = " A number or a vector stands for a diagonal matrix." if matrix.ndim < 2 else ""
        raise ValueError(f"{name} must have shape {wanted}; got {matrix.shape}.{hint}")
    return wanted[0]


class AbstractAffine(eqx.Module):
    """The map x ↦ matrix x + input_matrix u + offset."""

    matrix: eqx.AbstractVar[Coefficient]
    input_matrix: eqx.AbstractVar[Coefficient | None]
    offset: eqx.AbstractVar[Coefficient | None]

    def affine_at(
        self, rows: int | None, columns: int, context: Context
    ) -> tuple[Float[Array, "..."], Float[Array, " rows"]]:
        """The matrix, and the sum of the other two terms."""
        owner = type(self).__name__
        matrix = value_at(self.matrix, "matrix", context)
        rows = check_matrix(matrix, f"{owner}'s `matrix`", rows, columns)
        shift = jnp.zeros(rows, context.dtype)
        if self.offset is not None:
            offset = value_at(self.offset, "offset", context)
            if offset.shape not in ((), (rows,)):
                raise ValueError(f"{owner}'s `offset` must be ({rows},); got {offset.shape}.")
            shift = shift + offset
        if self.input_matrix is not None:
            if context.u is None:
                raise ValueError(f"{owner} has an `input_matrix`, so `inputs` must be given.")
            u = jnp.atleast_1d(context.u).astype(context.dtype)
            gain = value_at(self.input_matrix, "input_matrix", context)
            check_matrix(gain, f"{owner}'s `input_matrix`", rows, len(u))
            shift = shift + apply(gain, u)
        return matrix, shift


def _call(fn: Callable[..., Any], name: str, *args: Any) -> Any:
    try:
        return fn(*args)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"{name} hands a traced value to NumPy. Use jax.numpy functions and arrays in it, or "
            "wrap a NumPy simulator in jf.external."
        ) from error


def _checked_rank(array: Float[Array, "..."], name: str) -> Float[Array, "..."]:
    if array.ndim > 2:
        raise ValueError(
            f"`{name}` must be a number, a vector or a matrix; got shape {array.shape}. One that "
            "varies in time is a function of (t, u)."
        )
    return array
