"""The dual control problem on a tree of observations, where F may depend on their path."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from ..models import Model
from ..numerics.linalg import epsilon, matmul, matvec, safe_sqrt
from ..numerics.products import weighted_total
from ..numerics.status import Status, first_failure, flag, poison
from ..numerics.trees import as_count, as_float, as_function, compiled
from .arguments import check, horizon_status
from .chain import Chain, constant_status, read_chain
from .dual import feedback, per_state
from .quotients import (
    complement,
    extreme_eigenvalue,
    ratio,
    slope_at_extremal,
    variance,
)

_MOST_LEAF_ENTRIES, _JUMPS_PER_STEP = 2**20, 0.25


class DualSolution(eqx.Module):
    """The optimally controlled BSDE on a tree. Optimality is `variance + energy ≈ error`.

    Attributes:
        y0: Y at time 0.
        variance: Its variance under the prior.
        energy: The expected integral of ΓY + |U + V|².
        error: The filter's own mean square error, E var(F).
        controls: For each step, U at each of its nodes. In binary, a node's number spells its
            path, earliest step first, with 0 for a rise in Z.
    """

    y0: Float[Array, " k"]
    variance: Float[Array, ""]
    energy: Float[Array, ""]
    error: Float[Array, ""]
    controls: list[Float[Array, "..."]]


def solve_dual(model: Model, terminal: Any, tau: Any = 1.0, *, depth: int = 12) -> DualSolution:
    """Solve the dual problem for one sensor on a tree of increments ±√Δ, with error O(Δ).

    Args:
        model: A `JumpProcess` observed through `Increments`.
        terminal: F: a value for each state, a row of those for each leaf, or a function that gives
            the row from a path's `depth` increments.
        tau: The horizon.
        depth: The number of steps. Each must be shorter than 1 / max h², and than a quarter of
            the shortest mean stay in a state.
    """
    chain, tau, depth = _read_tree(model, tau, depth, "solve_dual")
    if callable(terminal):
        terminal = as_function(terminal, "terminal", "increments")
    elif (terminal := as_float(terminal, "terminal")).shape != (2**depth, len(chain.prior)):
        terminal = per_state(terminal, chain, "terminal")
    found, status = _solve_dual(chain, terminal, tau, depth)
    check(status, model)
    return found


class TreeConstant(NamedTuple):
    """The constant on a tree as `value`, and the `terminal` function that attains it."""

    value: Float[Array, ""]
    terminal: Float[Array, "leaves k"]


def tree_poincare_constant(model: Model, tau: Any = 1.0, *, depth: int = 12) -> TreeConstant:
    """The filter's constant from its definition, with error O(τ / depth).

    It is log(1 + β) / τ, for the least β = energy / variance over every terminal function on the
    tree of `solve_dual`. Only the `value` is differentiable.
    """
    chain, tau, depth = _read_tree(model, tau, depth, "tree_poincare_constant")
    found, status = _tree_constant(chain, tau, depth)
    check(status, model)
    return found


def _read_tree(model: Model, tau: Any, depth: Any, user: str) -> tuple[Chain, Array, int]:
    chain, depth = read_chain(model, user), as_count(depth, "depth")
    if chain.levels.shape[1] != 1:
        raise ValueError(f"`{user}` takes one sensor; got {chain.levels.shape[1]}.")
    if depth > 24 or 2**depth * len(chain.prior) > _MOST_LEAF_ENTRIES:
        raise ValueError(f"A tree holds up to 2²⁰ leaves × states; `depth` = {depth} is too deep.")
    return chain, as_float(tau, "tau", scalar=True).astype(chain.prior.dtype), depth


class _Tree(NamedTuple):
    """Every level has the width of the last, with its own nodes first, so one step serves all."""

    chain: Chain
    length: Float[Array, ""]
    transition: Float[Array, "k k"]
    levels: Float[Array, "depth half k"]
    leaves: Float[Array, "leaves k"]

    @classmethod
    def grow(cls, chain: Chain, tau: Array, depth: int) -> "_Tree":
        length, half = tau / depth, 2 ** (depth - 1)
        transition, swing = chain.transition(length), jnp.sqrt(length) * chain.levels.T

        def branch(masses: Array, _: None) -> tuple[Array, Array]:
            branches = masses[:half, None] * jnp.vstack([1 + swing, 1 - swing])[None] / 2
            return matmul(branches.reshape(masses.shape), transition), masses[:half]

        root = jnp.pad(chain.prior[None], ((0, 2 * half - 1), (0, 0)))
        leaves, levels = lax.scan(branch, root, length=depth)
        return cls(chain, length, transition, levels, leaves)

    def status(self, valid: Array) -> Array:
        shallow = self.length * jnp.max(self.chain.levels**2) >= 1
        shallow |= self.length * self.chain.fastest > _JUMPS_PER_STEP
        return first_failure(valid, flag(shallow, Status.TREE_TOO_SHALLOW))

    def solve(self, y: Float[Array, "leaves k"]) -> tuple[Array, Array, Array]:
        """Y₀, the energy and the controls, from the values of F on the leaves."""
        h = self.chain.levels

        def step(y: Array, masses: Array) -> tuple[Array, tuple[Array, Array]]:
            up, down = jnp.unstack(matmul(y, self.transition.T).reshape(len(masses), 2, -1), axis=1)
            mean, v = (up + down) / 2, (up - down) / (2 * jnp.sqrt(self.length))
            probs = ratio(masses, masses.sum(1, keepdims=True))
            u = jax.vmap(feedback, (None, 0, 0, 0))(h, probs, mean, v[..., None])
            running = jax.vmap(self.chain.carre_du_champ)(mean, mean) + (u + v) ** 2
            y = jnp.pad(mean + self.length * h.T * (u + v), ((0, len(masses)), (0, 0)))
            return y, (self.length * jnp.sum(masses * running), u[:, 0])

        y, (energies, controls) = lax.scan(step, y, self.levels, reverse=True)
        return y[0], energies.sum(), controls


@compiled
def _solve_dual(
    chain: Chain, terminal: Array | Callable[..., Any], tau: Array, depth: int
) -> tuple[DualSolution, Array]:
    tree = _Tree.grow(chain, tau, depth)
    masses = tree.leaves
    if callable(terminal):
        falls = jnp.arange(2**depth)[:, None] >> jnp.arange(depth)[None, ::-1] & 1
        increments = jnp.sqrt(tree.length) * (1 - 2 * falls).astype(tau.dtype)
        leaves = jax.vmap(lambda dz: per_state(terminal(dz), chain, "terminal"))(increments)
    else:
        leaves = jnp.broadcast_to(terminal.astype(tau.dtype), masses.shape)
    y0, energy, controls = tree.solve(leaves)
    totals = masses.sum(1)
    error = jnp.sum(totals * jax.vmap(variance)(masses / totals[:, None], leaves))
    status = tree.status(first_failure(chain.status, horizon_status(tau)))
    found = DualSolution(
        y0, variance(chain.prior, y0), energy, error, [u[: 2**k] for k, u in enumerate(controls)]
    )
    return poison(found, status != 0), status


@compiled
def _tree_constant(chain: Chain, tau: Array, depth: int) -> tuple[TreeConstant, Array]:
    moving = _Tree.grow(chain, tau, depth)
    tree = lax.stop_gradient(moving)
    scales = ratio(jnp.ones_like(tau), safe_sqrt(tree.leaves))
    directions = lax.stop_gradient(complement(chain.prior) * safe_sqrt(chain.prior)[None])

    def coordinates(scaled: Array) -> Array:
        return matvec(directions, tree.solve(scales * scaled)[0])

    def total(scaled: Array) -> Array:
        """Half of variance + energy, which unlike the energy is close to the identity form."""
        y0, energy, _ = tree.solve(scales * scaled)
        return (energy + variance(tree.chain.prior, y0)) / 2

    def solve(row: Array) -> Array:
        return cg(jax.grad(total), row, tol=epsilon(tau) ** 0.6, maxiter=200)[0]

    rows = jax.jacrev(coordinates)(jnp.zeros_like(scales))
    solved = lax.map(solve, rows)
    size = len(rows)
    kept, top, _ = extreme_eigenvalue(
        matmul(rows.reshape(size, -1), solved.reshape(size, -1).T), -1
    )
    terminal = scales * weighted_total(top, solved)
    y0, energy, _ = moving.solve(terminal)
    slope = slope_at_extremal(jnp.log1p(energy / variance(chain.prior, y0)) / tau)
    status = tree.status(constant_status(chain, tau))
    value = lax.stop_gradient(-jnp.log(kept) / tau) + slope
    return poison(TreeConstant(value, terminal), status != 0), status
