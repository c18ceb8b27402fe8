"""Memory and statistics at full size."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from oracles import assert_mean_near, random_walk

import jaxfilter as jf

pytestmark = pytest.mark.heavy


def peak_bytes(call):
    script = f"""
import jax, jaxfilter as jf, numpy as np
from benchmarks.measure import peak_bytes
key, model = jax.random.key(0), jf.zoo.stochastic_volatility()
def total(model, n, length):
    _, ys = jf.simulate(jf.zoo.stochastic_volatility(), length, key=key)
    return jf.filter(jf.ParticleFilter(n), model, ys, key=key).log_likelihood
def follow(method, size, length=1000):
    drift, sensor = lambda x, t, u: x - x**3, jf.Increments(jf.LinearObservation(1.0, 1.0))
    with jax.enable_x64(True):
        model = jf.Model(jf.Gaussian(np.zeros(size), 0.3), jf.SDE(drift, 0.8, dt=0.01), sensor)
        ts = 0.01 * np.arange(1, length + 1)
        return jf.filter(method, model, jf.simulate(model, ts, key=key)[1], ts=ts, key=key).mean
def constant_of(size):
    with jax.enable_x64(True):
        rates = np.random.default_rng(0).uniform(0, 2 / size, (size, size))
        rates -= np.diag(rates.sum(1))
        model = jf.zoo.hidden_markov(rates, np.linspace(-1, 1, size), np.full(size, 1 / size))
        return jax.value_and_grad(lambda m: jf.stability.poincare_constant(m, key=key).value)(model)
jax.block_until_ready({call})
print(peak_bytes())
"""
    return int(
        subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent.parent)
    )


def test_a_long_particle_filter_stays_under_a_gigabyte():
    assert peak_bytes("total(model, 10**5, 10**4)") < 1e9


def test_its_gradient_does_not_keep_every_cloud():
    # Keeping them would take 1.6 GB.
    assert peak_bytes("jax.grad(total)(model, 10**5, 2000)") < 1e9


@pytest.mark.parametrize("method", ["GridFilter(200, (-3, 3))", "BranchingFilter(10**5)"])
def test_a_thousand_steps_in_the_plane_stay_under_a_gigabyte(method):
    assert peak_bytes(f"follow(jf.{method}, 2)") < 1e9


def test_a_large_proximal_cloud_stays_under_a_gigabyte():
    # Its kernel would take 3.2 GB.
    assert peak_bytes("follow(jf.ProximalCloud(20_000), 2, 3)") < 1e9


def test_the_particle_score_on_a_long_series(key):
    _, ys = jf.simulate(random_walk(0.3), 100, key=key)

    def total(theta, method, key):
        return jf.filter(method, random_walk(*theta), ys, key=key).log_likelihood

    theta, method = np.array([0.6, 0.7]), jf.ParticleFilter(20_000)
    slopes = [jax.grad(total)(theta, method, k) for k in jax.random.split(key, 100)]
    assert_mean_near(slopes, jax.grad(total)(theta, jf.Kalman(), None))


def test_the_constant_of_fifty_states_and_its_gradient_stay_under_two_gigabytes():
    # Keeping every step's propagators would take 2.6 GB.
    assert peak_bytes("constant_of(50)") < 2e9


def test_a_thousand_chains_go_through_one_sweep(key):
    def trial(key, level):
        model = jf.zoo.hidden_markov(np.zeros((2, 2)), level * np.array([1, -1]), [0.5, 0.5])
        found = jf.stability.poincare_constant(model, key=key, paths=512)
        exact = jf.stability.closed_forms.two_static_states(level)
        return {"score": (found.value - exact) / found.standard_error}

    table = jf.sweep(trial, {"level": np.linspace(0.2, 2, 1000)}, key=key)
    assert np.all(np.abs(table["score"].values) < 4.5)
