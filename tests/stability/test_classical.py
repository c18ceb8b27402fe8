"""Poincaré constants of Markov processes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chains import B4, C4, FORK, T2, T3, assert_within_error, chain
from numpy.testing import assert_allclose

import jaxfilter as jf
from jaxfilter.stability import (
    FiniteVolume,
    Galerkin,
    NeuralRayleigh,
    invariant_law,
    markov_poincare_constant,
)

WELL = jf.zoo.double_well(depth=4.0, diffusion=1.0)
SPRING = jf.Gaussian(3.0, 1.0), jf.SDE(lambda x, t, u: -x, 1.0, dt=0.1)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (T2, 6),
        (T3, 2.637475),
        (C4, 2),
        (B4, 0),
        (FORK, 0),
        (chain([[0, 0.01, 0], [0, 0, 1], [0, 2, 0]], [0] * 3), 6),
        (chain([[0, 1], [0, 0]], [0] * 2), np.inf),
    ],
)
def test_chains(model, expected):
    assert_allclose(markov_poincare_constant(model).value, expected, atol=1e-6)


def test_a_chains_gradient():
    def value(a):
        return markov_poincare_constant(
            jf.zoo.hidden_markov([[-a, a], [2, -2]], [0, 0], [1, 0])
        ).value

    assert_allclose(jax.grad(value)(1.0), 2)


def test_ornstein_uhlenbeck():
    found = markov_poincare_constant(SPRING, Galerkin(5), law=jf.Gaussian(0.0, 0.5))
    assert_allclose(found.value, 2, atol=1e-10)
    assert_allclose(abs(found.extremal(1.0)), 2**0.5)
    assert_allclose(markov_poincare_constant(SPRING).value, 2, atol=1e-5)
    assert_allclose(invariant_law(SPRING).var, 0.5)

    # A rotation adds nothing to the constant.
    turning = (
        jf.Gaussian([0.0, 0.0], 1.0),
        jf.LinearSDE([[-1.5, 4.0], [-4.0, -1.5]], 0.7, offset=1.0),
    )
    assert_allclose(markov_poincare_constant(turning).value, 3)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (None, 0.45455),
        (Galerkin(1), 1.17352),
        (Galerkin(3), 0.61004),
        pytest.param(Galerkin(9), 0.45737, marks=pytest.mark.heavy),
        (Galerkin(), 0.45458),
        (Galerkin(basis=lambda x: jnp.array([x[0], 2 * x[0], 1.0, x[0] ** 3])), 0.61004),
    ],
)
def test_the_double_well(method, expected):
    assert_allclose(markov_poincare_constant(WELL, method).value, expected, atol=1e-4)


def test_a_deep_barrier_follows_kramers_law():
    # The prior knows nothing of the other well.
    found = markov_poincare_constant(
        jf.zoo.double_well(80.0, 1.0, prior_mean=1.0, prior_variance=1e-3)
    )
    assert_allclose(found.value, 2 * 2**0.5 * 80 / np.pi * np.exp(-40), rtol=0.02)


@pytest.mark.heavy
@pytest.mark.parametrize(("model", "expected"), [(SPRING, 2), (WELL, 0.45455)])
def test_networks(key, model, expected):
    found = markov_poincare_constant(model, NeuralRayleigh(), key=key)
    assert -1e-5 < found.value - expected < 1e-3


@pytest.mark.heavy
@pytest.mark.parametrize("method", [Galerkin(9), NeuralRayleigh()])
def test_a_sample_gives_no_false_small_constant(key, method):
    sample = jf.Particles(invariant_law(WELL).sample(key, 2000))
    found = markov_poincare_constant(WELL, method, law=sample, key=key)
    assert found.value + 4 * found.standard_error > 0.45455
    assert found.value > 0.3


@pytest.mark.heavy
def test_a_plane_and_a_circle(key):
    def drift(x, t, u):
        return jnp.array([4 * (x[0] - x[0] ** 3), -x[1]])

    xs, ys = np.linspace(-2.3, 2.3, 81), np.linspace(-6, 6, 61)
    law = jf.GridDensity((xs, ys), np.exp(4 * xs[:, None] ** 2 - 2 * xs[:, None] ** 4 - ys**2))
    plane = jf.Gaussian([0.0, 0.0], 1.0), jf.SDE(drift, 1.0, dt=0.01)
    assert_allclose(markov_poincare_constant(plane, law=law).value, 0.45737, atol=1e-4)
    found = markov_poincare_constant(plane, law=jf.Particles(law.sample(key, 50_000)))
    assert_within_error(found, 0.45737)

    circle = jf.Gaussian(0.0, 1.0), jf.SDE(lambda x, t, u: 1 + 0 * x, 3.0, dt=0.01, angles=0)
    law = jf.GridDensity(np.linspace(-np.pi, np.pi, 64, endpoint=False), np.ones(64), angles=0)
    assert_allclose(markov_poincare_constant(circle, law=law).value, 9)


@pytest.mark.heavy
@pytest.mark.parametrize("method", [FiniteVolume(), Galerkin(9)])
def test_a_diffusions_gradient(method):
    def value(depth):
        return markov_poincare_constant(jf.zoo.double_well(depth, 1.0), method).value

    assert_allclose(jax.grad(value)(4.0), (value(4.001) - value(3.999)) / 0.002, rtol=1e-5)


def test_a_process_without_an_invariant_law_is_refused():
    for dynamics in [jf.LinearSDE(0.5, 1.0), jf.zoo.benes().dynamics]:
        with pytest.raises(jf.FilterError, match="NO_INVARIANT_LAW"):
            markov_poincare_constant((jf.Gaussian(0.0, 1.0), dynamics))


def test_a_stiff_chain_keeps_its_digits_in_float32(float32):
    model = chain([[0, 1e9, 0], [1e9, 0, 1e-9], [0, 1e-9, 0]], [0] * 3)
    assert_allclose(markov_poincare_constant(model).value, 3e-9, rtol=1e-5)
