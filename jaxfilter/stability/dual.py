"""The optimal control problem that is dual to filtering (Kim and Mehta 2024).

A control U steers -dY = (AY + h·(U + V)) dt - V·dZ back from Y = F at the horizon. Its cost is
var(Y₀) + E ∫ (ΓY + |U + V|²) dt, which is the mean square error of ρ(Y₀) - ∫U·dZ as an estimate
of F(X). U, V and Z are in units that make the observation noise white with unit intensity.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from ..models import Model
from ..numerics.integrators import runge_kutta
from ..numerics.linalg import epsilon, matmul, matvec, safe_sqrt
from ..numerics.loops import repeat
from ..numerics.status import Status, first_failure, flag, poison
from ..numerics.trees import as_count, as_float, as_function, compiled
from .chain import (
    Chain,
    check,
    complement,
    constant_status,
    extreme_eigenvalue,
    horizon_status,
    ratio,
    read_chain,
    slope_at_extremal,
    valid_chain,
    variance,
)

_FEWEST_STEPS, _MOST_STEPS, _STEPS_PER_JUMP = 256, 2**20, 20
_MOST_LEAF_ENTRIES = 2**20


class OpenLoop(NamedTuple):
    """The `cost` of a control, `y0`, and the `offset` ρ(Y₀) of the estimate that it defines."""

    cost: Float[Array, ""]
    y0: Float[Array, " k"]
    offset: Float[Array, ""]


def dual_cost(model: Model, terminal: Any, control: Any = 0.0, tau: Any = 1.0) -> OpenLoop:
    """The cost of a control that does not depend on the observations.

    Args:
        model: A `JumpProcess` observed through `Increments`.
        terminal: F, with a value for each state.
        control: U: a number, a vector with an entry for each sensor, or a function of the time.
        tau: The horizon.

    Example:
        >>> model = jf.zoo.hidden_markov([[0.0, 0.0], [0.0, 0.0]], [1.0, -1.0], [0.5, 0.5])
        >>> print(f"{jf.stability.dual_cost(model, [1.0, -1.0], -0.5).cost:.3f}")
        0.500
    """
    chain, tau = read_chain(model, "dual_cost"), as_float(tau, "tau", scalar=True)
    control = as_function(control, "control", "t") if callable(control) else as_float(control, "U")
    found, status = _dual_cost(chain, _per_state(terminal, chain, "terminal"), control, tau)
    check(status, model)
    return found


@compiled
def _dual_cost(chain: Chain, terminal: Array, control: Any, tau: Array) -> tuple[OpenLoop, Array]:
    tau, sensors = tau.astype(terminal.dtype), chain.levels.shape[1]
    needed = jnp.maximum(_FEWEST_STEPS, jnp.ceil(_STEPS_PER_JUMP * chain.fastest * tau))
    count = lax.stop_gradient(jnp.where(needed <= _MOST_STEPS, needed, 1))

    def field(state: tuple[Array, Array], left: Array) -> tuple[Array, Array]:
        y, to_go = state
        u = jnp.asarray(control(tau - left) if callable(control) else control).astype(y.dtype)
        if u.shape not in [(), (sensors,)]:
            raise ValueError(
                f"`control` must be a number or have shape ({sensors},); got {u.shape}."
            )
        u = jnp.broadcast_to(u, (sensors,))
        running = chain.carre_du_champ(y, y) + jnp.sum(u**2)
        return matvec(chain.rates, y) + matvec(chain.levels, u), matvec(
            chain.rates, to_go
        ) + running

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        return runge_kutta(field, state, index.astype(tau.dtype) * tau / count, tau / count)

    y0, to_go = repeat(step, count.astype(jnp.int32), _MOST_STEPS, (terminal, 0 * terminal))
    cost = variance(chain.prior, y0) + jnp.sum(chain.prior * to_go)
    too_long = flag(needed > _MOST_STEPS, Status.GAP_TOO_LONG)
    status = first_failure(chain.status, horizon_status(tau), too_long)
    return poison(OpenLoop(cost, y0, jnp.sum(chain.prior * y0)), status != 0), status


def dual_feedback(model: Model, probs: Any, y: Any, v: Any = 0.0) -> Float[Array, " m"]:
    """The optimal control U = -cov(h, Y) - π(V), given the filter's `probs`, Y and V.

    `v` has a row for each state and a column for each sensor.
    """
    chain = valid_chain(model, "dual_feedback")
    probs, y = _per_state(probs, chain, "probs"), _per_state(y, chain, "y")
    v = as_float(v, "v").astype(y.dtype)
    v = v[:, None] if v.ndim == 1 else v
    if v.shape not in [(), chain.levels.shape]:
        raise ValueError(f"`v` must have shape {chain.levels.shape}; got {v.shape}.")
    return _feedback(chain.levels, probs, y, jnp.broadcast_to(v, chain.levels.shape))


def _feedback(levels: Array, probs: Array, y: Array, v: Array) -> Array:
    return -matvec((levels * (y - jnp.sum(probs * y))[:, None] + v).T, probs)


def _per_state(values: Any, chain: Chain, name: str) -> Float[Array, " k"]:
    values = as_float(values, name).astype(chain.prior.dtype)
    if values.shape != chain.prior.shape:
        raise ValueError(f"`{name}` must have shape {chain.prior.shape}; got {values.shape}.")
    return values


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
        terminal: F: a value for each state, or a function that gives those from a path's `depth`
            increments.
        tau: The horizon.
        depth: The number of steps. Each must be shorter than 1 / max h².
    """
    chain, tau, depth = _read_tree(model, tau, depth, "solve_dual")
    if callable(terminal):
        terminal = as_function(terminal, "terminal", "increments")
    else:
        terminal = _per_state(terminal, chain, "terminal")
    found, status = _solve_dual(chain, terminal, tau, depth)
    check(status, model)
    return found


def tree_poincare_constant(model: Model, tau: Any = 1.0, *, depth: int = 12) -> Float[Array, ""]:
    """The filter's constant from its definition: log(1 + β) / τ, for the least β = energy / var(Y₀)
    over every terminal function on the tree of `solve_dual`. Its error is O(τ / depth)."""
    chain, tau, depth = _read_tree(model, tau, depth, "tree_poincare_constant")
    value, status = _tree_constant(chain, tau, depth)
    check(status, model)
    return value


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
        return first_failure(valid, flag(shallow, Status.TREE_TOO_SHALLOW))

    def solve(self, y: Float[Array, "leaves k"]) -> tuple[Array, Array, Array]:
        """Y₀, the energy and the controls, from the values of F on the leaves."""
        h = self.chain.levels

        def step(y: Array, masses: Array) -> tuple[Array, tuple[Array, Array]]:
            up, down = jnp.unstack(matmul(y, self.transition.T).reshape(len(masses), 2, -1), axis=1)
            mean, v = (up + down) / 2, (up - down) / (2 * jnp.sqrt(self.length))
            probs = ratio(masses, masses.sum(1, keepdims=True))
            u = jax.vmap(_feedback, (None, 0, 0, 0))(h, probs, mean, v[..., None])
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
        leaves = jax.vmap(lambda dz: _per_state(terminal(dz), chain, "terminal"))(increments)
    else:
        leaves = jnp.broadcast_to(terminal, masses.shape)
    y0, energy, controls = tree.solve(leaves)
    totals = masses.sum(1)
    error = jnp.sum(totals * jax.vmap(variance)(masses / totals[:, None], leaves))
    status = tree.status(first_failure(chain.status, horizon_status(tau)))
    found = DualSolution(
        y0, variance(chain.prior, y0), energy, error, [u[: 2**k] for k, u in enumerate(controls)]
    )
    return poison(found, status != 0), status


@compiled
def _tree_constant(chain: Chain, tau: Array, depth: int) -> tuple[Array, Array]:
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
    y0, energy, _ = moving.solve(scales * jnp.tensordot(top, solved, 1))
    slope = slope_at_extremal(jnp.log1p(energy / variance(chain.prior, y0)) / tau)
    status = tree.status(constant_status(chain, tau))
    return poison(lax.stop_gradient(-jnp.log(kept) / tau) + slope, status != 0), status
