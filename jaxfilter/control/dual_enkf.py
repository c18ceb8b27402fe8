"""The dual ensemble Kalman filter."""

import math
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..distributions import Particles
from ..numerics.linalg import cholesky, identity_like, invert_lower, symmetrise
from ..numerics.loops import checkpointed_scan
from ..numerics.random import normal, require_key, row_keys
from ..numerics.riccati import is_stable
from ..numerics.status import Status, first_failure, flag
from ..numerics.trees import all_finite, as_count, as_length
from .problem import Problem
from .solution import AbstractController, Schedule

_MAX_STEPS = 10**7
# The start alone, with no running cost at all, leaves a loop just short of one time constant.
_FEWEST_TIME_CONSTANTS = 1.1


class DualEnKF(AbstractController):
    """The dual EnKF of Joshi, Taghvaei, Mehta and Meyn, which needs only a simulator.

    Members start from N(0, P_T⁻¹) and run backward in time. With S their covariance, n their
    mean and ξ ~ N(0, R⁻¹), a step of length h is

        Y ← Y - h f(Y, ξ/√h) - ½ h S Q (Y + n).

    S⁻¹ then estimates the value matrix, with an error of order n^-½ + h. B comes from m + 1
    further calls for each gain. Over an infinite horizon, the gain is tried on the linear
    system that fits the last step's calls. It fails if that is unstable, or too slow for
    `duration`.

    Args:
        n: The number of members. It must exceed the state's dimension d; 10·d is a sound floor.
        dt: The longest step.
        duration: How long to run in place of an infinite horizon. It should span several time
            constants of the closed loop.

    Example:
        >>> method, problem = jf.control.DualEnKF(1000), jf.zoo.mass_spring_chain(2)
        >>> jf.control.solve(method, problem, key=jax.random.key(0)).gain.shape
        (2, 4)
    """

    n: int = eqx.field(static=True)
    dt: float = eqx.field(static=True)
    duration: float = eqx.field(static=True)

    def __init__(self, n: int, dt: float = 0.02, duration: float = 10.0) -> None:
        self.n = as_count(n, "n", minimum=2)
        self.dt = as_length(dt, "dt")
        self.duration = as_length(duration, "duration")

    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule:
        start_key, steps_key = jax.random.split(require_key(key, self))
        size, width, dtype = len(problem.Q), len(problem.R), problem.Q.dtype
        finite, span = problem.horizon is not None, problem.horizon or self.duration
        steps = max(math.ceil(span / self.dt - 1e-6), 1)
        self._check_sizes(size, steps)
        h = span / steps
        times = jnp.linspace(span if finite else 0, 0, steps + 1, dtype=dtype)
        kick_root = invert_lower(cholesky(problem.R)) / math.sqrt(h)

        def step(members: Array, inputs: tuple[Array, PRNGKeyArray]) -> tuple[Array, Array]:
            return move(members, *inputs)[0], Particles(members).cov

        def move(members: Array, t: Array, key: PRNGKeyArray) -> tuple[Array, Array, Array]:
            kicks = normal(key, (self.n, width), dtype) @ kick_root
            slopes = jax.vmap(problem.field, (0, None, 0))(members, t, kicks)
            pull = (members + members.mean(0, keepdims=True)) @ (problem.Q @ Particles(members).cov)
            return members - h * slopes - h / 2 * pull, kicks, slopes

        terminal_root = invert_lower(cholesky(problem.terminal))
        if not finite:
            # Any start leads to the same limit, so a singular one is replaced.
            usable = all_finite(terminal_root)
            terminal_root = jnp.where(usable, terminal_root, identity_like(terminal_root))
        members = normal(start_key, (self.n, size), dtype) @ terminal_root
        keys = row_keys(steps_key, 0, steps)
        members, covs = checkpointed_scan(step, members, (times[:-2], keys[:-1]))
        last, kicks, slopes = move(members, times[-2], keys[-1])
        covs = jnp.concatenate([covs, Particles(members).cov[None], Particles(last).cov[None]])
        values = jax.vmap(_inverse)(covs)

        rests, probes = jax.vmap(lambda t: _probe(problem, t))(times if finite else times[:1])
        gains = -jax.vmap(problem.steering)(probes) @ values
        probe_calls = (width + 1) * (jnp.arange(1, steps + 2, dtype=dtype) if finite else 1)
        calls = self.n * jnp.arange(steps + 1, dtype=dtype) + probe_calls
        b = probes[-1]
        a = _fit(members, slopes - kicks @ b.T)
        status = first_failure(
            flag(~all_finite(terminal_root), Status.INVALID_COST),
            flag(~all_finite(probes), Status.NOT_FINITE),
            flag(problem.drifts(rests[-1], a, b), Status.NOT_EQUILIBRIUM),
            flag(~all_finite(gains), Status.NOT_STABILISED),
            Status.OK if finite else self._settling_status(a + b @ gains[-1]),
        )
        kept = slice(None, None, -1) if finite else slice(-1, None)
        total = self.n * steps + (width + 1) * len(probes)
        history = {"gain": gains, "simulator_calls": calls}
        return Schedule(times[kept], gains[kept], values[-1], total, history, status)

    def _settling_status(self, closed_loop: Float[Array, "d d"]) -> Int[Array, ""]:
        margin = _FEWEST_TIME_CONSTANTS / self.duration * identity_like(closed_loop)
        stable, fast = jax.vmap(is_stable)(jnp.stack([closed_loop, closed_loop + margin]))
        return first_failure(
            flag(~stable, Status.NOT_STABILISED), flag(~fast, Status.NOT_CONVERGED)
        )

    def _check_sizes(self, size: int, steps: int) -> None:
        if self.n <= size:
            raise ValueError(
                f"DualEnKF needs more members than the state has components ({size}), or their "
                f"covariance is singular; got n={self.n}."
            )
        if steps > _MAX_STEPS:
            raise ValueError(
                f"DualEnKF would take {steps:,} steps, over its limit of {_MAX_STEPS:,}."
            )
        if self.n < 10 * size:
            message = f"DualEnKF is unreliable below n={10 * size} for this problem; got {self.n}."
            warnings.warn(message, stacklevel=2)


def _inverse(cov: Float[Array, "d d"]) -> Float[Array, "d d"]:
    return symmetrise(cho_solve((cholesky(cov), True), identity_like(cov)))


def _probe(problem: Problem, t: Array) -> tuple[Float[Array, " d"], Float[Array, "d m"]]:
    """The slope at the equilibrium, and B from the response to each unit input."""
    x, u = map(jnp.zeros_like, problem.equilibrium)
    inputs = jnp.vstack([u, identity_like(problem.R)])
    slopes = jax.vmap(problem.field, (None, None, 0))(x, t, inputs)
    return slopes[0], (slopes[1:] - slopes[:1]).T


def _fit(members: Float[Array, "n d"], slopes: Float[Array, "n d"]) -> Float[Array, "d d"]:
    """The regression estimate of A."""
    centred = members - members.mean(0, keepdims=True)
    return slopes.T @ centred @ _inverse(Particles(members).cov) / (len(members) - 1)
