"""Rewriting the small products and sums in a user's function as elementwise operations.

Mapped over many states, `A @ x` on two components is a product with one long side and two tiny
ones, which XLA's CPU kernels cannot fuse, and run several times slower than the arithmetic.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from .linalg import matmul, short_sum


def unrolled(fn: Callable[[], Array]) -> Array:
    """`fn()`, with its own products and sums passed through `matmul` and `short_sum`."""
    traced = jax.make_jaxpr(fn)()
    known = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))

    def read(variables: Any) -> list[Any]:
        return [var.val if isinstance(var, core.Literal) else known[var] for var in variables]

    for equation in traced.jaxpr.eqns:
        known.update(zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True))
    return jnp.asarray(read(traced.jaxpr.outvars)[0])


def _apply(equation: Any, inputs: list[Any]) -> list[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive in (lax.dot_general_p, lax.reduce_sum_p) and _is_plain(equation):
        if primitive is lax.reduce_sum_p and params["axes"] == (inputs[0].ndim - 1,):
            return [short_sum(jnp.asarray(inputs[0]))]
        if primitive is lax.dot_general_p and _is_product(params, inputs[0]):
            left, right = map(jnp.asarray, inputs)
            product = matmul(left.reshape(-1, len(right)), right.reshape(len(right), -1))
            return [product.reshape(equation.outvars[0].aval.shape)]
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


def _is_plain(equation: Any) -> bool:
    """Whether it works on non-empty arrays of one floating type."""
    types = [var.aval for var in equation.invars + equation.outvars]
    usual = all(kind.dtype == types[0].dtype and math.prod(kind.shape) for kind in types)
    return usual and types[0].dtype in (jnp.float32, jnp.float64)


def _is_product(params: dict[str, Any], left: Array) -> bool:
    return params["dimension_numbers"] == (((left.ndim - 1,), (0,)), ((), ()))
