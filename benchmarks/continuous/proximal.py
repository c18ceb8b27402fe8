"""NumPy proximal filters. Each yields the mean and variances after every row."""

import numpy as np
from scipy import linalg, special

from .deterministic import weighted_moments
from .systems import DT


def gaussian(s):
    move, heat, noise = linalg.expm(DT * s.F), DT / 2 * s.Q, np.eye(len(s.H)) / DT
    mean, cov = s.prior_moments()
    for y in s.ys:
        mean, root = move @ mean, move @ np.linalg.cholesky(cov)
        inverse = np.linalg.inv(root)
        values, vectors = np.linalg.eigh(inverse @ heat @ inverse.T)
        root = root @ vectors * (0.5 + np.sqrt(0.25 + values))
        cov = root @ root.T
        cross = s.H @ cov
        gain = np.linalg.solve(cross @ s.H.T + noise, cross).T
        mean, cov = mean + gain @ (y / DT - s.H @ mean), cov - gain @ cross
        yield mean, cov.diagonal()


def wonham(c):
    states = np.arange(len(c.levels))[None] * 1.0
    move = np.linalg.inv(np.eye(len(c.rates)) - DT * c.rates)
    probs, costs = np.full(len(move), 1 / len(move)), DT / 2 * c.levels**2
    for (y,) in c.ys:
        probs = (probs @ move) * np.exp(y * c.levels - costs)
        probs /= probs.sum()
        yield weighted_moments(states, probs)


def _transition(s, sources, targets, log_volumes):
    """For one component, whose potential is known in closed form."""
    gains = s.F[0] * targets**2 / (2 * s.Q[0]) + np.log(np.cosh(s.a * targets)) + log_volumes
    logits = gains - np.subtract.outer(sources, targets) ** 2 / (2 * DT * s.Q[0])
    kernel = np.exp(logits - logits.max(1, keepdims=True))
    return kernel / kernel.sum(1, keepdims=True)


def grid(s, n, reach):
    x = np.linspace(-reach, reach, n)[None]
    move, masses = _transition(s, x[0], x[0], 0), np.exp(s.prior_log_density(x))
    for y in s.ys:
        masses = (masses @ move) * np.exp(s.log_weights(x, y))
        masses /= masses.sum()
        yield weighted_moments(x, masses)


def cloud(s, n):
    white = special.ndtri((np.arange(n) + 0.5) / n)
    x = 2 * s.prior_moments()[1] ** 0.5 * white
    masses = special.softmax(s.prior_log_density(x) + white**2 / 2)
    for y in s.ys:
        mean, var = weighted_moments(x + DT * s.drift(x), masses)
        sources, x = x, mean + 2 * np.sqrt(var + DT * s.Q) * white
        masses = masses @ _transition(s, sources[0], x[0], white**2 / 2)
        masses *= np.exp(s.log_weights(x, y))
        masses /= masses.sum()
        yield weighted_moments(x, masses)
