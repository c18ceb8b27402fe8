"""Custom derivatives that hold at every order.

JAX 0.11, which GPU images still ship, drops a `jax.custom_jvp` rule once reverse mode has passed
over the loop that holds it, so second derivatives are silently wrong. A primitive keeps its rule.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def with_rule[Output](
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


def unless_differentiated[Output](
    fast: Callable[..., Output], general: Callable[..., Output], *arguments: Any
) -> Output:
    """`fast(*arguments)`, which gives way to the equal `general` once it is differentiated.

    Neither function may close over a tracer.
    """
    leaves, inputs = jax.tree.flatten(arguments)
    program = jax.jit(fast)
    outputs = jax.tree.structure(program.eval_shape(*arguments))

    def flatten(fn: Callable[..., Output]) -> Callable[..., list[Any]]:
        return lambda *leaves: jax.tree.leaves(fn(*inputs.unflatten(leaves)))

    return outputs.unflatten(_choice.bind(*leaves, fn=flatten(program), rule=flatten(general)))


def _give_way(primals: Any, tangents: Any, *, fn: Any, rule: Any) -> tuple[Any, Any]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def general(moved: dict[int, Any]) -> list[Any]:
        return rule(*(moved.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(general, ({i: primals[i] for i in moving},), (moving,))


def _batch_both(leaves: Any, axes: Any, *, fn: Any, rule: Any) -> tuple[Any, list[int]]:
    fast, general = (jax.vmap(each, tuple(axes)) for each in (fn, rule))
    results = _choice.bind(*leaves, fn=jax.jit(fast), rule=general)
    return results, [0] * len(results)


def _primitive(name: str, differentiate: Any, batch: Any) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_evaluate)
    primitive.def_abstract_eval(_shapes)
    ad.primitive_jvps[primitive] = differentiate
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(_evaluate, multiple_results=True))
    return primitive


_call = _primitive("jaxfilter_with_rule", _differentiate, _batch)
_choice = _primitive("jaxfilter_unless_differentiated", _give_way, _batch_both)
