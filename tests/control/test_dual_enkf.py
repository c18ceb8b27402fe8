import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from regulators import CANON_10, KEYS, WEIGHTED, A, B, Q, R, best_gain, chain, companion, error

import jaxfilter as jf
from jaxfilter.control import DualEnKF, Orthogonal, Problem, Riccati, Split, solve
from jaxfilter.metrics import relative_error


@pytest.mark.parametrize("n", [25, 100, 400])
@pytest.mark.heavy
def test_dual_enkf_error_falls_as_the_root_of_n(n):
    problem = companion([0.35, 0.82], horizon=2.0)
    exact = np.linalg.inv(solve(Riccati(), problem).value_matrix)
    values = jax.vmap(lambda key: solve(DualEnKF(n, dt=0.01), problem, key=key).value_matrix)(KEYS)
    errors = [relative_error(cov, exact) for cov in np.linalg.inv(values)]
    assert 0.6 < np.sqrt(n) * np.mean(errors) < 1.0


@pytest.mark.parametrize(
    ("problem", "n", "low", "high"),
    [
        (companion([0.35, 0.82]), 100, 0, 0.25),
        (chain(2, **WEIGHTED), 1000, 0, 0.065),
        (companion(CANON_10), 1000, 0, 0.14),
        (chain(5), 1000, 0.035, 0.065),
    ],
)
@pytest.mark.heavy
def test_dual_enkf_gain_errors(problem, n, low, high):
    found = jax.vmap(lambda key: solve(DualEnKF(n), problem, key=key))(KEYS[:40])
    best = solve(Riccati(), problem).gain
    assert not found.status.any()
    assert low < np.mean([relative_error(gain, best) for gain in found.gain]) < high


def test_dual_enkf_counts_its_calls_to_a_black_box(key):
    calls = []

    def simulator(x, t, u):
        calls.append(1)
        return -x + u

    method, problem = DualEnKF(20, dt=0.1, duration=2.0), Problem(jf.external(simulator), 1.0, 1.0)
    found = solve(method, problem, key=key)
    assert found.simulator_calls == len(calls) == found.history["simulator_calls"][-1] == 400 + 29
    assert_allclose(found.gain, solve(method, Problem.linear(-1, 1, 1, 1), key=key).gain)
    with pytest.raises(TypeError, match="`simulator` is wrapped in jf.external"):
        solve(Riccati(), problem)


def test_dual_enkf_failures_are_named(key):
    with pytest.raises(ValueError, match="more members"):
        solve(DualEnKF(4), chain(2), key=key)
    with pytest.warns(UserWarning, match="unreliable below n=40"):
        solve(DualEnKF(30), chain(2), key=key)
    with pytest.raises(jf.FilterError, match="NOT_STABILISED"):
        solve(DualEnKF(100, dt=0.5), chain(5), key=key)
    with pytest.raises(jf.FilterError, match="definite terminal"):
        solve(DualEnKF(100), chain(2, terminal=0.0, horizon=1.0), key=key)


@pytest.mark.heavy
def test_an_infinite_horizon_does_not_need_a_definite_terminal(key):
    found = solve(DualEnKF(100), chain(2, terminal=0.0), key=key)
    assert_allclose(found.gain, solve(DualEnKF(100), chain(2), key=key).gain)


@pytest.mark.heavy
def test_a_duration_that_is_too_short_is_a_failure(key):
    slow = Problem.linear(-0.01, 0.01, 1.0, 1.0)
    with pytest.raises(jf.FilterError, match="NOT_CONVERGED"):
        solve(DualEnKF(1000), slow, key=key)
    found = solve(DualEnKF(4000, dt=1.0, duration=500.0), slow, key=key)
    assert_allclose(found.gain, 1 - np.sqrt(2), rtol=0.1)


@pytest.mark.parametrize(
    ("scheme", "dt", "expected"),
    [
        (Orthogonal(), 0.04, 0.0349),
        pytest.param(Orthogonal(), 0.02, 0.0176, marks=pytest.mark.heavy),
        pytest.param(Orthogonal(), 0.01, 0.00884, marks=pytest.mark.heavy),
        (Split(), 0.1, 4.98e-3),
        pytest.param(Split(), 0.05, 1.26e-3, marks=pytest.mark.heavy),
    ],
)
def test_orthogonal_schemes_leave_only_a_step_bias(key, scheme, dt, expected):
    found = solve(DualEnKF(16, dt, scheme=scheme), chain(5), key=key)
    assert error(found.gain, best_gain(chain(5))) == pytest.approx(expected, rel=0.02)


def test_orthogonal_noise_follows_its_covariance_recursion(key):
    found = solve(DualEnKF(7, scheme=Orthogonal()), chain(2, horizon=1.0, **WEIGHTED), key=key)
    cov = np.eye(4) / 2
    for value in found.value_matrices[::-1]:
        assert error(np.linalg.inv(value), cov) < 1e-12
        step = np.eye(4) - 0.02 * (A + cov @ Q / 2)
        cov = step @ cov @ step.T + 0.02 * B @ np.linalg.solve(R, B.T)


@pytest.mark.heavy
def test_the_split_scheme_stays_second_order_under_risk_and_varying_dynamics(key):
    problem = Problem(lambda x, t, u: t * x + (1 + t) * u, 1, 1, horizon=1.0, diffusion=1, risk=0.5)
    exact = solve(Riccati(2000), problem).gain
    coarse, fine = (solve(DualEnKF(3, dt, scheme=Split()), problem, key=key) for dt in (0.04, 0.02))
    assert 3.6 < error(coarse.gain, exact) / error(fine.gain, exact) < 4.4


@pytest.mark.heavy
def test_averaging_leaves_little_but_the_step_bias():
    method = DualEnKF(1000, average_after=3.0)
    gains = jax.vmap(lambda key: solve(method, chain(5), key=key).gain)(KEYS[:10])
    assert 0.017 < np.mean([error(gain, best_gain(chain(5))) for gain in gains]) < 0.026


def test_bad_settings_are_named(key):
    with pytest.raises(ValueError, match=r"state and the input have components \(6\)"):
        solve(DualEnKF(6, scheme=Split()), chain(2), key=key)
    with pytest.raises(ValueError, match="infinite horizon"):
        solve(DualEnKF(50, average_after=0.5), chain(2, horizon=1.0), key=key)
    with pytest.raises(ValueError, match="below `duration`"):
        solve(DualEnKF(50, average_after=10.0), chain(2), key=key)
    with pytest.raises(TypeError, match="the class Split, not called"):
        DualEnKF(50, scheme=Split)
