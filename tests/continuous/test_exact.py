"""Kalman-Bucy, Wonham, and the family of Beneš, Daum and Yau."""

from types import SimpleNamespace

import diffusions
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diffusions import B1, B2, L2, SENSOR, extrapolated, final, line, path, plane
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import assert_mean_near, random_system
from scipy.linalg import expm

import jaxfilter as jf


@pytest.mark.parametrize(
    ("method", "model", "expected"),
    [
        (jf.KalmanBucy(), diffusions.linear(), L2),
        (jf.Benes(), line(), B1),
        pytest.param(jf.Benes(), plane(), B2, marks=pytest.mark.exhaustive),
    ],
)
def test_known_filters(method, model, expected):
    coarse, fine = (final(method, model, n) for n in (100, 200))
    assert_allclose((4 * fine - coarse) / 3, expected, atol=1e-8)
    assert_allclose(coarse, expected, atol=1e-4)
    assert np.abs(coarse - np.array(expected)).max() / np.abs(
        fine - np.array(expected)
    ).max() == pytest.approx(4, abs=0.05)


def test_the_gaussian_factor_has_its_closed_form():
    coarse, fine = (jf.filter(jf.Benes(), line(), **path(n)).state.carry.base for n in (100, 200))
    assert_allclose((4 * fine.mean - coarse.mean) / 3, -0.082208815, atol=1e-8)
    assert_allclose(coarse.var, 0.672826284, atol=1e-8)


@given(st.integers(0, 10**6))
def test_kalman_bucy_solves_its_equations_at_any_gap(seed):
    rng, system = np.random.default_rng(seed), random_system(seed, d=3, m=2)
    gaps = np.where(rng.random(6) < 0.6, 0.2, rng.exponential(1.0, 6))
    ys = np.where(rng.random((6, 2)) < 0.2, np.nan, rng.normal(size=(6, 2)))
    out = jf.filter(jf.KalmanBucy(), diffusions.linear(system), ys, ts=gaps.cumsum())
    expected = diffusions.bucy_equations(system, ys, gaps.cumsum())
    for name in ("mean", "var", "log_likelihoods"):
        assert_allclose(getattr(out, name), getattr(expected, name), rtol=1e-8, atol=1e-9)


def test_kalman_bucy_with_eight_states():
    system, ts = random_system(0, d=8, m=3), np.array([0.2, 0.4, 1.5])
    ys = np.random.default_rng(0).normal(size=(3, 3))
    out = jf.filter(jf.KalmanBucy(), diffusions.linear(system), ys, ts=ts)
    expected = diffusions.bucy_equations(system, ys, ts)
    for name in ("mean", "var", "log_likelihoods"):
        assert_allclose(getattr(out, name), getattr(expected, name), rtol=1e-8, atol=1e-9)


def test_a_sharp_sensor_and_a_long_gap_reach_the_algebraic_solution():
    s = SimpleNamespace(**vars(diffusions.PLANE) | {"R": 1e-10 * diffusions.PLANE.R})
    out = jf.filter(jf.KalmanBucy(), diffusions.linear(s), [[100.0, 50.0]], ts=[100.0])
    P = np.asarray(out.state.carry.cov)
    assert_allclose(P @ s.H.T @ np.linalg.solve(s.R, s.H) @ P, s.F @ P + P @ s.F.T + s.Q, rtol=1e-8)
    assert_allclose(s.H @ out.mean[0], [1.0, 0.5], rtol=1e-4)


def _steep(x, t):
    return x[0] ** 2 / 2 + jnp.log(1 + 2 * x[0] ** 2)


def _ageing(x, t):
    slopes = jnp.array([-1.0, 0.5, 2.0])
    return jax.nn.logsumexp(slopes * x[0] - 0.32 * slopes**2 * t)


def _gradient_model(potential, variance, t=0.0):
    dynamics = jf.SDE(lambda x, t, u: variance * jax.grad(potential)(x, t), variance**0.5, dt=1.0)
    return jf.Model(jf.TiltedGaussian(0.2, 0.3, potential, t), dynamics, SENSOR)


@pytest.mark.exhaustive
def test_daum_models():
    steep = extrapolated(jf.Benes(), _gradient_model(_steep, 1.0), 100)
    assert_allclose(steep, [-1.0337122, 4.9599217, -1.6029574], atol=1e-6)
    ageing = extrapolated(jf.Benes(), _gradient_model(_ageing, 0.64), 100)
    assert_allclose(ageing[::2], [0.1871000, -0.7110661], atol=1e-6)
    with pytest.raises(jf.FilterError, match="NOT_IN_FAMILY.*starting time"):
        jf.filter(jf.Benes(), _gradient_model(_ageing, 0.64), **path(100), t0=-1.0)


@pytest.mark.exhaustive
def test_the_product_form_is_independent_scalar_filters():
    out = final(jf.Benes(), diffusions.cube(), 40, data=diffusions.cube_path(40))
    mean, var, ratio = final(jf.Benes(), line(), 40)
    assert_allclose(out, [mean] * 3 + [var, 0, 0, var, 0, var, 3 * ratio], atol=1e-12)


def test_a_model_outside_the_family_is_refused():
    assert jf.filter(jf.Benes(), line(pull=1e-3), **path(100), throw=False).failed_at == 0
    with pytest.raises(jf.FilterError, match="NOT_IN_FAMILY"):
        jf.filter(jf.Benes(), line(pull=0.5), **path(100))
    wavy = jf.SDE(lambda x, t, u: -x, lambda x, t, u: 2 + jnp.sin(x), dt=1.0)
    with pytest.raises(TypeError, match="does not depend on the state"):
        jf.filter(jf.Benes(), jf.Model(jf.Gaussian(0, 1), wavy, SENSOR), [0.1])


def test_leaving_the_family_far_from_the_prior_is_caught_there():
    drift = jf.SDE(lambda x, t, u: 10 - jnp.maximum(x - 20, 0), 0.5, dt=1.0)
    model, ts = jf.Model(jf.Gaussian(0, 0.1), drift, SENSOR), 0.1 * np.arange(1, 41)
    out = jf.filter(jf.Benes(), model, np.full(40, np.nan), ts=ts, throw=False)
    assert out.status == jf.Status.NOT_IN_FAMILY
    assert 1.5 < ts[out.failed_at] < 2.0


def test_benes_at_irregular_times_agrees_with_a_grid():
    model = jf.Model(line().prior, line().dynamics, SENSOR.observation)
    data = {"ys": [0.4, np.nan, -1.0, 2.0], "ts": [0.0, 0.3, 0.35, 1.5]}
    exact = jf.filter(jf.Benes(), model, **data)
    coarse, fine = (jf.filter(jf.GridFilter(n, (-9, 9)), model, **data) for n in (201, 401))
    for name in ("mean", "var", "log_likelihoods"):
        limit = (4 * getattr(fine, name) - getattr(coarse, name)) / 3
        assert_allclose(getattr(exact, name), limit, atol=1e-5)


def test_wonham_converges_to_the_flow_of_zakai_at_second_order():
    rates, h, prior = (
        np.array([[-1, 0.7, 0.3], [0.2, -0.6, 0.4], [1, 0.5, -1.5]]),
        np.array([-2.0, 0, 2]),
        np.ones(3) / 3,
    )
    mass = prior @ expm(rates + np.diag(0.7 * h - h**2 / 2))

    def error(n):
        ts = np.arange(1, n + 1) / n
        out = jf.filter(
            jf.Wonham(), jf.zoo.hidden_markov(rates, h, prior), np.full(n, 0.7 / n), ts=ts
        )
        return np.abs(out.probs[-1] * np.exp(jf.log_likelihood_ratio(out)) - mass).max()

    assert error(100) < 1e-5
    assert error(50) / error(100) == pytest.approx(4, abs=0.01)


def test_wonham_survives_evidence_for_an_impossible_state(float32):
    observation = jf.NonlinearObservation(lambda x, t, u: 100.0 * x, 1.0)
    model = jf.Model(jf.Categorical([1.0, 0.0]), jf.MarkovChain(np.eye(2)), observation)
    out = jf.filter(jf.Wonham(), model, [100.0])
    assert out.probs.tolist() == [[1.0, 0.0]]
    assert_allclose(out.log_likelihood, -5000.919, rtol=1e-6)


@pytest.mark.parametrize("closed_form", [True, False])
def test_a_tilted_gaussian_matches_numerical_integration(key, closed_form):
    def log_cosh(x, t):
        return jnp.logaddexp(2 * x[0] + 0.3, -2 * x[0] - 0.3)

    law = jf.TiltedGaussian(0.2, 1.5, jf.LogCosh(2.0, 0.3) if closed_form else log_cosh)
    x = np.linspace(-20, 20, 4001)
    weights = np.cosh(2 * x + 0.3) * np.exp(-((x - 0.2) ** 2) / 3)
    weights /= weights.sum()
    moments = [weights @ x**k for k in (1, 2, 3)]

    @jax.jit
    def figures(law):
        return (
            law.mean[0],
            law.var[0] + law.mean[0] ** 2,
            law.expect(lambda x: x[0] ** 3),
            law.log_prob(0.0),
            law.sample(key, 20_000),
        )

    *found, log_prob, draws = figures(law)
    assert_allclose(found, moments, rtol=1e-8)
    assert_allclose(np.exp(log_prob), weights[2000] / 0.01, rtol=1e-8)
    assert_mean_near(np.asarray(draws) ** [1, 2, 3], moments)


def test_a_potential_that_cannot_be_integrated_has_a_status():
    assert (
        jax.jit(jf.TiltedGaussian.status)(jf.TiltedGaussian(0, 1, lambda x, t: x[0] ** 2))
        == jf.Status.UNRESOLVED
    )


def test_leaving_the_family_within_one_gap_is_caught():
    dynamics = jf.SDE(lambda x, t, u: -5 * jnp.tanh(2 * x), 0.3, dt=0.01)
    model = jf.Model(jf.Gaussian(20, 0.01), dynamics, SENSOR.observation)
    with pytest.raises(jf.FilterError, match="NOT_IN_FAMILY"):
        jf.filter(jf.Benes(), model, [np.nan], ts=[8.0], t0=0)
