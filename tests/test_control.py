import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import assert_mean_near, noise_data
from scipy import integrate, linalg

import jaxfilter as jf
from jaxfilter.control import DualEnKF, Problem, Riccati, solve
from jaxfilter.metrics import relative_error

CANON_10 = [0.13, -0.13, 0.64, 0.10, -0.54, 0.36, 1.30, 0.95, -0.70, -1.27]
WEIGHTED = {"Q": [4, 1, 1, 0.25], "R": [[2, 0.5], [0.5, 1]], "terminal": 2.0}
KEYS = jax.random.split(jax.random.key(0), 200)
chain, companion = jf.zoo.mass_spring_chain, jf.zoo.companion


@pytest.mark.parametrize(
    ("problem", "trace"),
    [
        (chain(2), 3.43437357),
        (chain(5), 9.24713864),
        (chain(2, **WEIGHTED), 5.75768473),
        (companion(CANON_10), 17410.8273),
        (chain(2, horizon=1.0), 3.85556021),
        (chain(2, horizon=1.0, **WEIGHTED), 7.07552659),
        (chain(2, horizon=1e6), 3.43437357),
    ],
)
def test_riccati_reference_values(problem, trace):
    assert_allclose(solve(Riccati(), problem).value_matrix.trace(), trace, rtol=1e-8)


@given(st.integers(0, 10**6), st.floats(-6, 6), st.floats(-3, 3))
def test_riccati_agrees_with_scipy_in_any_units(seed, cost, rate):
    A, B = 10**rate * noise_data(seed, 5, 5), 10**rate * noise_data(seed + 1, 5, 2)
    expected = linalg.solve_continuous_are(A, B, np.eye(5), np.eye(2))
    found = solve(Riccati(), Problem.linear(A, B, 10.0**cost, 10.0**cost))
    assert relative_error(found.value_matrix, 10**cost * expected) < 1e-9


def test_riccati_stabilises_a_mode_that_the_cost_misses():
    assert_allclose(solve(Riccati(), Problem.linear(1.0, 1.0, 0.0, 1.0)).gain, -2)
    uncontrollable = Problem.linear(np.diag([-1.0, 0.0]), [0.0, 1.0], 1.0, 1.0)
    assert_allclose(solve(Riccati(), uncontrollable).value_matrix, np.diag([0.5, 1]), atol=1e-12)


def test_riccati_linearises_a_cart_pole():
    def cart_pole(x, t, u):
        _, v, angle, spin = x
        sin, cos, force = jnp.sin(angle), jnp.cos(angle), u[0]
        mass = 1 + 0.08 * sin**2
        push = (force + 0.08 * sin * (9.81 * cos - 0.7 * spin**2)) / mass
        turn = (force * cos - 0.056 * spin**2 * sin * cos + 1.08 * 9.81 * sin) / (0.7 * mass)
        return jnp.array([v, push, spin, turn])

    gain = solve(Riccati(), Problem(cart_pole, [10, 1, 10, 1], 10.0)).gain
    assert_allclose(gain[0], [1, 2.023446, -30.187001, -7.853088], atol=1e-5)


def test_time_varying_dynamics_and_the_policy():
    problem = Problem(
        lambda x, t, u: t * (x - 3) + (1 + t) * (u - 1), 1.0, 1.0, horizon=1.0, equilibrium=(3, 1)
    )

    def backward(t, p):
        return -(2 * t * p + 1 - (1 + t) ** 2 * p**2)

    value = integrate.solve_ivp(
        backward, (1, 0), [1.0], dense_output=True, rtol=1e-11, atol=1e-11
    ).sol
    for t in (0.0, 0.333, 1.0):
        expected = 1 - (1 + t) * value(t) * 2
        assert_allclose(solve(Riccati(), problem).policy([5.0], t), expected, rtol=1e-4)
    method = DualEnKF(2000, dt=0.002)
    inputs = jax.vmap(lambda key: solve(method, problem, key=key).policy([5.0], 0.5))(KEYS[:40])
    assert_mean_near(inputs, 1 - 1.5 * value(0.5) * 2)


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
    assert found.simulator_calls == len(calls) == 400 + 2 + 4
    assert found.history["simulator_calls"][-1] == 400 + 2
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


def test_an_infinite_horizon_does_not_need_a_definite_terminal(key):
    found = solve(DualEnKF(100), chain(2, terminal=0.0), key=key)
    assert_allclose(found.gain, solve(DualEnKF(100), chain(2), key=key).gain)


@pytest.mark.parametrize("horizon", [None, 2.0])
@pytest.mark.parametrize(("x64", "unit", "tolerance"), [(True, 1e6, 1e-9), (False, 1e3, 2e-3)])
def test_riccati_does_not_depend_on_the_units_of_each_state(horizon, x64, unit, tolerance):
    units = np.array([1, unit, 1, 1 / unit])
    for seed in range(10):
        A, B = noise_data(seed, 4, 4), noise_data(seed + 1, 4, 2)
        expected = solve(Riccati(), Problem.linear(A, B, 1.0, 1.0, horizon=horizon)).gain
        with jax.enable_x64(x64):
            A, B, cost = units[:, None] * A / units, units[:, None] * B, units**-2
            found = solve(
                Riccati(), Problem.linear(A, B, cost, 1.0, terminal=cost, horizon=horizon)
            )
        assert relative_error(np.asarray(found.gain) * units, expected) < tolerance


def test_a_duration_that_is_too_short_is_a_failure(key):
    slow = Problem.linear(-0.01, 0.01, 1.0, 1.0)
    with pytest.raises(jf.FilterError, match="NOT_CONVERGED"):
        solve(DualEnKF(1000), slow, key=key)
    found = solve(DualEnKF(4000, dt=1.0, duration=500.0), slow, key=key)
    assert_allclose(found.gain, 1 - np.sqrt(2), rtol=0.1)


@pytest.mark.parametrize("method", [Riccati(), DualEnKF(200)])
def test_an_equilibrium_must_be_one(key, method):
    def pendulum(x, t, u):
        return jnp.array([x[1], -9.81 * jnp.sin(x[0]) - x[1] + u[0]])

    assert (
        solve(method, Problem(pendulum, [1, 1], 1, equilibrium=([1, 0], 8.255)), key=key).status
        == 0
    )
    with pytest.raises(jf.FilterError, match="NOT_EQUILIBRIUM"):
        solve(method, Problem(pendulum, [1, 1], 1, equilibrium=([1, 0], 0)), key=key)
