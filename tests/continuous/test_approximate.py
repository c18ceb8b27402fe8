"""Filters that close the moment equations, or project on a family."""

import diffusions
import jax.numpy as jnp
import numpy as np
import pytest
from diffusions import B1, PLANE, final, line, path, plane
from numpy.testing import assert_allclose

import jaxfilter as jf

QUARTIC = [0.177906, 0.974418]


@pytest.mark.parametrize(
    ("method", "expected", "tolerance"),
    [
        (jf.ExtendedKalmanBucy(), [0.410817, 0.727089], 1e-5),
        (jf.FittedBenes(), [0.174127, 0.972210], 1e-4),
        (jf.AssumedDensityFilter(), [0.165060, 0.816551], 1e-4),
        (jf.ProjectionFilter(degree=2), [0.165060, 0.816551], 1e-4),
        (jf.ProjectionFilter(), QUARTIC, 1e-4),
        (jf.ProjectionFilter(statistics=lambda x: x[0] ** jnp.arange(1, 5)), QUARTIC, 1e-4),
    ],
    ids=["extended", "fitted", "assumed", "quadratic", "quartic", "own statistics"],
)
def test_the_double_well_on_smooth_and_rough_paths(method, expected, tolerance):
    for zigzag, allowed in [(False, tolerance), (True, 1e-3)]:
        assert_allclose(final(method, line(0.5), 2000, zigzag=zigzag)[:2], expected, atol=allowed)


def test_the_fit_is_exact_inside_the_family():
    assert_allclose(final(jf.FittedBenes(), line(), 2000), B1, atol=1e-6)


def test_the_ito_form_needs_a_rough_path():
    model = plane(jf.NonlinearObservation(lambda x, t, u: PLANE.H @ x + 0.2 * x**2, PLANE.R))
    ito, expected = jf.AssumedDensityFilter(pathwise=False), [0.08971, -0.11393]
    assert_allclose(final(jf.AssumedDensityFilter(), model, 4000)[:2], expected, atol=1e-3)
    assert_allclose(final(ito, model, 4000, zigzag=True)[:2], expected, atol=1e-3)
    assert np.abs(final(ito, model, 4000)[:2] - np.array(expected)).max() > 0.02


def test_steps_within_a_row_converge_at_fourth_order():
    def end(dt):
        return jf.filter(
            jf.ExtendedKalmanBucy(),
            jf.zoo.double_well(prior_mean=0.5, noise_variance=50, dt=dt),
            [0.3],
        ).mean[0, 0]

    coarse, medium, fine = end(1 / 20), end(1 / 40), end(1 / 64)
    assert np.log2((coarse - fine) / (medium - fine)) == pytest.approx(4.2, abs=0.4)


@pytest.mark.parametrize("method", [jf.ExtendedKalmanBucy(), jf.AssumedDensityFilter()])
def test_a_vague_prior_and_a_sharp_sensor_at_irregular_times(method):
    model = jf.Model(
        jf.Gaussian([0.0, 0.0], 1e6),
        jf.LinearSDE([[0.0, 1.0], [-4.0, -0.1]], [0.0, 0.5]),
        jf.LinearObservation([[1.0, 1.0]], 1e-2),
    )
    data = {"ys": [30.0, 3.0, np.nan, -20.0], "ts": [0.0, 0.4, 0.41, 7.0]}
    out, exact = (jf.filter(each, model, **data) for each in (method, jf.Kalman()))
    assert_allclose((out.mean - exact.mean) / exact.var**0.5, 0, atol=0.03)
    assert_allclose(out.var, exact.var, rtol=2e-3)
    assert_allclose(out.log_likelihood, exact.log_likelihood, rtol=1e-3)


@pytest.mark.parametrize("method", [jf.ExtendedKalmanBucy(), jf.AssumedDensityFilter()])
def test_a_known_start_with_noise_in_one_component(method):
    dynamics = jf.LinearSDE(np.eye(3, k=1), [0.0, 0.0, 1.0])
    observation = jf.Increments(jf.LinearObservation([[1.0, 0.0, 0.0]], 0.1))
    model = jf.Model(jf.Gaussian(np.zeros(3), 0.0), dynamics, observation)
    assert_allclose(
        final(method, model, 50, data=path(50)),
        final(jf.KalmanBucy(), model, 50, data=path(50)),
        atol=1e-5,
    )


def test_the_projection_filter_names_its_failures():
    def status(model, n=100):
        return jf.filter(jf.ProjectionFilter(), model, np.full(n, np.nan), throw=False).status

    assert status(jf.zoo.double_well()) == jf.Status.OK
    assert status(jf.zoo.double_well(prior_variance=0.0)) == jf.Status.DEGENERATE
    # Noise that grows with the state makes tails that no quartic can follow.
    heavy = jf.SDE(lambda x, t, u: -x, lambda x, t, u: jnp.sqrt(1 + x**2), dt=0.01)
    assert (
        status(jf.Model(jf.Gaussian(0, 1), heavy, diffusions.SENSOR)) == jf.Status.NOT_NORMALISABLE
    )


def test_a_row_that_cannot_be_followed_has_a_status():
    out = jf.filter(
        jf.AssumedDensityFilter(), diffusions.linear(increments=False), [[1e7, 0.0]], throw=False
    )
    assert out.status == jf.Status.TOO_STIFF
