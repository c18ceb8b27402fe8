"""Two-point policy gradient, tuned for each system and target by successive halving.

It is jaxfilter's estimator in a bare loop, which pays for none of `solve`'s checks.
"""

import functools
import itertools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve_continuous_lyapunov

from jaxfilter import control
from jaxfilter.control.gradients import Objective

from .systems import LIMIT_SECONDS, Effort

_STEPS = (0.35, 0.3, 0.25, 0.2, 0.15, 0.1)
_DURATIONS = (2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 12.0, 15.0, 20.0, 30.0)
_RATES = 0.06 * 2.0 ** np.arange(-6, 5)
# The seconds that each candidate has had by the end of a round, and how many go on.
_ROUNDS = ((0.1, 12), (0.6, 4), (2.5, 4))


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def descend(problem, gain, rate, key, samples, rollouts, iterations):
    gradient = control.TwoPoint(samples, dt=rollouts[0], duration=rollouts[1])
    objective = Objective(problem, None, jnp.ones(gain.shape[1]), None)

    def step(gain, key):
        gain = gain - rate * gradient.estimate(objective, gain, key)[1]
        return gain, gain

    return jax.lax.scan(step, gain, jax.random.split(key, iterations))[1], gradient.calls(objective)


def rollout_biases(system):
    """For each step and duration, the gain error of the minimiser of the rollouts' cost."""
    A, B, best = system.A, system.B, system.best
    identity = np.eye(len(A))

    @jax.jit
    @jax.grad
    def slope(gain, h, steps):
        closed, weight = A + B @ gain, identity + gain.T @ gain
        stages = [identity]
        for part in (0.5, 0.5, 1.0):
            stages.append(identity + part * h * closed @ stages[-1])
        pairs = list(zip((h / 6, h / 3, h / 3, h / 6), stages, strict=True))
        move, spent = (
            identity + closed @ sum(w * s for w, s in pairs),
            sum(w * s.T @ weight @ s for w, s in pairs),
        )
        total = jnp.zeros_like(move)
        # The sum over `steps` steps, by their binary digits.
        for digit in range(9):
            total = jnp.where((steps >> digit) & 1, spent + move.T @ total @ move, total)
            move, spent = move @ move, spent + move.T @ spent @ move
        return jnp.trace(total) / 2

    visits, biases = solve_continuous_lyapunov(A + B @ best, -identity), {}
    for dt, duration in itertools.product(_STEPS, _DURATIONS):
        steps, gain = math.ceil(duration / dt - 1e-6), best
        for _ in range(4):
            gain = gain - np.asarray(slope(gain, duration / steps, steps)) @ np.linalg.inv(visits)
        biases[dt, duration] = system.error(gain)
    return biases


class Descent:
    """One run, which can be continued. Only the time inside the compiled loop counts."""

    def __init__(self, system, settings, target, seed):
        self.system, self.settings, self.target = system, settings, target
        self.problem = control.Problem.linear(system.A, system.B, 1.0, 1.0)
        self.gain, self.error, self.key = system.start, math.inf, jax.random.key(seed)
        self.seconds, self.calls = 0.0, 0

    def run(self, budget):
        while self.seconds < budget and self.error > self.target and np.isfinite(self.gain).all():
            self.key, key = jax.random.split(self.key)
            seconds, gains, calls = self.advance(key)
            errors = self.system.error(gains)
            last = np.argmax(np.append(errors[:-1] <= self.target, True))
            self.seconds += seconds * (last + 1) / len(gains)
            self.calls += calls * (last + 1)
            self.gain, self.error = gains[last], errors[last]
        return self

    def advance(self, key):
        samples, rollouts, rate = self.settings
        iterations = int(np.clip(1e5 / (samples * self.gain.size), 2, 100))
        start = time.perf_counter()
        gains, calls = jax.device_get(
            descend(self.problem, self.gain, rate, key, samples, rollouts, iterations)
        )
        return time.perf_counter() - start, gains, int(calls)

    def effort(self):
        samples, (dt, duration), rate = self.settings
        settings = f"b={samples}, α={rate:.2g}, h={dt}, T={duration:g}"
        spent = (self.seconds, self.calls) if self.error <= self.target else (math.inf, math.inf)
        return Effort(*spent, self.error, settings)


def time_to(system, target):
    """The median effort of fresh runs with the best settings."""
    biases, candidates = rollout_biases(system), []
    cheapest = {
        min(
            (plan for plan in biases if biases[plan] < share * target),
            key=lambda plan: plan[1] / plan[0],
        )
        for share in (0.8, 0.4)
    }
    # Small systems are bound by dispatch, which large batches spread out.
    batches = (32, 128, 512) if len(system.A) <= 10 else (2, 8, 32)
    for samples, rollouts in itertools.product(batches, cheapest):
        rates = (_RATES * samples / system.best.size).tolist()
        candidates += [Descent(system, (samples, rollouts, rate), target, 0) for rate in rates]
        candidates[-1].advance(jax.random.key(0))
    for budget, count in _ROUNDS:
        candidates = sorted(candidates, key=lambda run: run.run(budget).effort())[:count]
    if candidates[0].error > target:
        return candidates[0].run(LIMIT_SECONDS).effort()

    def median(settings, seeds, budget):
        efforts, spent = [], 0.0
        for seed in seeds:
            run = Descent(system, settings, target, seed).run(budget)
            efforts.append(run.effort())
            if (spent := spent + run.seconds) > 2 * budget:
                break
        return sorted(efforts)[len(efforts) // 2]

    # One lucky run must not choose the settings.
    best = min(candidates, key=lambda run: median(run.settings, range(1, 6), 3.0))
    return median(best.settings, range(6, 17), 10.0)
