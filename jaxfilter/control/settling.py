"""Running a deterministic ensemble until it stops moving.

The members are `points @ root.T` for fixed white points, so the lower-triangular `root` is all that
moves, and P = (root rootᵀ)⁻¹. Matrices here are in the coordinates that make the members white.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..numerics.linalg import (
    diagonal,
    epsilon,
    invert_gram,
    row_norms,
    row_sum_norm,
)
from ..numerics.lyapunov import solve_lyapunov
from ..numerics.status import Status, first_failure, flag
from .audit import audit
from .ensemble import Heat, terminal_root
from .implicit import with_implicit_derivatives
from .problem import Problem
from .riccati import time_grid
from .solution import Calls, Schedule

Matrix = Float[Array, "d d"]

MAX_STEPS = 20_000
_STEPS_PER_REVIEW = 128


class Reading(NamedTuple):
    """What one evaluation of the members says.

    Attributes:
        residual: How P changes in a unit of time to go.
        speed: Its norm ρ.
        rate: The norm κ that it is judged against.
        motion: What the method needs to move the members.
        spread: The size of each component among the members.
    """

    residual: Matrix
    closed_loop: Matrix
    gain: Float[Array, "m d"]
    speed: Float[Array, ""]
    rate: Float[Array, ""]
    motion: Matrix
    spread: Float[Array, " d"]


class Flow(NamedTuple):
    """`read(root)`, `advance(root, reading, caution)`, and the calls before and at each step.

    `caution` scales the step. It starts at 1, and `advance` returns the next with the root.
    """

    read: Callable[[Matrix], Reading]
    advance: Callable[[Matrix, Reading, Array], tuple[Matrix, Array]]
    first_calls: int
    step_calls: int


class _Run(NamedTuple):
    root: Matrix
    reading: Reading
    caution: Float[Array, ""]
    steps: Int[Array, ""]
    slot: Int[Array, ""]
    gains: Float[Array, "slots m d"]


class _Review(NamedTuple):
    run: _Run
    target: Float[Array, ""]
    speed: Float[Array, ""]
    settled: Bool[Array, ""]


def settle(heat: Heat, flow: Flow, tol: Any, max_steps: int) -> Schedule:
    """Advance until ρ ≤ tol·κ and the error left in P is estimated to be under √tol."""
    problem = heat.problem
    if tol is None:
        tol = 1e-8 if epsilon(problem.Q) < 1e-10 else 1e-4
    marks, tol = _recorded_steps(max_steps), jnp.maximum(tol, 8 * epsilon(problem.Q))
    run, _, _, settled = _run(problem, flow, lax.stop_gradient(tol), marks)

    def judge(root: Matrix) -> tuple[Matrix, Array]:
        reading = flow.read(root)
        return _error(problem, reading), reading.gain

    root, gain = with_implicit_derivatives(judge, (run.root, run.reading.gain), problem.is_linear)
    gains = jnp.where(is_sound(run.root), gain, jnp.nan)[None]
    spread = jnp.where(is_sound(run.root), run.reading.spread, jnp.inf)
    verdict = audit(problem, heat.survey, gains, spread)
    # Rounding can stall a covariance that grows without bound, just short of singular.
    stalled = ~settled & ~is_sound(run.root, 0.3)
    status = first_failure(
        verdict.status, flag(stalled, Status.NOT_STABILISED), flag(~settled, Status.NOT_CONVERGED)
    )

    first_calls = heat.survey.calls + flow.first_calls
    steps = jnp.minimum(marks, run.steps).astype(root.dtype)
    history = {
        "gain": jnp.where((marks < run.steps)[:, None, None], run.gains, run.reading.gain[None]),
        "simulator_calls": first_calls + flow.step_calls * steps,
    }
    return Schedule(
        time_grid(problem, 0),
        gains,
        invert_gram(root)[None],
        Calls(first_calls, flow.step_calls, run.steps),
        history,
        verdict._replace(status=status),
        run.reading.speed / run.reading.rate,
    )


def is_sound(root: Matrix, digits: float = 0.6) -> Bool[Array, ""]:
    """Whether the covariance is finite, and far enough from singular to be inverted.

    The root's pivots may lose this share of their `digits`.
    """
    smallest = float(jnp.finfo(root.dtype).tiny) ** 0.4
    return jnp.all(
        diagonal(root) > jnp.maximum(epsilon(root) ** digits * row_norms(root), smallest)
    )


def _run(problem: Problem, flow: Flow, tol: Any, marks: Array) -> _Review:
    def read(root: Matrix) -> Reading:
        return lax.stop_gradient(flow.read(root))

    def step(run: _Run) -> _Run:
        gains = lax.dynamic_update_index_in_dim(run.gains, run.reading.gain, run.slot, 0)
        root, caution = lax.stop_gradient(flow.advance(run.root, run.reading, run.caution))
        slot = run.slot + (run.steps == marks[run.slot]).astype(jnp.int32)
        return _Run(root, read(root), caution, run.steps + 1, slot, gains)

    def can_move(run: _Run) -> Array:
        return is_sound(run.root) & jnp.isfinite(run.reading.speed) & (run.steps < marks[-1])

    def review(last: _Review) -> _Review:
        def moving(run: _Run) -> Array:
            unreviewed = run.steps - last.run.steps
            fast = run.reading.speed > last.target * run.reading.rate
            return fast & (unreviewed < _STEPS_PER_REVIEW) & can_move(run)

        run = lax.while_loop(moving, step, last.run)
        speed, rate = run.reading.speed, run.reading.rate
        # A residual that is small beside the fast modes can still leave a slow one far from rest.
        close = row_sum_norm(_error(problem, run.reading)) <= jnp.sqrt(tol)
        stalled = speed >= last.speed
        target = jnp.minimum(last.target, speed / rate / 4)
        return _Review(run, target, speed, close & ((speed <= tol * rate) | stalled))

    def unfinished(last: _Review) -> Array:
        return ~last.settled & can_move(last.run) & (last.speed > 0)

    root = lax.stop_gradient(terminal_root(problem)[0])
    reading, zero = read(root), jnp.int32(0)
    gains = jnp.zeros((len(marks), *reading.gain.shape), root.dtype)
    target, speed = jnp.asarray(tol, root.dtype), jnp.full((), jnp.inf, root.dtype)
    first = _Run(root, reading, jnp.ones_like(speed), zero, zero, gains)
    start = _Review(first, target, speed, jnp.array(False))
    return lax.stop_gradient(lax.while_loop(unfinished, review, start))


def _error(problem: Problem, reading: Reading) -> Matrix:
    """Newton's estimate of how far P has yet to move."""
    return solve_lyapunov(reading.closed_loop, reading.residual, problem.is_discrete)


def _recorded_steps(max_steps: int) -> Int[Array, " slots"]:
    """Each of the first steps, and then ever fewer, so that the history stays small."""
    marks = [0]
    while marks[-1] < max_steps:
        marks.append(min(marks[-1] + max(marks[-1] // 8, 1), max_steps))
    return jnp.asarray(np.array(marks, np.int32))
