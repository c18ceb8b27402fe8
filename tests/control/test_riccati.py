import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import assert_mean_near, noise_data
from regulators import CANON_10, KEYS, WEIGHTED, best_gain, chain, companion, counted, error
from scipy import integrate, linalg

import jaxfilter as jf
from jaxfilter.control import DualEnKF, IdentifyThenSolve, Problem, Riccati, solve
from jaxfilter.metrics import relative_error
from jaxfilter.numerics.lyapunov import solve_lyapunov

LYAPUNOV = jax.jit(solve_lyapunov, static_argnums=2)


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
    gain = solve(Riccati(), jf.zoo.cart_pole()).gain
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


@pytest.mark.parametrize("discrete", [False, True])
@given(seed=st.integers(0, 10**6))
def test_lyapunov_agrees_with_scipy_or_says_unstable(discrete, seed):
    a, root = (
        noise_data(seed, 4, 4) / 2 - (not discrete) * np.eye(4) / 2,
        noise_data(seed + 1, 4, 4),
    )
    c, poles = root @ root.T, np.linalg.eigvals(a)
    found = LYAPUNOV(a, c, discrete)
    if (np.abs(poles).max() >= 1) if discrete else (poles.real.max() >= 0):
        assert np.isnan(found).all()
    elif discrete:
        assert error(found, linalg.solve_discrete_lyapunov(a.T, c)) < 1e-10
    else:
        assert error(found, linalg.solve_continuous_lyapunov(a.T, -c)) < 1e-10


def test_neutral_modes_are_not_stable():
    for a in (np.zeros((2, 2)), [[0.0, 1], [-1, 0]], [[0.0, 1], [0, 0]], [[0.0, 0], [1, -1]]):
        assert np.isnan(LYAPUNOV(np.array(a), np.eye(2), False)).all()
        assert np.isnan(LYAPUNOV(linalg.expm(np.array(a)), np.eye(2), True)).all()


def test_the_distance_from_the_limit_decays_at_twice_the_slowest_pole():
    path, limit = solve(Riccati(3), chain(5, horizon=12.0)), solve(Riccati(), chain(5))
    late, early = (error(path.value_matrices[k], limit.value_matrix) for k in (0, 2))
    poles = np.linalg.eigvals(chain(5).dynamics.A + chain(5).dynamics.B @ best_gain(chain(5)))
    assert np.log(early / late) / 8 == pytest.approx(-2 * poles.real.max(), rel=0.05)


@pytest.mark.heavy
def test_riccati_derivatives_of_every_order_match_the_scalar_formula():
    def found(a):
        return solve(Riccati(), Problem.linear(a, 1.0, 1.0, 1.0)).value_matrix[0, 0]

    def exact(a):
        return a + jnp.sqrt(a**2 + 1)

    for _ in range(3):
        found, exact = jax.grad(found), jax.grad(exact)
        assert_allclose(found(0.7), exact(0.7), rtol=1e-10)


def test_identification_takes_one_call_for_each_unknown_column():
    found = solve(IdentifyThenSolve(), chain(5))
    assert error(found.gain, best_gain(chain(5))) < 1e-12
    assert found.simulator_calls == 10 + 5 + 1


@pytest.mark.heavy
def test_identification_follows_a_numpy_simulator_through_a_horizon():
    simulator, calls = counted(lambda x, t, u: t * np.sin(x) + u)
    found = solve(IdentifyThenSolve(steps=20), Problem(simulator, 1, 1, horizon=1.0))
    best = solve(Riccati(20), Problem(lambda x, t, u: t * x + u, 1, 1, horizon=1.0))
    assert_allclose(found.gains, best.gains, rtol=1e-6)
    assert found.simulator_calls == len(calls)
