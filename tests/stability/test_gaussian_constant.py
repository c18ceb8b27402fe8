"""The Poincaré constant of linear Gaussian models."""

import itertools

import jax
import numpy as np
import pytest
from chains import chain
from numpy.testing import assert_allclose
from scipy.linalg import expm, sqrtm

import jaxfilter as jf
from jaxfilter.stability import poincare_constant
from jaxfilter.stability.closed_forms import linear_gaussian


def linear(drift, diffusion, sensor, cov):
    observation = jf.Increments(jf.LinearObservation(sensor, 1.0))
    return jf.Model(jf.Gaussian(0.0, cov), jf.LinearSDE(drift, diffusion), observation)


PLANE = np.array([[-0.2, 0.5], [-0.4, -0.1]]), 0.7 * np.eye(2), np.array([[2.0, 0.5], [0.0, 1.5]])
COV = np.array([[1.0, 0.3], [0.3, 0.8]])


def test_known_scalar_constants():
    first = poincare_constant(linear(-1.0, 2**0.5, 1.0, 1.0), 0.5)
    second = poincare_constant(linear(-0.25, 0.5**0.5, 1.5, 1.0), 0.5)
    assert (first.degree, second.degree) == (1, 2)
    assert_allclose(
        [first.value, second.value, second.linear], [3.20537, 1.81788, 2.30338], atol=1e-4
    )
    assert poincare_constant(linear(-1.0, 0.0, 1.0, 1.0)).value == 0


@pytest.mark.heavy
@pytest.mark.parametrize(("pull", "gain", "expected"), [(1.0, 1.0, 3.20537), (0.25, 1.5, 1.81788)])
def test_a_fine_chain_has_the_same_constant(key, pull, gain, expected):
    xs, spacing = np.linspace(-4.5, 4.5, 41, retstep=True)
    steps = np.eye(41, k=1) + np.eye(41, k=-1)
    rates = pull * steps * np.exp((xs[:, None] ** 2 - xs**2) / 4) / spacing**2
    prior = np.exp(-(xs**2) / 2)
    found = poincare_constant(chain(rates, gain * xs, prior / prior.sum()), 0.5, key=key)
    # The lattice itself is off by up to 0.02.
    assert abs(found.value - expected) < 0.02 + 4 * found.standard_error


def shares(drift, diffusion, sensor, tau, steps=400):
    """B₁ and B₂, by conditioning the joint Gaussian law of a finely sampled path."""
    h, size = tau / steps, len(drift)
    half, noise = expm(drift * h / 2), expm(drift * h / 4) @ diffusion * np.sqrt(h / 2)
    first = state = np.hstack([sqrtm(COV), np.zeros((size, 2 * steps * size))])
    seen = []
    for k in range(1, 2 * steps + 1):
        state = half @ state
        state[:, k * size : (k + 1) * size] = noise
        seen += [sensor @ state] * (k % 2)
    start, seen = np.linalg.solve(sqrtm(COV), first), np.vstack(seen)

    def explained(rows, noise):
        return start @ rows.T @ np.linalg.solve(rows @ rows.T + np.diag(noise), rows @ start.T)

    noise = np.full(len(seen), 1 / h)
    return explained(np.vstack([seen, state]), np.r_[noise, np.zeros(size)]), explained(seen, noise)


def test_two_components_agree_with_dense_tensor_powers():
    high, low = shares(*PLANE, 0.5)
    kept, powers = [], (np.eye(1), np.eye(1))
    for k in range(1, 9):
        powers = np.kron(powers[0], high), np.kron(powers[1], low)
        counts = np.array([sum(bits) for bits in itertools.product([0, 1], repeat=k)])
        symmetric = np.array([(counts == n) / np.sqrt(np.sum(counts == n)) for n in range(k + 1)])
        kept.append(np.linalg.eigvalsh(symmetric @ (powers[0] - powers[1]) @ symmetric.T)[-1])
    found = poincare_constant(linear(*PLANE, COV), 0.5)
    assert found.degree == 1 + np.argmax(kept) > 1
    assert_allclose([found.value, found.linear], -np.log([max(kept), kept[0]]) / 0.5, rtol=1e-4)
    bracket = linear_gaussian(linear(*PLANE, COV), 0.5, degree=1)
    assert bracket.lower_bound < found.value == found.lower_bound < bracket.value


@pytest.mark.heavy
@pytest.mark.parametrize("size", [1, 2])
def test_gradients_and_units(size):
    drift, diffusion, sensor, cov = (x[:size, :size] for x in (*PLANE, COV))

    def value(gain, unit=1.0, **options):
        model = linear(drift, unit * diffusion, gain * sensor / unit, unit**2 * cov)
        return linear_gaussian(model, 0.5, **options).value

    assert_allclose(jax.grad(value)(1.0), (value(1 + 1e-6) - value(1 - 1e-6)) / 2e-6, rtol=1e-6)
    assert_allclose(value(1.0, 1e-8), value(1.0))
    assert_allclose(jax.jit(lambda gain: value(gain, degree=8))(1.0), value(1.0))


def test_a_wide_prior_has_the_constant_of_the_limit(float32):
    with jax.enable_x64(True):
        limit = poincare_constant(linear(-1.0, 2**0.5, 1.0, 1e5)).value
    assert_allclose(poincare_constant(linear(-1.0, 2**0.5, 1.0, 1e9)).value, limit, rtol=1e-4)
