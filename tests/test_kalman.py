from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import as_model, central_difference, joint_gaussian, noise_data, random_system
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter
from statsmodels.tsa.statespace.structural import UnobservedComponents

import jaxfilter as jf
from jaxfilter.filters.gaussian import steady


def kalman(model, ys, **options):
    return jf.filter(jf.Kalman(), model, ys, **options)


class RowByRow(jf.Kalman):
    run = jf.AbstractFilter.run


def by_statsmodels(system, ys, diffuse=False):
    peer = KalmanFilter(ys.shape[1], len(system.mean), tolerance=0)
    peer.bind(np.ascontiguousarray(ys))
    peer["design"], peer["obs_cov"] = system.H, system.R
    peer["transition"], peer["state_cov"] = system.F, system.Q
    peer["selection"] = np.eye(len(system.mean))
    peer.initialize_diffuse() if diffuse else peer.initialize_known(system.mean, system.cov)
    return peer.filter()


@given(st.integers(0, 10**6), st.sampled_from([(1, 1), (2, 3), (4, 2), (9, 7)]), st.integers(1, 3))
def test_random_systems_with_gaps_and_singular_noise(seed, sizes, rank):
    system, ys = random_system(seed, *sizes, noise_rank=rank), noise_data(seed, 8, sizes[1], 0.3)
    out, expected = kalman(as_model(system), ys, save=jf.Save(cov=True)), joint_gaussian(system, ys)
    for name in ("mean", "cov", "log_likelihoods"):
        assert_allclose(getattr(out, name), getattr(expected, name), atol=1e-9)


def test_every_coefficient_may_vary_and_take_inputs():
    systems = [random_system(seed, 3, 2) for seed in range(6)]
    table = {name: np.array([getattr(s, name) for s in systems]) for name in "FQHR"}
    push, ys = noise_data(1, 6, 1), noise_data(2, 6, 2)
    B, D = noise_data(3, 3, 1), noise_data(4, 2, 1)

    def lookup(name, lead):
        return lambda t, u: jnp.asarray(table[name])[t + lead]

    model = jf.Model(
        jf.Gaussian(systems[0].mean, systems[0].cov),
        jf.LinearDynamics(lookup("F", 1), lookup("Q", 1), input_matrix=B, offset=0.5),
        jf.LinearObservation(lookup("H", 0), lookup("R", 0), input_matrix=D),
    )
    system = SimpleNamespace(**vars(systems[0]) | table, b=push @ B.T + 0.5, c=push @ D.T)
    assert_allclose(
        kalman(model, ys, inputs=push).mean, joint_gaussian(system, ys).mean, atol=1e-10
    )


def test_an_unused_first_input_may_be_nan():
    def total(gain):
        dynamics = jf.LinearDynamics(1.0, 1.0, input_matrix=gain)
        model = jf.Model(jf.Gaussian(0, 1), dynamics, jf.LinearObservation(1, 1))
        return kalman(model, [1, 2, 3], inputs=[np.nan, 1, 1]).log_likelihood

    assert_allclose(jax.grad(total)(0.5), central_difference(total, 0.5), rtol=1e-6)


def long_data(m):
    ys = noise_data(0, 1009, m)
    ys[300], ys[500:800, 0] = np.nan, np.nan
    return ys


@pytest.mark.parametrize(("d", "m"), [(4, 2), (12, 3)])
def test_blocks_agree_with_statsmodels_across_changing_gaps(d, m):
    system, ys = random_system(5, d, m), long_data(m)
    out, peer = kalman(as_model(system), ys, save=jf.Save(cov=True)), by_statsmodels(system, ys)
    assert_allclose(out.mean, peer.filtered_state.T, atol=1e-11)
    assert_allclose(out.cov, np.moveaxis(peer.filtered_state_cov, -1, 0), atol=1e-11)
    assert_allclose(out.log_likelihoods, peer.llf_obs, atol=1e-11)


@pytest.fixture
def settled_blocks(monkeypatch):
    """Counts the blocks of a run that take the fixed gain."""
    calls, settled = [], steady._run_settled

    def counted(*arguments):
        jax.debug.callback(lambda: calls.append(1))
        return settled(*arguments)

    def count(model, ys):
        kalman(model, ys)
        jax.effects_barrier()
        return len(calls)

    monkeypatch.setattr(steady, "_run_settled", counted)
    return count


def test_most_of_a_long_series_takes_the_shortcut(settled_blocks):
    assert settled_blocks(as_model(random_system(5, 2, 1)), noise_data(0, 25 * 50, 1)) >= 45


def test_blocks_have_the_gradient_of_single_steps():
    model, ys = as_model(random_system(5, 4, 2)), long_data(2)

    def slopes(method):
        def value(model):
            out = jf.filter(method, model, ys)
            return out.log_likelihood + out.mean.sum() + out.var.sum()

        return jax.tree.leaves(jax.grad(value)(model))

    for fast, plain in zip(slopes(jf.Kalman()), slopes(RowByRow()), strict=True):
        assert_allclose(fast, plain, rtol=1e-9)


@pytest.mark.parametrize("q", [1e-4, 0.0])
def test_a_prior_at_the_fixed_point_does_not_freeze_the_gradient(q):
    fixed_point, ys = (q + np.sqrt(q**2 + 4 * q)) / 2, noise_data(0, 2000, 1)

    def slope(method):
        def total(q):
            return jf.filter(method, jf.zoo.local_level(q, 1, 0, fixed_point), ys).log_likelihood

        return jax.grad(total)(q)

    assert_allclose(slope(jf.Kalman()), slope(RowByRow()), rtol=1e-9)


def test_a_variance_that_still_creeps_is_not_frozen(float32, settled_blocks):
    # By row 60,000 a step changes it by under 32 eps, while it is still 4% from its limit.
    assert settled_blocks(jf.zoo.local_level(1e-9, 1, 0, 1), np.zeros(100_000)) == 0


@pytest.mark.parametrize("period", [4, 12])
def test_diffuse_trend_and_season_agree_with_statsmodels(period):
    ys = np.cumsum(noise_data(0, 80, 1))
    ys[[1, 6]] = np.nan
    peer = UnobservedComponents(ys, "lltrend", seasonal=period, use_exact_diffuse=True)
    fitted, ssm = peer.filter([1.0, 0.5, 0.1, 0.2]), peer.ssm
    noise = ssm["selection"] @ ssm["state_cov"] @ ssm["selection"].T
    model = jf.Model(
        jf.Gaussian.diffuse(period + 1),
        jf.LinearDynamics(ssm["transition"], noise),
        jf.LinearObservation(ssm["design"], 1.0),
    )
    out, known = kalman(model, ys), fitted.nobs_diffuse
    assert_allclose(out.log_likelihoods, fitted.llf_obs, atol=1e-9)
    assert_allclose(out.mean[known:], fitted.filtered_state.T[known:], atol=1e-9)
    assert np.isinf(out.var[0]).all()
    assert np.isfinite(out.var[known:]).all()


def test_diffuse_with_correlated_observations_and_its_gradient():
    system, ys = random_system(3, 3, 2), noise_data(3, 10, 2)

    def total(scale):
        dynamics = jf.LinearDynamics(scale[0] * system.F, scale[1] * system.Q)
        observation = jf.LinearObservation(system.H + scale[2] - 1, scale[3] * system.R)
        return kalman(jf.Model(jf.Gaussian.diffuse(3), dynamics, observation), ys).log_likelihood

    ones = np.ones(4)
    assert_allclose(total(ones), by_statsmodels(system, ys, diffuse=True).llf_obs.sum())
    assert_allclose(jax.grad(total)(ones), central_difference(total, ones), rtol=1e-6)


def test_partly_diffuse_prior_is_the_limit_of_a_vague_one():
    system, ys = random_system(3, 2, 1), noise_data(3, 6, 1)
    rest = as_model(system).dynamics, as_model(system).observation
    exact = kalman(jf.Model(jf.Gaussian.diffuse(2, components=[0], cov=[0, 2]), *rest), ys)
    vague = kalman(jf.Model(jf.Gaussian(0, [1e14, 2]), *rest), ys)
    assert_allclose(exact.mean, vague.mean, atol=1e-7)
    assert_allclose(exact.log_likelihood, vague.log_likelihood + np.log(1e14) / 2)


@pytest.mark.parametrize("H", [[[1.0], [1.0]], [[0.3]]], ids=["redundant", "already known"])
def test_an_observation_without_density_is_named(H):
    model = jf.Model(jf.Gaussian(0, 2), jf.LinearDynamics(1, 0), jf.LinearObservation(H, 0))
    with pytest.raises(jf.FilterError, match="SINGULAR_OBSERVATION"):
        kalman(model, np.ones((3, len(H))))


def test_float32_gradients_survive_a_vague_prior():
    ys = np.arange(20.0) + 0.1 * noise_data(0, 20, 1)[:, 0]

    def total(F, H):
        dynamics, observation = jf.LinearDynamics(F, 1e-4), jf.LinearObservation(H, 0.01)
        return kalman(jf.Model(jf.Gaussian([0, 0], 1e6), dynamics, observation), ys).log_likelihood

    arguments = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[1.0, 0.0]])
    exact = jax.grad(total, (0, 1))(*arguments)
    with jax.enable_x64(False):
        single = jax.grad(total, (0, 1))(*arguments)
    for found, expected in zip(single, exact, strict=True):
        assert_allclose(found, expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_a_direction_that_is_never_seen_stays_diffuse(x64, seed):
    # In rotated coordinates, the last component decays and reaches no observation.
    turn, ys = np.linalg.qr(noise_data(seed, 3, 3))[0], noise_data(seed, 300, 1)
    F, H = np.array([[1.0, 1, 0], [0, 1, 0], [0.3, 0.2, 0.5]]), np.array([[1.0, 0, 0]])

    def run(F, H):
        parts = jf.LinearDynamics(F, 1.0), jf.LinearObservation(H, 1.0)
        return kalman(jf.Model(jf.Gaussian.diffuse(len(F)), *parts), ys)

    expected = run(F[:2, :2], H[:, :2]).log_likelihoods
    with jax.enable_x64(x64):
        out = run(turn @ F @ turn.T, H @ turn.T)
    assert_allclose(out.log_likelihoods, expected, atol=1e-10 if x64 else 1e-4)
    assert np.isinf(out.var).all()


def test_a_diffuse_regression_on_calendar_years_in_float32(float32):
    design = np.c_[np.ones(60), 2000 + np.arange(60) / 365].astype(np.float32)
    ys = 0.1 * np.arange(60) + noise_data(0, 60, 1)[:, 0]
    observation = jf.LinearObservation(lambda t, u: u[None], 1.0)
    model = jf.Model(jf.Gaussian.diffuse(2), jf.LinearDynamics(1, 0), observation)
    slope = np.polyfit(design[:, 1].astype(float), ys, 1)[0]
    assert kalman(model, ys, inputs=design).mean[-1, 1] == pytest.approx(slope, rel=0.02)
