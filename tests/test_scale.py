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
