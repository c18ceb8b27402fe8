"""Small cases on which filters tend to go wrong, with answers known to six decimals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import nan
from oracles import random_walk
from pytest import approx

import jaxfilter as jf
from jaxfilter.numerics.resampling import systematic_at

CV, POSITION = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[1.0, 0.0]])


def near(expected):
    return approx(np.asarray(expected), abs=1e-6)


def kalman(model, ys, **options):
    return jf.filter(jf.Kalman(), model, ys, **options)


def linear(mean, cov, F, Q, H, R):
    return jf.Model(jf.Gaussian(mean, cov), jf.LinearDynamics(F, Q), jf.LinearObservation(H, R))


@pytest.mark.parametrize("ys", [[1, nan, 2], [1, nan, 2, nan, nan]])
def test_gap(ys):
    both = jax.value_and_grad(lambda r: kalman(random_walk(noise=r), ys).log_likelihood)
    assert np.array(both(1.0)) == near([-3.382261, -0.295918])


def test_partly_missing_row():
    out = kalman(linear([0, 0], 1, 1, 1, 1, [[1, 0.5], [0.5, 2]]), [[nan, 3]])
    assert np.r_[out.mean[0], out.var[0], out.log_likelihood] == near([0, 1, 1, 2 / 3, -2.968245])


@pytest.mark.parametrize(
    ("t0", "moment", "total"), [(None, 1 / 2, -1.515512), (-1, 2 / 3, -1.634911)]
)
def test_first_row(t0, moment, total):
    out = kalman(random_walk(), [1], t0=t0)
    assert np.r_[out.mean[0], out.var[0], out.log_likelihood] == near([moment, moment, total])


def test_time_varying_matrix():
    model = linear(0, 1, lambda t, u: jnp.array([2.0, 0.5])[t], 1, 1, 1)
    out = kalman(model, [1, 2, 3])
    assert np.r_[out.log_likelihood, out.mean[-1]] == near([-5.595059, 2.028571])


def test_time_reaches_the_model(key):
    prior, still = jf.Gaussian(0, 1), jf.LinearDynamics(1, 0)
    shifted = jf.LinearObservation(1, 1, offset=lambda t, u: t)
    out = kalman(jf.Model(prior, still, shifted), [0, 1, 2])
    assert np.r_[out.mean[-1], out.var[-1]] == near([0, 0.25])
    model = jf.Model(prior, still, jf.NonlinearObservation(lambda x, t, u: x + t, 1))
    for method in (jf.EnKF(100_000), jf.ParticleFilter(100_000)):
        out = jf.filter(method, model, [0, 1, 2], key=key)
        assert np.r_[out.mean[-1], out.var[-1]] == approx([0, 0.25], abs=0.007)


@pytest.mark.parametrize(
    ("method", "dynamics"),
    [
        (jf.Kalman(), lambda: jf.LinearSDE(-1.0, 1.0)),
        (jf.EnKF(50), lambda: jf.SDE(lambda x, t, u: -x, 1.0, dt=0.005)),
        (jf.ParticleFilter(50, threshold=0), lambda: jf.SDE(lambda x, t, u: -x, 1.0, dt=0.005)),
    ],
)
def test_clock_time(float32, key, method, dynamics):
    model = jf.Model(jf.Gaussian(0, 1), dynamics(), jf.LinearObservation(1, 1))
    ts, ys = 0.01 * np.arange(20), np.sin(np.arange(20))
    plain = jf.filter(method, model, ys, ts=ts, key=key)
    first = jf.filter(method, model, ys[:10], ts=1.7e9 + ts[:10], key=key)
    second = jf.filter(method, model, ys[10:], ts=1.7e9 + ts[10:], state=first.state)
    # float64 itself holds these gaps to 2 parts in 10⁵.
    assert np.r_[first.mean, second.mean] == approx(np.array(plain.mean), abs=2e-5)


def test_terms_and_total():
    out = kalman(random_walk(), [1, 2, 3])
    assert np.array(out.log_likelihoods) == near([-1.515512, -1.827084, -1.889002])
    assert out.log_likelihood == approx(out.log_likelihoods.sum())


def test_weights_without_resampling(key):
    table = jnp.array([[0.2, 0.6], [0.5, 0.1]])
    observation = jf.Likelihood(lambda y, x, t, u: jnp.log(table[t, x[0].astype(int)]))
    model = jf.Model(jf.Particles([0.0, 1.0]), jf.LinearDynamics(1, 0), observation)
    out = jf.filter(jf.ParticleFilter(2, threshold=0), model, [0, 0], key=key)
    assert np.exp(out.log_likelihood) == approx(0.08)


def test_units():
    model = jf.zoo.local_level(1469.1e-14, 15099e-14, 0.0, 1e-7)
    out = kalman(model, 1e-7 * jf.datasets.nile().ys)
    assert out.log_likelihood == near(970.223987)
    assert out.var[-1, 0] == approx(4.03216e-11, rel=1e-6, abs=0)


def test_vague_prior_in_float32(float32, key):
    model = linear([0, 0], 1e6, CV, 1e-4, POSITION, 0.01)
    out = kalman(model, np.arange(20.0), save=jf.Save(beliefs=True))
    assert out.log_likelihood == approx(3.4278, abs=0.01)
    assert np.isfinite(jax.vmap(lambda belief: belief.sample(key, 5))(out.beliefs)).all()


def test_no_observation_noise():
    model = linear([0, 0], 1, [[0.5, 0.3], [1, 0]], [1, 0], POSITION, 0)
    out = kalman(model, [1, 0.5, -0.2, 0.3])
    assert np.r_[out.log_likelihood, out.mean[2], out.var[2]] == near([-4.531343, -0.2, 0.5, 0, 0])


@pytest.mark.parametrize("method", [jf.Kalman(), jf.EnKF(5), jf.ParticleFilter(5)])
def test_known_state(key, method):
    out = jf.filter(method, linear(1, 0, 1, 0, 1, 1), [1, 2, 3], key=key)
    assert out.log_likelihood == near(-5.256816)


def test_singular_prior():
    out = kalman(linear([0, 0], [[1, 0], [0, 0]], 1, 0, POSITION, 1), [2], save=jf.Save(cov=True))
    assert np.r_[out.mean[0], out.cov[0].ravel()] == near([1, 0, 0.5, 0, 0, 0])


@pytest.mark.parametrize("shape", [jnp.asarray, jnp.diag], ids=["vector", "matrix"])
def test_gradient_at_deficient_rank(shape):
    def total(q):
        model = linear([0, 2], shape(jnp.array([1, 0])), CV, shape(jnp.array([q, 0])), POSITION, 1)
        return kalman(model, [0.5, 2.5, 3.5]).log_likelihood

    assert np.array(jax.value_and_grad(total)(1.0)) == near([-4.270060, -0.362426])


def test_second_derivative():
    def total(s):
        model = linear([0, 0], 1, CV, jnp.diag(jnp.array([0, jnp.exp(s)])), POSITION, 1)
        return kalman(model, [0.5, 2.5, 3.5, 4]).log_likelihood

    assert np.array(jax.value_and_grad(jax.grad(total))(0.0)) == near([-0.283921, -0.161075])
    assert jax.hessian(total)(0.0) == near(-0.161075)


def test_resampling_at_the_edge(float32):
    offset = jnp.float32(1 - 2**-24)
    assert systematic_at(offset, jnp.zeros(1000).at[-1].set(-jnp.inf), 1000).max() == 998
    for start in (offset, jnp.float32(0), jnp.float32(0.3)):
        assert np.array_equal(systematic_at(start, jnp.zeros(10**6), 10**6), np.arange(10**6))


def test_angles():
    model = jf.Model(
        jf.Gaussian(3.1, 0.01),
        jf.LinearDynamics(1, 0, angles=(0,)),
        jf.LinearObservation(1, 0.01, angles=(0,)),
    )
    out = kalman(model, [-3.0])
    assert np.r_[out.mean[0], out.var[0], out.log_likelihood] == near([-3.091593, 0.005, 0.198152])


@pytest.mark.parametrize("cuts", [[7], range(1, 20)])
def test_streaming_gives_the_same_particles(key, cuts):
    method, model, ys = jf.ParticleFilter(1000), random_walk(), np.sin(np.arange(20.0))
    whole, state, total = jf.filter(method, model, ys, key=key), None, 0
    for chunk in np.split(ys, cuts):
        out = jf.filter(method, model, chunk, key=key, state=state)
        state, total = out.state, total + out.log_likelihood
    np.testing.assert_allclose(state.carry.points, whole.state.carry.points, atol=1e-12)
    assert total == approx(float(whole.log_likelihood), rel=1e-12)


def test_large_state_forms_no_square_array(key):
    model = jf.Model(
        jf.Gaussian(np.zeros(20_000), 1.0),
        jf.LinearDynamics(0.9, 0.1),
        jf.NonlinearObservation(lambda x, t, u: x[::200], 1.0),
    )
    run = jax.jit(lambda ys: jf.filter(jf.EnKF(20), model, ys, key=key))
    assert "20000x20000" not in run.lower(np.zeros((3, 100))).as_text()
    assert run(np.zeros((3, 100))).status == 0


def test_nile():
    years, flow, _ = jf.datasets.nile()
    assert (years[0], years[-1], flow.sum()) == (1871, 1970, 91935)
    out = kalman(jf.zoo.local_level(1469.1, 15099, 0, 1e7), flow, ts=years)
    assert out.log_likelihood == near(-641.585578)
    assert np.r_[out.mean[49], out.var[49]] == approx([849.0706, 4032.1579], abs=1e-4)
    assert kalman(jf.zoo.local_level(1469.1, 15099), flow).log_likelihood == near(-633.464564)
    flow[20:40] = flow[60:80] = nan
    assert kalman(jf.zoo.local_level(1469.1, 15099, 0, 1e7), flow).log_likelihood == near(
        -389.626978
    )
    assert kalman(jf.zoo.local_level(685.01, 17902.16, 0, 1e7), flow).log_likelihood == near(
        -389.046627
    )


def test_lorenz96_score(key):
    model = jf.zoo.lorenz96()

    def score(key):
        xs, ys = jf.simulate(model, 1001, t0=-1, key=key)
        out = jf.filter(jf.EnKF(40, inflation=1.06), model, ys, t0=-1, key=key)
        return jf.metrics.rmse(out.mean, xs)[400:].mean()

    assert np.median([score(k) for k in jax.random.split(key, 7)]) == approx(0.22, rel=0.05)
