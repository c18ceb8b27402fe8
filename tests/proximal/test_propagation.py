"""Uncertainty carried forward without data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_lowers
from scipy import linalg, stats

import jaxfilter as jf

MARS, BELIEFS = jf.zoo.mars_entry(), jf.Save(beliefs=True)
DEGREES = np.array([1, 1, 180 / np.pi])


def test_the_nominal_entry_and_its_density():
    def end(start):
        model = jf.zoo.mars_entry(prior_mean=start)
        law = jf.propagate(jf.Liouville(order=1), model, [0, 200], save=BELIEFS).beliefs
        return law.points[1, 0], (law.points[1, 0], jnp.diff(law.log_density[:, 0])[0])

    jacobian, (state, gain) = jax.jacfwd(end, has_aux=True)(MARS.prior.mean)
    assert_allclose([*state * DEGREES, gain], [8976.509, 434.2318, -18.38705, 5.436492], rtol=1e-6)
    assert_allclose(gain + np.log(np.linalg.det(jacobian)), 0, atol=1e-6)


def test_the_dispersion_of_the_entry(key):
    out = jf.propagate(jf.Liouville(order=7), MARS, [200])
    assert_allclose(out.mean[0] * DEGREES, [8990.2, 435.43, -18.406], rtol=1e-3)
    assert_allclose(out.var[0] ** 0.5 * DEGREES, [854.6, 24.61, 1.4745], rtol=1e-3)
    sampled = jf.propagate(jf.Liouville(4000), MARS, [200], key=key)
    assert np.all(np.abs(sampled.mean - out.mean) < 4 * (out.var / 4000) ** 0.5)
    assert_allclose(jf.propagate(jf.ProximalGaussian(), MARS, [200]).var, out.var, rtol=0.1)


def test_a_linear_flow_carries_the_gaussian_density(key):
    matrix = np.array([[0.1, 1], [-2, -0.7]])
    system = jf.Gaussian([1.0, 0], [0.5, 2]), jf.SDE(lambda x, t, u: u * matrix @ x, dt=0.01)
    out = jf.propagate(jf.Liouville(50), system, [1.5], inputs=[2.0], key=key, save=BELIEFS)
    flow = linalg.expm(3 * matrix)
    exact = stats.multivariate_normal(flow[:, 0], flow @ np.diag([0.5, 2]) @ flow.T)
    assert_allclose(out.beliefs.log_density[0], exact.logpdf(out.beliefs.points[0]), atol=1e-6)


def test_discrete_time_and_chains():
    walk = jf.propagate(jf.Kalman(), (jf.Gaussian(0, 1), jf.LinearDynamics(1, 2)), 3)
    assert_allclose(walk.var[:, 0], [1, 3, 5])
    chain = jf.zoo.hidden_markov([[-1.0, 1], [1, -1]], [0, 1], [1, 0])
    assert_allclose(jf.propagate(jf.Wonham(), chain, [0.5]).probs[0, 1], (1 - np.exp(-1)) / 2)


def test_what_liouville_cannot_do_is_refused():
    with pytest.raises(TypeError, match="needs an ODE"):
        jf.propagate(jf.Liouville(order=2), jf.zoo.double_well(), [1])
    with pytest.raises(jf.FilterError, match="TAKES_NO_DATA"):
        jf.filter(jf.Liouville(order=2), MARS, [1e5])
    with pytest.raises(jf.FilterError, match="DEGENERATE"):
        jf.propagate(jf.Liouville(order=2), jf.zoo.mars_entry(prior_std=[0, 1, 1e-3]), [1])


def test_liouville_keeps_the_contract_of_a_method():
    def run(rate, ts, **options):
        system = jf.Gaussian(1.0, 0.25), jf.SDE(lambda x, t, u: -rate * x, dt=0.01)
        return jf.propagate(jf.Liouville(order=3), system, ts, **options)

    def summary(rate):
        out = run(rate, [0.5, 1.0])
        return jnp.stack([out.mean[-1, 0], out.state.carry.log_density[1]])

    rates = np.array([0.5, 2.0, np.nan])
    slopes = jax.jit(jax.vmap(jax.jacrev(summary)))(rates)
    assert_allclose(slopes[:2], np.c_[-np.exp(-rates[:2]), [1, 1]], rtol=1e-3)
    assert jax.vmap(lambda rate: run(rate, [1.0]).status)(rates).tolist() == [0, 0, 1]
    resumed = run(2.0, [1.0], state=run(2.0, [0.5]).state)
    assert_allclose(resumed.mean[0, 0], summary(2.0)[0], rtol=1e-12)
    with jax.enable_x64(False):
        assert_lowers(jax.jacrev(summary), np.float32(1))
