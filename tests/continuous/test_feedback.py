"""The feedback particle filter, its gains, and the ensemble Kalman-Bucy filters."""

from types import SimpleNamespace

import diffusions
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diffusions import B1, L2, PLANE, final, line, path, plane, repeated, rms
from numpy.testing import assert_allclose
from scipy.stats import norm

import jaxfilter as jf


def two_mode_gain(x):
    """χ′ for ½ N(±1, 0.2) and h = x."""
    left, right = norm(-1, 0.2**0.5), norm(1, 0.2**0.5)
    return 0.2 + (left.cdf(x) - right.cdf(x)) / (left.pdf(x) + right.pdf(x))


class BenesGain(jf.AbstractGain):
    """Poisson's equation by quadrature, under the law of `line()` that has the samples' moments."""

    def solver(self, members):
        x, law = members[0], jf.TiltedGaussian(0.0, 0.5, line().prior.potential)

        def match(_, base):
            def gap(base):
                law_at = jf.TiltedGaussian(base[0], base[1], law.potential)
                return jnp.array([law_at.mean[0] - x.mean(), law_at.var[0] - x.var()])

            return base - jnp.linalg.solve(jax.jacfwd(gap)(base), gap(base))

        law = jf.TiltedGaussian(
            *jax.lax.fori_loop(0, 5, match, jnp.array([0.0, 0.5])), law.potential
        )
        grid = law.base.mean[0] + jnp.linspace(-6, 6, 1201) * law.base.var[0] ** 0.5 * 1.2
        density, order = jnp.exp(jax.vmap(law.log_prob)(grid)), jnp.argsort(x[:2000])

        def solve(values, at):
            h = jnp.interp(grid, x[order], values[0, order], "extrapolate", "extrapolate")
            flux = (h - (h * density).sum() / density.sum()) * density
            gain = -(jnp.cumsum(flux) - flux / 2) * (grid[1] - grid[0]) / density
            return jnp.interp(x if at is None else at[0], grid, gain)[None, None]

        return solve


def test_better_gains_have_smaller_errors():
    assert_allclose(two_mode_gain(np.array([0, 1])), [6.855198647, 0.760469336], atol=1e-8)
    rng = np.random.default_rng(0)
    samples = rng.choice([-1, 1], (30, 200)) + 0.2**0.5 * rng.normal(size=(30, 200))
    errors = [
        rms(
            (
                jax.vmap(lambda x, gain=gain: gain(x, x))(samples)[..., 0] - two_mode_gain(samples)
            ).ravel()
        )
        for gain in (jf.ConstantGain(), jf.GalerkinGain(5), jf.DiffusionMapGain(0.1))
    ]
    assert errors[0] > errors[1] > errors[2]
    assert_allclose(errors[0], 1.21, rtol=0.15)


def test_a_galerkin_gain_is_exact_where_its_basis_holds_the_solution(key):
    # For N(0, 1) and h = x², χ = x² / 2.
    x = jax.random.normal(key, (200_000,))
    gains = jf.GalerkinGain(basis=lambda x: jnp.append(x, x**2))(x, x**2)
    assert rms(gains[:, 0] - x) < 0.02
    assert_allclose(jf.GalerkinGain(1)(x, x**3), jf.ConstantGain()(x, x**3), rtol=1e-9)


@pytest.mark.exhaustive
def test_with_the_exact_gain_only_the_pathwise_scheme_takes_a_smooth_path(key):
    def error(pathwise, zigzag):
        method = jf.FeedbackParticleFilter(40_000, BenesGain(), pathwise)
        return abs(final(method, line(), 200, zigzag=zigzag, key=key)[0] - B1[0])

    right = max(error(False, True), error(True, True), error(True, False))
    assert right < 0.03 < error(False, False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("pathwise", [True, False])
@pytest.mark.parametrize(
    ("gain", "n", "runs", "bias", "tolerance"),
    [
        (jf.ConstantGain(), 1000, 20, -0.36, 0.05),
        (jf.GalerkinGain(), 1000, 20, -0.16, 0.05),
        (jf.DiffusionMapGain(0.1), 200, 12, 0.0, 0.15),
    ],
    ids=["constant", "Galerkin", "diffusion map"],
)
def test_the_bias_that_each_gain_leaves_in_the_variance(gain, n, runs, bias, tolerance, pathwise):
    found = repeated(jf.FeedbackParticleFilter(n, gain, pathwise), line(), 100, runs, zigzag=True)
    assert found[:, 1].mean() - B1[1] == pytest.approx(bias, abs=tolerance)


@pytest.mark.exhaustive
def test_the_cubic_gain_in_the_plane_on_a_brownian_path(key):
    data = path(100, 2) | {"ys": jf.simulate(plane(), ts=path(100)["ts"], key=key)[1]}
    exact = final(jf.Benes(), plane(), 100, data=data)[:2]
    found = repeated(jf.FeedbackParticleFilter(2000), plane(), 100, 20, data=data)[:, :2]
    assert rms(found - exact).max() < 0.06


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "gain", [jf.GalerkinGain(), jf.DiffusionMapGain()], ids=["Galerkin", "map"]
)
def test_no_particle_runs_away_over_many_changes_of_well(gain, key):
    model, ts = jf.zoo.benes(2.0, pull=1.5, dt=0.02), 0.02 * np.arange(1, 1501)
    _, ys = jf.simulate(model, ts=ts, key=key)
    exact = jf.filter(jf.GridFilter(301, (-7, 7)), model, ys, ts=ts)
    out = jf.filter(jf.FeedbackParticleFilter(400, gain), model, ys, ts=ts, key=key)
    assert rms(out.var / exact.var - 1) < 0.2


@pytest.mark.parametrize("form", [jf.PerturbedForm(), jf.SquareRootForm()])
def test_ensembles_reach_kalman_bucy(form):
    found = repeated(jf.EnsembleKalmanBucy(1000, form), diffusions.linear(), 100, 40)
    assert rms(found - L2).max() < 0.04


@pytest.mark.exhaustive
def test_the_ensemble_error_falls_as_the_root_of_n_uniformly_in_time(key):
    model, ts = diffusions.linear(), 0.02 * np.arange(1, 2001)
    _, ys = jf.simulate(model, ts=ts, key=key)
    exact = jf.filter(jf.KalmanBucy(), model, ys, ts=ts).mean

    def errors(n):
        run = jax.vmap(
            lambda key: jf.filter(jf.EnsembleKalmanBucy(n), model, ys, ts=ts, key=key).mean
        )
        return rms(
            (run(jax.random.split(key, 12)) - exact)[..., 0]
            .reshape(12, 4, 500)
            .transpose(0, 2, 1)
            .reshape(-1, 4)
        )

    few, many = errors(50), errors(800)
    assert_allclose(np.log(few / many) / np.log(16), 0.5, atol=0.1)
    assert many[-1] < 1.5 * many[0]


def test_three_transported_members_follow_kalman_bucy_at_second_order(key):
    angles = 2 * np.pi * np.arange(3) / 3
    members = PLANE.mean + 0.4**0.5 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    model = diffusions.linear()
    model = jf.Model(jf.Particles(members), model.dynamics, model.observation)
    method = jf.EnsembleKalmanBucy(3, jf.TransportForm())
    coarse, fine = (
        np.abs(final(method, model, n, key=key) - np.array(L2)).max() for n in (100, 200)
    )
    assert coarse < 2 * 1.7e-3
    assert coarse / fine == pytest.approx(4, abs=0.2)


def test_transport_needs_an_ensemble_of_full_rank(key):
    known = diffusions.linear(SimpleNamespace(**vars(PLANE) | {"cov": np.array([0.3, 0.0])}))
    with pytest.raises(jf.FilterError, match="DEGENERATE"):
        jf.filter(jf.EnsembleKalmanBucy(3, jf.TransportForm()), known, **path(100, 2), key=key)
    with pytest.raises(ValueError, match="more members than the 2"):
        jf.filter(jf.EnsembleKalmanBucy(2, jf.TransportForm()), known, **path(100, 2), key=key)


def test_a_large_ensemble_state_forms_no_covariance(key):
    observation = jf.Increments(jf.LinearObservation(1.0, 1.0))
    model = jf.Model(
        jf.Gaussian(np.zeros(3001), 1.0), jf.SDE(lambda x, t, u: -x, 1.0, dt=1.0), observation
    )
    run = jax.jit(lambda ys: jf.filter(jf.EnsembleKalmanBucy(10), model, ys, key=key).mean)
    assert "3001x3001" not in run.lower(np.zeros((2, 3001))).as_text()
