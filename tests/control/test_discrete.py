import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import central_difference, noise_data
from regulators import F, G, Q, R, counted, discrete_gain, error

import jaxfilter as jf
from jaxfilter.control import (
    DualEnKF,
    GaussNewton,
    IdentifyThenSolve,
    PolicyGradient,
    Problem,
    ResidualDualEnKF,
    Riccati,
    TwoPoint,
    cost,
    hamiltonian_policy,
    rollout,
    solve,
)

heavy = pytest.mark.heavy
BEST = discrete_gain(F, G, Q, R)
CENTRE, REST = np.array([3.0, -2.0, 0.5, 7.0]), np.array([1.5, -4.0])


def forward(x, t, u):
    return F @ x + G @ u


def inverse(x, t, u):
    return np.linalg.inv(F) @ (x - G @ u)


def shifted(x, t, u):
    return CENTRE + forward(x - CENTRE, t, u - REST)


@pytest.mark.parametrize(
    ("method", "back"), [(DualEnKF(7), inverse), (DualEnKF(7), None), (Riccati(), None)]
)
def test_a_horizon_follows_the_recursion(method, back):
    problem = Problem.discrete(forward, Q / 10, R / 10, inverse=back, terminal=2, horizon=200)
    found, value = solve(method, problem), 2 * np.eye(4)
    assert found.times.tolist() == list(range(200))
    for found_gain, found_value in zip(
        *(np.array(x)[::-1] for x in (found.gains, found.value_matrices)), strict=True
    ):
        gain = -np.linalg.solve(R / 10 + G.T @ value @ G, G.T @ value @ F)
        value = Q / 10 + F.T @ value @ (F + G @ gain)
        assert max(error(found_gain, gain), error(found_value, value)) < 1e-11
    assert_allclose(found.value_matrix.trace(), 6.07645626, rtol=1e-8)


@pytest.mark.parametrize(
    ("method", "x64", "limit"),
    [
        (DualEnKF(20), True, 1e-6),
        (ResidualDualEnKF(), False, 2e-3),
        pytest.param(IdentifyThenSolve(), True, 1e-9, marks=heavy),
    ],
)
def test_a_numpy_forward_step_away_from_the_origin(method, x64, limit):
    simulator, calls = counted(shifted)
    with jax.enable_x64(x64):
        found = solve(method, Problem.discrete(simulator, Q, R, equilibrium=(CENTRE, REST)))
        assert error(found.gain, BEST) < limit
        assert_allclose(found.policy(CENTRE), REST)
    assert found.simulator_calls == len(calls)


@pytest.mark.parametrize("method", [Riccati(), ResidualDualEnKF()])
@given(seed=st.integers(0, 10**6), rank=st.integers(1, 4))
def test_random_systems_need_not_be_invertible(method, seed, rank):
    f, g = noise_data(seed, 4, rank) @ noise_data(seed + 1, rank, 4) / 2, noise_data(seed + 2, 4, 2)
    found = solve(method, Problem.linear(f, g, Q, R, discrete=True))
    assert error(found.gain, discrete_gain(f, g, Q, R)) < 1e-6


@heavy
def test_an_inverse_step_settles_too():
    found = solve(ResidualDualEnKF(), Problem.discrete(forward, Q, R, inverse=inverse))
    assert error(found.gain, BEST) < 1e-6


@heavy
@pytest.mark.parametrize("method", [Riccati(), ResidualDualEnKF()])
def test_times_are_integers_and_the_policies_attain_the_value(method):
    scales = jax.numpy.array([1.0, -2.0, 0.5])
    problem = Problem.discrete(lambda x, t, u: scales[t] * x + (1 + t) * u, 1, 1, horizon=3)
    found = solve(method, problem)
    for policy in (found, hamiltonian_policy(problem, found)):
        assert_allclose(rollout(problem, policy, 1.0).cost, found.value_matrix[0, 0] / 2)
    assert_allclose(cost(problem, found), found.value_matrix[0, 0] / 2)


@heavy
@pytest.mark.parametrize(("gradient", "limit"), [(GaussNewton(), 1e-12), (TwoPoint(), 0.01)])
def test_policy_gradients(key, gradient, limit):
    problem = Problem.linear(F, G, Q / 10, R / 10, discrete=True)
    assert (
        error(solve(PolicyGradient(gradient, iterations=600), problem, key=key).gain, BEST) < limit
    )


@heavy
@pytest.mark.parametrize("method", [Riccati(), ResidualDualEnKF(tol=1e-13)])
def test_derivatives(method):
    def total(theta):
        problem = Problem.linear(theta[0] * F, theta[1] * G, theta[2] * Q, R, discrete=True)
        return solve(method, problem).gain.sum()

    assert_allclose(jax.grad(total)(np.ones(3)), central_difference(total, np.ones(3)), rtol=1e-6)


@heavy
def test_failures_are_named():
    with pytest.raises(ValueError, match="state and the input"):
        solve(DualEnKF(6), Problem.discrete(forward, Q, R))
    with pytest.raises(jf.FilterError, match="NOT_EQUILIBRIUM"):
        solve(DualEnKF(7), Problem.discrete(shifted, Q, R))
    with pytest.raises(jf.FilterError, match="NOT_CONVERGED"):
        solve(DualEnKF(7, duration=5), Problem.discrete(forward, Q, R))
    for method in (Riccati(), ResidualDualEnKF()):
        with pytest.raises(jf.FilterError, match="NOT_STABILISED"):
            solve(method, Problem.linear(np.diag([1.1, 0.5]), [0, 1], 1, 1, discrete=True))
    with jax.enable_x64(False), pytest.raises(jf.FilterError, match="COARSE_STATE"):
        solve(DualEnKF(4), Problem.discrete(lambda x, t, u: x + u, 1, 1, equilibrium=(1e6, 0)))


@heavy
def test_a_large_batch_finishes():
    f, g = (noise_data(k, 10_000, n).reshape(1000, 10, n) / 3 for k, n in [(0, 10), (1, 3)])
    gains = jax.vmap(lambda f, g: solve(Riccati(), Problem.linear(f, g, 1, 1, discrete=True)).gain)(
        f, g
    )
    for k in (0, 500, 999):
        assert error(gains[k], discrete_gain(f[k], g[k], np.eye(10), np.eye(3))) < 1e-9
