"""Control problems that several tests share, and their answers from SciPy."""

import jax
import numpy as np
from scipy import linalg

import jaxfilter as jf

CANON_2 = [0.35, 0.82]
CANON_10 = [0.13, -0.13, 0.64, 0.10, -0.54, 0.36, 1.30, 0.95, -0.70, -1.27]
Q, R = np.diag([4, 1, 1, 0.25]), np.array([[2, 0.5], [0.5, 1]])
WEIGHTED = {"Q": Q, "R": R, "terminal": 2.0}
KEYS = jax.random.split(jax.random.key(0), 200)
chain, companion = jf.zoo.mass_spring_chain, jf.zoo.companion

_COUPLING = np.array([[2.0, -1], [-1, 2]])
A = np.block([[np.zeros((2, 2)), np.eye(2)], [-_COUPLING, -_COUPLING]])
B = np.eye(4, 2, -2)
# The same chain under a zero-order hold of 0.1.
F, G = np.split(linalg.expm(0.1 * np.block([[A, B], [np.zeros((2, 6))]]))[:4], [4], axis=1)


def continuous_gain(a, b, q, r):
    return -np.linalg.solve(r, b.T @ linalg.solve_continuous_are(a, b, q, r))


def discrete_gain(f, g, q, r):
    p = linalg.solve_discrete_are(f, g, q, r)
    return -np.linalg.solve(r + g.T @ p @ g, g.T @ p @ f)


def best_gain(problem):
    return continuous_gain(
        *map(np.array, [problem.dynamics.A, problem.dynamics.B, problem.Q, problem.R])
    )


def error(estimate, truth):
    return np.linalg.norm(np.asarray(estimate) - truth) / np.linalg.norm(truth)


def counted(fn):
    """A NumPy simulator, and the list that grows by one at each call to it."""
    calls = []

    def simulator(*arguments):
        calls.append(1)
        return fn(*arguments)

    return jf.external(simulator), calls
