"""The dual ensemble Kalman filter."""

import math
import warnings
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from ..numerics.random import require_key, split
from ..numerics.trees import all_positive, as_count, as_length, as_setting, describe
from .discrete import solve_discrete
from .ensemble import make_heat, require_members, terminal_root
from .marching import Stepping, make_clock, march
from .problem import Problem
from .schemes import AbstractScheme, Backward, Independent
from .settling import MAX_STEPS
from .solution import AbstractController, Schedule


class DualEnKF(AbstractController):
    """The dual EnKF of Joshi, Taghvaei, Mehta and Meyn, which needs only a simulator.

    Members start from N(0, P_T⁻¹) and run backward in time. With S their covariance, n their
    mean and ξ ~ N(0, R⁻¹), a step of length h is

        Y ← Y - h f(Y, ξ/√h) - ½ h S Q (Y + n).

    S⁻¹ then estimates the value matrix, and further calls give B. The gain is tried on the linear
    model at the equilibrium. It fails if that loop is unstable, too fast for `dt` or too slow for
    `duration`. A discrete problem takes its own steps, exactly and with no key, until it settles.

    Args:
        n: The number of members. It must exceed the state's dimension d, and with independent
            noise 10·d is a sound floor. Other schemes and discrete problems need d + m + 1.
        dt: The longest step.
        duration: How long to run in place of an infinite horizon: by default 10. It should span
            several time constants of the closed loop. For a discrete problem, the most steps.
        scheme: `Independent()`, `Orthogonal()` or `Split()`.
        average_after: Average S from this time to go onward, over an infinite horizon.
        temperature: ε, where the members spread as εP⁻¹. A nonlinear system's gain is fitted over
            that spread. By default 0.01, or less if the simulator is not linear that far out; for
            a noisy simulator, 1.

    Example:
        >>> method, problem = jf.control.DualEnKF(1000), jf.zoo.mass_spring_chain(2)
        >>> jf.control.solve(method, problem, key=jax.random.key(0)).gain.shape
        (2, 4)
    """

    n: int = eqx.field(static=True)
    dt: float = eqx.field(static=True)
    duration: float | None = eqx.field(static=True)
    scheme: AbstractScheme
    average_after: float | None = eqx.field(static=True)
    temperature: Float[Array, ""] | None

    def __init__(
        self,
        n: int,
        dt: float = 0.02,
        duration: float | None = None,
        *,
        scheme: AbstractScheme | None = None,
        average_after: float | None = None,
        temperature: Any = None,
    ) -> None:
        if not isinstance(scheme, AbstractScheme | None):
            raise TypeError(f"`scheme` must be like jf.control.Split(); got {describe(scheme)}.")
        self.n = as_count(n, "n", minimum=2)
        self.dt = as_length(dt, "dt")
        self.duration = None if duration is None else as_length(duration, "duration")
        self.scheme = scheme or Independent()
        averaged = average_after is not None
        self.average_after = as_length(average_after, "average_after") if averaged else None
        self.temperature = as_setting(temperature, "temperature")

    def has_valid_settings(self) -> Any:
        return all_positive(self.temperature)

    def schedule(self, problem: Problem, key: PRNGKeyArray | None) -> Schedule:
        heat, scheme = make_heat(problem, self.temperature, problem.is_sampled), self.scheme
        if problem.is_discrete:
            return solve_discrete(heat, self.n, None, math.ceil(self.duration or MAX_STEPS))
        start_key, steps_key = split(require_key(key, self))
        self._check_members(problem)
        clock = make_clock(problem, self.dt, self.duration or 10.0, self.average_after)
        system = Backward(heat, clock.h)
        stepping = Stepping(
            lambda state, moment: scheme.step(system, state, moment),
            scheme.stages * self.n,
            (len(problem.R), self.n),
            scheme.longest_step,
            system.spread,
        )
        start = scheme.start(self.n, terminal_root(problem, clock.h)[0], start_key)
        return march(heat, clock, stepping, start, steps_key)

    def _check_members(self, problem: Problem) -> None:
        require_members(self.n, problem, with_inputs=self.scheme.orthogonal)
        floor = 10 * len(problem.Q)
        if self.n < floor and (problem.is_sampled or not self.scheme.orthogonal):
            message = f"DualEnKF is unreliable below n={floor} for this problem; got {self.n}."
            warnings.warn(message, stacklevel=2)
