"""What every method must do. A method joins with one line in `FILTERS` or `CONTROLLERS`."""

from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import (
    as_model,
    assert_lowers,
    assert_mean_near,
    central_difference,
    joint_gaussian,
    random_system,
)
from scipy.linalg import solve_continuous_are

import jaxfilter as jf


class Entry(NamedTuple):
    """`bias` is the systematic error of a method that samples; `smooth`, whether it is
    differentiable at a fixed key."""

    method: object
    bias: float | None = None
    smooth: bool = True
    unstabilisable: str = "NOT_STABILISED"


FILTERS = [
    Entry(jf.Kalman()),
    Entry(jf.EnKF(1000), bias=0.02),
    Entry(jf.ParticleFilter(2000), bias=0.02, smooth=False),
]
CONTROLLERS = [
    Entry(jf.control.Riccati()),
    Entry(jf.control.DualEnKF(400, dt=0.01, duration=5.0), bias=0.04),
    Entry(jf.control.ResidualDualEnKF(tol=1e-15)),
]
HEAVY_CONTROLLERS = [
    Entry(jf.control.DualEnKF(4, dt=0.01, scheme=jf.control.Split()), bias=0.001),
    Entry(jf.control.IdentifyThenSolve()),
    Entry(
        jf.control.PolicyGradient(jf.control.GaussNewton(), iterations=8, start=[-2.0, -3.0]),
        unstabilisable="UNSTABLE_START",
    ),
]


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda e: type(e.method).__name__)


@pytest.fixture(autouse=True)
def _strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


SYSTEM = random_system(1, d=3, m=2)
THETA = np.array([1.0, 1.0, 1.0, 1.0, 1.0])
YS = np.random.default_rng(2).normal(size=(9, 2))
GAPPY = YS.copy()
GAPPY[[0, 4, 4, 6], [1, 0, 1, 0]] = np.nan
KEYS = jax.random.split(jax.random.key(1), 60)


def system_at(theta, dtype=float):
    s = SimpleNamespace(**{name: value.astype(dtype) for name, value in vars(SYSTEM).items()})
    scaled = {
        name: theta[i] * getattr(s, name) for i, name in enumerate(["mean", "F", "Q", "H", "R"])
    }
    return SimpleNamespace(cov=s.cov, **scaled)


def run(entry, theta=THETA, ys=GAPPY, key=KEYS[0], **options):
    return jf.filter(entry.method, as_model(system_at(theta, theta.dtype)), ys, key=key, **options)


def assert_same(left, right, rtol=1e-9):
    for name in ("mean", "var", "log_likelihoods"):
        assert_allclose(getattr(left, name), getattr(right, name), rtol=rtol, atol=rtol)


@each(FILTERS)
class TestFilter:
    @pytest.mark.parametrize("dtype", [np.float64, np.float32])
    @pytest.mark.parametrize("ys", [YS, GAPPY], ids=["whole", "gappy"])
    def test_agrees_with_the_joint_law(self, entry, dtype, ys):
        expected = joint_gaussian(SYSTEM, ys)
        with jax.enable_x64(dtype == np.float64):
            one = jax.vmap(
                lambda key: run(entry, THETA.astype(dtype), ys, key, save=jf.Save(cov=True))
            )
            out = one(KEYS)
        for name in ("mean", "var", "cov", "log_likelihoods"):
            values = getattr(out, name)
            assert values.dtype == dtype
            if entry.bias is None:
                assert_allclose(values[0], getattr(expected, name), atol=200 * np.finfo(dtype).eps)
            else:
                assert_mean_near(values, getattr(expected, name), entry.bias)

    def test_follows_float32_inputs_under_x64(self, entry):
        out = run(entry, THETA.astype(np.float32), GAPPY.astype(np.float32))
        floats = [x for x in jax.tree.leaves(out) if jnp.issubdtype(x.dtype, jnp.floating)]
        assert {x.dtype for x in floats} == {np.dtype(np.float32)}

    def test_plain_jit_takes_method_and_model(self, entry):
        out = jax.jit(jf.filter)(entry.method, as_model(SYSTEM), GAPPY, key=KEYS[0])
        assert_same(out, run(entry))

    def test_vmap_equals_a_loop_and_isolates_a_failure(self, entry):
        thetas = np.array([THETA, THETA * [1, 1, -1, 1, 1], 0.9 * THETA, THETA])
        data = np.array([GAPPY, GAPPY, YS, YS])
        data[3, 5, 0] = np.inf

        def value(theta, ys, key):
            out = run(entry, theta, ys, key)
            return out.log_likelihood, out

        differentiate = jax.jit(jax.grad(value, has_aux=True))
        slopes, outs = jax.vmap(differentiate)(thetas, data, KEYS[:4])
        codes = [0, jf.Status.INVALID_COVARIANCE, 0, jf.Status.INFINITE_OBSERVATION]
        assert outs.status.tolist() == codes
        assert outs.failed_at.tolist() == [-1, 0, -1, 5]
        assert np.isfinite(outs.mean[3, :5]).all()
        assert np.isnan(outs.mean[3, 5:]).all()
        assert np.isnan(slopes[1::2]).all()
        for i in (0, 2):
            slope, out = differentiate(thetas[i], data[i], KEYS[i])
            assert_same(jax.tree.map(lambda x, i=i: x[i], outs), out)
            assert_allclose(slopes[i], slope, rtol=1e-8)

    def test_gradient(self, entry):
        slope = jax.grad(lambda theta, key: run(entry, theta, key=key).log_likelihood)
        if entry.smooth:
            expected = central_difference(lambda theta: run(entry, theta).log_likelihood, THETA)
            assert_allclose(slope(THETA, KEYS[0]), expected, rtol=1e-6)
        else:
            score = central_difference(
                lambda theta: joint_gaussian(system_at(theta), GAPPY).log_likelihood, THETA
            )
            assert_mean_near(jax.vmap(slope, (None, 0))(THETA, KEYS), score, entry.bias)

    @pytest.mark.heavy
    def test_second_derivatives_agree_in_both_modes(self, entry):
        def total(theta):
            return run(entry, theta, GAPPY[:3]).log_likelihood

        direction = np.arange(5.0)
        over_reverse = jax.jvp(jax.grad(total), (THETA,), (direction,))[1]
        if entry.smooth:
            expected = central_difference(
                lambda h: jax.grad(total)(THETA + h * direction) @ direction, 0.0
            )
        else:
            expected = jax.jacfwd(jax.jacfwd(lambda h: total(THETA + h * direction)))(0.0)
        assert_allclose(over_reverse @ direction, expected, rtol=1e-6)

    def test_trailing_empty_rows_change_nothing(self, entry):
        both = jax.value_and_grad(lambda theta, ys: run(entry, theta, ys).log_likelihood)
        padded = np.vstack([GAPPY, np.full((3, 2), np.nan)])
        for short, long in zip(both(THETA, GAPPY), both(THETA, padded), strict=True):
            assert_allclose(short, long, rtol=1e-10)

    def test_a_blank_input_on_an_empty_row_changes_nothing(self, entry):
        def total(scale, u):
            observation = jf.LinearObservation(lambda t, u: scale * u, 1.0, input_matrix=scale)
            model = jf.Model(jf.Gaussian(scale, 1), jf.LinearDynamics(1, 1), observation)
            ys, inputs = [1, np.nan, 2], [1, u, 2]
            return jf.filter(entry.method, model, ys, inputs=inputs, key=KEYS[0]).log_likelihood

        slope = jax.jit(jax.grad(total))
        assert_allclose(slope(0.5, np.nan), slope(0.5, 3.0))

    @pytest.mark.parametrize("cuts", [[4], list(range(1, 9))], ids=["chunks", "rows"])
    def test_streaming_equals_one_call(self, entry, cuts):
        parts, state = [], None
        for chunk in np.split(GAPPY, cuts):
            parts.append(run(entry, ys=chunk, state=state))
            state = parts[-1].state
        fields = {
            n: np.concatenate([getattr(p, n) for p in parts])
            for n in ("mean", "var", "log_likelihoods")
        }
        assert_same(SimpleNamespace(**fields), run(entry))

    def test_units_only_rescale(self, entry):
        unit = 2.0**-30
        small = {"mean": unit * SYSTEM.mean} | {
            n: unit**2 * getattr(SYSTEM, n) for n in ("cov", "Q", "R")
        }
        model = as_model(SimpleNamespace(**vars(SYSTEM) | small))
        out, plain = jf.filter(entry.method, model, unit * GAPPY, key=KEYS[0]), run(entry)
        assert_allclose(out.mean / unit, plain.mean, rtol=1e-9)
        shift = np.isfinite(GAPPY).sum() * np.log(unit)
        assert_allclose(out.log_likelihood + shift, plain.log_likelihood, rtol=1e-9)

    def test_turning_every_angle_turns_the_output(self, entry):
        def turned(by):
            model = jf.Model(
                jf.Gaussian(by, 0.04),
                jf.LinearDynamics(1.0, 0.01, angles=(0,)),
                jf.LinearObservation(1.0, 0.04, angles=(0,)),
            )
            ys = np.angle(np.exp(1j * (by + np.array([0.1, -0.2, 0.3, 0.2]))))
            return jf.filter(entry.method, model, ys, key=KEYS[0])

        plain, out = turned(0.0), turned(3.1)
        assert_allclose(np.exp(1j * np.array(out.mean)), np.exp(1j * (np.array(plain.mean) + 3.1)))
        assert_allclose(out.var, plain.var)
        assert_allclose(out.log_likelihood, plain.log_likelihood)

    def test_predict_and_update_can_be_called(self, entry):
        model, method, row = as_model(SYSTEM), entry.method, jf.Row(YS[0])

        def by_hand(key):
            first, second, third = jax.random.split(key, 3)
            carry = method.predict(model, method.init(model, first), row, second)
            return method.belief(method.update(model, carry, row, third)[0]).mean

        expected = joint_gaussian(SYSTEM, [[np.nan, np.nan], YS[0]]).mean[1]
        assert_mean_near(jax.jit(jax.vmap(by_hand))(KEYS), expected, entry.bias or 0)

    @pytest.mark.parametrize("length", [9, 90])
    def test_lowers_for_accelerators(self, entry, length):
        def value(theta, ys, key):
            return run(entry, theta, ys, key).log_likelihood

        with jax.enable_x64(False):
            arguments = THETA.astype(np.float32), np.zeros((length, 2), np.float32), KEYS[0]
            assert_lowers(jax.value_and_grad(value), *arguments)


A, B = np.array([[0.0, 1.0], [0.35, 0.82]]), np.array([[0.0], [1.0]])


def control(entry, theta, key=KEYS[0]):
    a, b = A.astype(theta.dtype), B.astype(theta.dtype)
    problem = jf.control.Problem.linear(theta[0] * a, theta[1] * b, theta[2], theta[3])
    return jf.control.solve(entry.method, problem, key=key)


@each(CONTROLLERS + [pytest.param(e, marks=pytest.mark.heavy) for e in HEAVY_CONTROLLERS])
class TestController:
    @pytest.mark.parametrize("dtype", [np.float64, np.float32])
    def test_agrees_with_scipy(self, entry, dtype):
        gain = -B.T @ solve_continuous_are(A, B, np.eye(2), np.eye(1))
        with jax.enable_x64(dtype == np.float64):
            gains = jax.vmap(lambda key: control(entry, np.ones(4, dtype), key).gain)(KEYS)
        assert gains.dtype == dtype
        if entry.bias is None:
            assert_allclose(gains[0], gain, rtol=50 * np.finfo(dtype).eps)
        else:
            assert_mean_near(gains, gain, entry.bias)

    def test_vmap_isolates_a_failure(self, entry):
        thetas = np.array([[1.0, 1, 1, 1], [1, 1, 1, -1], [1, 0, 1, 1]])
        out = jax.jit(jax.vmap(lambda theta: control(entry, theta)))(thetas)
        assert out.status.tolist()[:2] == [0, jf.Status.INVALID_COST]
        assert out.status[2] == jf.Status[entry.unstabilisable].value
        assert_allclose(out.gain[0], control(entry, thetas[0]).gain, rtol=1e-9)
        assert np.isnan(out.gain[1:]).all()

    def test_gradient(self, entry):
        def cost(theta):
            return control(entry, theta).value_matrix.trace()

        assert_allclose(jax.grad(cost)(np.ones(4)), central_difference(cost, np.ones(4)), rtol=1e-6)

    def test_lowers_for_accelerators(self, entry):
        with jax.enable_x64(False):
            assert_lowers(lambda theta: control(entry, theta).gain, np.ones(4, np.float32))
