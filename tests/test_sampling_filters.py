import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import (
    as_model,
    assert_mean_near,
    central_difference,
    enumerate_paths,
    joint_gaussian,
    noise_data,
    random_system,
    random_walk,
)
from scipy import linalg, stats

import jaxfilter as jf

KEYS = jax.random.split(jax.random.key(3), 200)


@given(st.integers(0, 10**6), st.sampled_from([1, 7, 50, 333]), st.floats(0, 30))
def test_systematic_offspring_are_the_shares_rounded(seed, n, spread):
    rng = np.random.default_rng(seed)
    log_weights = np.where(rng.random(50) < 0.2, -np.inf, spread * rng.normal(size=50))
    shares = n * np.array(jax.nn.softmax(log_weights))
    ancestors = jax.jit(jf.resampling.systematic, static_argnums=2)(
        KEYS[seed % 200], log_weights, n
    )
    counts = np.bincount(ancestors, minlength=50)
    assert np.all(np.abs(counts - shares) < 1 + 1e-6)
    assert not counts[shares == 0].any()


def test_systematic_is_unbiased():
    weights = np.array([0.05, 0.5, 0.0, 0.33, 0.12])
    ancestors = jax.vmap(lambda key: jf.resampling.systematic(key, jnp.log(weights)))(KEYS)
    assert_mean_near([np.bincount(row, minlength=5) for row in ancestors], 5 * weights)


@pytest.mark.parametrize("threshold", [0.0, 0.5, 1.0])
def test_likelihood_is_unbiased_with_few_particles(key, threshold):
    ys, method = [1, np.nan, 2, 0, 1], jf.ParticleFilter(8, threshold=threshold)
    exact = jf.filter(jf.Kalman(), random_walk(), ys).log_likelihood
    out = jax.vmap(lambda k: jf.filter(method, random_walk(), ys, key=k))(
        jax.random.split(key, 20_000)
    )
    assert_mean_near(np.exp(out.log_likelihood - exact), 1.0)
    assert np.array_equal(
        out.diagnostics["resampled"], (out.diagnostics["ess"] < 8 * threshold) | (threshold == 1)
    )


@pytest.mark.parametrize("method", [jf.ParticleFilter, jf.EnKF])
@pytest.mark.heavy
def test_error_falls_as_the_root_of_n(method):
    system, ys = random_system(0, 2, 2), noise_data(0, 10, 2)
    exact = joint_gaussian(system, ys).mean

    def error(n):
        means = jax.vmap(lambda k: jf.filter(method(n), as_model(system), ys, key=k).mean)(KEYS)
        return np.sqrt(np.mean((means - exact) ** 2))

    assert np.log(error(100) / error(1600)) / np.log(16) == pytest.approx(0.5, abs=0.05)


LEVELS, CHAIN_DATA = np.array([-1.0, 0.5, 2.0]), np.array([0.1, 1.5, -0.7, 2.2, 0.4])
RATES = np.array([[-1.0, 0.7, 0.3], [0.2, -0.5, 0.3], [1.0, 0.0, -1.0]])


def _chain(theta, kind):
    prior = jf.Categorical(jnp.array([theta[0], 0.7 - theta[0], 0.3]))
    observation = jf.NonlinearObservation(lambda x, t, u: jnp.asarray(LEVELS)[x], 1.0)
    matrix = jax.scipy.linalg.expm(theta[1] * RATES)
    dynamics = {
        "chain": jf.MarkovChain(matrix),
        "jumps": jf.JumpProcess(theta[1] * RATES),
        "sampled": jf.SampledDynamics(
            lambda key, x, t, u: jax.random.categorical(key, jnp.log(matrix[x])),
            lambda moved, x, t, u: jnp.log(matrix[x, moved]),
        ),
    }
    return jf.Model(prior, dynamics[kind], observation)


@pytest.mark.parametrize("kind", ["chain", "jumps", "sampled"])
@pytest.mark.heavy
def test_finite_chains_and_their_score(kind):
    def exact(theta):
        likelihoods = stats.norm.pdf(CHAIN_DATA[:, None], LEVELS)
        transitions = [linalg.expm(theta[1] * RATES)] * 4
        return enumerate_paths([theta[0], 0.7 - theta[0], 0.3], transitions, likelihoods)

    def estimate(theta, key):
        out = jf.filter(jf.ParticleFilter(2000), _chain(theta, kind), CHAIN_DATA, key=key)
        return out.log_likelihood, out.probs[-1]

    theta = np.array([0.4, 0.8])
    both = jax.vmap(jax.value_and_grad(estimate, has_aux=True), (None, 0))
    (totals, probs), slopes = both(theta, KEYS[:100])
    assert_mean_near(probs, exact(theta)[0])
    assert_mean_near(totals, exact(theta)[1])
    assert_mean_near(slopes, central_difference(lambda theta: exact(theta)[1], theta))


def _counts(rate, log_prob=None):
    dynamics = jf.SampledDynamics(
        lambda key, x, t, u: jax.random.poisson(key, rate, (1,)), log_prob
    )
    return jf.Model(jf.Gaussian(0, 1), dynamics, jf.LinearObservation(1, 1))


@pytest.mark.heavy
def test_a_poisson_draw_is_differentiated_through_its_density():
    def exact(rate):
        return np.log(
            np.sum(stats.poisson.pmf(np.arange(60), rate) * stats.norm.pdf(5, np.arange(60)))
        )

    def estimate(rate, key):
        model = _counts(rate, lambda moved, x, t, u: jax.scipy.stats.poisson.logpmf(moved[0], rate))
        return jf.filter(jf.ParticleFilter(1000), model, [5], t0=-1, key=key).log_likelihood

    slopes = jax.vmap(jax.grad(estimate), (None, 0))(3.0, KEYS)
    assert_mean_near(slopes, central_difference(exact, 3.0))


@pytest.mark.parametrize("method", [jf.ParticleFilter(10), jf.EnKF(10)])
def test_a_discrete_draw_without_density_refuses_differentiation(key, method):
    def total(rate):
        return jf.filter(method, _counts(rate), [1, 2], key=key).log_likelihood

    assert np.isfinite(total(3.0))
    with pytest.raises(TypeError, match="log_prob"):
        jax.grad(total)(3.0)


@pytest.mark.heavy
def test_a_numpyro_prior_and_a_smooth_sampler_have_the_kalman_score():
    def estimate(theta, key):
        dynamics = jf.SampledDynamics(lambda k, x, t, u: x + theta[1] * jax.random.normal(k, (1,)))
        model = jf.Model(dist.Normal(theta[0], 1.0), dynamics, jf.LinearObservation(1, 1))
        return jf.filter(jf.ParticleFilter(2000), model, [1, 2, 3], key=key).log_likelihood

    def exact(theta):
        model = jf.zoo.local_level(theta[1] ** 2, 1, theta[0], 1)
        return jf.filter(jf.Kalman(), model, [1, 2, 3]).log_likelihood

    theta = np.array([0.3, 0.9])
    assert_mean_near(jax.vmap(jax.grad(estimate), (None, 0))(theta, KEYS), jax.grad(exact)(theta))


def test_an_empty_row_in_one_batch_member_leaves_gradients_finite(key):
    def total(scale, ys):
        observation = jf.Likelihood(
            lambda y, x, t, u: jax.scipy.stats.norm.logpdf(y, x, scale).sum()
        )
        model = jf.Model(jf.Gaussian(0, 1), jf.LinearDynamics(1, 1), observation)
        return jf.filter(jf.ParticleFilter(100), model, ys, key=key).log_likelihood

    data = np.array([[1, np.nan, 2], [1, 0, 2]])
    slopes = jax.vmap(jax.grad(total), (None, 0))(1.0, data)
    assert_allclose(slopes, [jax.grad(total)(1.0, ys) for ys in data])
    assert np.isfinite(slopes).all()


def test_particles_of_zero_weight_may_leave_the_domain(key):
    def last_mean(scale):
        observation = jf.Likelihood(lambda y, x, t, u: jnp.where(x[0] > 0, 0.0, -jnp.inf))
        dynamics = jf.NonlinearDynamics(lambda x, t, u: scale * jnp.sqrt(x))
        model = jf.Model(jf.Particles([-1.0, 16.0, 16.0, 16.0]), dynamics, observation)
        return jf.filter(jf.ParticleFilter(4), model, [0, 0, 0], key=key).mean[-1, 0]

    assert_allclose(jax.value_and_grad(last_mean)(1.0), [2, 3])


def test_zero_weights_and_bad_settings_are_named(key):
    impossible = jf.Likelihood(lambda y, x, t, u: jnp.where(y[0] > 5, -jnp.inf, 0.0))
    model = jf.Model(jf.Gaussian(0, 1), jf.LinearDynamics(1, 1), impossible)
    for method, model_, cause in [
        (jf.ParticleFilter(9), model, "ZERO_WEIGHTS at row 1"),
        (jf.ParticleFilter(9), random_walk(noise=0.0), "SINGULAR_OBSERVATION at row 0"),
        (jf.ParticleFilter(9, threshold=500), random_walk(), "INVALID_SETTING"),
        (jf.EnKF(9, inflation=-1), random_walk(), "INVALID_SETTING"),
    ]:
        with pytest.raises(jf.FilterError, match=cause):
            jf.filter(method, model_, [0, 9], key=key)


@pytest.mark.parametrize(("n", "m"), [(12, 4), (5, 9), (40, 40), (70, 90)])
def test_enkf_mean_and_likelihood_are_those_of_the_sample_covariance(key, n, m):
    system, members, y = random_system(1, 6, m), noise_data(1, n, 6), noise_data(2, 1, m, 0.2)
    model = as_model(system)
    out = jf.filter(
        jf.EnKF(n), jf.Model(jf.Particles(members), model.dynamics, model.observation), y, key=key
    )
    system.mean, system.cov = members.mean(0), np.cov(members.T)
    assert_allclose(out.mean, joint_gaussian(system, y).mean, atol=1e-10)
    assert_allclose(out.log_likelihood, joint_gaussian(system, y).log_likelihood)


@pytest.mark.parametrize("m", [3, 9])
def test_enkf_variance_is_right_on_average_and_inflates(m):
    system, members, y = random_system(1, 2, m), noise_data(1, 5, 2), noise_data(2, 1, m, 0.2)
    model = jf.Model(jf.Particles(members), as_model(system).dynamics, as_model(system).observation)
    variances = jax.vmap(lambda k: jf.filter(jf.EnKF(5, 1.5), model, y, key=k).var)(KEYS)
    system.mean, system.cov = members.mean(0), np.cov(members.T)
    assert_mean_near(variances, 1.5**2 * joint_gaussian(system, y).var)


def test_enkf_does_not_inflate_without_data(key):
    out = jf.filter(jf.EnKF(10, 2.0), random_walk(level=0.0), [np.nan] * 3, key=key)
    assert_allclose(out.var, out.var[0, 0])
