"""The same quantities in NumPy."""

import numpy as np
from scipy.linalg import expm
from scipy.special import i0


def _noise(steps, paths):
    shocks = np.random.default_rng(0).standard_normal((steps, paths // 2))
    return np.hstack([shocks, -shocks])


def plain_constant(rates, h, prior, steps, paths):
    """At τ = 1, with a stack of one propagator per path."""
    half, length = expm(rates / (2 * steps)), 1 / steps
    propagators, weights = np.tile(np.eye(len(h)), (paths, 1, 1)), np.ones(paths)
    for shocks in _noise(steps, paths):
        propagators = propagators @ half
        probs = prior @ propagators
        centred = h - (probs @ h)[:, None]
        likelihoods = np.exp(length**0.5 * centred * shocks[:, None] - length * centred**2 / 2)
        totals = (probs * likelihoods).sum(1)
        propagators = propagators * (likelihoods / totals[:, None])[:, None] @ half
        weights *= totals
    return _from_propagators(np.moveaxis(propagators, 0, -1), weights, prior)


def tuned_constant(rates, h, prior, steps, paths):
    """With paths along the last axis, one product a step, and no normalisation until the end."""
    half, signals, size = expm(rates / (2 * steps)), h[:, None] / steps**0.5, len(h)
    whole, masses = half @ half, np.repeat(half.T[..., None], paths, -1)
    for index, shocks in enumerate(_noise(steps, paths), 1):
        probs = prior @ masses
        centred = signals - signals.T @ probs / probs.sum(0)
        masses *= np.exp(centred * (shocks - centred / 2))[:, None]
        masses = ((half if index == steps else whole).T @ masses.reshape(size, -1)).reshape(
            masses.shape
        )
    weights = (prior @ masses).sum(0)
    return _from_propagators(masses.swapaxes(0, 1) / weights, weights, prior)


def _from_propagators(propagators, weights, prior):
    probs = np.tensordot(prior, propagators, 1)
    roots = (propagators - propagators.sum(1, keepdims=True) * probs) * np.sqrt(weights / probs)
    roots = np.sqrt(prior)[:, None] * roots.reshape(len(prior), -1)
    return -np.log(np.linalg.eigvalsh(roots @ roots.T / weights.sum())[-1])


def with_differences(constant, rates, h, prior, *sizes, step=1e-6):
    """The value and its slopes by one-sided differences, one run for each free parameter."""
    units = np.eye(len(h))
    value = constant(rates, h, prior, *sizes)
    pairs = [(i, j) for i in range(len(h)) for j in range(len(h)) if i != j]
    moved = [(rates + step * np.outer(units[i], units[j] - units[i]), h, prior) for i, j in pairs]
    moved += [(rates, h + step * unit, prior) for unit in units]
    moved += [(rates, h, prior + step * (unit - units[-1])) for unit in units[:-1]]
    return value, np.array([(constant(*each, *sizes) - value) / step for each in moved])


def cat_map_likelihood(ys, concentration, cut):
    """The Fourier filter from a uniform prior, at one resolution."""
    count = 3 * cut
    angles, modes = (
        2 * np.pi * np.arange(count) / count,
        np.fft.fftfreq(count, 1 / count).astype(int),
    )
    first, second = np.meshgrid(modes, modes, indexing="ij")
    sources = 2 * first + second, first + second
    kept = (np.maximum(abs(first), abs(second)) <= cut) & (np.abs(sources).max(0) < count / 2)
    places = np.ravel_multi_index(sources, (count, count), mode="wrap")
    masses, total = np.full((count, count), count**-2.0), 0.0
    for y in ys:
        factors = np.exp(concentration * np.cos(y[:, None] - angles)) / (
            2 * np.pi * i0(concentration)
        )
        masses = masses * np.outer(*factors)
        total += np.log(masses.sum())
        masses = np.fft.ifft2(kept * np.fft.fft2(masses / masses.sum()).ravel()[places]).real
    return total


def forgetting_curves(rates, h, prior, truth, length, step, paths):
    """The mean χ², KL, total variation and Hilbert distance of two Wonham filters."""
    rng, transition = np.random.default_rng(0), expm(rates * step)
    xs, thresholds = rng.choice(len(h), paths, p=truth), transition.cumsum(1)
    filters, curves = np.repeat(np.array([truth, prior])[..., None], paths, -1), []
    for _ in range(length):
        xs = (thresholds[xs, :-1] < rng.random((paths, 1))).sum(1)
        increments = h[xs] * step + step**0.5 * rng.standard_normal(paths)
        halves = np.exp(h[:, None] * (increments - h[:, None] * step / 2) / 2)
        filters = halves * (transition.T @ (halves * filters))
        p, q = filters = filters / filters.sum(1, keepdims=True)
        logs = np.log(p / q)
        distances = ((p - q) ** 2 / q).sum(0), (p * logs).sum(0), abs(p - q).sum(0) / 2
        curves.append(np.mean([*distances, np.ptp(logs, axis=0)], axis=1))
    return np.array(curves)
