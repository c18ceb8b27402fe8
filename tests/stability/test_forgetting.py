"""Decay curves and Lyapunov exponents."""

import chains
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chains import FORK, T2, T3, TRUTH, assert_within_error, chain
from numpy.testing import assert_allclose

import jaxfilter as jf
from jaxfilter.stability import Estimate, almost_sure_rate, forgetting, lyapunov_exponents


def times(end, step=0.01):
    return step * np.arange(1, round(end / step) + 1)


def test_a_chains_curves_and_rates(key):
    found = forgetting(jf.Wonham(), T3, TRUTH, times(4), key=key, paths=4000, f=lambda x: x == 2)
    rates = [found[name].rate.value for name in ("chi2", "kl", "tv", "hilbert")]
    assert_allclose(
        [*rates, found["tv"].typical_rate.value], [3.48, 3.48, 1.86, 1.84, 2.13], atol=0.08
    )
    chi2 = found["chi2"]
    assert_within_error(Estimate(chi2.mean[99], chi2.standard_error[99]), 0.0109, 0.0002)
    assert_allclose(chi2.window, [[2.01, 4]] * 2)
    assert np.all(found["l2"].mean <= chi2.mean / 4)


@pytest.mark.heavy
def test_the_standard_error_of_a_rate_is_honest(key):
    def rate(key):
        return forgetting(jf.Wonham(), T3, TRUTH, times(4, 0.04), key=key)["tv"].rate

    rates = jax.jit(jax.vmap(rate))(jax.random.split(key, 60))
    assert_allclose(rates.standard_error.mean(), rates.value.std(), rtol=0.3)


@pytest.mark.heavy
def test_wonhams_error_is_of_first_order(key):
    fine = times(1, 1 / 1024)

    def errors(key):
        ys = jf.simulate(T3, fine, key=key)[1]
        ends = [
            jf.filter(jf.Wonham(), T3, ys.reshape(n, -1).sum(1), ts=times(1, 1 / n)).probs[-1]
            for n in (16, 32, 64, 1024)
        ]
        return jnp.abs(jnp.stack(ends[:3]) - ends[3]).sum(1)

    found = jax.jit(jax.vmap(errors))(jax.random.split(key, 500)).mean(0)
    assert_allclose(found, [0.0165, 0.0085, 0.0041], rtol=0.25)


def test_what_is_never_forgotten(key):
    truth, prior = [0.2, 0.6, 0.1, 0.1], [0.1, 0.1, 0.1, 0.7]
    for h, expected, tolerance in [([0, 0, 0, 0], 2.25, 1e-6), ([1, 0, -1, 0], 0.23, 0.3)]:
        model = chain(chains.BLOCKS, h, prior)
        found = forgetting(jf.Wonham(), model, truth, times(10, 0.05), key=key, paths=2000)
        assert_allclose(found["chi2"].mean[-1], expected, rtol=tolerance)
    found = forgetting(jf.Wonham(), FORK, [0.2, 0.7, 0.1], times(10, 1), key=key, paths=2)
    assert_allclose(found["chi2"].mean[-1], 0.36, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_fit_stops_at_rounding(key, dtype):
    model = jax.tree.map(lambda x: x.astype(dtype), chain(chains.PAIR, [0, 0], [1, 0]))
    found = forgetting(
        jf.Wonham(), model, np.array([0, 1], dtype), times(40, 0.1), key=key, paths=2
    )
    assert found["tv"].mean.dtype == dtype
    assert_allclose([found["tv"].rate.value, found["tv"].typical_rate.value], 3, rtol=2e-3)
    assert_allclose(found["kl"].rate.value, 6, rtol=1e-2)


LEVEL = jf.zoo.local_level(1.0, 2.0, prior_mean=3.0, prior_variance=2.0)


def test_kalman_forgets_at_its_closed_loop_rate(key):
    # The gain is steady at one half, and the posterior variance is one.
    found = forgetting(jf.Kalman(), LEVEL, jf.Gaussian(0.0, 2.0), 80, key=key, paths=4)
    assert_allclose(found["mean"].mean[:10], 1.5 * 0.5 ** np.arange(10))
    assert_allclose(found["kl"].mean[:10], found["mean"].mean[:10] ** 2 / 2)
    assert_allclose(
        [found[name].rate.value for name in ("mean", "chi2")], np.log([2, 4]), rtol=1e-3
    )
    assert_allclose(almost_sure_rate(jf.Kalman(), LEVEL, 2000, key=key, paths=2).value, np.log(2))


@pytest.mark.parametrize("method", [jf.EnKF(2000), jf.ParticleFilter(20_000)], ids=["enkf", "pf"])
def test_sampling_filters_compare_means(key, method):
    found = forgetting(method, LEVEL, jf.Gaussian(0.0, 2.0), 4, key=key, paths=8)
    assert list(found.curves) == ["mean"]
    assert_allclose(found["mean"].mean, 1.5 * 0.5 ** np.arange(4), rtol=0.1)
    with pytest.raises(TypeError, match="Use `forgetting`"):
        almost_sure_rate(method, LEVEL, 20, key=key)


@pytest.mark.heavy
def test_a_fit_stays_above_a_particle_filters_noise(key):
    found = forgetting(
        jf.ParticleFilter(20_000), LEVEL, jf.Gaussian(0.0, 2.0), 40, key=key, paths=16
    )
    assert_within_error(found["mean"].rate, np.log(2))
    assert found["mean"].window[0, 1] < 8


@pytest.mark.heavy
def test_what_a_carry_keeps_aside_is_not_memory(key):
    sensor = jf.Increments(jf.LinearObservation(1.0, 1 / 3))
    model = jf.Model(jf.Gaussian(1.0, 1.0), jf.LinearSDE(-1.0, 1.0), sensor)
    found = almost_sure_rate(jf.ProximalGaussian(), model, times(20, 0.02), key=key, paths=2)
    assert_allclose(found.value, 2, rtol=0.02)


def test_forgetting_beyond_the_precision_is_a_failure(key, float32):
    sensor = jf.NonlinearObservation(lambda x, t, u: 12.0 * x, 1.0)
    model = jf.Model(jf.Categorical([0.5, 0.5]), jf.MarkovChain([[0.9, 0.1], [0.3, 0.7]]), sensor)
    with pytest.raises(jf.FilterError, match="UNDERFLOW"):
        almost_sure_rate(jf.Wonham(), model, 500, key=key)
    with jax.enable_x64(True):
        model = jax.tree.map(lambda x: np.asarray(x, float), model)
        assert_allclose(almost_sure_rate(jf.Wonham(), model, 500, key=key).value, 71.7, rtol=0.01)


@pytest.mark.heavy
def test_a_grid_compares_densities(key):
    sensor = jf.Increments(jf.LinearObservation(1.0, 0.5))
    model, truth = (
        jf.Model(jf.Gaussian(1.0, 0.5), jf.LinearSDE(-1.0, 1.0), sensor),
        jf.Gaussian(0.0, 0.3),
    )
    grid, exact = (
        forgetting(method, model, truth, times(1, 0.05), key=key, paths=4)
        for method in (jf.GridFilter(301, (-6, 6)), jf.KalmanBucy())
    )
    for name in ("mean", "kl", "chi2"):
        assert_allclose(grid[name].mean, exact[name].mean, rtol=0.01)
    rate = almost_sure_rate(jf.GridFilter(301, (-6, 6)), model, times(40, 0.1), key=key, paths=2)
    assert_allclose(rate.value, 3**0.5, rtol=0.02)


@pytest.mark.parametrize(
    ("model", "step", "reference", "error"),
    [
        (T2, 0.01, 4.21895, 0),
        (T3, 0.01, 2.143, 0.009),
        *(
            pytest.param(chain(chains.CYCLE, h), step, rate, error, marks=pytest.mark.heavy)
            for h, step, rate, error in [
                ([1, 0, 1, 0], 0.01, 0.993, 0.003),
                ([10**0.5, 0, 10**0.5, 0], 0.01, 0.786, 0.005),
                ([10, 0, 10, 0], 0.002, 0.298, 0.007),
            ]
        ),
    ],
)
def test_almost_sure_rates(key, model, step, reference, error):
    found = almost_sure_rate(jf.Wonham(), model, times(100, step), key=key)
    assert_within_error(found, reference, error)


def test_exponents_of_maps(key):
    cat = lyapunov_exponents(jf.zoo.cat_map(), 400, key=key)
    assert_allclose(cat.value, np.log((3 + 5**0.5) / 2) * np.array([1, -1]))
    assert_allclose(
        lyapunov_exponents(jf.zoo.solenoid(), 400, key=key).value,
        np.log([2, 0.25, 0.25]),
        atol=1e-3,
    )
    henon = jf.NonlinearDynamics(
        lambda x, t, u: jnp.array([1 - 1.4 * x[0] ** 2 + x[1], 0.3 * x[0]])
    )
    found = lyapunov_exponents((jf.Gaussian([0.0, 0.0], 1e-4), henon), 50_000, key=key)
    assert_within_error(found, [0.41922, np.log(0.3) - 0.41922])


def test_exponents_of_flows(key):
    def lorenz(x, t, u):
        return jnp.array(
            [10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]]
        )

    # Over one of these gaps, the tangents would part by more than float64 can hold.
    flow = jf.Gaussian([1.0, 1.0, 20.0], 1.0), jf.SDE(lorenz, dt=0.01)
    found = lyapunov_exponents(flow, times(1000, 5), key=key)
    assert_within_error(found, [0.9056, 0, -14.5723])
    assert_allclose(found.value.sum(), -41 / 3, rtol=1e-4)
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda s: lyapunov_exponents(jf.zoo.solenoid(0.5, s), 8, key=key).value[1])(0.2)
