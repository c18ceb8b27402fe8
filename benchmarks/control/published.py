"""The published dual EnKF in NumPy, and the cheapest settings with which it meets a target."""

import math
import time

import numpy as np

from .systems import LIMIT_SECONDS, Effort

_STEPS = 0.16 / np.sqrt(2) ** np.arange(16)
_LONGEST = 20.0


def dual_enkf(system, n, h, steps, rng):
    """The gain. Like jaxfilter, it keeps members in columns and folds the small matrices first."""
    A, B = system.A, system.B
    d, m = B.shape
    Q, kick = np.eye(d), np.eye(m) / math.sqrt(h)
    members = rng.standard_normal((d, n))

    def moments(members):
        mean = members.mean(axis=1, keepdims=True)
        return mean, (members @ members.T - n * mean @ mean.T) / (n - 1)

    for _ in range(steps):
        mean, cov = moments(members)
        slopes = A @ members
        slopes += B @ (kick @ rng.standard_normal((m, n)))
        slopes *= h
        pull = h / 2 * cov @ Q
        members = (np.eye(d) - pull) @ members
        members -= slopes
        members -= pull @ mean
    return -np.linalg.solve(moments(members)[1], B).T


def time_to(system, target, rng):
    """Pick n, h and the duration from the exact bias and a pilot's scatter, then run them."""
    pilot = 50 * len(system.A)
    biases = {h: _biases(system, h) for h in _STEPS}
    h = _STEPS[6]
    seconds, gains = _runs(system, pilot, h, len(biases[h]) // 2, rng, 3.0, fewest=3)
    variance = pilot * np.var(gains, axis=0, ddof=1).sum() / np.sum(system.best**2)
    affordable = LIMIT_SECONDS / seconds * pilot * (len(biases[h]) // 2)
    options = [(h, k + 1, bias) for h in biases for k, bias in enumerate(biases[h])]
    n, h, steps = min(
        ((variance / (target**2 - bias**2), h, k) for h, k, bias in options if bias < target),
        key=lambda plan: plan[0] * plan[2],
    )
    while True:
        last_try = n * steps >= affordable
        if last_try:
            h, steps, _ = min(options, key=lambda o: o[2] ** 2 + variance * o[1] / affordable)
            n = affordable / steps
        n = max(round(n), 2 * len(system.A))
        seconds, gains = _runs(system, n, h, steps, rng, 8.0)
        error, settings = np.median(system.error(gains)), f"N={n:,}, h={h:.2g}, T={h * steps:.1f}"
        if error <= target and seconds <= LIMIT_SECONDS:
            return Effort(seconds, n * steps, error, settings)
        if seconds >= LIMIT_SECONDS:
            return Effort(math.inf, math.inf, error, settings)
        # A large ensemble's own speed replaces the pilot's.
        affordable = 1.05 * LIMIT_SECONDS / seconds * n * steps
        n = affordable if last_try else 1.2 * n


def _runs(system, n, h, steps, rng, budget, fewest=1):
    times, gains = [], []
    while len(times) < fewest or (len(times) < 11 and sum(times) < budget):
        start = time.perf_counter()
        gains.append(dual_enkf(system, n, h, steps, rng))
        times.append(time.perf_counter() - start)
    return np.median(times), np.array(gains)


def _biases(system, h):
    """The gain's error after each step, with infinitely many members."""
    identity, errors = np.eye(len(system.A)), []
    cov = identity
    for _ in range(math.ceil(_LONGEST / h)):
        step = identity - h * (system.A + cov / 2)
        cov = step @ cov @ step.T + h * system.B @ system.B.T
        if not np.abs(cov).max() < 1e8:
            return []
        errors.append(system.error(-np.linalg.solve(cov, system.B).T))
    return errors
