"""Black boxes as people have them: in physical units, saturating, stiff or badly scaled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import central_difference
from regulators import continuous_gain, discrete_gain, error

import jaxfilter as jf
from jaxfilter.control import (
    DualEnKF,
    IdentifyThenSolve,
    PolicyGradient,
    Problem,
    ResidualDualEnKF,
    Riccati,
    Split,
    TwoPoint,
    cost,
    hamiltonian_policy,
    rollout,
    solve,
)

heavy = pytest.mark.heavy
ONE = np.eye(1)
CART_GAIN = np.array([[1, 2.023446, -30.187001, -7.853088]])
black_box_methods = pytest.mark.parametrize("method", [ResidualDualEnKF(), IdentifyThenSolve()])
precisions = pytest.mark.parametrize("x64", [False, pytest.param(True, marks=heavy)])


def levitation(gap, x, t, u):
    return jnp.array([x[1], 9.81 - 9.81 * (x[2] * gap / x[0]) ** 2, (u[0] - 10 * x[2]) / 0.1])


def saturating(x, t, u):
    return 1.1 * x + np.clip(u, -0.05, 0.05)


def cubic(theta, x, t, u):
    return theta[0] * x + theta[1] * x**3 + u


def with_parameters(fn, values):
    return jax.tree_util.Partial(fn, jnp.asarray(values))


@black_box_methods
@precisions
def test_a_plant_that_is_linear_over_a_millimetre(method, x64):
    q, r = np.diag([1e6, 100, 1]), 0.01 * ONE
    for gap in (0.01, 0.002):
        a = np.array([[0, 1, 0], [2 * 9.81 / gap, 0, -2 * 9.81], [0, 0, -100]])
        with jax.enable_x64(x64):
            problem = Problem(with_parameters(levitation, gap), q, r, equilibrium=([gap, 0, 1], 10))
            assert (
                error(solve(method, problem).gain, continuous_gain(a, 10 * np.eye(3, 1, -2), q, r))
                < 0.02
            )


@black_box_methods
@precisions
def test_a_saturating_input(method, x64):
    with jax.enable_x64(x64):
        problem = Problem.discrete(jf.external(saturating), 1.0, 0.01)
        assert (
            error(solve(method, problem).gain, discrete_gain(1.1 * ONE, ONE, ONE, 0.01 * ONE))
            < 1e-3
        )


@heavy
def test_saturation_misleads_neither_the_kicks_nor_the_queries_nor_the_cost(key):
    problem = Problem(jf.external(lambda x, t, u: x + np.clip(u, -0.2, 0.2)), 1, 1)
    found = solve(DualEnKF(3, scheme=Split()), problem, key=key)
    assert_allclose(found.gain, -1 - np.sqrt(2), rtol=1e-3)
    assert_allclose(hamiltonian_policy(problem, found)(0.01), found.policy(0.01))
    assert_allclose(cost(problem, -2.0), 5 / 4)


@heavy
@black_box_methods
@precisions
def test_the_units_of_the_cost_and_the_terminal_do_not_matter(method, x64):
    for unit, terminal in [(1e-4, 1.0), (1e4, 1.0), (1.0, 1e-7)]:
        with jax.enable_x64(x64):
            problem = jf.zoo.cart_pole(
                Q=unit * np.array([10, 1, 10, 1]), R=10 * unit, terminal=terminal
            )
            assert error(solve(method, problem).gain, CART_GAIN) < 0.01


@heavy
@black_box_methods
def test_dry_friction_has_no_local_model(method):
    with pytest.raises(jf.FilterError, match="NOT_SMOOTH"):
        solve(method, Problem(lambda x, t, u: u - jnp.sign(x), 1, 1))


@heavy
@pytest.mark.parametrize("theta", [[-3.0, -95.0], [-3.0, 30.0], [-3.0, 100.0]])
def test_a_strongly_nonlinear_fit_settles_and_differentiates(theta):
    def gain(theta):
        method = ResidualDualEnKF(tol=1e-12, temperature=0.01)
        return solve(method, Problem(with_parameters(cubic, theta), 1, 1)).gain[0, 0]

    theta, found = np.array(theta), gain(theta)
    # The two members lie at ±√(ε / 2P), where the cubic's secant has this slope.
    slope = theta[0] + theta[1] * 0.01 / (2 * -found)
    assert_allclose(-found, slope + np.sqrt(slope**2 + 1), rtol=1e-9)
    slopes = jax.vmap(jax.grad(gain))(theta[None])[0]
    assert_allclose(slopes, central_difference(gain, theta), rtol=1e-4)


@heavy
def test_a_simulator_needs_no_derivative_until_one_is_asked_for():
    def simulator(x, t, u):
        return jax.pure_callback(
            lambda x, u: np.asarray(u - x), x, x, u, vmap_method="broadcast_all"
        )

    assert_allclose(
        solve(ResidualDualEnKF(), Problem(simulator, 1, 1)).gain, 1 - np.sqrt(2), rtol=1e-7
    )


@heavy
def test_a_noisy_simulator_is_solved_exactly_by_default():
    def pendulum(b, key, x, t, u):
        return jnp.array([x[1], 9.81 * jnp.sin(x[0]) + b * u[0] + jax.random.normal(key) / 0.1])

    def gain(b):
        problem = Problem.stochastic(with_parameters(pendulum, b), [1, 1], 1, dt=0.01)
        return solve(ResidualDualEnKF(), problem).gain

    def best(b):
        return continuous_gain(np.array([[0, 1], [9.81, 0]]), np.array([[0], [b]]), np.eye(2), ONE)

    for b in (1.0, 50.0):
        assert error(gain(b), best(b)) < 0.005
    assert_allclose(
        jax.grad(lambda b: gain(b).sum())(1.0),
        central_difference(lambda b: best(b).sum(), 1.0),
        rtol=0.005,
    )


@pytest.mark.parametrize(
    ("a", "q", "horizon", "status"),
    [
        (-0.12, 1e-3, None, "NOT_CONVERGED"),
        (0.0, 800.0, None, "STEP_TOO_LONG"),
        pytest.param(60.0, 1.0, 1.0, "STEP_TOO_LONG", marks=heavy),
    ],
)
def test_fixed_steps_that_do_not_suit_the_plant_fail(key, a, q, horizon, status):
    with pytest.raises(jf.FilterError, match=status):
        solve(DualEnKF(1000), Problem.linear(a, 1, q, 1, horizon=horizon), key=key)


def test_a_heavy_cost_does_not_overshoot_the_start(key):
    assert_allclose(
        solve(DualEnKF(1000), Problem.linear(0, 1, 300, 300), key=key).gain, -1, rtol=0.15
    )


@heavy
def test_dynamics_that_oscillate_within_a_step_fail_but_a_switch_does_not():
    periodic = Problem(lambda x, t, u: 3 * jnp.sin(2 * jnp.pi * t) * x + u, 1, 1, horizon=200)
    with pytest.raises(jf.FilterError, match="STEP_TOO_LONG"):
        solve(Riccati(), periodic)
    switched = Problem(lambda x, t, u: jnp.where(t < 10.05, 0, 5) * x + u, 1, 1, horizon=20)
    assert_allclose(solve(Riccati(), switched).gain, -1, rtol=1e-6)


def test_a_rollout_splits_steps_that_are_too_long_for_the_loop():
    for rate in (300.0, 1e5):
        # With A = 0 the optimal gain is -1, and the value 1 / B.
        assert_allclose(
            rollout(Problem.linear(0, rate, 1, 1), -1.0, 1.0, 1.0).cost, 0.5 / rate, rtol=0.05
        )


@heavy
def test_a_descent_that_ends_above_its_start_fails(key):
    problem = Problem(with_parameters(cubic, [-1.0, -0.3]), 1, 1)
    with pytest.raises(jf.FilterError, match="NOT_OPTIMAL"):
        solve(PolicyGradient(TwoPoint(), 20.0, iterations=50), problem, key=key)
    start = solve(ResidualDualEnKF(), problem)
    assert (
        solve(PolicyGradient(TwoPoint(), 0.2, iterations=50, start=start), problem, key=key).status
        == 0
    )


def test_slips_in_the_arguments_are_named():
    with pytest.raises(TypeError, match=r"in the order \(t, x, u\)"):
        Problem(lambda t, x, u: u, 1, 1)
    with pytest.raises(ValueError, match=r"pair \(x, u\): its state must be \(2,\)"):
        Problem(lambda x, t, u: x, [1, 1], 1, equilibrium=[1.0, 0.0])


@heavy
def test_identifying_a_numpy_simulator_differentiates_in_the_cost():
    def gain(q):
        problem = Problem(jf.external(lambda x, t, u: u), q, 1)
        return solve(IdentifyThenSolve(), problem).gain[0, 0]

    assert_allclose(jax.grad(gain)(4.0), -0.25, rtol=1e-10)
