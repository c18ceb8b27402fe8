import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import as_model, assert_mean_near, noise_data, random_system, random_walk
from scipy import linalg

import jaxfilter as jf

SEEN = jf.LinearObservation(1.0, 1.0)


def moved(dynamics, start, gap, key, n=1):
    points = jnp.tile(jnp.asarray(start), (n, 1))
    return np.asarray(dynamics.propagate(key, points, jf.Row(0.0, 0.0, gap)).points)


@given(st.integers(0, 10**6), st.sampled_from([1e-6, 0.3, 5.0, 1e4]))
def test_linear_sde_is_exact_for_any_gap(seed, gap):
    A, G, b = noise_data(seed, 3, 3), noise_data(seed + 1, 3, 2), np.ones(3)
    A -= (np.linalg.eigvals(A).real.max() + 0.5) * np.eye(3)
    transition = eqx.filter_jit(jf.LinearSDE.transition)
    F, shift, noise = transition(jf.LinearSDE(A, G, offset=b), jf.Row(0.0, 0.0, gap), 3)
    decay, stationary = linalg.expm(gap * A), linalg.solve_continuous_lyapunov(A, -G @ G.T)
    assert_allclose(F, decay, atol=1e-12)
    assert_allclose(shift, np.linalg.solve(A, (decay - np.eye(3)) @ b), atol=1e-11)
    assert_allclose(noise.dense(), stationary - decay @ stationary @ decay.T, atol=1e-10)


def test_an_ode_converges_at_fourth_order(key):
    def error(dt):
        dynamics = jf.SDE(lambda x, t, u: x * jnp.cos(t), dt=dt)
        return abs(moved(dynamics, [1.0], 2.0, key)[0, 0] - np.exp(np.sin(2.0)))

    assert np.log2(error(0.1) / error(0.05)) == pytest.approx(4, abs=0.15)


def test_an_sde_is_read_in_the_ito_sense(key):
    dynamics = jf.SDE(lambda x, t, u: 0.1 * x, lambda x, t, u: 0.5 * x, dt=0.005)
    ends = moved(dynamics, [1.0], 1.0, key, 20_000)
    assert_mean_near(ends, np.exp(0.1))
    assert_mean_near(np.log(ends), 0.1 - 0.5**2 / 2)


def test_an_sde_with_a_rectangular_diffusion_has_the_right_covariance(key):
    dynamics = jf.SDE(lambda x, t, u: jnp.array([x[1], 0.0]), [[0.0], [1.0]], dt=0.02)
    ends = moved(dynamics, [0.0, 0.0], 1.0, key, 20_000)
    assert_mean_near(ends[:, :, None] * ends[:, None, :], [[1 / 3, 1 / 2], [1 / 2, 1]])


def test_simulated_data_give_white_innovations(key):
    model = as_model(random_system(0, 3, 2))
    xs, ys = jf.simulate(model, 20_000, key=key)
    out = jf.filter(jf.Kalman(), model, ys)
    innovations = np.asarray(out.diagnostics["innovations"])
    assert_mean_near(innovations[1:, :, None] * innovations[:-1, None, :], 0.0)
    assert_mean_near(((xs - out.mean) ** 2 / out.var)[::10], 1.0)


def test_a_reused_key_does_not_hand_a_particle_the_truth(key):
    xs, ys = jf.simulate(random_walk(), 2000, key=key)
    out = jf.filter(jf.ParticleFilter(1), random_walk(), ys, key=key)
    assert_mean_near(np.diff(xs[:, 0]) * np.diff(out.mean[:, 0]), 0.0)
    assert xs[0, 0] != out.mean[0, 0]


def test_a_simulated_chain_has_its_stationary_law_and_signal(key):
    model = jf.zoo.hidden_markov([[-1, 1], [3, -3]], [0.0, 2.0], [0.5, 0.5])
    xs, ys = jf.simulate(model, 4.0 * np.arange(1, 5001), key=key)
    assert xs.shape == (5000,)
    assert_mean_near(xs, 0.25)
    assert_mean_near((ys[:, 0] - 4.0 * 2 * xs) ** 2, 4.0)


@pytest.mark.parametrize(
    "dynamics",
    [
        jf.MarkovChain([[0.5, 0.6], [0.5, 0.4]]),
        jf.MarkovChain(lambda t, u: jnp.array([[1.5, -0.5], [0.5, 0.5]])),
        jf.JumpProcess([[1.0, -1.0], [1.0, -1.0]]),
        jf.JumpProcess([[0.0, 1.0], [1.0, 0.0]]),
    ],
)
def test_invalid_chains_are_named(key, dynamics):
    observation = jf.NonlinearObservation(lambda x, t, u: 1.0 * x, 1.0)
    model = jf.Model(jf.Categorical([0.5, 0.5]), dynamics, observation)
    with pytest.raises(jf.FilterError, match="INVALID_PROBABILITIES"):
        jf.simulate(model, 3, key=key)
    with pytest.raises(jf.FilterError, match="INVALID_PROBABILITIES"):
        jf.filter(jf.ParticleFilter(5), model, [0, 0, 0], key=key)


@pytest.mark.parametrize("method", [jf.EnKF(8), jf.ParticleFilter(8)])
def test_a_numpy_simulator_equals_its_jax_twin(key, method):
    def run(step, look, start=0.0):
        dynamics, observation = jf.NonlinearDynamics(step, 0.1), jf.NonlinearObservation(look, 1.0)
        model = jf.Model(jf.Gaussian(start, [1, 1]), dynamics, observation)
        return jf.filter(method, model, [1, 2, 3], inputs=[0.1, 0.2, 0.3], key=key).mean

    def step(x, t, u):
        return np.sin(x) + t * u

    outside = jf.external(step), jf.external(lambda x, t, u: np.sum(x))
    inside = run(lambda x, t, u: jnp.sin(x) + t * u, lambda x, t, u: jnp.sum(x))
    assert_allclose(run(*outside), inside, atol=1e-12)
    with pytest.raises(TypeError, match="jf.external"):
        jax.grad(lambda start: run(*outside, start).sum())(0.0)
    with pytest.raises(TypeError, match="wrap a NumPy simulator"):
        run(step, outside[1])


def test_a_numpy_sampler_gets_a_generator(key):
    dynamics = jf.SampledDynamics(jf.external(lambda rng, x, t, u: x + rng.exponential(size=1)))
    steps = moved(dynamics, [0.0], 1.0, key, 1000)
    assert_mean_near(steps, 1.0)
    assert len(np.unique(steps)) == 1000


def test_a_network_is_differentiated_by_plain_grad(key):
    class Network(eqx.Module):
        mlp: eqx.nn.MLP

        def __call__(self, x, t, u):
            return self.mlp(x)

    dynamics = jf.NonlinearDynamics(Network(eqx.nn.MLP(1, 1, 4, 1, jnp.tanh, key=key)), 0.1)
    model = jf.Model(jf.Gaussian(0, 1), dynamics, SEEN)

    def total(model):
        return jf.filter(jf.EnKF(20), model, [1, 2, 3], key=key).log_likelihood

    slope = jax.grad(total)(model)
    ahead, behind = (
        total(jax.tree.map(lambda p, g, h=h: p + h * g, model, slope)) for h in (1e-6, -1e-6)
    )
    assert_allclose(
        (ahead - behind) / 2e-6, sum(jnp.sum(g**2) for g in jax.tree.leaves(slope)), rtol=1e-6
    )


def test_covariances_read_dense():
    assert jf.LinearDynamics(np.eye(2), 3.0).cov.tolist() == [[3, 0], [0, 3]]
    assert jf.LinearObservation(1.0, [1, 2]).cov.tolist() == [[1, 0], [0, 2]]
    assert jf.Gaussian.from_factor([0, 0], [[1], [2]]).cov.tolist() == [[1, 2], [2, 4]]


@pytest.mark.parametrize(
    ("prior", "dynamics", "error", "words"),
    [
        (jf.Gaussian([0, 0], 1), jf.LinearDynamics(np.eye(3), 1), ValueError, r"\(2, 2\)"),
        (jf.Gaussian([0, 0], 1), jf.LinearDynamics(1, [1, 1, 1]), ValueError, "dynamics.cov"),
        (jf.Gaussian([0, 0], 1), jf.LinearDynamics(1, 1, np.eye(2)), ValueError, "`inputs`"),
        (jf.Gaussian([0, 0], 1), jf.NonlinearDynamics(lambda x, t, u: x[0]), ValueError, r"\(2,\)"),
        (jf.Gaussian(0, 1), jf.MarkovChain(np.eye(2)), TypeError, "Categorical"),
        (np.zeros(2), jf.LinearDynamics(1, 1), TypeError, "`prior`"),
    ],
)
def test_mismatched_parts_are_named(key, prior, dynamics, error, words):
    with pytest.raises(error, match=words):
        jf.simulate(jf.Model(prior, dynamics, SEEN), 3, key=key)


def test_small_steps_are_not_rounded_away_in_float32(float32, key):
    creep = jf.SDE(lambda x, t, u: 0.01 + 0 * x, dt=0.001)
    assert_allclose(moved(creep, [1000.0], 100.0, key), 1001, atol=0.01)


@pytest.mark.parametrize(
    "make",
    [
        lambda: jf.NonlinearDynamics(lambda x: x),
        lambda: jf.NonlinearDynamics(eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(0))),
        lambda: jf.LinearDynamics(1, lambda x, t, u: 1),
        lambda: jf.Likelihood(lambda y, x: 0),
    ],
)
def test_a_function_with_the_wrong_arguments_is_named(make):
    with pytest.raises(TypeError, match=r"must be a function of \(.*t, u\)"):
        make()
