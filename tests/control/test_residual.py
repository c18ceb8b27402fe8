import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import central_difference, noise_data
from regulators import (
    CANON_2,
    CANON_10,
    WEIGHTED,
    best_gain,
    chain,
    companion,
    continuous_gain,
    counted,
    error,
)

import jaxfilter as jf
from jaxfilter.control import Problem, ResidualDualEnKF, Riccati, solve

heavy = pytest.mark.heavy
METHOD = ResidualDualEnKF()


@pytest.mark.parametrize(
    "problem",
    [
        chain(2, **WEIGHTED),
        companion(CANON_10),
        *(pytest.param(p, marks=heavy) for p in [companion(CANON_2), chain(5), chain(20)]),
    ],
)
def test_it_reaches_the_gain_in_few_calls(problem):
    found = solve(METHOD, problem)
    assert error(found.gain, best_gain(problem)) < 1e-6
    assert found.simulator_calls < 10_000
    assert found.residual <= 1e-8
    assert np.all(np.diff(found.history["simulator_calls"]) >= 0)
    assert_allclose(found.history["gain"][-1], found.gain)


@heavy
@pytest.mark.parametrize("size", range(2, 11))
def test_random_systems(size):
    a, b = (
        noise_data(size + k, 12 * size, n).reshape(12, size, n) for k, n in [(0, size), (20, 2)]
    )
    gains = jax.vmap(lambda a, b: solve(METHOD, Problem.linear(a, b, 1, 1)).gain)(a, b)
    for gain, *system in zip(gains, a, b, strict=True):
        assert error(gain, continuous_gain(*system, np.eye(size), np.eye(2))) < 1e-5


@given(st.integers(0, 10**6), st.floats(-8, 8), st.floats(-4, 4), st.floats(-3, 3))
def test_units_of_cost_time_and_state_do_not_matter(seed, cost, rate, unit):
    a, b, units = (
        noise_data(seed, 4, 4),
        noise_data(seed + 1, 4, 2),
        10 ** (unit * np.arange(-1, 3) / 2),
    )
    system = 10**rate * units[:, None] * a / units, 10**rate * units[:, None] * b
    found = solve(METHOD, Problem.linear(*system, 10**cost / units**2, 10**cost))
    assert error(found.gain * units, continuous_gain(a, b, np.eye(4), np.eye(2))) < 1e-5


@heavy
@pytest.mark.parametrize("make", [lambda: chain(5), lambda: companion(CANON_10)])
def test_float32(make):
    expected = best_gain(make())
    with jax.enable_x64(False):
        assert error(solve(METHOD, make()).gain, expected) < 2e-3


def test_a_finite_horizon_is_fourth_order_in_the_pace():
    def miss(pace, terminal=1.0, exact=1.0):
        found = solve(
            ResidualDualEnKF(pace=pace, intervals=1), chain(2, horizon=1, terminal=terminal)
        )
        best = solve(Riccati(), chain(2, horizon=1, terminal=exact))
        return error(found.value_matrix, best.value_matrix)

    for pace, limit in [(1.0, 9.3e-4), (0.5, 5.6e-5), (0.25, 3.1e-6)]:
        assert miss(pace) < 2 * limit
    assert miss(0.5, terminal=1e-6, exact=0.0) < 1e-4


@heavy
def test_a_varying_numpy_simulator_over_a_horizon():
    simulator, calls = counted(lambda x, t, u: t * x + (1 + t) * u)
    found = solve(ResidualDualEnKF(pace=0.1, intervals=10), Problem(simulator, 1, 1, horizon=1.0))
    best = solve(Riccati(2000), Problem(lambda x, t, u: t * x + (1 + t) * u, 1, 1, horizon=1.0))
    assert_allclose(found.gains, best.gains[::200], rtol=1e-5)
    assert found.simulator_calls == len(calls)


def test_a_numpy_simulator_is_counted_exactly():
    simulator, calls = counted(lambda x, t, u: x - 2 + u)
    found = solve(METHOD, Problem(simulator, 1, 1, equilibrium=(3, -1)))
    assert_allclose(found.gain, -1 - np.sqrt(2), rtol=1e-7)
    assert found.simulator_calls == len(calls)


@pytest.mark.parametrize(
    ("a", "b", "q", "status"),
    [
        ([-1, 0], [0, 1], [1, 1], "OK"),
        ([1, 0], [0, 1], [1, 1], "NOT_STABILISED"),
        ([1e-12, 0], [0, 1], [1, 1], "NOT_STABILISED"),
        ([0, 0], [0, 1], [1, 1], "NOT_STABILISED"),
        ([-1, 0], [1, 1], [0, 1], "NOT_STABILISED"),
        ([-1e6, -1e-3], [1, 1e-3], [1, 1], "NOT_CONVERGED"),
        ([np.nan, 0], [1, 1], [1, 1], "NOT_FINITE"),
    ],
)
def test_hard_systems_succeed_or_say_why_not(a, b, q, status):
    for angle in (0, 0.6):
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        problem = Problem.linear(
            turn @ np.diag(a) @ turn.T, turn @ b, turn @ np.diag(q) @ turn.T, 1
        )
        found = solve(METHOD, problem, throw=False)
        assert jf.Status(int(found.status)).name == status
        assert (
            error(found.gain, best_gain(problem)) < 1e-6
            if status == "OK"
            else np.isnan(found.gain).all()
        )


def test_a_loose_tolerance_still_waits_for_a_slow_mode():
    problem = Problem.linear(np.diag([-10, -0.02]), [1, 0.02], 1, 1)
    assert error(solve(ResidualDualEnKF(tol=1e-2), problem).gain, best_gain(problem)) < 0.1


@heavy
def test_euler_steps_are_unbiased_until_they_are_too_long():
    assert error(solve(ResidualDualEnKF(dt=0.1), chain(5)).gain, best_gain(chain(5))) < 1e-8
    with pytest.raises(jf.FilterError, match="NOT_STABILISED"):
        solve(ResidualDualEnKF(dt=0.4), chain(5))


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="more members"):
        solve(ResidualDualEnKF(4), chain(2))
    with pytest.raises(jf.FilterError, match="INVALID_SETTING"):
        solve(ResidualDualEnKF(tol=-1.0), chain(2))
    with pytest.raises(jf.FilterError, match="definite terminal"):
        solve(ResidualDualEnKF(pace=1.0, intervals=1), chain(2, horizon=1, terminal=0.0))


@heavy
def test_the_derivative_is_right_when_the_start_is_already_the_answer():
    def gain(a):
        return solve(METHOD, Problem(lambda x, t, u: a * x + u, 1.0, 1.0)).gain[0, 0]

    assert_allclose([jax.grad(gain)(0.0), jax.grad(jax.grad(gain))(0.0)], [-1, -1], rtol=1e-8)


@heavy
@pytest.mark.parametrize("horizon", [None, 0.5])
def test_derivatives_for_a_nonlinear_simulator(horizon):
    def gain(theta):
        problem = jf.zoo.cart_pole(*theta[:3], R=theta[3], horizon=horizon)
        return jnp.sum(solve(ResidualDualEnKF(tol=1e-13, temperature=0.1), problem).gain)

    theta = np.array([1.0, 0.08, 0.7, 10.0])
    assert_allclose(jax.grad(gain)(theta), central_difference(gain, theta), rtol=1e-5)
