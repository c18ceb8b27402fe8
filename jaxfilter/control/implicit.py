"""The derivatives of a settled ensemble, from the equation that it solves.

Those of its steps would be wrong wherever the start happens to be near the answer already.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, Float

from ..numerics.lapack import lower_half
from ..numerics.linalg import epsilon, matmul
from ..numerics.loops import without_closure
from ..numerics.rules import with_rule
from ..numerics.trees import is_float

Matrix = Float[Array, "d d"]
Pair = tuple[Matrix, Float[Array, "m d"]]


def with_implicit_derivatives(judge: Callable[[Matrix], Pair], found: Pair, linear: bool) -> Pair:
    """`found`, a root and its gain. `judge(root)` gives P's error, zero there, and the gain.

    The simulator is differentiated only if the result is. For a `linear` one, moving the root by
    root·E adds E + Eᵀ to the error. Otherwise the fit moves too, and GMRES allows for that.
    """
    closed, values = without_closure(judge, found[0])
    # The rule must not close over tracers, so the floats that `judge` does become its arguments.
    kinds = [is_float(value) for value in values]
    floats = [value for value, kind in zip(values, kinds, strict=True) if kind]
    others = [value for value, kind in zip(values, kinds, strict=True) if not kind]

    def rule(output: Pair, arguments: Any, tangents: Any) -> Pair:
        (root, _), (_, floats, others) = output, arguments

        def again(root: Matrix, floats: list[Any]) -> Pair:
            sources = iter(others), iter(floats)
            return closed([next(sources[kind]) for kind in kinds], root)

        with jax.default_matmul_precision("highest"):
            _, (error, gain) = jax.jvp(
                lambda floats: again(root, floats), (floats,), (tangents[1],)
            )
            _, respond = jax.linearize(lambda root: again(root, floats), root)

            def operator(change: Matrix) -> Matrix:
                half = lower_half(change)
                return respond(matmul(root, half))[0] + (change - half - half.T)

            if not linear:
                error = lax.custom_linear_solve(operator, error, _iterate, _iterate)
            moved = -matmul(root, lower_half(error))
            return moved, gain + respond(moved)[1]

    return with_rule(lambda found, *_: found, rule, found, floats, [jnp.asarray(x) for x in others])


def _iterate(operator: Callable[[Matrix], Matrix], target: Matrix) -> Matrix:
    # On its own, `gmres` sets its tolerance from the target, which reverse mode cannot transpose.
    return gmres(operator, target, tol=100 * epsilon(target), maxiter=10)[0]
