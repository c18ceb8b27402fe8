import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracles import assert_mean_near
from regulators import CANON_2, KEYS, A, B, best_gain, chain, companion, counted, error
from scipy import linalg

import jaxfilter as jf
from jaxfilter.control import (
    Autodiff,
    ExactGradient,
    GaussNewton,
    NaturalGradient,
    OnePoint,
    PolicyGradient,
    Problem,
    ResidualDualEnKF,
    TwoPoint,
    cost,
    rollout,
    solve,
)

heavy = pytest.mark.heavy
VALUE = linalg.solve_continuous_lyapunov(A.T, -np.eye(4))
SLOPE = B.T @ VALUE @ linalg.solve_continuous_lyapunov(A, -np.eye(4))


def steps_to(target, found, problem):
    return np.argmax([error(gain, best_gain(problem)) < target for gain in found.history["gain"]])


def first_slope(gradient, key=None):
    method = PolicyGradient(gradient, 1e-3, iterations=1, tol=None)
    return -solve(method, chain(2), key=key).gain / 1e-3


def test_the_cost_and_its_gradient_at_zero():
    value, slope = jax.value_and_grad(lambda gain: cost(chain(2), gain))(np.zeros((2, 4)))
    assert_allclose([value, np.linalg.norm(slope)], [1.94444444, 0.79327593], rtol=1e-7)
    assert_allclose(slope, SLOPE, atol=1e-12)
    assert_allclose(first_slope(ExactGradient()), SLOPE, atol=1e-12)


@heavy
@pytest.mark.parametrize("gradient", [Autodiff(), Autodiff(50), TwoPoint(), OnePoint(2000, 0.05)])
def test_sampled_gradients_are_unbiased(gradient):
    slopes = jax.vmap(lambda key: first_slope(gradient, key))(KEYS[:40])
    assert_mean_near(slopes, SLOPE, 2e-3)


@pytest.mark.parametrize(
    ("gradient", "rate", "masses", "target", "most"),
    [
        (GaussNewton(), None, 2, 1e-10, 6),
        pytest.param(GaussNewton(), None, 5, 1e-10, 9, marks=heavy),
        pytest.param(NaturalGradient(), 0.5, 2, 0.01, 6, marks=heavy),
        pytest.param(ExactGradient(), 1.0, 2, 0.01, 17, marks=heavy),
        pytest.param(Autodiff(dt=0.2), optax.adam(0.05), 2, 0.01, 83, marks=heavy),
        pytest.param(Autodiff(), optax.lbfgs(), 2, 0.01, 10, marks=heavy),
    ],
)
def test_steps_to_a_target(gradient, rate, masses, target, most):
    found = solve(PolicyGradient(gradient, rate, iterations=100), chain(masses))
    assert 0 < steps_to(target, found, chain(masses)) <= most


@heavy
def test_two_point_reaches_one_percent_in_every_run():
    method = PolicyGradient(TwoPoint(20, 1e-3, dt=0.2), 0.2, iterations=300)
    gains = jax.vmap(lambda key: solve(method, chain(2), key=key).gain)(KEYS[:10])
    assert max(error(gain, best_gain(chain(2))) for gain in gains) < 0.01


@heavy
def test_two_point_serves_a_numpy_simulator_and_counts_every_stage(key):
    simulator, calls = counted(lambda x, t, u: -x + u)
    method = PolicyGradient(TwoPoint(4, dt=0.25, duration=5), 0.7, iterations=30)
    found = solve(method, Problem(simulator, 1, 1), key=key)
    assert_allclose(found.gain, 1 - np.sqrt(2), rtol=0.01)
    assert found.simulator_calls == len(calls) == 31 * (2 * 4) * (20 * 4) + 29 + 1
    with pytest.raises(TypeError, match="jf.external"):
        solve(PolicyGradient(Autodiff()), Problem(simulator, 1, 1))


@heavy
def test_two_point_shares_the_noise_within_a_pair(key):
    method = PolicyGradient(TwoPoint(100), 0.3, iterations=100)
    found = solve(method, Problem.linear(-1, 1, 1, 1, diffusion=0.3), key=key)
    assert_allclose(found.gain, 1 - np.sqrt(2), rtol=0.05)


def test_an_unstable_start_is_refused_and_a_wild_rate_is_tamed():
    problem = companion(CANON_2)

    def run(start, rate):
        return solve(PolicyGradient(ExactGradient(), rate, start=start), problem)

    with pytest.raises(jf.FilterError, match="UNSTABLE_START.*ResidualDualEnKF"):
        run([0.0, 0.0], 1.0)
    found = run([-1.0, -1.0], 1000.0)
    assert error(found.gain, best_gain(problem)) < 1e-5
    assert np.all(np.diff(found.history["cost"]) <= 1e-12)
    with pytest.raises(jf.FilterError, match="NOT_OPTIMAL"):
        run([-5.0, -5.0], 1e-4)


@heavy
def test_a_network_beats_the_best_linear_gain_on_a_nonlinear_system(key):
    problem = Problem(lambda x, t, u: x - 2 - (x - 2) ** 3 + u, 1, 1, equilibrium=(2, 0))
    start = solve(ResidualDualEnKF(), problem).gain
    network = eqx.nn.MLP(1, 1, 16, 1, jax.nn.tanh, key=key)
    gradient = Autodiff(64, dt=0.02, duration=5)
    trained, linear = (
        jax.jit(solve)(
            PolicyGradient(gradient, optax.adam(0.02), start=start, policy=policy), problem, key=key
        )
        for policy in (network, None)
    )
    starts = 2 + np.linspace(-2, 2, 21)
    costs = [
        jax.vmap(lambda x, p=p: rollout(problem, p, x, 10).cost)(starts) for p in (trained, linear)
    ]
    assert trained.status == linear.status == 0
    assert costs[0].mean() < 0.9 * costs[1].mean()
    assert trained.policy(2.0) == 0
    # The Hamilton-Jacobi-Bellman equation gives u = -f - sign(x) √(f² + x²), and f(1) = 0.
    assert_allclose(trained.policy(3.0), -1, atol=0.1)
    assert_allclose(trained.gain[0], jax.grad(lambda x: trained.policy(x)[0])(2.0))


def test_bad_arguments_are_named(key):
    for make, problem, message in [
        (lambda: PolicyGradient(), chain(2, horizon=1.0), "takes no `horizon`"),
        (lambda: PolicyGradient(start=jnp.zeros((4, 2))), chain(2), r"shape \(2, 4\)"),
        (lambda: PolicyGradient(spread=[1, 2]), chain(2), "`spread`"),
        (lambda: PolicyGradient(policy=lambda x: x), chain(2), "no arrays"),
        (lambda: PolicyGradient(GaussNewton(), policy=lambda x: x), chain(2), "linear gain only"),
        (lambda: PolicyGradient(policy=eqx.nn.Linear(4, 3, key=key)), chain(2), "to match `R`"),
        (lambda: PolicyGradient(optimizer=optax.adam), chain(2), "like optax.adam"),
        (lambda: PolicyGradient(), chain(2), "pass `key"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            solve(make(), problem)
