"""Where nodes, steps or single precision run out, a result is right or has a status."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import jaxfilter as jf
from jaxfilter import proximal as px

pytestmark = pytest.mark.usefixtures("float32")


@pytest.mark.parametrize(
    "method", [jf.ProximalGrid(256), jf.ProximalCloud(256)], ids=["grid", "cloud"]
)
def test_nodes_too_coarse_for_faint_noise_do_not_stop_the_drift_unnoticed(method):
    system = jf.Gaussian(1.0, 1.0), jf.SDE(lambda x, t, u: -x, 0.03, dt=0.01)
    with pytest.raises(jf.FilterError, match="FROZEN"):
        jf.propagate(method, system, [1.0])


def test_fisher_rao_follows_the_data_to_a_rare_state():
    for rare in 1e-3, 1e-8:
        model = jf.zoo.hidden_markov(np.zeros((2, 2)), [0.0, 10.0], [1 - rare, rare])
        out = jf.filter(jf.ProximalWonham(px.FisherRao()), model, [4.0], ts=[0.4])
        odds = rare / (1 - rare) * np.exp(20)
        assert_allclose(out.probs[0, 1], odds / (1 + odds), atol=0.05)
    with pytest.raises(jf.FilterError, match="NO_MINIMUM"):
        px.step(px.FisherRao(), px.ExpectedLoss([30.0, 0]), jf.Categorical([0.99, 0.01]), 1.0)


def test_a_cloud_keeps_a_minor_mode():
    x, means, var = np.linspace(-6, 6, 241), np.array([-2.0, 2.0]), 0.04 + 0.02 * 0.25
    for minor in 0.02, 0.002:
        prior = jf.GridDensity(x, np.exp(-((x[:, None] - means) ** 2) / 0.08) @ [1, minor])
        model = jf.Model(prior, jf.LinearSDE(0.0, 0.5), jf.LinearObservation(1.0, 1.0))
        out = jf.filter(jf.ProximalCloud(512), model, [np.nan, 2.0], ts=[0.02, 0.02], t0=0)
        assert_allclose(out.var[0], prior.var + 0.005, rtol=0.03)
        shares = [1, minor] * np.exp(-((2 - means) ** 2) / (2 + 2 * var))
        expected = shares @ (means + var / (1 + var) * (2 - means)) / shares.sum()
        assert_allclose(out.mean[1], expected, atol=0.05)


def test_a_cloud_far_from_rest_or_from_its_start():
    def last(mean, rate, offset, dt):
        drift = jax.tree_util.Partial(_affine, rate, offset)
        system = jf.Gaussian(mean, 0.01), jf.SDE(drift, 0.1, dt=dt)
        out = jf.propagate(jf.ProximalCloud(384), system, [3.0])
        return out.mean[0, 0], out.var[0, 0]

    assert_allclose(last(100.0, -1.0, 0.0, 0.1)[0], 100 / 1.1**30, rtol=1e-3)
    assert_allclose(last(0.0, 0.0, 300.0, 0.01), [900, 0.04], rtol=0.01)
    with pytest.raises(jf.FilterError, match="UNRESOLVED"):
        last(3000.0, -1.0, 0.0, 0.1)


def _affine(rate, offset, x, t, u):
    return rate * x + offset


def test_a_cloud_is_sized_for_a_long_random_walk():
    system = jf.Gaussian(0.0, 0.01), jf.SDE(lambda x, t, u: 0 * x, 0.1, dt=0.01)
    out = jf.propagate(jf.ProximalCloud(), system, [10.0])
    assert_allclose(out.var[0], 0.11, rtol=1e-3)


def test_a_linear_system_takes_fine_steps_on_coarse_rows():
    out = jf.propagate(jf.ProximalGrid(), (jf.Gaussian(1.0, 0.1), jf.LinearSDE(-1.0, 1.0)), [1.0])
    assert_allclose(out.mean[0], np.exp(-1), rtol=1 / 40)


def test_a_euclidean_step_with_components_of_unlike_size():
    found = px.step(px.Euclidean(), lambda x: x[1] ** 2 / 2, [1e5, 1.0], 1.0)
    assert_allclose(found, [1e5, 0.5], rtol=1e-4)
    found = px.step(px.Euclidean(), lambda x: (x[1] - x[0] / 1e5) ** 2 / 2, [1e5, 2.0], 1.0)
    assert_allclose(found, [1e5, 1.5], rtol=1e-4)


def test_equipartition_in_mixed_units():
    units = np.array([1e-2, 1, 1e3])
    matrix = np.array([[-1, 0.5, 0], [0, -1, 0.3], [0, 0, -2]]) * units[:, None] / units
    frame = px.equipartition(matrix, np.diag(units))
    cov = linalg.solve_continuous_lyapunov(matrix, -np.diag(units**2))
    transform = np.asarray(frame.transform, float)
    assert_allclose(transform @ cov @ transform.T / frame.temperature, np.eye(3), atol=1e-4)


def test_a_whole_power_written_as_a_float_is_smooth():
    def mean(drift):
        system = jf.Gaussian(0.3, 0.2), jf.SDE(lambda x, t, u: x - drift(x), 0.7, dt=0.05)
        return jf.propagate(jf.ProximalGrid(64, (-3, 3)), system, [0.5]).mean

    assert_allclose(mean(lambda x: jnp.power(x, 3.0)), mean(lambda x: x**3), rtol=1e-5)


def test_a_sensor_that_levels_off_is_not_ignored_under_a_wide_prior():
    sensor = jf.NonlinearObservation(lambda x, t, u: jnp.tanh(x[0]), 0.01)
    x = np.linspace(-2, 3, 5001)
    for mean, var in (0.0, 16.0), (0.0, 400.0), (10.0, 16.0):
        model = jf.Model(jf.Gaussian(mean, var), jf.LinearSDE(-0.1, 0.3), sensor)
        out = jf.filter(jf.ProximalGaussian(), model, [0.3])
        density = stats.norm.pdf(x, mean, var**0.5) * stats.norm.pdf(0.3, np.tanh(x), 0.1)
        centre = np.average(x, weights=density)
        assert_allclose(out.mean[0], centre, atol=0.002)
        assert_allclose(out.var[0], np.average((x - centre) ** 2, weights=density), rtol=0.05)
        assert_allclose(out.log_likelihood, np.log(np.trapezoid(density, x)), atol=0.02)


def _relaxing(noise=0.1):
    return jf.Model(
        jf.Gaussian(0.0, 1.0), jf.LinearSDE(-1.0, 1.0), jf.LinearObservation(1.0, noise)
    )


def test_a_long_gap_keeps_short_steps_or_is_refused():
    method = jf.ProximalGrid(96, (-6, 6))
    assert_allclose(jf.propagate(method, _relaxing(), [1000.0]).var[0], 0.5, rtol=0.015)
    for refusing in method, jf.GridFilter():
        with pytest.raises(jf.FilterError, match="GAP_TOO_LONG"):
            jf.propagate(refusing, _relaxing(), [1e5])


@pytest.mark.parametrize(
    ("method", "noise", "gap"), [(jf.ProximalGrid(), 0.1, 1e-3), (jf.ProximalCloud(), 1e-4, 1)]
)
def test_derived_sizes_grow_for_a_short_gap_or_a_sharp_sensor(method, noise, gap):
    data = {"ys": [0.3, -0.2, 0.5, 0.6], "ts": [0, 1, 2, 2 + gap]}
    out, exact = (jf.filter(m, _relaxing(noise), **data) for m in (method, jf.Kalman()))
    assert_allclose((out.mean - exact.mean) / exact.var**0.5, 0, atol=0.02)
    assert_allclose(out.var, exact.var, rtol=0.02)


def test_a_stream_may_begin_with_a_row_that_has_no_gap():
    ys, ts, state = np.array([0.3, -0.2, 0.5]), np.arange(3) / 2, None
    for y, t in zip(ys, ts, strict=True):
        out = jf.filter(jf.ProximalGrid(bounds=(-5, 5)), _relaxing(), [y], ts=[t], state=state)
        state = out.state
    assert_allclose(out.mean[0], jf.filter(jf.Kalman(), _relaxing(), ys, ts=ts).mean[-1], atol=2e-3)
