"""The loops that are tuned for accelerators give the answers of those tuned for a CPU."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfilter as jf


@pytest.fixture
def both_ways(monkeypatch):
    def run(fn, backend):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        jax.clear_caches()
        return jax.jit(fn)()

    return lambda fn: (run(fn, "cpu"), run(fn, "gpu"))


def test_a_grid_and_its_gradient(both_ways):
    def variance(noise):
        prior, sensor = jf.Gaussian(1.0, 0.25), jf.LinearObservation(1.0, 1.0)
        model, method = (
            jf.Model(prior, jf.LinearSDE(-1.0, noise), sensor),
            jf.GridFilter(61, (-5, 5)),
        )
        return jf.filter(method, model, np.array([0.3, 0.1]), ts=[0.01, 1.0], t0=0.0).var.sum()

    assert_allclose(*both_ways(lambda: jax.value_and_grad(variance)(1.0)), rtol=1e-10)


def test_independent_draws(both_ways, key):
    assert_array_equal(*both_ways(lambda: jf.resampling.multinomial(key, np.sin(np.arange(300.0)))))
