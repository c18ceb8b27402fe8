"""Judging a method's answer on the local model, so that a bad gain is never called a success."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..numerics.linalg import (
    diagonal,
    epsilon,
    identity_like,
    inverse_root,
    invert_lower,
    is_semidefinite,
    matmul,
    sandwich,
    spectral_bound,
    symmetrise,
)
from ..numerics.lyapunov import is_stable, solve_lyapunov
from ..numerics.riccati import riccati_residual
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import all_finite
from .local import Local, reach
from .problem import Problem
from .survey import Survey


class Verdict(NamedTuple):
    """`overreaching` says that risk has made B R⁻¹ Bᵀ - θΣ indefinite."""

    status: Int[Array, ""]
    overreaching: Bool[Array, ""] | None


def audit(
    problem: Problem,
    model: Local | Survey,
    gains: Float[Array, "time m d"],
    spread: Float[Array, " d"] | None = None,
) -> Verdict:
    """`spread` is the size of the states that the simulator was called at, if it was."""
    local, resolved = (model.local, model.resolved) if isinstance(model, Survey) else (model, True)
    problem, local, gains, spread = jax.tree.map(_constant, (problem, local, gains, spread))
    stable, coarse = all_finite(gains), jnp.array(False)
    closed, memory = local.closed_loop(gains[0]), 1.0
    if problem.horizon is None:
        stable &= is_stable(closed, problem.is_discrete)
    if spread is not None:
        if problem.is_discrete and problem.horizon is None:
            # A slow loop adds up the rounding of many steps.
            unit_loop = closed * spread[None, :] / spread[:, None]
            steps = diagonal(solve_lyapunov(unit_loop, identity_like(closed), True))
            memory = jnp.nan_to_num(steps, nan=1.0)
        coarse = jnp.any(memory * epsilon(spread) * jnp.abs(problem.equilibrium[0]) > spread / 20)
    status = first_failure(
        flag(~all_finite(local), Status.NOT_FINITE),
        flag(local.drifts(problem), Status.NOT_EQUILIBRIUM),
        flag(coarse, Status.COARSE_STATE),
        flag(jnp.logical_not(resolved), Status.NOT_SMOOTH),
        flag(~stable, Status.NOT_STABILISED),
    )
    if problem.risk is None:
        return Verdict(status, None)
    overreaching = ~is_semidefinite(
        reach(problem, local.b) + 1e-4 * jnp.abs(problem.risk) * problem.intensity
    )
    broken = overreaching & (status == jnp.int32(Status.NOT_STABILISED))
    return Verdict(first_failure(flag(broken, Status.RISK_TOO_HIGH), status), overreaching)


def relative_residual(
    problem: Problem, local: Local, value: Float[Array, "d d"]
) -> Float[Array, ""]:
    """ρ/κ: the algebraic equation's residual, against its terms, in units where P = I."""
    problem, local, value = jax.tree.map(_constant, (problem, local, value))
    d, discrete = reach(problem, local.b), problem.is_discrete
    residual, _ = riccati_residual(value, local.a, d, problem.Q, discrete)
    # A mode that costs nothing makes P singular.
    floor = epsilon(value) ** 0.5 * diagonal(value)
    root = inverse_root(symmetrise(value) + jnp.diag(jnp.where(floor > 0, floor, 1)))
    terms = matmul(invert_lower(root), matmul(local.a, root)) + sandwich(root.T, problem.Q)
    return spectral_bound(sandwich(root.T, residual)) / (1 if discrete else spectral_bound(terms))


def _constant(leaf: object) -> object:
    return lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf
