"""Controlling what is differentiated, and finding draws that cannot be."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, Float, PRNGKeyArray

from .rules import with_rule
from .trees import is_float


def tangent_only(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Zero, with the derivative of `x`. Free when nothing is differentiated."""
    return with_rule(jnp.zeros_like, lambda _, primals, tangents: tangents[0], x)


def first_derivative_only(x: Float[Array, "*shape"], message: str) -> Float[Array, "*shape"]:
    """`tangent_only`, for an `x` whose second derivative would be wrong and raises `message`."""

    def rule(zero: Array, primals: Any, tangents: Any) -> Array:
        return refuse_derivative(zero + 1, primals, message) * tangents[0]

    return with_rule(jnp.zeros_like, rule, x)


def refuse_derivative(value: Array, sources: Any, message: str) -> Array:
    """`value`, except that differentiating any float leaf of `sources` raises `message`."""

    def refuse(*_: Any) -> Array:
        raise TypeError(message)

    floats = [leaf for leaf in jax.tree.leaves(sources) if is_float(leaf)]
    return value + with_rule(_zero, refuse, floats).astype(value.dtype) if floats else value


def _zero(_: Any) -> Array:
    return jnp.zeros((), jnp.float32)


def depends_on(fn: Callable[..., Any], *arguments: Any) -> bool:
    """Whether the traced result of `fn` reads any of its arguments."""
    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), arguments)
    jax.eval_shape(fn, *arguments)
    try:
        jax.eval_shape(jax.vmap(fn, out_axes=None), *stacked)
    except ValueError:
        return True
    return False


def is_smooth(fn: Callable[[Array], Any], x: Array) -> bool:
    """Whether `x` reaches the result of `fn` through no operation that has a kink or a jump."""
    return _follow(jax.make_jaxpr(fn)(x).jaxpr, [_RANDOM | _SMOOTH], _KINKED, set()) is not None


class Inspection(NamedTuple):
    """Whether a sampler is smooth in its inputs at a fixed key, and the arrays it closes over."""

    reparameterised: bool
    parameters: list[Any]


def inspect_sampler(sample: Callable[..., Any], key: PRNGKeyArray, *args: Any) -> Inspection:
    """Trace `sample(key, *args)` and look for a jump that both the key and a float input move.

    Autodiff sees zero slope at such a jump, as in a Poisson or categorical draw.
    """
    traced = jax.make_jaxpr(sample)(key, *args)
    sources = [_RANDOM] + [_SMOOTH] * (len(traced.jaxpr.invars) - 1)
    marks = _follow(traced.jaxpr, sources, _FLAT, _HARMLESS)
    return Inspection(marks is not None, list(traced.consts))


_RANDOM, _SMOOTH = 1, 2
_FLAT = {"floor", "ceil", "round", "sign", "stop_gradient"}
_KINKED = _FLAT | {"abs", "max", "min", "clamp", "rem", "sqrt", "cbrt", "pow", "atan2", "asin"}
_KINKED |= {"acos", "acosh", "reduce_max", "reduce_min", "cummax", "cummin", "sort", "top_k"}
# Tests that hold with probability zero, and calls that bring their own derivative.
_HARMLESS = {"eq", "ne", "is_finite", "custom_jvp_call", "custom_vjp_call"}


def _follow(
    jaxpr: Any, sources: list[int], rough: set[str], harmless: set[str]
) -> list[int] | None:
    """What each output depends on, or None if a value with both marks meets a `rough` operation."""
    follow = functools.partial(_follow, rough=rough, harmless=harmless)
    known: dict[Any, int] = {}

    def is_real(var: Any) -> bool:
        return hasattr(var.aval, "dtype") and bool(jnp.issubdtype(var.aval.dtype, jnp.inexact))

    def write(variables: Any, marks: list[int]) -> None:
        for var, mark in zip(variables, marks, strict=True):
            known[var] = mark if is_real(var) else mark & _RANDOM

    def read(variables: Any) -> list[int]:
        return [0 if isinstance(var, core.Literal) else known.get(var, 0) for var in variables]

    write(jaxpr.constvars, [_SMOOTH] * len(jaxpr.constvars))
    write(jaxpr.invars, sources)
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, read(equation.invars)
        joined = functools.reduce(int.__or__, inputs, 0)
        outputs: list[int] | None = [joined] * len(equation.outvars)
        bodies = list(core.jaxprs_in_params(equation.params))
        if name == "pow" and _is_whole(equation.invars[1]):
            name = "integer_pow"
        if name == "jit":
            outputs = follow(bodies[0], inputs)
        elif name not in harmless and joined == _RANDOM | _SMOOTH:
            if bodies:
                jumps = any(follow(body, [joined] * len(body.invars)) is None for body in bodies)
            else:
                jumps = name in rough or not all(map(is_real, equation.outvars))
            outputs = None if jumps else outputs
        if outputs is None:
            return None
        write(equation.outvars, outputs)
    return read(jaxpr.outvars)


def _is_whole(var: Any) -> bool:
    return isinstance(var, core.Literal) and float(var.val).is_integer()
