"""Custom derivatives that hold at every order.

JAX 0.10 drops a `jax.custom_jvp` rule once reverse mode has passed over the loop that holds it,
so second derivatives silently come from the function's body. A primitive keeps its rule.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Output = TypeVar("Output")


def with_rule(
    fn: Callable[..., Output], rule: Callable[[Output, Any, Any], Output], *arguments: Any
) -> Output:
    """`fn(*arguments)`, whose tangent is `rule(output, arguments, tangents)`.

    Arguments and outputs are pytrees of floats, and neither function may close over a tracer.
    """
    leaves, inputs = jax.tree.flatten(arguments)
    program = jax.jit(fn)
    outputs = jax.tree.structure(program.eval_shape(*arguments))

    def flat_fn(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(program(*inputs.unflatten(leaves)))

    def flat_rule(results: Any, primals: Any, tangents: Any) -> list[Any]:
        trees = outputs.unflatten(results), inputs.unflatten(primals), inputs.unflatten(tangents)
        return jax.tree.leaves(rule(*trees))

    return outputs.unflatten(_call.bind(*leaves, fn=flat_fn, rule=flat_rule))


def _evaluate(*leaves: Any, fn: Any, rule: Any) -> list[Any]:
    return fn(*leaves)


def _shapes(*types: Any, fn: Any, rule: Any) -> list[Any]:
    return jax.make_jaxpr(fn)(*types).out_avals


def _differentiate(primals: Any, tangents: Any, *, fn: Any, rule: Any) -> tuple[Any, Any]:
    results = _call.bind(*primals, fn=fn, rule=rule)
    return results, rule(results, list(primals), [ad.instantiate_zeros(t) for t in tangents])


def _batch(leaves: Any, axes: Any, *, fn: Any, rule: Any) -> tuple[Any, list[int]]:
    batched_rule = jax.vmap(rule, (0, list(axes), list(axes)))
    results = _call.bind(*leaves, fn=jax.vmap(fn, tuple(axes)), rule=batched_rule)
    return results, [0] * len(results)


_call = Primitive("jaxfilter_with_rule")
_call.multiple_results = True
_call.def_impl(_evaluate)
_call.def_abstract_eval(_shapes)
ad.primitive_jvps[_call] = _differentiate
batching.primitive_batchers[_call] = _batch
mlir.register_lowering(_call, mlir.lower_fun(_evaluate, multiple_results=True))
