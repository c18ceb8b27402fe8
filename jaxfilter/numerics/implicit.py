"""Solvers whose derivatives come from the equation solved, and not from their iterations.

They are written here because the libraries' solvers put host callbacks into a step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, Bool, Float

from .linalg import diagonal, eliminate, epsilon, identity_like, matvec, solve_definite
from .loops import any_in_batch, without_closure
from .products import dot
from .rules import with_rule

Map = Callable[[Array], Array]
# From the Jacobian as a function, a right-hand side and the solution, to the unknown.
LinearSolver = Callable[[Map, Array, Array], Array]

_MOST_ITERATIONS, _MOST_NEWTON_STEPS = 2000, 300


class Solved(NamedTuple):
    value: Float[Array, "..."]
    converged: Bool[Array, ""]


def root_of(condition: Map, x: Float[Array, "*shape"], solve: LinearSolver) -> Array:
    """`x`, which makes `condition` vanish, with all the derivatives that this implies."""
    closed, values = without_closure(condition, x)

    def tangent(x: Array, arguments: Any, tangents: Any) -> Array:
        _, push = jax.jvp(lambda values: closed(values, x), (arguments[1],), (tangents[1],))
        return -solve(lambda dx: jax.jvp(partial(closed, arguments[1]), (x,), (dx,))[1], push, x)

    return with_rule(lambda x, _: x, tangent, lax.stop_gradient(x), values)


def frozen(fn: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """`fn`, with no derivative through anything that it closes over."""
    closed, values = without_closure(fn, *examples)
    return partial(closed, lax.stop_gradient(values))


def solve_densely(operator: Map, right: Float[Array, " n"], x: Float[Array, " n"]) -> Array:
    matrix = jax.jacfwd(operator)(x)
    return matvec(eliminate(matrix, identity_like(matrix))[0], right)


def solve_iteratively(operator: Map, right: Float[Array, "*shape"], x: Array) -> Array:
    """By GMRES. The answer is NaN if that fails."""

    def solve(operator: Map, right: Array) -> Array:
        size, tol = jnp.abs(right).max(), epsilon(right) ** 0.7
        unit = right / jnp.where(size == 0, 1, size)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            found, _ = gmres(operator, unit, tol=tol, maxiter=200, solve_method="incremental")
        return jnp.where(jnp.abs(operator(found) - unit).max() <= tol**0.5, size * found, jnp.nan)

    return lax.custom_linear_solve(operator, right, solve, solve)


def fixed_point(step: Map, start: Float[Array, "*shape"], slope: Any = 0.0) -> Solved:
    """Iterate a contraction on values whose scale is about one or more.

    If the eigenvalues of its Jacobian lie between zero and `slope`, Polyak's momentum hastens it.
    """
    advance, tol = frozen(step, start), epsilon(start) ** 0.7
    root = jnp.sqrt(1 - lax.stop_gradient(slope))
    stride, momentum = (2 / (1 + root)) ** 2, ((1 - root) / (1 + root)) ** 2

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, before, _, least, count = state
        moved = advance(x)
        change = jnp.max(jnp.abs(moved - x) / (1 + jnp.abs(moved)))
        hurried = x + stride * (moved - x) + momentum * (x - before)
        # Only the plain step is sure to contract, so it takes over whenever progress stalls.
        hurry = (change < least) & (change > tol) & (count < _MOST_ITERATIONS // 10)
        return jnp.where(hurry, hurried, moved), x, change, jnp.minimum(change, least), count + 1

    first, one = lax.stop_gradient(start), jnp.ones((), start.dtype)
    x, _, change, _, _ = lax.while_loop(
        lambda state: (state[2] > tol) & (state[4] < _MOST_ITERATIONS),
        iterate,
        (first, first, one, one, jnp.int32(0)),
    )
    return Solved(root_of(lambda x: x - step(x), x, solve_iteratively), change <= tol)


def minimise(
    objective: Map, start: Float[Array, " n"], is_doubtful: Map, second_start: Callable[[], Array]
) -> Solved:
    """A local minimum by damped Newton steps, for an objective and a curvature of order one.

    After a failure or a minimum that `is_doubtful`, it starts once more, and keeps the lower.
    """
    value_of, eps = frozen(objective, start), epsilon(start)

    def slopes(x: Array) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(value_of)(x)
        return slope, (value, slope)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, damping, _, count = state
        hessian, (value, slope) = jax.jacfwd(slopes, has_aux=True)(x)
        step = solve_definite(hessian + damping * jnp.diag(1 + jnp.abs(diagonal(hessian))), slope)
        gain = dot(slope, step)
        better = value_of(x - step) <= value + 16 * eps * (1 + jnp.abs(value))
        eased = jnp.where(damping < 1e-4, 0, damping / 10)
        done = (damping == 0) & (gain <= eps**0.7)
        return (
            jnp.where(better | done, x - step, x),
            jnp.where(better, eased, jnp.maximum(4 * damping, 1e-2)),
            done,
            jnp.where(jnp.isfinite(value), count + 1, _MOST_NEWTON_STEPS),
        )

    def search(state: tuple[Array, ...]) -> tuple[Array, ...]:
        best, least, _, tries = state
        first = lax.cond(any_in_batch(tries > 0), elsewhere, lambda: best)
        x, _, done, _ = lax.while_loop(
            lambda state: ~state[2] & (state[3] < _MOST_NEWTON_STEPS),
            attempt,
            (first, jnp.zeros((), start.dtype), jnp.array(False), jnp.int32(0)),
        )
        value = jnp.where(done, value_of(x), jnp.inf)
        # The margin keeps rounding from choosing between equal minima.
        lower = (tries == 0) | (value < least - 0.01)
        again = (tries == 0) & (~done | doubt(x))
        return jnp.where(lower, x, best), jnp.where(lower, value, least), again, tries + 1

    doubt, elsewhere = frozen(is_doubtful, start), frozen(second_start)
    x, least, _, _ = lax.while_loop(
        lambda state: state[2],
        search,
        (lax.stop_gradient(start), jnp.zeros((), start.dtype), jnp.array(True), jnp.int32(0)),
    )
    return Solved(root_of(jax.grad(objective), x, solve_densely), least < jnp.inf)
