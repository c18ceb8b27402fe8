import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import central_difference
from regulators import KEYS, WEIGHTED, chain, error
from scipy import integrate

import jaxfilter as jf
from jaxfilter.control import (
    DualEnKF,
    Problem,
    ResidualDualEnKF,
    Riccati,
    cost,
    hamiltonian_policy,
    rollout,
    solve,
)

heavy = pytest.mark.heavy
CART = jf.zoo.cart_pole()
LQR = np.array([[1, 2.023446, -30.187001, -7.853088]])
START = np.array([-0.1, 0, np.pi / 4, 0])


def swing(policy, start=START):
    return rollout(CART, policy, start, 15.0)


def test_a_rollout_agrees_with_scipy():
    def rates(t, state):
        (_, v, angle, spin), u = state[:4], LQR[0] @ state[:4]
        sin, cos = np.sin(angle), np.cos(angle)
        mass = 1 + 0.08 * sin**2
        push = (u + 0.08 * sin * (9.81 * cos - 0.7 * spin**2)) / mass
        turn = (u * cos - 0.056 * spin**2 * sin * cos + 1.08 * 9.81 * sin) / (0.7 * mass)
        return [v, push, spin, turn, (state[:4] ** 2 @ [10, 1, 10, 1] + 10 * u**2) / 2]

    path = swing(LQR)
    exact = integrate.solve_ivp(
        rates, (0, 15), [*START, 0], t_eval=np.array(path.times), rtol=1e-11, atol=1e-12
    )
    assert_allclose(path.states, exact.y[:4].T, atol=1e-5)
    assert_allclose(path.cost, exact.y[4, -1], rtol=1e-6)
    assert_allclose(path.inputs, path.states @ LQR.T, atol=1e-12)


def test_the_residual_flow_balances_the_cart_pole():
    def found(temperature):
        return solve(ResidualDualEnKF(tol=1e-6, temperature=temperature), CART, throw=False)

    assert error(found(1e-4).gain, LQR) < 5e-4
    path = swing(found(0.01).gain)
    assert path.cost == pytest.approx(633.89, rel=0.01)
    assert np.linalg.norm(path.states[-1]) < 0.01
    assert np.linalg.norm(swing(found(0.01).gain, [-0.1, 0, np.radians(63), 0]).states[-1]) < 0.01
    assert swing(found(0.01).gain, [-0.1, 0, np.radians(66), 0]).cost > 1e5
    assert found(10.0).status == jf.Status.NOT_STABILISED


@heavy
def test_the_averaged_dual_enkf_balances_the_cart_pole():
    method = DualEnKF(500, 0.01, average_after=5.0, temperature=0.1)
    gains = jax.vmap(lambda key: solve(method, CART, key=key).gain)(KEYS[:10])
    assert np.linalg.norm(jax.vmap(swing)(gains).states[:, -1], axis=1).max() < 0.01


@heavy
@pytest.mark.parametrize(
    "method",
    [
        ResidualDualEnKF(temperature=100.0),
        DualEnKF(200, dt=0.001, temperature=100.0),
    ],
)
def test_a_gain_that_fits_a_wide_ensemble_but_not_the_equilibrium_fails(key, method):
    problem = Problem(lambda x, t, u: -x + 4 * jax.numpy.tanh(x) + u, 1, 1)
    with pytest.raises(jf.FilterError, match="NOT_STABILISED.*temperature"):
        solve(method, problem, key=key)


@pytest.mark.parametrize("horizon", [None, 1.0])
def test_hamiltonian_queries_give_the_gains_input(horizon):
    problem = chain(2, horizon=horizon, **WEIGHTED)
    found, x = solve(Riccati(), problem), np.array([1.0, -2, 0.5, 3])
    assert error(hamiltonian_policy(problem, found)(x, 0.333), found.policy(x, 0.333)) < 1e-12


def test_hamiltonian_queries_minimise_the_hamiltonian_of_a_nonlinear_system():
    found = solve(Riccati(), CART)

    def hamiltonian(u):
        return 10 * u @ u / 2 + START @ found.value_matrix @ CART.dynamics(START, 0, u)

    assert_allclose(jax.grad(hamiltonian)(hamiltonian_policy(CART, found)(START)), 0, atol=1e-9)


@heavy
def test_the_optimal_policy_costs_its_value_over_a_horizon():
    problem = chain(2, horizon=1.0, equilibrium=(0, 0), **WEIGHTED)
    found, x = solve(Riccati(), problem), np.array([1.0, -2, 0.5, 3])
    assert_allclose(rollout(problem, found, x).cost, x @ found.value_matrix @ x / 2, rtol=1e-7)
    assert_allclose(cost(problem, found), 7.07552659 / 2, rtol=1e-6)


@heavy
def test_the_cost_of_a_designed_loop_differentiates_in_the_systems_parameters():
    def total(theta):
        problem = jf.zoo.cart_pole(length=theta[0], R=theta[1])
        found = solve(ResidualDualEnKF(tol=1e-13), problem)
        return rollout(problem, found, START / 2, 5.0).cost + cost(problem, LQR)

    theta = np.array([0.7, 10.0])
    assert_allclose(jax.grad(total)(theta), central_difference(total, theta), rtol=1e-6)


def test_an_unstable_loop_costs_infinity():
    assert cost(CART, np.zeros(4)) == np.inf
    assert np.isnan(cost(CART, np.full(4, np.nan)))


def test_bad_arguments_are_named():
    for arguments, message in [
        ((CART, LQR, START), "needs a `duration`"),
        ((CART, LQR.T, START, 1.0), r"shape \(1, 4\)"),
        ((CART, LQR, START[:3], 1.0), "one state"),
        ((CART, lambda x: x, START, 1.0), r"function of \(x, t\)"),
        ((chain(2, horizon=1), np.zeros((2, 4)), START, 2.0), "horizon ends"),
        ((chain(2, diffusion=1), np.zeros((2, 4)), START, 1.0), "pass `key"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rollout(*arguments)
