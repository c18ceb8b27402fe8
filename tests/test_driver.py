import logging
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import noise_data, random_walk

import jaxfilter as jf

YS = noise_data(0, 23, 1)


def kalman(model, ys, **options):
    return jf.filter(jf.Kalman(), model, ys, **options)


@pytest.mark.parametrize("every", [2, 5, 11, 40])
@pytest.mark.parametrize("method", [jf.Kalman(), jf.ParticleFilter(20)], ids=["Kalman", "particle"])
def test_every_thins_what_is_saved(key, method, every):
    def run(every):
        save = jf.Save(cov=True, beliefs=True, fn=lambda b: b.expect(jnp.square), every=every)
        return jf.filter(method, random_walk(), YS, key=key, save=save)

    full, thin = run(1), run(every)
    for name in ("mean", "var", "cov", "saved"):
        assert_allclose(getattr(thin, name), getattr(full, name)[::every], atol=1e-12)
    assert_allclose(thin.beliefs.mean, thin.mean)
    assert_allclose(full.saved, full.var + full.mean**2)
    assert_allclose(thin.log_likelihoods, full.log_likelihoods)


def test_by_default_nothing_large_is_kept(key):
    out = jf.filter(jf.ParticleFilter(1000), random_walk(), YS, key=key)
    assert (out.cov, out.beliefs, out.saved, out.probs) == (None,) * 4
    assert max(leaf.size for leaf in jax.tree.leaves(out)) == 1000


@pytest.mark.parametrize("every", [1, 4])
def test_progress_changes_nothing_but_the_bar(key, capsys, every):
    arguments = jf.ParticleFilter(20), random_walk(), noise_data(0, 131, 1)
    plain, shown = (
        jf.filter(*arguments, key=key, save=jf.Save(every=every), progress=p) for p in (False, True)
    )
    assert "131/131" in capsys.readouterr().err
    assert_allclose(shown.mean, plain.mean, atol=1e-12)
    assert_allclose(shown.log_likelihood, plain.log_likelihood)
    assert shown.state.rows == 131
    traced = jax.jit(lambda: jf.filter(*arguments, key=key, progress=True).log_likelihood)
    assert_allclose(traced(), plain.log_likelihood)


def test_new_values_do_not_recompile(key, caplog):
    def run(value):
        model = jf.zoo.stochastic_volatility(scale=value)
        method = jf.ParticleFilter(10, threshold=value)
        jf.filter(method, model, value * YS, ts=value * np.arange(23), t0=-value, key=key)

    run(0.3)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        run(0.4)
    assert caplog.messages == []


def test_a_failure_raises_or_is_carried_and_persists():
    ys = np.array([1.0, 2.0, np.inf, 1.0])
    with pytest.raises(jf.FilterError, match="INFINITE_OBSERVATION at row 2") as caught:
        kalman(random_walk(), ys)
    assert (caught.value.status, caught.value.row) == (jf.Status.INFINITE_OBSERVATION, 2)
    out = kalman(random_walk(), ys, throw=False)
    assert_allclose(out.mean[:2], kalman(random_walk(), ys[:2]).mean)
    assert np.isnan(out.log_likelihoods[2:]).all()
    assert "infinite" in out.message
    later = kalman(random_walk(), [1.0], state=out.state, throw=False)
    assert (later.status, later.failed_at) == (out.status, 2)
    assert np.isnan(later.mean).all()


def test_the_cause_is_found_in_a_coefficient_that_varies():
    dynamics = jf.LinearDynamics(1.0, lambda t, u: 1.5 - t)
    model = jf.Model(jf.Gaussian(0, 1), dynamics, jf.LinearObservation(1, 1))
    with pytest.raises(jf.FilterError, match="INVALID_COVARIANCE at row 3"):
        kalman(model, YS)


@pytest.mark.parametrize("cov", [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [1, -1], np.nan])
@pytest.mark.parametrize("part", range(3))
def test_invalid_covariances(part, cov):
    covs = [cov if i == part else np.eye(2) for i in range(3)]
    model = jf.Model(
        jf.Gaussian([0, 0], covs[0]),
        jf.LinearDynamics(1, covs[1]),
        jf.LinearObservation(1, covs[2]),
    )
    with pytest.raises(jf.FilterError, match="INVALID_COVARIANCE"):
        kalman(model, np.zeros((2, 2)))


def test_overflow_is_a_failure():
    model = jf.Model(jf.Gaussian(0, 1), jf.LinearDynamics(1e100, 1), jf.LinearObservation(1, 1))
    with pytest.raises(jf.FilterError, match="NOT_FINITE at row 2"):
        kalman(model, [0, np.nan, np.nan])


def test_float32_refuses_data_whose_rounding_rivals_the_noise(float32, key):
    with pytest.raises(jf.FilterError, match="jax_enable_x64"):
        kalman(jf.zoo.local_level(1, 1, 1e9, 1), 1e9 + YS)
    with pytest.raises(jf.FilterError, match="LOW_PRECISION"):
        jf.filter(jf.ParticleFilter(5), jf.zoo.stochastic_volatility(40.0), 1e9 + YS, key=key)
    assert kalman(jf.zoo.local_level(1, 1e-12, 100, 1), 100 + YS).status == 0


def test_ordinary_containers_of_data():
    expected = kalman(random_walk(), [1.0, np.nan, 2.0]).log_likelihood
    for ys in [
        [1, None, 2],
        np.ma.array([1, 99, 2], mask=[0, 1, 0]),
        pd.Series([1.0, np.nan, 2.0], index=[7, 8, 9]),
        pd.DataFrame({"y": [1.0, np.nan, 2.0]}),
    ]:
        assert kalman(random_walk(), ys).log_likelihood == expected


SV = jf.zoo.stochastic_volatility


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda k: kalman(random_walk(), np.zeros((5, 2))),
            ValueError,
            r"`ys` must have shape \(T, 1\)",
        ),
        (lambda k: kalman(random_walk(), np.zeros((2, 5, 1))), ValueError, "vmap"),
        (lambda k: kalman(random_walk(), []), ValueError, "empty"),
        (lambda k: kalman(random_walk(), ["a"]), TypeError, "`ys`"),
        (lambda k: kalman(random_walk(), YS, ts=[1, 2]), ValueError, "`ts`"),
        (lambda k: kalman(random_walk(), YS, inputs=[1, 2]), ValueError, "`inputs`"),
        (lambda k: kalman(SV(), YS), TypeError, "Likelihood.*ParticleFilter"),
        (
            lambda k: kalman(jf.zoo.lorenz96(4), np.zeros((2, 4))),
            TypeError,
            "dynamics.*ParticleFilter",
        ),
        (lambda k: jf.filter(jf.EnKF(5), SV(), YS, key=k), TypeError, "ParticleFilter"),
        (lambda k: jf.filter(jf.EnKF(5), jf.zoo.local_level(), YS, key=k), TypeError, "Kalman"),
        (lambda k: jf.filter(jf.EnKF(5), random_walk(), YS), TypeError, "key="),
        (lambda k: jf.filter(jf.EnKF(5), random_walk(), YS, key=0), TypeError, "`key`"),
        (lambda k: jf.filter(jf.Kalman, random_walk(), YS), TypeError, "`method`"),
        (lambda k: jf.EnKF(1), ValueError, "`n`"),
        (lambda k: jf.LinearDynamics(np.zeros((5, 2, 2)), 1), ValueError, r"function of \(t, u\)"),
    ],
)
def test_mistakes_are_named(key, call, error, words):
    with pytest.raises(error, match=words):
        call(key)


def test_a_state_from_another_method_is_refused(key):
    state = jf.filter(jf.EnKF(5), random_walk(), YS, key=key).state
    for method in (jf.EnKF(6), jf.Kalman()):
        with pytest.raises(ValueError, match="`state` comes from another"):
            jf.filter(method, random_walk(), YS, state=state)


def test_state_passes_through_scan():
    def step(state, y):
        out = kalman(random_walk(), y[None], state=state)
        return out.state, out.mean[0]

    _, means = jax.lax.scan(step, kalman(random_walk(), YS[:1]).state, YS[1:])
    assert_allclose(means, kalman(random_walk(), YS).mean[1:])


class RunningMean(jf.AbstractFilter):
    def init(self, model, key=None):
        return jnp.zeros(1), jnp.zeros(())

    def step(self, model, carry, row, key=None):
        total, count = carry[0] + row.y, carry[1] + 1
        return (total, count), jf.Info(0.0, diagnostics={"count": count})

    def belief(self, carry):
        return jf.Gaussian(carry[0] / carry[1], 1 / carry[1])


def test_a_users_method_gets_the_whole_driver():
    first = jf.filter(RunningMean(), random_walk(), YS[:9], save=jf.Save(every=4), progress=True)
    assert_allclose(first.mean[:, 0], [YS[:k].mean() for k in (1, 5, 9)])
    rest = jf.filter(RunningMean(), random_walk(), YS[9:], state=first.state)
    assert rest.diagnostics["count"][-1] == 23
    with pytest.raises(jf.FilterError, match="NOT_FINITE at row 23"):
        jf.filter(RunningMean(), random_walk(), [np.nan], state=rest.state)


def test_importing_loads_only_the_core_and_changes_no_setting():
    script = """
import sys, warnings, jax
before = dict(jax.config.values)
import jaxfilter
assert before.items() <= jax.config.values.items()
assert not {"xarray", "pandas", "matplotlib", "typer", "pydantic"} & set(sys.modules)
assert not jax.live_arrays()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
