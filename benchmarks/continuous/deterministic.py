"""NumPy filters that draw nothing. Each yields the mean and variances after every row.

Derivatives are written by hand, and whatever is constant is computed once.
"""

import functools
import itertools
import math

import numpy as np
from scipy import linalg, sparse, special, stats

from .systems import DT


def weighted_moments(points, weights):
    mean = points @ weights
    return mean, (points * points) @ weights - mean**2


def _runge_kutta(slope, state):
    def along(slopes, h):
        return [x + h * k for x, k in zip(state, slopes, strict=True)]

    k1 = slope(*state)
    k2 = slope(*along(k1, DT / 2))
    k3 = slope(*along(k2, DT / 2))
    k4 = slope(*along(k3, DT))
    return along([a + 2 * (b + c) + d for a, b, c, d in zip(k1, k2, k3, k4, strict=True)], DT / 6)


def _product(axis, size):
    return np.stack(np.meshgrid(*[axis] * size, indexing="ij")).reshape(size, -1)


def _tilted_moments(s, mean, cov):
    tau, shift = np.tanh(s.a @ mean), cov @ s.a
    return mean + tau * shift, cov + (1 - tau**2) * np.outer(shift, shift)


def split_kalman(s):
    """Half an update, the exact prediction, and half an update: Kalman-Bucy and Beneš."""
    size, nonlinear, noise = len(s.a), s.a.any(), 2 / DT * np.eye(len(s.H))
    block = linalg.expm(DT * np.block([[s.F, s.Q], [np.zeros_like(s.F), -s.F.T]]))
    move = block[:size, :size]
    added = block[:size, size:] @ move.T

    def update(mean, cov, y):
        cross = s.H @ cov
        gain = np.linalg.solve(cross @ s.H.T + noise, cross).T
        return mean + gain @ (y / DT - s.H @ mean), cov - gain @ cross

    mean, cov = np.zeros(size), np.eye(size) / 2
    for y in s.ys:
        mean, cov = update(mean, cov, y)
        mean, cov = update(move @ mean, move @ cov @ move.T + added, y)
        shown = _tilted_moments(s, mean, cov) if nonlinear else (mean, cov)
        yield shown[0], shown[1].diagonal()


def wonham(c):
    move, states = linalg.expm(DT * c.rates), np.arange(len(c.levels))[None] * 1.0
    probs, costs = np.full(len(move), 1 / len(move)), DT / 4 * c.levels**2
    for (y,) in c.ys:
        half = np.exp(y / 2 * c.levels - costs)
        probs = half * ((half * probs) @ move)
        probs /= probs.sum()
        yield weighted_moments(states, probs)


def extended(s):
    push, Q = s.Q @ s.a, s.Q
    bend = np.outer(push, s.a)

    def slope(mean, cov):
        tau, gain = np.tanh(s.a @ mean), cov @ s.H.T
        spread = (s.F + (1 - tau**2) * bend) @ cov
        change = s.F @ mean + tau * push + gain @ (rate - s.H @ mean)
        return change, spread + spread.T + Q - gain @ gain.T

    state = s.prior_moments()
    for rate in s.ys / DT:  # noqa: B007
        state = _runge_kutta(slope, state)
        yield state[0], state[1].diagonal()


def fitted_benes(s, n):
    size, Q = len(s.a), s.Q
    nodes, (i, j) = _product(np.linspace(-7, 7, n), size), np.triu_indices(size)

    def slope(mean, cov):
        centre, spread = _tilted_moments(s, mean, cov)
        x = centre[:, None] + np.linalg.cholesky(spread) @ nodes
        e, z = x - mean[:, None], s.a @ x
        weights = np.cosh(z) * np.exp(-(e * (np.linalg.inv(cov) @ e)).sum(0) / 2)
        basis = np.vstack([np.ones(len(z)), e, e[i] * e[j]])
        weighted = basis * weights
        fit = np.linalg.solve(weighted @ basis.T, weighted @ ((s.a @ s.F) @ x * np.tanh(z)))
        curvature = np.zeros_like(cov)
        curvature[i, j] = fit[1 + size :]
        gain, moved = cov @ s.H.T, s.F @ cov
        change = s.F @ mean - cov @ fit[1 : 1 + size] + gain @ (rate - s.H @ mean)
        return change, moved + moved.T + Q - gain @ gain.T - cov @ (curvature + curvature.T) @ cov

    state = np.zeros(size), np.eye(size) / 2
    for rate in s.ys / DT:  # noqa: B007
        state = _runge_kutta(slope, state)
        mean, cov = _tilted_moments(s, *state)
        yield mean, cov.diagonal()


def assumed_density(s, order):
    axis, shares = np.polynomial.hermite_e.hermegauss(order)
    nodes, weights = _product(axis, len(s.a)), _product(shares / shares.sum(), len(s.a)).prod(0)
    Q = s.Q

    def slope(mean, cov):
        e = np.linalg.cholesky(cov) @ nodes
        x, weighted = mean[:, None] + e, e * weights
        drifts, tilts = s.drift(x), s.log_weights(x, y) / DT
        spread, tilted = drifts @ weighted.T, weighted * (tilts - tilts @ weights)
        return drifts @ weights + tilted.sum(1), spread + spread.T + Q + tilted @ e.T

    state = s.prior_moments()
    for y in s.ys:  # noqa: B007
        state = _runge_kutta(slope, state)
        yield state[0], state[1].diagonal()


def projection(s, n, reach):
    """The quartic family on a fixed grid, with the generator of each statistic tabulated."""
    size = len(s.a)
    x = _product(np.linspace(-reach, reach, n), size)
    powers = np.array([p for p in itertools.product(range(5), repeat=size) if 0 < sum(p) <= 4])

    def table(*axes):
        left, factor = powers.copy(), np.ones(len(powers))
        for k in axes:
            factor *= left[:, k]
            left[:, k] -= 1
        return factor[:, None] * (x[None] ** np.maximum(left, 0)[:, :, None]).prod(1)

    pairs, values, drifts = itertools.product(range(size), repeat=2), table(), s.drift(x)
    generated = sum(drifts[k] * table(k) for k in range(size))
    generated += sum(s.Q[k, j] / 2 * table(k, j) for k, j in pairs)

    def parts(natural):
        weights = special.softmax(natural @ values)
        weighted = (values - (values @ weights)[:, None]) * weights
        return weights, weighted, weighted @ values.T

    def slope(natural):
        weights, weighted, fisher = parts(natural)
        return [np.linalg.solve(fisher, generated @ weights + weighted @ tilts)]

    target = values @ special.softmax(s.prior_log_density(x))
    natural = np.linalg.lstsq(np.vstack([values, 1 + 0 * x[0]]).T, s.prior_log_density(x))[0][:-1]
    for _ in range(10):
        weights, _, fisher = parts(natural)
        natural += np.linalg.solve(fisher, target - values @ weights)
    for y in s.ys:
        tilts = s.log_weights(x, y) / DT
        (natural,) = _runge_kutta(slope, [natural])
        yield weighted_moments(x, special.softmax(natural @ values))


def spectral(s, count, scale):
    size = len(s.a)
    z, shares = np.polynomial.hermite.hermgauss(2 * count + 20)
    k, root = np.arange(count + 1)[:, None], np.sqrt(shares) * np.exp(z**2 / 2)
    table = special.eval_hermite(k, z) * np.sqrt(
        shares / 2.0**k / special.factorial(k) / np.pi**0.5
    )
    k = k[:-1]
    first = np.sqrt(k / 2) * np.roll(table[:-1], 1, 0) - np.sqrt((k + 1) / 2) * table[1:]
    tables = table[:-1], first / scale, (z**2 - 2 * k - 1) * table[:-1] / scale**2
    x, roots = scale * _product(z, size), _product(root, size).prod(0)

    def derived(*axes):
        return functools.reduce(np.kron, [tables[axes.count(axis)] for axis in range(size)])

    def transform(array, matrix):
        for _ in range(size):
            array = array.reshape(len(matrix), -1).T @ matrix
        return array.ravel()

    pairs, drifts = itertools.product(range(size), repeat=2), s.drift(x)
    generated = sum(drifts[k] * derived(k) for k in range(size))
    generated += sum(s.Q[k, j] / 2 * derived(k, j) for k, j in pairs)
    move = linalg.expm(DT * generated @ derived().T)
    series = transform(np.exp(s.prior_log_density(x)) * roots, tables[0].T)
    sums = (derived() * roots) @ np.vstack([1 + 0 * x[0], x, x * x]).T
    for y in s.ys:
        half = np.exp(s.log_weights(x, y) / 2)
        series = move @ transform(half * transform(series, tables[0]), tables[0].T)
        series = transform(half * transform(series, tables[0]), tables[0].T)
        totals = series @ sums
        series /= totals[0]
        mean, squares = (totals[1:] / totals[0]).reshape(2, -1)
        yield mean, squares - mean**2


def grid(s, n, reach):
    """Uniformisation with the chain as one sparse matrix."""
    size, step = len(s.a), 2 * reach / (n - 1)
    x, index = _product(np.linspace(-reach, reach, n), size), _product(np.arange(n), size)
    drifts, noise, unit, jumps = s.drift(x) / step, s.Q / step**2, np.eye(size, dtype=int), []
    for k, way in itertools.product(range(size), (1, -1)):
        spare = np.maximum(2 * noise[k, k] - np.abs(noise[k]).sum(), np.abs(drifts[k]))
        jumps.append((way * unit[k], (spare + way * drifts[k]) / 2))
        for j in range(k):
            offset = way * (unit[k] + int(np.sign(noise[k, j])) * unit[j])
            jumps.append((offset, np.full(len(spare), abs(noise[k, j]) / 2)))
    forward = sparse.csr_array((n**size, n**size))
    for offset, rates in jumps:
        target = index + offset[:, None]
        (inside,) = np.nonzero(((target >= 0) & (target < n)).all(0))
        places = np.ravel_multi_index(target[:, inside], (n,) * size), inside
        forward += sparse.csr_array((rates[inside], places), forward.shape)
    leaving = forward.sum(0)
    fastest = leaving.max()
    move = (sparse.diags_array(1 - leaving / fastest) + forward / fastest).todia()
    law = stats.poisson(fastest * DT)
    shares = law.pmf(np.arange(math.ceil(law.isf(1e-13)) + 1))
    masses = np.exp(s.prior_log_density(x))
    for y in s.ys:
        half = np.exp(s.log_weights(x, y) / 2)
        start = half * masses
        masses = shares[-1] * start
        for share in shares[-2::-1]:
            masses = move @ masses + share * start
        masses *= half
        masses /= masses.sum()
        yield weighted_moments(x, masses)
