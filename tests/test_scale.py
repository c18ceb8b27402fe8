"""Memory and statistics at full size."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from oracles import assert_mean_near, random_walk

import jaxfilter as jf

pytestmark = pytest.mark.heavy


def peak_bytes(call):
    script = f"""
import resource, sys, jax, jaxfilter as jf
key, model = jax.random.key(0), jf.zoo.stochastic_volatility()
def total(model, n, length):
    _, ys = jf.simulate(jf.zoo.stochastic_volatility(), length, key=key)
    return jf.filter(jf.ParticleFilter(n), model, ys, key=key).log_likelihood
jax.block_until_ready({call})
if sys.platform == "linux":
    # The usual counter starts from the peak of the parent process.
    print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    return int(subprocess.check_output([sys.executable, "-c", script]))


def test_a_long_particle_filter_stays_under_a_gigabyte():
    assert peak_bytes("total(model, 10**5, 10**4)") < 1e9


def test_its_gradient_does_not_keep_every_cloud():
    # Keeping them would take 1.6 GB.
    assert peak_bytes("jax.grad(total)(model, 10**5, 2000)") < 1e9


def test_the_particle_score_on_a_long_series(key):
    _, ys = jf.simulate(random_walk(0.3), 100, key=key)

    def total(theta, method, key):
        return jf.filter(method, random_walk(*theta), ys, key=key).log_likelihood

    theta, method = np.array([0.6, 0.7]), jf.ParticleFilter(20_000)
    slopes = [jax.grad(total)(theta, method, k) for k in jax.random.split(key, 100)]
    assert_mean_near(slopes, jax.grad(total)(theta, jf.Kalman(), None))
