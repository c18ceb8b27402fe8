"""NumPy particle and ensemble filters, with a column for each member.

Each yields the mean and variances after every row.
"""

import itertools

import numpy as np
from scipy import linalg

from .deterministic import weighted_moments
from .systems import DT


def _heun(s, x, h, rng, drift=None):
    kick, drift = (
        h**0.5 * s.G @ rng.standard_normal(x.shape, np.float32),
        drift or (lambda x, _: s.drift(x)),
    )
    slope = drift(x, 0)
    return x + h / 2 * (slope + drift(x + h * slope + kick, 1)) + kick


def _normalised(log_weights):
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def _replace(keep, weights, rng):
    ancestors = np.arange(len(weights))
    (leaving,) = np.nonzero(rng.random(len(weights)) >= keep)
    totals = np.cumsum(weights)
    ancestors[leaving] = np.searchsorted(totals, totals[-1] * rng.random(len(leaving)))
    return ancestors


def mean_field(weights, n, rng):
    return _replace(weights / weights.max(), weights, rng)


def random_population(weights, n, rng):
    return np.repeat(np.arange(len(weights)), (n * weights + rng.random(len(weights))).astype(int))


def tree(weights, n, rng):
    levels = [np.pad(n * weights, (0, (1 << (n - 1).bit_length()) - n))]
    while len(levels[-1]) > 1:
        levels.append(levels[-1][::2] + levels[-1][1::2])
    counts = np.array([n])
    for level in levels[-2::-1]:
        whole = np.floor(level)
        left, right = (level - whole).reshape(-1, 2).T
        spare, both = counts - whole[::2] - whole[1::2], left + right
        chance = np.where(both < 1, left / np.maximum(both, 1e-300), (1 - right) / (2 - both))
        first = (spare == 2) | (spare == 1) & (rng.random(len(spare)) < chance)
        counts = whole + np.stack([first, spare - first], axis=1).ravel()
    return np.repeat(np.arange(n), counts[:n].astype(int))


def moran(weights, n, rng):
    survival = np.minimum(n * weights, 1)
    survivors = _replace(survival, survival, rng)
    excess = np.maximum(n * weights[survivors] - 1, 0)
    return survivors[_replace(1 / (1 + excess.mean()), excess, rng)]


def branching(s, n, select, threshold, rng):
    x, log_weights = s.draw_prior(n, rng), 0
    for y in s.ys:
        log_weights = log_weights + s.log_weights(x, y) / 2
        x = _heun(s, x, DT, rng)
        log_weights += s.log_weights(x, y) / 2
        weights = _normalised(log_weights)
        yield weighted_moments(x, weights)
        if threshold == 1 or 1 / (weights @ weights) < threshold * n:
            x, log_weights = x.take(select(weights, n, rng), axis=1), 0


def robust(s, n, select, threshold, rng):
    """Here u = pullᵀx, since h is linear."""
    x, log_weights, pull, Q = s.draw_prior(n, rng), 0, np.zeros(len(s.a)), s.Q

    def potential(x, pull):
        h = s.H @ x
        return pull @ Q @ pull / 2 - pull @ s.drift(x) - (h * h).sum(0) / 2

    for y in s.ys:
        pulls = pull, pull + y @ s.H
        log_weights = log_weights + DT / 2 * potential(x, pull)
        x = _heun(s, x, DT, rng, lambda x, k, pulls=pulls: s.drift(x) - (Q @ pulls[k])[:, None])
        pull = pulls[1]
        log_weights += DT / 2 * potential(x, pull)
        tilts = pull @ x
        weights = _normalised(log_weights + tilts)
        yield weighted_moments(x, weights)
        if tilts.var() > 0.25:
            log_weights, pull = log_weights + tilts, 0 * pull
        if threshold == 1 or 1 / (weights @ weights) < threshold * n:
            x, log_weights = x.take(select(_normalised(log_weights), n, rng), axis=1), 0


def _centred(values):
    return values - values.mean(-1, keepdims=True)


def constant_gain(x):
    deviations = _centred(x) / (x.shape[1] - 1)
    return lambda values: (values @ deviations.T)[..., None]


def galerkin_gain(x):
    size, n = x.shape
    scale = x.std(1)[:, None]
    z = _centred(x) / scale
    factor = 1 / np.sqrt(np.sqrt(np.sqrt(1 + np.square(np.square(np.square(z / 4))))))
    damped, stretch = z * factor, np.square(np.square(np.square(factor))) * factor
    terms = [t for k in (2, 3) for t in itertools.combinations_with_replacement(range(size), k)]
    basis, slopes = np.empty((size + len(terms), n)), np.zeros((size + len(terms), size, n))
    basis[:size], slopes[:size] = z, np.eye(size)[..., None]
    for row, term in enumerate(terms, size):
        basis[row] = damped[list(term)].prod(0)
        for place, axis in enumerate(term):
            slopes[row, axis] += (
                damped[list(term[:place] + term[place + 1 :])].prod(0) * stretch[axis]
            )
    slopes = slopes.reshape(len(slopes), -1)
    inverse = np.linalg.inv(slopes @ slopes.T)
    return lambda values: (values @ basis.T @ inverse @ slopes).reshape(-1, size, n) * scale


def diffusion_map_gain(x):
    size, n = x.shape
    widths = x.std(1)[:, None] * ((size + 1) / np.log(n)) ** 0.5
    z = x / widths
    kernel = np.exp(-sum(np.subtract.outer(row, row) ** 2 for row in z) / 4)
    damping = kernel.sum(1) ** -0.5
    kernel *= np.outer(damping, damping)
    degrees = kernel.sum(1)
    markov, shares = kernel / degrees[:, None], degrees / degrees.sum()
    trust = (1 - markov.diagonal()) ** 4
    factors, centres = linalg.lu_factor((1 + 1e-14) * np.eye(n) - markov + shares), z @ markov.T

    def solve(values):
        r = values + linalg.lu_solve(factors, (values - (values @ shares)[:, None]).T).T
        gains = ((r[:, None] * z) @ markov.T - (r @ markov.T)[:, None] * centres) * widths / 2
        return trust * gains + (1 - trust) * constant_gain(x)(values)

    return solve


def _steered(s, x, move, velocity, noise=lambda: None):
    for y in s.ys:
        x, shared = move(x), noise()
        ahead = x + velocity(x, y, shared)
        x = move((x + ahead + velocity(ahead, y, shared)) / 2)
        yield x.mean(1), x.var(1, ddof=1)


def feedback(s, n, gain, rng):
    def velocity(x, y, _):
        h, solve = s.H @ x, gain(x)
        gains = solve(_centred(h))
        stretch = np.broadcast_to((gains * s.H[..., None]).sum((0, 1)), n)
        errors = y[:, None] - DT / 2 * (h + h.mean(1, keepdims=True))
        return (gains * errors[:, None]).sum(0) - DT / 2 * solve(_centred(stretch[None]))[0]

    return _steered(s, s.draw_prior(n, rng), lambda x: _heun(s, x, DT / 2, rng), velocity)


def ensemble(s, n, form, rng):
    Q = s.Q

    def velocity(x, y, noise):
        h = s.H @ x
        expected = (
            DT * h + noise if form == "perturbed" else DT / 2 * (h + h.mean(1, keepdims=True))
        )
        return _centred(x) @ h.T / (n - 1) @ (y[:, None] - expected)

    def field(x):
        deviations = _centred(x)
        return s.drift(x) + (n - 1) / 2 * Q @ np.linalg.inv(deviations @ deviations.T) @ deviations

    def move(x):
        if form != "transport":
            return _heun(s, x, DT / 2, rng)
        k1 = field(x)
        k2 = field(x + DT / 4 * k1)
        k3 = field(x + DT / 4 * k2)
        return x + DT / 12 * (k1 + 2 * (k2 + k3) + field(x + DT / 2 * k3))

    def noise():
        if form == "perturbed":
            return DT**0.5 * _centred(rng.standard_normal((len(s.H), n), np.float32))
        return None

    return _steered(s, s.draw_prior(n, rng), move, velocity, noise)
