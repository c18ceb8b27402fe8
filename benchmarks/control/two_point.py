"""Two-point policy gradient, tuned for each system and target by successive halving."""

import itertools
import math
import time

import jax
import numpy as np

from jaxfilter import control

from .systems import LIMIT_SECONDS, TARGETS, Effort

_SAMPLES = (2, 8, 32)
_ROLLOUTS = ((0.5, 5.0), (0.25, 7.0))
_RATES = 0.06 * 2.0 ** np.arange(-4, 5)
# The seconds that each candidate has had by the end of a round, and how many go on.
_ROUNDS = ((0.15, 12), (0.6, 4), (2.5, 4))


class Descent:
    """One run, which can be continued. Only the time inside `solve` counts."""

    def __init__(self, system, settings, seed):
        self.system, self.settings, self.key = system, settings, jax.random.key(seed)
        self.problem = control.Problem.linear(system.A, system.B, 1.0, 1.0)
        self.gain, self.error = system.start, system.error(system.start)
        self.seconds, self.calls, self.reached = 0.0, 0.0, {}

    def run(self, budget, target):
        while self.seconds < budget and target not in self.reached:
            self.key, key = jax.random.split(self.key)
            seconds, history = self.solve(key)
            errors, calls = self.system.error(history["gain"]), history["simulator_calls"]
            # A continued run evaluates its start again, which one long run would not.
            seconds, calls = seconds / len(errors), calls[1] - calls[0]
            for level in set(TARGETS) - set(self.reached):
                if (errors <= level).any():
                    steps = np.argmax(errors <= level)
                    self.reached[level] = self.seconds + steps * seconds, self.calls + steps * calls
            self.seconds += (len(errors) - 1) * seconds
            self.calls += (len(errors) - 1) * calls
            self.gain, self.error = history["gain"][-1], errors[-1]
        return self

    def solve(self, key):
        samples, (dt, duration), rate = self.settings
        method = control.PolicyGradient(
            control.TwoPoint(samples, dt=dt, duration=duration),
            rate,
            iterations=int(np.clip(1e5 / (samples * self.gain.size), 2, 100)),
            start=self.gain,
        )
        start = time.perf_counter()
        found = jax.block_until_ready(control.solve(method, self.problem, key=key, throw=False))
        return time.perf_counter() - start, jax.device_get(found.history)

    def effort(self, target):
        samples, (dt, duration), rate = self.settings
        settings = f"b={samples}, α={rate:.2g}, h={dt}, T={duration:g}"
        return Effort(*self.reached.get(target, (math.inf, math.inf)), self.error, settings)


def times_to(system):
    """The median effort for each target, from fresh runs of the best settings."""
    candidates = []
    for samples, rollouts in itertools.product(_SAMPLES, _ROLLOUTS):
        rates = _RATES * samples / system.best.size
        candidates += [Descent(system, (samples, rollouts, float(rate)), 0) for rate in rates]
        candidates[-1].solve(jax.random.key(0))
    long_runs = {}
    return [_time_to(system, candidates, target, long_runs) for target in TARGETS]


def _time_to(system, candidates, target, long_runs):
    for budget, count in _ROUNDS:
        candidates = sorted(candidates, key=lambda c: c.run(budget, target).effort(target))[:count]
    best = candidates[0]
    if target not in best.reached:
        best = long_runs.setdefault(best.settings, best)
        return best.run(LIMIT_SECONDS, target).effort(target)

    def median(settings, seeds, budget):
        efforts, spent = [], 0.0
        for seed in seeds:
            run = Descent(system, settings, seed).run(budget, target)
            efforts.append(run.effort(target))
            if (spent := spent + run.seconds) > 3 * budget:
                break
        return sorted(efforts)[len(efforts) // 2]

    # One lucky run must not choose the settings.
    best = min(candidates, key=lambda c: median(c.settings, range(1, 6), 2.5))
    return median(best.settings, range(6, 17), 10.0)
