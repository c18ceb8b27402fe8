"""Loops and branches that stay cheap under `vmap` and in reverse mode."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Bool, Int, Shaped

from .devices import on_cpu
from .rules import unless_differentiated
from .trees import concatenate, select, take

# Reverse mode keeps a carry for every step up to this many bytes, and √T of them beyond. It is
# low because `vmap` multiplies it by a batch size that cannot be seen from here.
_CHECKPOINT_BYTES = 2**22
_LOOP_BASE = 16
_WORTH_A_BRANCH = 64


@custom_vmap
def any_in_batch(predicate: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether `predicate` holds for any member of the enclosing `vmap`s.

    `cond` runs both branches on a batched predicate, but only one on this.
    """
    return predicate


@any_in_batch.def_vmap
def _reduce_batch(size: int, batched: Any, predicate: Array) -> tuple[Array, bool]:
    return any_in_batch(predicate.any()), False


def all_in_batch(predicate: Bool[Array, ""]) -> Bool[Array, ""]:
    return ~any_in_batch(~predicate)


def branch[Carry](
    predicate: Any, if_true: Callable[[], Carry], if_false: Callable[[], Carry]
) -> Carry:
    """`lax.cond`, tracing one side only when the predicate is a Python bool."""
    if isinstance(predicate, bool):
        return if_true() if predicate else if_false()
    return lax.cond(predicate, if_true, if_false)


def where_needed[Carry](
    needed: Bool[Array, ""], fn: Callable[..., Carry], arguments: Any, otherwise: Carry
) -> Carry:
    """`fn(*arguments)` if `needed`. On CPU, the members of a batch that do not need it skip it.

    Not for differentiation.
    """

    def together(needed: Array, arguments: Any, otherwise: Carry) -> Carry:
        return select(needed, fn(*arguments), otherwise)

    @sequential_vmap
    def in_turn(needed: Array, arguments: Any, otherwise: Carry) -> Carry:
        return lax.cond(needed, lambda: fn(*arguments), lambda: otherwise)

    if sum(leaf.size for leaf in jax.tree.leaves(otherwise)) < _WORTH_A_BRANCH:
        return together(needed, arguments, otherwise)
    return lax.platform_dependent(needed, arguments, otherwise, cpu=in_turn, default=together)


def repeat[Carry](
    body: Callable[[Array, Carry], Carry], count: Int[Array, ""], bound: int, start: Carry
) -> Carry:
    """Apply `body(index, carry)` a traced number of times, at most `bound`; differentiable."""
    return repeat_while(lambda index, _: index < count, body, bound, start)


def repeat_while[Carry](
    proceed: Callable[[Array, Carry], Array],
    body: Callable[[Array, Carry], Carry],
    bound: int,
    start: Carry,
) -> Carry:
    """A while loop that reverse mode can pass. `proceed(index, carry)` must fail by `bound`."""
    test, test_values = without_closure(proceed, jnp.int32(0), start)
    step, step_values = without_closure(body, jnp.int32(0), start)

    def running(loop: Callable[..., Carry]) -> Callable[..., Carry]:
        return lambda a, b, start: loop(partial(test, a), partial(step, b), bound, start)

    arguments = test_values, step_values, start
    return unless_differentiated(running(_plain_loop), running(_nested_scans), *arguments)


def without_closure(fn: Callable[..., Any], *examples: Any) -> tuple[Callable[..., Any], Any]:
    """`fn` with the arrays that it closes over as a first argument, and those arrays."""
    traced, outputs = jax.make_jaxpr(fn, return_shape=True)(*examples)
    program, structure = traced.jaxpr, jax.tree.structure(outputs)

    def call(values: Any, *arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(program, values, *jax.tree.leaves(arguments))  # pyright: ignore[reportAttributeAccessIssue]
        return structure.unflatten(results)

    return call, list(traced.consts)


def _plain_loop[Carry](
    proceed: Callable[..., Array], body: Callable[..., Carry], bound: int, start: Carry
) -> Carry:
    return lax.while_loop(
        lambda state: proceed(*state) & (state[0] < bound),
        lambda state: (state[0] + 1, body(*state)),
        (jnp.int32(0), start),
    )[1]


def _nested_scans[Carry](
    proceed: Callable[..., Array], body: Callable[..., Carry], bound: int, start: Carry
) -> Carry:
    """Unused stretches are skipped whole, so the cost follows the steps taken."""

    def cover(first: Array, span: int, carry: Carry) -> Carry:
        part, going = 1, proceed(first, carry)
        while part * _LOOP_BASE < span:
            part *= _LOOP_BASE

        @jax.checkpoint
        def advance(carry: Carry, offset: Array) -> tuple[Carry, None]:
            return cover(first + offset, part, carry), None

        def work() -> Carry:
            if span == 1:
                return lax.cond(going, lambda: body(first, carry), lambda: carry)
            return lax.scan(advance, carry, jnp.arange(0, span, part, dtype=jnp.int32))[0]

        return lax.cond(any_in_batch(going), work, lambda: carry)

    return cover(jnp.int32(0), bound, start)


def checkpointed_scan[Carry](
    step: Callable[[Carry, Any], tuple[Carry, Any]], start: Carry, xs: Any
) -> tuple[Carry, Any]:
    """`lax.scan` whose reverse pass recomputes steps. Non-array leaves of `xs` pass through."""
    arrays, static = eqx.partition(xs, eqx.is_array)
    length = len(jax.tree.leaves(arrays)[0])

    def scan(carry: Carry, arrays: Any) -> tuple[Carry, Any]:
        def body(carry: Carry, x: Any) -> tuple[Carry, Any]:
            return step(carry, eqx.combine(x, static))

        return lax.scan(jax.checkpoint(body, prevent_cse=False), carry, arrays)

    carry_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(start))
    if length < 16 or length * carry_bytes <= _CHECKPOINT_BYTES:
        return scan(start, arrays)
    size = even_block_size(length, math.isqrt(length))
    whole = length - length % size
    blocks = split_into_blocks(take(arrays, slice(whole)), size)
    carry, outputs = lax.scan(jax.checkpoint(scan, prevent_cse=False), start, blocks)
    outputs = join_blocks(outputs)
    if whole < length:
        carry, rest = scan(carry, take(arrays, slice(whole, None)))
        outputs = concatenate([outputs, rest])
    return carry, outputs


def map_in_chunks(fn: Callable[[Any], Any], xs: Array, bytes_each: int) -> Any:
    """`vmap(fn)(xs)` in equal chunks that suit the device's memory, given what one call holds."""
    most = max(chunk_bytes() // max(bytes_each, 1), 1)
    if most >= len(xs):
        return jax.vmap(fn)(xs)
    count = -(-len(xs) // most)
    size = -(-len(xs) // count)
    # The last chunk repeats its final member, so that one program serves them all.
    chunks = xs[jnp.minimum(jnp.arange(count * size), len(xs) - 1).reshape(count, size)]
    outputs = lax.map(jax.checkpoint(jax.vmap(fn), prevent_cse=False), chunks)
    return take(join_blocks(outputs), slice(len(xs)))


def chunk_bytes() -> int:
    """What a chunk of work should hold: a CPU's cache, or enough to fill an accelerator."""
    return 2**21 if on_cpu() else 2**28


def even_block_size(length: int, least: int) -> int:
    """A size near `least` that, if it can, leaves no remainder to compile or pad."""
    return min(range(least, 2 * least), key=lambda size: length % size != 0)


def split_into_blocks[Carry](tree: Carry, size: int) -> Carry:
    def split(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        return leaf.reshape(len(leaf) // size, size, *leaf.shape[1:])

    return jax.tree.map(split, tree)


def join_blocks[Carry](tree: Carry) -> Carry:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def running_sum(values: Shaped[Array, " n"]) -> Shaped[Array, " n"]:
    return _prefix(jnp.add, jnp.cumsum, values)


def running_max(values: Shaped[Array, " n"]) -> Shaped[Array, " n"]:
    """The running maximum of non-negative values."""
    return _prefix(jnp.maximum, lax.cummax, values)


def _prefix(combine: Callable[..., Array], library: Callable[..., Array], values: Array) -> Array:
    # On CPU a plain loop is two to five times faster than the library's windowed reduction,
    # which would otherwise be most of a resampling step.
    def sequential(values: Array) -> Array:
        def step(total: Array, value: Array) -> tuple[Array, Array]:
            total = combine(total, value)
            return total, total

        return lax.scan(step, jnp.zeros((), values.dtype), values)[1]

    return lax.platform_dependent(values, cpu=sequential, default=library)
