"""Dynamics without a step of their own take steps that also resolve the sensor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.stats import norm

import jaxfilter as jf


def brownian(sensor, noise, centre=0.0):
    observation = jf.Increments(jf.LinearObservation(sensor, noise))
    return jf.Model(jf.Gaussian(centre, 1), jf.LinearSDE(0, 1), observation)


@pytest.mark.parametrize(
    ("method", "tolerance"),
    [
        (jf.GridFilter(), 0.01),
        (jf.BranchingFilter(20_000), 0.05),
        (jf.RobustParticleFilter(20_000), 0.05),
        (jf.EnsembleKalmanBucy(20_000), 0.05),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_sharp_sensor_on_coarse_rows_far_from_the_origin(method, tolerance, key):
    model, ys = brownian(1, 0.1, centre=1000.0), 1000 + np.array([0.3, 0.5, 0.2])
    out, exact = jf.filter(method, model, ys, key=key), jf.filter(jf.KalmanBucy(), model, ys)
    assert_allclose(out.mean, exact.mean, atol=tolerance, rtol=0)
    assert_allclose(out.var, exact.var, rtol=tolerance)
    assert_allclose(out.log_likelihood, exact.log_likelihood, atol=2 * tolerance)


def test_the_robust_filter_refuses_steps_too_long_for_its_sensor(key):
    model = jf.zoo.double_well(noise_variance=1e-3, dt=0.05)
    with pytest.raises(jf.FilterError, match="TOO_STIFF.*shorter `dt`"):
        jf.filter(jf.RobustParticleFilter(100), model, [0.05, 0.0], ts=[0.05, 0.1], key=key)


@pytest.mark.parametrize("drift", [0.0, 3.0])
def test_a_wall_that_no_particle_is_near(drift, key):
    def wall(x, t, u):
        return jnp.where(x[0] < 2 + drift / 2, 0.0, -jnp.inf)

    walk = jf.Gaussian(0, 0), jf.LinearSDE(0, 1, offset=drift)
    out = jf.feynman_kac(jf.BranchingFilter(20_000), *walk, wall, [1.0], key=key)
    # The reflection principle, with the wall set back by 0.5826 √step for 1,024 looks at the path.
    level = 2 + drift / 2 + 0.5826 / 32
    stays = norm.cdf(level - drift) - np.exp(2 * drift * level) * norm.cdf(-level - drift)
    assert_allclose(np.exp(out.log_likelihood), stays, atol=0.012 if drift else 0.005)


@pytest.mark.parametrize(
    "sensor",
    [lambda x, t, u: 2 * jnp.abs(x), lambda x, t, u: jax.nn.relu(3 * x)],
    ids=["abs", "relu"],
)
def test_the_robust_filter_under_a_sensor_with_a_kink(sensor, key):
    observation = jf.Increments(jf.NonlinearObservation(sensor, 1.0))
    model = jf.Model(jf.Gaussian(0, 0.1), jf.SDE(lambda x, t, u: -x, 1.0, dt=0.01), observation)
    data = {"ys": np.full(100, 0.03), "ts": np.arange(1, 101) / 100}
    out = jf.filter(jf.RobustParticleFilter(20_000), model, **data, key=key)
    exact = jf.filter(jf.GridFilter(), model, **data)
    assert_allclose(out.log_likelihood, exact.log_likelihood, atol=0.03)


def test_clock_times_need_their_start():
    model, data = brownian(1, 1), {"ys": [0.1, 0.2], "ts": [3600.0, 3601.0]}
    with pytest.raises(ValueError, match="Give `t0`"):
        jf.filter(jf.KalmanBucy(), model, **data)
    out = jf.filter(jf.KalmanBucy(), model, **data, t0=3599)
    assert_allclose(out.mean, jf.filter(jf.KalmanBucy(), model, data["ys"]).mean)


def test_a_potential_over_one_long_gap():
    walk = jf.Gaussian(0, 0.25), jf.LinearSDE(0, 1)
    out = jf.feynman_kac(jf.GridFilter(), *walk, lambda x, t, u: -(x[0] ** 2) / 2, [5.0])
    assert_allclose(out.log_likelihood, -np.log(np.cosh(5) + np.sinh(5) / 4) / 2, atol=1e-3)


@pytest.mark.parametrize("method", [jf.KalmanBucy(), jf.ExtendedKalmanBucy()])
def test_a_sensor_that_turns_within_a_gap(method):
    model, ys = brownian(lambda t, u: jnp.cos(2 * np.pi * t), 0.1), np.array([0.2, -0.1, -0.3, 0.1])
    coarse = jf.filter(method, model, ys, ts=np.arange(1, 5) / 4)
    fine = jf.filter(method, model, np.repeat(ys / 100, 100), ts=np.arange(1, 401) / 400)
    assert_allclose(coarse.mean, fine.mean[99::100], atol=5e-3)


def test_a_chain_under_a_sharp_sensor():
    rates, h = np.array([[-1.0, 1.0], [2.0, -2.0]]), np.array([0.0, 30.0])
    out = jf.filter(jf.Wonham(), jf.zoo.hidden_markov(rates, h, [1, 0]), [0.34], ts=[0.02])
    mass = expm(0.02 * (rates - np.diag(h**2) / 2) + np.diag(0.34 * h))[0]
    assert_allclose(out.probs[0], mass / mass.sum(), atol=5e-3)


def test_only_gaps_that_differ_by_rounding_share_work():
    model, ys = brownian(1, 1), np.full(4, 0.1)
    ts = np.cumsum([0.1, 0.1, 0.1 + 1e-9, 0.1])
    shifted, even = (
        jf.filter(jf.KalmanBucy(), model, 0 * ys, ts=t) for t in (ts, 0.1 * np.arange(1, 5))
    )
    # From P = 1, which is the steady state, the mass falls at the rate ½.
    gap = jf.log_likelihood_ratio(shifted) - jf.log_likelihood_ratio(even)
    assert gap == pytest.approx(-0.5e-9, rel=1e-3)
