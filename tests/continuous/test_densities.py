"""The grid and spectral filters."""

import diffusions
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diffusions import B1, B2, SENSOR, WELL, extrapolated, final, line, path, plane
from numpy.testing import assert_allclose
from numpyro import distributions

import jaxfilter as jf

NOTHING = {"ys": [np.nan], "ts": [1.0], "t0": 0.0}
UNSEEN = jf.NonlinearObservation(lambda x, t, u: x[0], 1.0)


def worst(found, expected):
    return np.abs(found - np.array(expected)).max()


@pytest.mark.parametrize(
    ("model", "expected", "reach", "steps", "errors"),
    [
        (line(), B1, 7, 200, {101: 8.6e-3, 201: 2.2e-3, 401: 5.4e-4}),
        pytest.param(
            plane(), B2, 5, 100, {41: 1.8e-2, 81: 4.3e-3, 161: 1.1e-3}, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_the_grid_converges_at_second_order_in_its_spacing(model, expected, reach, steps, errors):
    found = [
        worst(final(jf.GridFilter(n, (-reach, reach)), model, steps), expected) for n in errors
    ]
    assert all(error < 2 * known for error, known in zip(found, errors.values(), strict=True))
    assert_allclose(np.log2(np.divide(found[:-1], found[1:])), 2, atol=0.1)


@pytest.mark.exhaustive
def test_a_grid_in_three_dimensions():
    expected = [B1[0]] * 3 + [B1[1], 0, 0, B1[1], 0, B1[1], 3 * B1[2]]
    for n, known in [(31, 4.9e-2), (61, 1.2e-2)]:
        method = jf.GridFilter(n, (-5, 5), tol=1e-3)
        assert (
            worst(
                final(method, diffusions.cube(), 40, data=diffusions.cube_path(40))[:-1],
                expected[:-1],
            )
            < 2 * known
        )


def test_the_spectral_error_falls_fast_with_the_basis():
    assert worst(final(jf.SpectralFilter(16, 0, 0.7, tol=0.1), line(), 200), B1) < 2 * 1.1e-3
    assert worst(final(jf.SpectralFilter(32, 0, 0.7), line(), 200), B1) < 2 * 5.9e-6
    assert worst(final(jf.SpectralFilter(20, 0, 0.7), plane(), 100), B2) < 2e-4


def test_splitting_is_of_second_order_in_the_step_and_pathwise():
    method = jf.SpectralFilter(48, 0, 0.7)
    errors = [worst(final(method, line(), n), B1) for n in (25, 50)]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.05)
    assert_allclose(extrapolated(method, line(0.5), 25), WELL, atol=1e-5)
    assert_allclose(final(method, line(0.5), 2000, zigzag=True), WELL, atol=1e-3)


def test_fokker_planck_with_noise_that_depends_on_the_state():
    method = jf.GridFilter(301, (-15, 15))
    dynamics = jf.SDE(lambda x, t, u: -x, lambda x, t, u: jnp.sqrt((1 + x**2) / 2), dt=1.0)
    out = jf.filter(method, jf.Model(jf.Gaussian(1, 0.25), dynamics, UNSEEN), **NOTHING)
    assert_allclose(
        [out.mean[0, 0], (out.var + out.mean**2)[0, 0]], [0.367879, 0.537869], atol=3e-4
    )
    assert out.log_likelihood == 0


@pytest.mark.parametrize("method", [jf.GridFilter(241, (-3, 3)), jf.SpectralFilter(64, 0, 0.35)])
def test_a_sensor_that_changes_in_time(method):
    found = final(method, diffusions.changing_sensor(), 200)
    assert_allclose(found[::2], diffusions.CHANGING_SENSOR, atol=5e-4)


@pytest.mark.parametrize("method", [jf.GridFilter(201, (-5, 7)), jf.SpectralFilter()])
def test_a_drift_that_changes_within_a_gap(method):
    dynamics = jf.SDE(lambda x, t, u: 3 * t**2 + 0 * x, 1.0, dt=0.02)
    out = jf.filter(method, jf.Model(jf.Gaussian(0, 0.5), dynamics, UNSEEN), **NOTHING)
    assert_allclose([out.mean[0, 0], out.var[0, 0]], [1, 1.5], atol=1e-3)


def test_a_long_gap_keeps_the_density_positive_and_finds_the_stationary_law():
    out = jf.filter(
        jf.GridFilter(201, (-3, 3)),
        jf.zoo.double_well(dt=100),
        [np.nan],
        ts=[50.0],
        save=jf.Save(beliefs=True),
    )
    (x,), (density,) = out.beliefs.axes[0], out.beliefs.density
    expected = np.exp((x**2 - x**4 / 2) / 0.64)
    assert density.min() >= 0
    assert_allclose(density, expected / np.trapezoid(expected, x), atol=2e-3)


def test_an_angle_wraps_around_the_grid():
    dynamics = jf.LinearSDE([0.0, -1.0], [[0.6, 0.0], [0.3, 0.7]], offset=[2.0, 0.0], angles=(0,))
    model = jf.Model(jf.Gaussian([2.5, 0.0], 0.2), dynamics, UNSEEN)
    out = jf.filter(jf.GridFilter((90, 81), (-4, 4)), model, **NOTHING, save=jf.Save(cov=True))
    exact = jf.filter(
        jf.Kalman(),
        jf.Model(model.prior, dynamics, jf.LinearObservation([[1, 0]], 1)),
        **NOTHING,
        save=jf.Save(cov=True),
    )
    assert_allclose(out.mean, exact.mean, atol=2e-3)
    assert_allclose(out.cov, exact.cov, atol=2e-3)


def test_every_kind_of_prior_reaches_the_grid(key):
    x = np.linspace(0, 1, 6)
    for prior, mean, var, tolerance in [
        (jf.Gaussian(0.313, 0.0), 0.313, 0.0, 1e-3),
        (jf.Particles([-1.0, 2.013], np.log([0.75, 0.25])), -0.24675, 1.70216, 1e-3),
        (jf.GridDensity(x, x), 2 / 3, 1 / 18, 1e-2),
        (distributions.Uniform(-1.0, 2.0), 0.5, 0.75, 2e-2),
    ]:
        model = jf.Model(prior, jf.LinearSDE(0.0, 1.0), UNSEEN)
        out = jf.filter(jf.GridFilter(801, (-8, 8)), model, **NOTHING, key=key)
        assert_allclose([out.mean[0, 0], out.var[0, 0]], [mean, var + 1], atol=tolerance)


def test_mass_at_the_edge_and_a_density_between_the_nodes_have_a_status():
    def status(bounds, **settings):
        return jf.filter(
            jf.GridFilter(101, bounds), jf.zoo.benes(**settings), **path(200), throw=False
        ).status

    assert status((-8, 8)) == jf.Status.OK
    assert status((-3, 3)) == jf.Status.AT_BOUNDARY
    assert status((-8, 8), prior_mean=1e3) == jf.Status.AT_BOUNDARY
    assert status((-8, 8), noise_variance=1e-5) == jf.Status.UNRESOLVED
    unset = jf.filter(jf.GridFilter(blur=np.nan), jf.zoo.benes(), **path(200), throw=False)
    assert unset.status == jf.Status.INVALID_SETTING
    assert jax.jit(status)(jnp.array([8.0, -8.0])) == jf.Status.INVALID_SETTING


@pytest.mark.parametrize(
    ("method", "status"),
    [(jf.GridFilter(61, [[-3, 3], [-2, 2]]), "AT_BOUNDARY"), (jf.SpectralFilter(12), "UNRESOLVED")],
)
def test_leaving_the_nodes_within_a_gap_and_coming_back_has_a_status(method, status):
    dynamics = jf.LinearSDE([[-1.0, 30.0], [0.0, -1.0]], [0.5, 0.0])
    model = jf.Model(jf.Gaussian([0.0, 0.5], [0.1, 0.01]), dynamics, UNSEEN)
    with pytest.raises(jf.FilterError, match=status):
        jf.filter(method, model, [np.nan], ts=[12.0], t0=0.0)


def test_noise_too_correlated_for_the_grid_has_a_status():
    model = jf.Model(
        jf.Gaussian([0, 0], 0.3), jf.LinearSDE(-1.0, [[1.0, 0.0], [0.45, 0.1]]), UNSEEN
    )
    run = jax.jit(lambda bounds: jf.filter(jf.GridFilter(41, bounds), model, **NOTHING).status)
    assert run(np.array([[-4.0, 4], [-4, 4]])) == jf.Status.SKEWED_GRID
    assert run(np.array([[-6.0, 6], [-2.8, 2.8]])) == jf.Status.OK


def test_a_slow_shrink_below_the_spacing_has_a_status():
    model = jf.Model(jf.Gaussian(0, 1), jf.LinearSDE(0, 0), jf.LinearObservation(1, 2000))
    out = jf.filter(jf.GridFilter(17, (-8, 8)), model, np.zeros(8000), throw=False)
    assert out.status == jf.Status.UNRESOLVED
    # The variance is 1 / (1 + k / 2000), and the grid's falls to ¼ a little sooner.
    assert 4500 < out.failed_at < 6000


def test_an_unresolved_series_has_a_status():
    def status(**settings):
        return jf.filter(
            jf.SpectralFilter(32), jf.zoo.benes(**settings), **path(200), throw=False
        ).status

    assert status() == jf.Status.OK
    assert status(noise_variance=1e-4) == jf.Status.UNRESOLVED
    assert status(diffusion=3.0) == jf.Status.UNRESOLVED
    assert status(prior_variance=0.0) == jf.Status.DEGENERATE


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (jf.GridFilter((9, 9)), "`n` must be one number or 1"),
        (jf.GridFilter(10**9), "33,554,432 nodes"),
        (jf.GridFilter(9, (1, 2, 3)), "`bounds` must have shape"),
        (jf.SpectralFilter(10**4), "at most 256"),
    ],
)
def test_settings_that_cannot_work_are_refused(method, message):
    with pytest.raises(ValueError, match=message):
        jf.filter(method, jf.Model(jf.Gaussian(0, 1), jf.LinearSDE(0, 1), SENSOR), [0.1])


def test_diffusion_that_the_grid_adds_is_measured():
    model = jf.Model(jf.Gaussian(0, 0.25), jf.LinearSDE(0.0, 0.01, offset=1.0), UNSEEN)
    out = jf.filter(jf.GridFilter(401, (-4, 6)), model, **NOTHING)
    assert_allclose(out.diagnostics["blur"], 1 - 0.2501 / out.var[:, 0], rtol=0.1)
    with pytest.raises(jf.FilterError, match="BLURRED"):
        jf.filter(jf.GridFilter(401, (-20, 20)), model, **NOTHING)


@pytest.mark.parametrize("method", [jf.GridFilter(401, (-8, 8)), jf.SpectralFilter(48, 0, 1)])
def test_a_far_mode_of_the_prior_is_not_dropped(method):
    x = np.linspace(-6, 26, 321)
    prior = jf.GridDensity(x, np.exp(-(x**2) / 2) + 0.01 * np.exp(-((x - 20) ** 2) / 2))
    with pytest.raises(jf.FilterError, match="AT_BOUNDARY|UNRESOLVED"):
        jf.filter(method, jf.Model(prior, jf.LinearSDE(0, 1), SENSOR), [0.0], ts=[0.01])


@pytest.mark.parametrize("method", [jf.GridFilter(), jf.SpectralFilter()])
def test_resuming_under_another_model_keeps_the_nodes(method):
    first = jf.Model(jf.Gaussian(0, 0.3), jf.LinearSDE(-1, 0.7), SENSOR)
    second = jf.Model(jf.Gaussian(0.7, 0.1), jf.LinearSDE(-1, 1.0), SENSOR)
    ys, ts = np.full(50, 0.02), 0.02 * np.arange(1, 51)

    def end(method):
        state = jf.filter(method, first, ys, ts=ts).state
        out = jf.filter(method, second, ys, ts=1 + ts, state=state)
        return out.mean[-1, 0], out.var[-1, 0], out.log_likelihood

    assert_allclose(end(method), end(jf.KalmanBucy()), atol=1e-3)
