"""ProximalGaussian against the limits of its recursions, and their published errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import central_difference
from scipy import integrate, linalg

import jaxfilter as jf
from jaxfilter import proximal as px

SPRING = jf.zoo.oscillator()
A, D, S = np.array([[0, 1.0], [-2, -1]]), np.diag([0, 0.5]), np.diag([10.0, 0])
P0, UPPER, COV = np.asarray(SPRING.prior.cov), np.triu_indices(2), jf.Save(cov=True)


def times(h, end=1.0):
    return h * np.arange(1, round(end / h) + 1)


def limit(slope):
    def field(t, p):
        return slope(p.reshape(2, 2)).ravel()

    path = integrate.solve_ivp(field, (0, 1), P0.ravel(), rtol=1e-11, atol=1e-13).y
    return path[:, -1].reshape(2, 2)


def lyapunov(a, noise):
    return limit(lambda p: a @ p + p @ a.T + noise)


def errors(method, model, exact):
    found = (jf.propagate(method, model, times(h), save=COV) for h in (0.01, 0.005))
    return [np.linalg.norm(out.cov[-1] - exact) for out in found]


def test_predictions_converge_at_first_order():
    exact = lyapunov(A, 2 * D)
    assert_allclose(exact[UPPER], [0.45223155, -0.374106011, 1.131825905], atol=1e-7)
    assert_allclose(errors(jf.ProximalGaussian(), SPRING, exact), [4.19e-3, 2.09e-3], rtol=0.02)
    settling = jf.ProximalGaussian(stationary=True)
    assert_allclose(errors(settling, SPRING, exact), [3.77e-3, 1.89e-3], rtol=0.02)
    mean = jf.propagate(jf.ProximalGaussian(), SPRING, times(0.01)).mean[-1]
    assert_allclose(mean, [0.297671587, -1.7045001], atol=1e-7)

    free, exact = jf.zoo.oscillator(0, 0), lyapunov(np.eye(2, k=1), 2 * D)
    assert_allclose(errors(jf.ProximalGaussian(), free, exact), [1.26e-2, 6.32e-3], rtol=0.02)
    with pytest.raises(jf.FilterError, match="NOT_STATIONARY"):
        jf.propagate(settling, free, times(0.01))


def test_the_stationary_step_is_the_symmetrised_one_and_keeps_its_law():
    def advance(law, t, weighted=True):
        frame = px.symmetrisation(A, [0, 1.0], t)
        if weighted:
            energy = px.FreeEnergy(lambda z: z @ z / 2, frame.temperature)
            return px.step(px.Wasserstein(frame.mobility), energy, law, 0.01)
        energy = px.FreeEnergy(lambda z: z @ frame.mobility @ z / 2, frame.temperature)
        return px.step(px.Wasserstein(), energy, law, 0.01)

    def symmetrised(weighted):
        first, last = (np.asarray(px.symmetrisation(A, [0, 1.0], t).transform) for t in (0, 1))
        law, step = (
            jf.Gaussian(first @ SPRING.prior.mean, first @ P0 @ first.T),
            jax.jit(advance, static_argnums=2),
        )
        for t in times(0.01):
            law = step(law, t, weighted)
        return linalg.inv(last) @ law.cov @ linalg.inv(last).T

    method, settled = jf.ProximalGaussian(stationary=True), np.diag([0.25, 0.5])
    out = jf.propagate(method, SPRING, times(0.01), save=COV)
    assert_allclose(out.cov[-1], symmetrised(True), atol=1e-11)
    assert_allclose(np.linalg.norm(symmetrised(False) - lyapunov(A, 2 * D)), 0.487, rtol=0.02)
    assert np.all(np.diff(out.diagnostics["free_energy"]) < 0)

    pushed = jf.Gaussian([1.5, 0], settled), jf.LinearSDE(A, [0, 1.0], offset=[0, 3.0])
    out = jf.propagate(method, pushed, times(0.01), save=COV)
    assert_allclose(out.cov[-1], settled, atol=1e-11)
    assert_allclose(out.mean[-1], [1.5, 0], atol=1e-11)


@pytest.mark.parametrize(
    ("metric", "published", "order"),
    [
        (px.KL(), [4.44e-3, 2.22e-3], 1.0),
        (px.FisherRao(), [6.23e-3, 3.11e-3], 0.99),
        (px.Wasserstein(), [1.49e-2, 7.86e-3], 0.96),
    ],
    ids=["KL", "FisherRao", "Wasserstein"],
)
def test_each_metric_reaches_its_limit(metric, published, order, key):
    is_observer, method = isinstance(metric, px.Wasserstein), jf.ProximalGaussian(metric)
    riccati = limit(lambda p: A @ p + p @ A.T + 2 * D - p @ S @ p)
    assert_allclose(riccati[UPPER], [0.115342104, 0.060542692, 0.429911886], atol=1e-7)
    exact = lyapunov(A - S, 2 * D) if is_observer else riccati
    _, fine = jf.simulate(SPRING, ts=times(1 / 6400), key=key)

    def run(h):
        ys = fine.reshape(round(1 / h), -1).sum(axis=1)
        return jf.filter(method, SPRING, ys, ts=times(h), save=COV)

    outs = {h: run(h) for h in (0.02, 0.01, 0.005, 0.0025, 1 / 6400)}
    spreads = [o.diagnostics.get("observer_spread", o.cov)[-1] for o in outs.values()]
    assert_allclose([np.linalg.norm(p - exact) for p in spreads[1:3]], published, rtol=0.02)
    best = outs.pop(1 / 6400)
    gaps = [
        np.sqrt(
            np.mean((o.mean[round(0.02 / h) - 1 :: round(0.02 / h)] - best.mean[127::128]) ** 2)
        )
        for h, o in outs.items()
    ]
    assert_allclose(np.polyfit(np.log(list(outs)), np.log(gaps), 1)[0], order, atol=0.15)
    if is_observer:
        assert_allclose(
            [exact[0, 0], lyapunov(A - S, 2 * D + S)[0, 0]], [0.003797, 0.495974], atol=1e-5
        )
        assert_allclose(best.var[-1, 0], 0.495974, rtol=2e-3)
    else:
        bucy = jf.filter(jf.KalmanBucy(), SPRING, fine, ts=times(1 / 6400))
        assert_allclose(best.mean, bucy.mean, atol=2e-3)


def test_an_unstable_observer_reports_its_growing_error():
    matrix, ts = np.array([[-3, -5.0], [2, 1]]), times(0.002, 20)
    assert_allclose(np.linalg.eigvals(matrix - S).max(), 0.244998, atol=1e-5)
    model = jf.Model(SPRING.prior, jf.LinearSDE(matrix, [0, 1.0]), SPRING.observation)
    var = jf.filter(jf.ProximalGaussian(px.Wasserstein()), model, 0 * ts, ts=ts).var[:, 1]
    assert_allclose(np.log(var[-1] / var[-1001]) / 4, 0.244998, rtol=0.1)


def test_the_variational_prediction_of_a_pendulum():
    def swing(x, t, u):
        return jnp.array([x[1], -jnp.sin(x[0]) - x[1] / 2])

    system = jf.Gaussian([1.0, 0], 0.04), jf.SDE(swing, [0, 0.1**0.5], dt=0.01)
    out = jf.propagate(jf.ProximalGaussian(), system, [2.0], save=COV)
    assert_allclose(out.mean[0], [0.0316, -0.5881], atol=4e-3)
    assert_allclose(out.cov[0][UPPER], [0.0980, 0.0064, 0.0711], atol=4e-3)
    assert np.isnan(out.diagnostics["free_energy"]).all()


def test_one_gaussian_settles_too_narrow_in_a_double_well():
    model = jf.zoo.double_well(diffusion=0.5**0.5, prior_variance=0.25)
    out = jf.propagate(jf.ProximalGaussian(), model, times(1.0, 10))
    assert_allclose(out.var[-1], 0.5, atol=5e-3)
    variance = out.var[-1, 0]
    energy = 3 * variance**2 / 4 - variance / 2 - np.log(2 * np.pi * np.e * variance) / 8
    assert_allclose(out.diagnostics["free_energy"][-1], energy, rtol=1e-9)


@pytest.mark.parametrize("metric", [px.KL(), px.FisherRao()], ids=["KL", "FisherRao"])
def test_sharp_sensors_on_long_gaps_from_a_known_start(metric):
    dynamics = jf.LinearSDE([[0, 1.0], [0, 0]], [0, 1.0])
    model = jf.Model(jf.Gaussian([0, 1.0], 0), dynamics, jf.LinearObservation([[1.0, 0]], 1e-4))
    data = {"ys": [1.2, 2.9, 2.91, 4.0], "ts": [1, 2, 2, 3], "t0": 0}
    out, exact = (jf.filter(m, model, **data) for m in (jf.ProximalGaussian(metric), jf.Kalman()))
    assert np.abs((out.mean - exact.mean) / exact.var**0.5).max() < 0.05
    assert_allclose(out.var, exact.var, rtol=0.03)
    assert_allclose(out.log_likelihood, exact.log_likelihood, atol=0.1)


def test_a_sensor_written_as_a_function_gives_the_linear_answer():
    sensor = jf.Increments(jf.NonlinearObservation(lambda x, t, u: x[0], 0.1))
    data, method = (
        {"ys": [0.1, np.nan, 0.3], "ts": [0.1, 0.2, 0.3]},
        jf.ProximalGaussian(substeps=2),
    )
    dynamics = jf.SDE(lambda x, t, u: A @ x, [0, 1.0], dt=0.05)
    linear, out = (
        jf.filter(method, jf.Model(SPRING.prior, dynamics, seen), **data)
        for seen in (SPRING.observation, sensor)
    )
    for name in ("mean", "var", "log_likelihoods"):
        assert_allclose(getattr(out, name), getattr(linear, name), atol=1e-10)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "method",
    [
        jf.ProximalGaussian(stationary=True),
        jf.ProximalGaussian(px.FisherRao()),
        jf.ProximalGaussian(px.Wasserstein()),
        jf.ProximalGrid(32, (-4, 4)),
        jf.ProximalCloud(256),
    ],
    ids=["KL", "FisherRao", "Wasserstein", "grid", "cloud"],
)
def test_gradients_of_an_isotropic_model(method):
    def total(theta):
        matrix = -jnp.eye(2) + theta[0] * jnp.array([[0.5, 1], [0, -1]])
        dynamics = jf.LinearSDE(matrix, 1 + theta[1] * jnp.array([1, -1]))
        sensor = jf.Increments(jf.LinearObservation(1 + theta[2] * jnp.array([0, 1]), 1.0))
        model = jf.Model(jf.Gaussian([0.2, 0.1], 0.5), dynamics, sensor)
        return jf.filter(method, model, [[0.1, 0.3], [0.2, -0.1]], ts=[0.06, 0.12]).log_likelihood

    both = jax.jit(jax.value_and_grad(total))
    expected = central_difference(lambda theta: both(theta)[0], np.zeros(3))
    assert_allclose(both(np.zeros(3))[1], expected, rtol=1e-5, atol=1e-9)


def test_settings_that_fail_are_refused():
    with pytest.raises(ValueError, match="wrong answer"):
        jf.ProximalGaussian(px.FisherRao(corrected=False))
    with pytest.raises(TypeError, match="needs a linear sensor"):
        jf.filter(jf.ProximalGaussian(px.Wasserstein()), jf.zoo.double_well(squared=True), [0.0])
    with pytest.raises(TypeError, match="needs a LinearSDE"):
        jf.filter(jf.ProximalGaussian(stationary=True), jf.zoo.double_well(), [0.0])
