"""The systems, each with Q = R = P_T = I, and their optimal gains from SciPy."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_continuous_are

TARGETS = (0.05, 0.01)
LIMIT_SECONDS = 60.0


class System(NamedTuple):
    """`start` is the stabilising gain that a policy gradient is given."""

    title: str
    A: np.ndarray
    B: np.ndarray
    best: np.ndarray
    start: np.ndarray

    def error(self, gain):
        distance = np.linalg.norm(np.asarray(gain) - self.best, axis=(-2, -1))
        return np.nan_to_num(distance, nan=np.inf) / np.linalg.norm(self.best)


class Effort(NamedTuple):
    """`seconds` is infinite if the target was missed, and `error` is where the method stood."""

    seconds: float
    calls: float
    error: float
    settings: str


def optimal_gain(A, B, input_cost=1.0):
    d, m = B.shape
    return -B.T @ solve_continuous_are(A, B, np.eye(d), input_cost * np.eye(m)) / input_cost


def chain(d, rng):
    n = d // 2
    coupling = 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
    A, B = np.block([[0 * coupling, np.eye(n)], [-coupling, -coupling]]), np.eye(d, n, -n)
    return System(f"Chain, d={d}", A, B, optimal_gain(A, B), np.zeros((n, d)))


def gaussian(d, rng):
    """Half the modes are unstable, so the start is the optimum for inputs ten times dearer."""
    A, B = rng.normal(size=(d, d)) / np.sqrt(d), rng.normal(size=(d, d // 2)) / np.sqrt(d // 2)
    return System(f"Random, d={d}", A, B, optimal_gain(A, B), optimal_gain(A, B, 10.0))


SYSTEMS = {f"chain-{d}": (chain, d) for d in (4, 10, 40, 100)}
SYSTEMS |= {f"random-{d}": (gaussian, d) for d in (6, 20)}
