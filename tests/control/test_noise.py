import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_mean_near
from regulators import KEYS, WEIGHTED, A, B, Q, R, chain, continuous_gain, counted, error
from scipy import linalg

import jaxfilter as jf
from jaxfilter.control import (
    DualEnKF,
    IdentifyThenSolve,
    Problem,
    ResidualDualEnKF,
    Riccati,
    cost,
    hamiltonian_policy,
    rollout,
    solve,
)

heavy = pytest.mark.heavy
SIGMA = B / 2


def sample(key, x, t, u):
    return A @ x + B @ u + SIGMA @ jax.random.normal(key, (2,)) / np.sqrt(0.02)


def varying_noise(w, key, x, t, u):
    return u + w[3] + (1 + w[0] * x + w[1] * u + w[2] * x**2) * jax.random.normal(key, (1,))


def value(risk):
    """Noise under risk acts as a second player, whose input has the cost -1/risk."""
    if risk == 0:
        return linalg.solve_continuous_are(A, B, Q, R)
    costs = linalg.block_diag(R, -np.eye(2) / risk)
    return linalg.solve_continuous_are(A, np.hstack([B, SIGMA]), Q, costs)


@pytest.mark.parametrize("method", [Riccati(), ResidualDualEnKF()])
@pytest.mark.parametrize(("risk", "trace"), [(0.8, 6.00774991), (-0.8, 5.57235043)])
def test_risk_with_a_known_diffusion(method, risk, trace):
    found = solve(method, chain(2, diffusion=SIGMA, risk=risk, **WEIGHTED))
    assert_allclose(found.value_matrix.trace(), trace, rtol=1e-7)
    assert error(found.gain, -np.linalg.solve(R, B.T @ value(risk))) < 1e-7


@pytest.mark.parametrize("method", [Riccati(), ResidualDualEnKF()])
@heavy
def test_too_much_risk_warns_and_then_fails(method):
    with pytest.warns(UserWarning, match="indefinite"):
        found = solve(method, chain(2, diffusion=SIGMA, risk=2.0, **WEIGHTED))
    assert error(found.value_matrix, value(2.0)) < 1e-7
    for risk in (4.0, 40.0):
        with pytest.raises(jf.FilterError, match="RISK_TOO_HIGH"):
            solve(method, chain(2, diffusion=SIGMA, risk=risk, **WEIGHTED))


@heavy
@pytest.mark.filterwarnings("ignore:`risk` makes")
@pytest.mark.parametrize("method", [Riccati(1), Riccati(), ResidualDualEnKF()])
def test_an_escape_in_finite_time_is_not_stepped_over(method):
    # P = tan(τ + π/4), which escapes at τ = π/4 and is back at its start at τ = π.
    def found(horizon):
        return solve(method, Problem.linear(0, 1, 1, 1, diffusion=1, risk=2, horizon=horizon))

    assert_allclose(found(0.5).value_matrix, np.tan(0.5 + np.pi / 4), rtol=1e-5)
    with pytest.raises(jf.FilterError, match="RISK_TOO_HIGH"):
        found(np.pi)


@heavy
@pytest.mark.parametrize(
    ("method", "each", "mean"),
    [
        (DualEnKF(500, duration=20.0, average_after=3.0), np.inf, 0.035),
        (ResidualDualEnKF(dt=0.02, average_after=3.0), 0.02, 0.02),
    ],
)
def test_a_noisy_simulator(method, each, mean):
    def found(risk, key):
        problem = Problem.stochastic(sample, dt=0.02, risk=risk, **WEIGHTED)
        return solve(method, problem, key=key).value_matrix

    for risk in (0.0, 0.8, -0.8):
        errors = [error(found(jnp.asarray(risk), key), value(risk)) for key in KEYS[:5]]
        assert max(errors) < each
        assert np.mean(errors) < mean


@heavy
def test_the_simulators_own_step_need_not_be_the_methods(key):
    problem = Problem.stochastic(
        lambda key, x, t, u: u + 2 * jax.random.normal(key, (1,)), 1, 1, dt=0.25, risk=0.5
    )
    method = DualEnKF(4000, dt=0.01, duration=40.0, average_after=3.0)
    assert_allclose(solve(method, problem, key=key).gain, -np.sqrt(2), rtol=0.03)


def test_a_shared_key_cancels_the_noise_of_a_numpy_simulator(key):
    simulator, calls = counted(lambda rng, x, t, u: A @ x + B @ u + SIGMA @ rng.normal(size=2))
    problem = Problem.stochastic(simulator, Q, R)
    found = solve(IdentifyThenSolve(), problem)
    assert found.simulator_calls == len(calls)
    assert error(found.gain, continuous_gain(A, B, Q, R)) < 1e-10
    assert error(hamiltonian_policy(problem, found)(np.ones(4)), found.gain.sum(axis=1)) < 1e-12


@pytest.mark.parametrize(
    ("weights", "status"),
    [
        ([0, 0, 0, 0], "OK"),
        ([0.5, 0, 0, 0], "NOT_ADDITIVE"),
        ([0, 0.5, 0, 0], "NOT_ADDITIVE"),
        ([0, 0, 0.5, 0], "OK"),
        ([0, 0, 0, 0.5], "NOT_EQUILIBRIUM"),
    ],
)
def test_noise_must_be_additive_near_a_true_equilibrium(weights, status):
    simulator = jax.tree_util.Partial(varying_noise, np.array(weights, float))
    found = solve(Riccati(), Problem.stochastic(simulator, 1, 1), throw=False)
    assert jf.Status(int(found.status)).name == status


def test_risk_needs_noise():
    with pytest.raises(ValueError, match="`risk` needs noise"):
        chain(2, risk=0.5)


@heavy
@pytest.mark.parametrize("own_step", [None, 0.01, 1.0])
def test_rollouts_average_to_the_exact_cost(own_step):
    def noisy(key, x, t, u):
        return -x + u + 0.8 * jax.random.normal(key, (1,)) / np.sqrt(own_step)

    known = Problem.linear(-1, 1, 1, 1, diffusion=0.8, horizon=2.0)
    problem = Problem.stochastic(noisy, 1, 1, dt=own_step, horizon=2.0) if own_step else known
    keys = jax.random.split(KEYS[0], 4000)
    costs = jax.vmap(lambda key: rollout(problem, -1.0, 1.0, key=key).cost)(keys)
    # The variance relaxes from 1 to 0.16 at rate 4, and costs its own size per unit time.
    exact = 2 * 0.16 + 0.84 * (1 - np.exp(-8)) / 4 + (0.16 + 0.84 * np.exp(-8)) / 2
    assert_mean_near(costs, exact)
    assert_allclose(cost(known, -1.0), exact, rtol=1e-5)


@heavy
def test_the_risk_sensitive_cost_is_what_rollouts_give_and_the_gain_minimises_it():
    problem = Problem.linear(0, 1, 1, 1, diffusion=1, risk=0.2, horizon=2.0)
    found, keys = solve(Riccati(), problem), jax.random.split(KEYS[0], 20_000)
    costs = jax.vmap(lambda key: rollout(problem, found, 1.0, key=key).cost)(keys)
    assert_mean_near(np.exp(0.2 * costs), np.exp(0.2 * cost(problem, found)))
    forever = Problem.linear(0, 1, 1, 1, diffusion=1, risk=0.2)
    assert abs(jax.grad(lambda gain: cost(forever, gain))(-(0.8**-0.5))) < 1e-12
    assert cost(forever, -0.1) == np.inf
