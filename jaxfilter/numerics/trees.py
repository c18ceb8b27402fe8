"""Turning arguments into pytrees that every JAX transformation accepts."""

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, Float

from .devices import on_cpu

with jax.ensure_compile_time_eval():
    _UNTRACED = get_opaque_trace_state()


def as_float(value: Any, name: str, *, scalar: bool = False) -> Float[Array, "..."]:
    """`value` as a floating array. A Python number stays weakly typed and so sets no precision."""
    if isinstance(value, int):
        value = float(value)
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be a number or an array of numbers: {error}") from None
    if jnp.iscomplexobj(array):
        raise TypeError(f"`{name}` must be real; got {array.dtype}.")
    if scalar and array.ndim:
        raise ValueError(f"`{name}` must be one number; got shape {array.shape}.")
    return array if is_float(array) else array.astype(float)


def as_setting(value: Any, name: str) -> Float[Array, ""] | None:
    """One number that may be traced, or None for the default."""
    return None if value is None else as_float(value, name, scalar=True)


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """`value` as a Python integer, for sizes that fix the shape of a program."""
    if is_traced(value):
        raise TypeError(f"`{name}` fixes a shape, so it cannot be traced. Give a sweep integers.")
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be a plain integer; got {value!r}.") from None
    if count < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}; got {count}.")
    return count


def as_sizes(value: Any, name: str, minimum: int = 1) -> tuple[int, ...]:
    """One count, or one for each axis."""
    return tuple(as_count(n, name, minimum) for n in (value if np.ndim(value) else [value]))


def as_length(value: Any, name: str) -> float:
    """`value` as a positive Python float, for step sizes that fix the length of a loop."""
    if is_traced(value):
        raise TypeError(
            f"`{name}` sets a number of steps, so it cannot be traced or batched. In a sweep, "
            "name it in `static` (in a config, `sweep.static`)."
        )
    if not 0 < float(value) < float("inf"):
        raise ValueError(f"`{name}` must be positive and finite; got {value}.")
    return float(value)


class Static(eqx.Module):
    """A plain function or object, kept out of a pytree's leaves."""

    wrapped: Any = eqx.field(static=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped(*args, **kwargs)


def describe(value: Any) -> str:
    return (
        f"the class {value.__name__}, not called"
        if isinstance(value, type)
        else type(value).__name__
    )


def as_function(fn: Any, name: str, arguments: str) -> Callable[..., Any]:
    """`fn`, which must accept `arguments`, with parameters as leaves and plain functions static."""
    if not callable(fn):
        raise TypeError(f"`{name}` must be a function of ({arguments}); got {describe(fn)}.")
    expected = arguments.split(", ")
    try:
        with contextlib.suppress(ValueError):
            signature = inspect.signature(fn, follow_wrapped=isinstance(fn, eqx.Module))
            names = list(signature.bind(*expected).arguments)
            if names != expected and sorted(names) == sorted(expected):
                raise TypeError(f"its arguments are in the order ({', '.join(names)})")
    except TypeError as error:
        raise TypeError(f"`{name}` must be a function of ({arguments}): {error}.") from None
    return jax.tree.map(lambda leaf: Static(leaf) if callable(leaf) else leaf, fn)


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or (
        eqx.is_array(leaf) and bool(jnp.issubdtype(leaf.dtype, jnp.floating))
    )


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))  # pyright: ignore[reportAttributeAccessIssue]


def known_integer(value: Any) -> int | None:
    """The value if it can be read now, as under `grad` alone; None under `jit` or `vmap`."""
    try:
        return int(value)
    except jax.errors.ConcretizationTypeError:
        return None


def float_type(*trees: Any) -> np.dtype:
    """The precision to work in: the widest among the leaves, and at least float32."""
    floats = [leaf for leaf in jax.tree.leaves(trees) if is_float(leaf)]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(jnp.result_type(float, *floats), jnp.float32)


def cast[Tree](tree: Tree, dtype: Any) -> Tree:
    """Give every float leaf the same type."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


def take[Tree](tree: Tree, index: Any) -> Tree:
    """Index the leading axis of every array leaf."""
    return jax.tree.map(lambda leaf: leaf[index] if eqx.is_array(leaf) else leaf, tree)


def concatenate[Tree](trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def select[Tree](condition: Any, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def all_finite(tree: Any) -> Bool[Array, ""]:
    checks = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
    return functools.reduce(operator.and_, checks, jnp.array(True))


def all_positive(tree: Any) -> Bool[Array, ""]:
    return all_finite(jax.tree.map(jnp.log, tree))


def compiled[Tree](fn: Callable[..., Tree]) -> Callable[..., Tree]:
    """Jit `fn` at full product precision, tracing arrays and floats and holding the rest static.

    `eqx.filter_jit` would add a tenth of a millisecond to each call: half of a small solve.
    """

    def jitted(inputs: _Packed) -> _Packed:
        args, kwargs = inputs.unpack()
        with jax.default_matmul_precision("highest"):
            return _Packed.of(fn(*args, **kwargs))

    nested, outermost = jax.jit(jitted), functools.cache(lambda: _with_wide_vectors(jitted))

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Tree:
        # Only a whole program takes compiler options.
        program = outermost() if get_opaque_trace_state() == _UNTRACED else nested
        return program(_Packed.of((args, kwargs))).unpack()

    return call


def _with_wide_vectors[Tree](fn: Callable[..., Tree]) -> Callable[..., Tree]:
    """Jit `fn` to use AVX-512 where the CPU has it, as NumPy does. XLA stops at 256 bits."""
    return jax.jit(fn, compiler_options={"xla_cpu_prefer_vector_width": 512} if on_cpu() else None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Packed:
    """A pytree's leaves in two lists, each with None in the other's places."""

    traced: list[Any]
    fixed: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "_Packed":
        leaves, structure = jax.tree.flatten(tree)
        fixed = tuple(None if eqx.is_array(x) or type(x) is float else x for x in leaves)
        traced = [leaf if held is None else None for leaf, held in zip(leaves, fixed, strict=True)]
        return cls(traced, fixed, structure)

    def unpack(self) -> Any:
        pairs = zip(self.traced, self.fixed, strict=True)
        return self.structure.unflatten(
            traced if fixed is None else fixed for traced, fixed in pairs
        )
