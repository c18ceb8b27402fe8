import datetime
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import central_difference, joint_gaussian, noise_data, random_walk
from scipy import stats

import jaxfilter as jf

TS, YS = np.array([0.0, 0.25, 0.25, 2.0, 2.5]), noise_data(0, 5, 1)


def kalman(model, ys, **options):
    return jf.filter(jf.Kalman(), model, ys, **options)


def ornstein_uhlenbeck():
    return jf.Model(jf.Gaussian(1, 2), jf.LinearSDE(-0.7, 1.3), jf.LinearObservation(1, 0.5))


def exact_for(ts):
    decay = np.exp(-0.7 * np.diff(ts, prepend=ts[0]))[:, None, None]
    Q = 1.3**2 * (1 - decay**2) / 1.4
    return joint_gaussian(SimpleNamespace(mean=[1.0], cov=2.0, F=decay, Q=Q, H=1.0, R=0.5), YS)


def test_irregular_gaps_and_their_gradient():
    assert_allclose(kalman(ornstein_uhlenbeck(), YS, ts=TS).mean, exact_for(TS).mean)
    ts = TS + 0.1 * np.arange(5)
    slope = jax.grad(lambda ts: kalman(ornstein_uhlenbeck(), YS, ts=ts).log_likelihood)(ts)
    assert_allclose(
        slope, central_difference(lambda ts: exact_for(ts).log_likelihood, ts), atol=1e-8
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda dates: dates,
        lambda dates: dates.to_numpy().astype("datetime64[h]"),
        lambda dates: dates.as_unit("ns").to_series(),
        lambda dates: list(dates.tz_localize("UTC").tz_convert("Europe/Paris").to_pydatetime()),
        lambda dates: dates.tz_localize("UTC").tz_convert("Europe/Paris"),
        lambda dates: dates - dates[0],
    ],
)
def test_dates_count_in_days(float32, convert):
    dates = pd.Timestamp(2021, 3, 27) + pd.to_timedelta(TS, "D")
    out = kalman(ornstein_uhlenbeck(), YS, ts=convert(dates))
    assert_allclose(out.mean, exact_for(TS).mean, atol=1e-6)


def test_t0_is_a_date_when_the_times_are():
    dates = np.array(["2020-03", "2020-04"], "datetime64[M]")
    out = kalman(jf.zoo.constant_velocity(1), YS[:2], ts=dates, t0=datetime.date(2020, 2, 1))
    assert_allclose(out.var, kalman(jf.zoo.constant_velocity(1), YS[:2], ts=[29, 60], t0=0).var)
    with pytest.raises(TypeError, match="both be dates"):
        kalman(random_walk(), YS[:2], ts=dates, t0=0)
    with pytest.raises(TypeError, match="both be dates"):
        kalman(random_walk(), YS[:2], ts=dates, state=kalman(random_walk(), YS).state)


def test_large_integer_times_keep_their_gaps_across_chunks(float32):
    ts = 1_700_000_000_000_000_123 + np.array([0, 1, 3, 4, 6])
    first = kalman(ornstein_uhlenbeck(), YS[:2], ts=ts[:2])
    second = kalman(ornstein_uhlenbeck(), YS[2:], ts=ts[2:], state=first.state)
    assert_allclose(second.mean, exact_for(ts - ts[0]).mean[2:], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "row"),
    [
        ({"ts": [0, 1, 0.5]}, 2),
        ({"ts": [0, np.nan, 2]}, 1),
        ({"ts": [0, 1, np.inf]}, 2),
        ({"t0": 1}, 0),
    ],
)
def test_invalid_times(options, row):
    with pytest.raises(jf.FilterError, match=f"INVALID_TIME at row {row}"):
        kalman(random_walk(), YS[:3], **options)


def test_a_chunk_cannot_go_back_in_time():
    state = kalman(random_walk(), YS, ts=TS).state
    with pytest.raises(jf.FilterError, match="INVALID_TIME at row 5"):
        kalman(random_walk(), YS, ts=TS, state=state)


def test_functions_get_the_right_time_and_input(key):
    model = jf.Model(
        jf.Gaussian([0, 0], 0),
        jf.NonlinearDynamics(lambda x, t, u: jnp.array([t, u["push"]])),
        jf.NonlinearObservation(lambda x, t, u: jnp.array([t, u["push"]]), 0),
    )
    inputs = {"push": [5.0, 6.0, 7.0]}
    xs, ys = jf.simulate(model, ts=[1, 2, 4], t0=-0.5, inputs=inputs, key=key)
    assert xs.tolist() == [[-0.5, 5], [1, 6], [2, 7]]
    assert ys.tolist() == [[1, 5], [2, 6], [4, 7]]
    assert jf.simulate(model, 3, inputs=inputs, key=key)[0].tolist() == [[0, 0], [0, 6], [1, 7]]


def test_default_times_continue_from_a_state():
    observation = jf.LinearObservation(1, 1, offset=lambda t, u: t**2)
    model = jf.Model(jf.Gaussian(0, 1), jf.LinearDynamics(1, 1), observation)
    second = kalman(model, YS[2:], state=kalman(model, YS[:2]).state)
    assert_allclose(second.mean, kalman(model, YS).mean[2:])
    assert second.state.t == 4


def test_an_sde_with_traced_times_needs_max_steps(key):
    def run(ts, **bound):
        dynamics = jf.SDE(lambda x, t, u: -x, 1.0, dt=0.1, **bound)
        model = jf.Model(jf.Gaussian(0, 1), dynamics, jf.LinearObservation(1, 1))
        return jf.filter(jf.EnKF(10), model, YS, ts=ts, key=key)

    with pytest.raises(ValueError, match="max_steps"):
        jax.jit(run)(TS)
    assert_allclose(jax.jit(lambda ts: run(ts, max_steps=18))(TS).mean, run(TS).mean)
    out = jax.jit(lambda ts: run(ts, max_steps=17))(TS)
    assert (out.status, out.failed_at) == (jf.Status.TOO_MANY_STEPS, 3)


def _constant_signal():
    observation = jf.Increments(jf.LinearObservation(2.0, 0.5))
    return jf.Model(jf.Gaussian(0, 1), jf.LinearSDE(0.0, 0.0), observation)


def test_increments_of_a_constant_signal_have_a_closed_form(key):
    ts, model = np.array([0.1, 0.5, 0.6, 1.5, 2.0]), _constant_signal()
    ys = np.asarray(jf.simulate(model, ts, key=key)[1])
    out, gaps = kalman(model, ys, ts=ts), np.diff(ts, prepend=0)
    precision, evidence = 1 + 4 * ts[-1] / 0.5, 2 * ys.sum() / 0.5
    assert_allclose([out.mean[-1, 0], out.var[-1, 0]], [evidence / precision, 1 / precision])
    ratio = evidence**2 / (2 * precision) - np.log(precision) / 2
    assert_allclose(jf.log_likelihood_ratio(out), ratio)
    first = kalman(model, ys[:2], ts=ts[:2])
    rest = kalman(model, ys[2:], ts=ts[2:], state=first.state)
    assert_allclose(jf.log_likelihood_ratio(first) + jf.log_likelihood_ratio(rest), ratio)
    noise = stats.norm.logpdf(ys[:, 0], scale=np.sqrt(0.5 * gaps)).sum()
    assert_allclose(out.log_likelihood, ratio + noise)
    for method in (jf.EnKF(50_000), jf.ParticleFilter(50_000)):
        estimate = jf.filter(method, model, ys, ts=ts, key=key).log_likelihood
        assert estimate == pytest.approx(ratio + noise, abs=0.05)


def test_increments_start_at_zero_and_need_an_interval():
    model = _constant_signal()
    assert_allclose(kalman(model, YS).var, kalman(model, YS, ts=[1, 2, 3, 4, 5], t0=0).var)
    with pytest.raises(jf.FilterError, match="EMPTY_INTERVAL at row 0"):
        kalman(model, YS, ts=np.arange(5))


def test_clock_sized_times_keep_their_gaps_however_they_are_given(float32):
    model, steps = jf.zoo.constant_velocity(1), 10 * np.arange(1, 6)
    expected = kalman(model, YS, ts=steps, t0=0).var
    first = kalman(model, YS[:2], ts=10**9 + steps[:2], t0=1e9)
    assert_allclose(
        kalman(model, YS[2:], ts=10**9 + steps[2:], state=first.state).var, expected[2:]
    )
    traced = jax.jit(lambda ts: kalman(model, YS, ts=ts, t0=1_700_000_000).var)
    assert_allclose(traced(1_700_000_000 + steps), expected, rtol=1e-6)

    state = kalman(model, YS[:1], ts=[1.7e9 + 0.5]).state
    state = kalman(model, YS[1:3], state=state).state
    last = kalman(model, YS[3:], ts=1.7e9 + np.array([3.5, 4.5]), state=state)
    assert_allclose(last.var, kalman(model, YS).var[3:], rtol=1e-6)


def test_times_that_float32_has_already_blurred_are_refused(float32):
    ts, model = 1.7e9 + 10.0 * np.arange(5), ornstein_uhlenbeck()
    assert jax.jit(lambda ts: kalman(model, YS, ts=ts).status)(ts) == jf.Status.LOW_PRECISION
    with pytest.raises(jf.FilterError, match="LOW_PRECISION"):
        kalman(model, YS, ts=jnp.asarray(ts))
    assert kalman(random_walk(), YS, ts=jnp.asarray(ts)).status == 0
