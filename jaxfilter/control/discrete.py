"""The dual EnKF in discrete time, from an inverse step or from a forward step alone.

Members Y stand for the next state, and ξ for inputs. With an inverse step, Z = inverse(Y, ξ). With
a forward step, regression on the members gives F and G, and Z = Y - G ξ stands for F x, so F need
not be invertible. The gain is the regression of ξ on Z, and P ← Q + Fᵀ Cov(Z)⁻¹ F.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..numerics.linalg import (
    cross,
    identity_like,
    inverse_root,
    invert_gram,
    invert_lower,
    matmul,
    sandwich,
    small_cholesky,
    spectral_bound,
)
from ..numerics.loops import checkpointed_scan
from .ensemble import Heat, fewest_members, require_members, terminal_root, white_points
from .horizon import Course, finish_horizon
from .riccati import time_grid
from .settling import Flow, Reading, settle
from .simulators import Stepper
from .solution import Calls, Schedule
from .survey import probe


def solve_discrete(heat: Heat, n: int | None, tol: Any, max_steps: int) -> Schedule:
    problem = heat.problem
    size = len(problem.Q) + len(problem.R)
    n = n or fewest_members(problem, size)
    require_members(n, problem, with_inputs=True)
    points = white_points(n, size, problem.Q.dtype)

    def read(root: Array, t: Any = 0) -> Reading:
        return _read(heat, points, root, t)

    if problem.horizon is None:
        flow = Flow(read, lambda _, reading, caution: (reading.motion, caution), n, n)
        return settle(heat, flow, tol, max_steps)

    def step_back(root: Array, t: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        reading = read(root, t)
        return reading.motion, (reading.gain, invert_gram(reading.motion), reading.spread)

    times, each = time_grid(problem, 0), n + len(problem.R) + 1
    _, (gains, values, spreads) = checkpointed_scan(
        step_back, terminal_root(problem)[0], times[::-1]
    )
    probes = jax.vmap(lambda t: probe(problem, t, heat.survey.steps))(times)
    spent = each * jnp.arange(1, len(times) + 1, dtype=gains.dtype)
    course = Course(times, probes, gains, values, spent)
    return finish_horizon(heat, course, Calls(each * len(times)), spreads[-1])


def _read(heat: Heat, points: Array, root: Float[Array, "d d"], t: Any) -> Reading:
    problem = heat.problem
    assert isinstance(problem.dynamics, Stepper)
    size, divisor = len(root), len(points) - 1
    states, inputs = points[:, :size], points[:, size:]
    whitening, input_root = invert_lower(root), inverse_root(problem.R)
    members, kicks = matmul(states, root.T), matmul(inputs, input_root.T)
    extents = jnp.abs(jnp.hstack([members, kicks])).max(axis=0)
    scale, forward = heat.scale(extents), problem.dynamics.inverse is None
    simulator = jax.vmap(problem.field if forward else problem.step_back, (0, None, 0))
    moved = simulator(scale * members, t, scale * kicks)
    moved = matmul(moved - moved.mean(axis=0, keepdims=True), whitening.T / scale)
    if forward:
        fit = cross(moved, points) / divisor
        transition, earlier = fit[:, :size], states - matmul(inputs, fit[:, size:].T)
    else:
        transition, earlier = identity_like(root), moved
    precision = invert_gram(small_cholesky(cross(earlier, earlier) / divisor))
    response = matmul(cross(points, earlier) / divisor, matmul(precision, transition))
    value = sandwich(root.T, problem.Q) + sandwich(transition.T, precision)
    residual = value - identity_like(value)
    gain = matmul(input_root, matmul(response[size:], whitening))
    speed, moved_root = spectral_bound(residual), matmul(root, inverse_root(value))
    return Reading(
        residual,
        response[:size],
        gain,
        speed,
        jnp.ones_like(speed),
        moved_root,
        scale * extents[:size],
    )
