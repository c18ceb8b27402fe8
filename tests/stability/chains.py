"""Small chains whose properties are known."""

import numpy as np

import jaxfilter as jf


def generator(rates):
    rates = np.array(rates, float)
    return rates - np.diag(rates.sum(1))


def chain(rates, h, prior=None):
    prior = np.full(len(rates), 1 / len(rates)) if prior is None else np.array(prior, float)
    return jf.zoo.hidden_markov(generator(rates), np.array(h, float), prior)


def random_chain(rng, size, sensors=1):
    rates = rng.uniform(0.1, 1.0, (size, size))
    return chain(rates, rng.uniform(-1, 1, (size, sensors)), rng.dirichlet(np.ones(size)))


def assert_within_error(estimate, reference, error=0.0):
    """Four combined standard errors, and 0.1% for the time steps."""
    allowed = 4 * np.hypot(estimate.standard_error, error) + 1e-3 * np.abs(reference)
    assert np.all(np.abs(estimate.value - np.array(reference)) <= allowed), (estimate, reference)


PAIR = [[0, 1], [2, 0]]
TRIPLE = [[0, 1, 0.5], [0.3, 0, 0.7], [0.6, 0.2, 0]]
CYCLE = np.roll(np.eye(4), 1, axis=1)
BLOCKS, BLOCK_PRIOR = np.kron(np.eye(2), PAIR), [1 / 3, 1 / 6, 1 / 3, 1 / 6]
SPLITTING = [[0, 0, 1, 0], [0, 0, 0, 1], [1, 1, 0, 1], [1, 1, 1, 0]]

T2 = chain(PAIR, [2, 0])
T3 = chain(TRIPLE, [-1, 0, 2], [0.5, 0.3, 0.2])
C4 = chain(CYCLE, [1, 0, 1, 0])
B4 = chain(BLOCKS, [1, 0, -1, 0], BLOCK_PRIOR)
TWIN = chain(BLOCKS, [1, 0, 1, 0], BLOCK_PRIOR)
FORK = chain([[0, 1, 1], [0, 0, 0], [0, 0, 0]], [0, 0, 0])
SPLIT = chain(SPLITTING, [0, 0, 0, 0], [0.499, 0.499, 0.001, 0.001])
TRUTH = [0.2, 0.2, 0.6]
