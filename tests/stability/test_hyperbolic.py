"""Transfer operators and exact filters of hyperbolic maps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_lowers, central_difference
from scipy import stats
from scipy.special import i0

import jaxfilter as jf
from jaxfilter.stability import forgetting, transfer_operator

CAT = np.array([[2, 1], [1, 1]])
CASES = {
    "fourier": (jf.FourierFilter(), jf.zoo.cat_map),
    "doubling": (jf.FourierFilter(), jf.zoo.doubling_map),
    "lattice": (jf.LatticeFilter(101), jf.zoo.cat_map),
    "chebyshev": (jf.ChebyshevFilter(), jf.zoo.solenoid),
    "points": (jf.LatticeFilter(257), jf.zoo.solenoid),
}


@pytest.fixture(autouse=True)
def _strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def first_moments(belief):
    return belief.expect(lambda x: jnp.concatenate([jnp.cos(x), jnp.sin(x)]))


SAVE = jf.Save(fn=first_moments)


def by_orbits(build, ys):
    """Moments and likelihoods from a fine rule over the first state, each node on its own orbit."""
    angles = 2 * np.pi * (np.arange(401) + 0.5) / 401
    if build is jf.zoo.solenoid:
        nodes, weights = np.polynomial.legendre.leggauss(14)
        x = np.stack(np.meshgrid(angles, nodes, nodes, indexing="ij"), -1).reshape(-1, 3)
        masses = np.tile(np.outer(weights, weights).ravel(), 401) * np.exp(
            np.cos(x[:, 0]) + x[:, 1]
        )
    else:
        x = np.stack(np.meshgrid(*[angles] * ys.shape[1]), -1).reshape(-1, ys.shape[1])
        masses = np.exp(np.cos(x[:, 0]) + np.sin(x[:, 1:]).sum(1))
    masses, moments, terms = masses / masses.sum(), [], []
    for y in ys:
        if build is jf.zoo.solenoid:
            logs = stats.norm.logpdf(y, x[:, 1:], 0.5)
            centres = 0.5 * np.c_[np.cos(x[:, 0]), np.sin(x[:, 0])]
            following = np.c_[2 * x[:, 0], centres + x[:, 1:] / 4]
        else:
            logs = 2 * np.cos(y - x) - np.log(2 * np.pi * i0(2))
            following = x @ CAT.T if len(y) == 2 else 2 * x
        masses = masses * np.exp(np.nansum(logs, axis=1))
        terms.append(np.log(masses.sum()))
        masses /= masses.sum()
        moments.append(masses @ np.c_[np.cos(x), np.sin(x)])
        x = following
    return np.array(moments), np.array(terms)


def series(build, key, length=5):
    ys = np.array(jf.simulate(build(tilt=1.0), length, key=key)[1])
    ys[1, 0] = ys[3] = np.nan
    return ys


@pytest.mark.parametrize("name", CASES)
class TestContract:
    @pytest.mark.parametrize(
        "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.heavy)]
    )
    def test_agrees_with_weighted_orbits(self, key, name, dtype):
        method, build = CASES[name]
        ys = series(build, key)
        moments, terms = by_orbits(build, ys)
        with jax.enable_x64(dtype == np.float64):
            out = jf.filter(method, build(tilt=1.0), ys, save=SAVE)
        assert out.saved.dtype == dtype
        tolerance = 1e-10 if build is not jf.zoo.solenoid and dtype == np.float64 else 2e-5
        assert_allclose(out.saved, moments, atol=tolerance)
        assert_allclose(out.log_likelihoods, terms, atol=tolerance)

    @pytest.mark.heavy
    def test_streams_batches_differentiates_and_lowers(self, key, name):
        method, build = CASES[name]
        ys = series(build, key)

        def likelihood(theta, ys=ys):
            noise = (
                (0.5, 0.25 * theta[1], theta[1] / 4)
                if build is jf.zoo.solenoid
                else (2 * theta[1],)
            )
            return jf.filter(method, build(*noise, theta[0]), ys).log_likelihood

        theta = np.ones(2)
        assert_allclose(
            jax.grad(likelihood)(theta), central_difference(likelihood, theta), atol=1e-6
        )
        first = jf.filter(method, build(tilt=1.0), ys[:2])
        rest = jf.filter(method, build(tilt=1.0), ys[2:], state=first.state)
        assert_allclose(first.log_likelihood + rest.log_likelihood, likelihood(theta))
        batch = jax.vmap(likelihood, (None, 0))(theta, np.array([ys, np.inf * ys]))
        assert_allclose(batch, [likelihood(theta), np.nan])
        assert_lowers(likelihood, theta)


@pytest.mark.parametrize(("n", "rows"), [(256, 6), pytest.param(1024, 9, marks=pytest.mark.heavy)])
def test_the_lattice_is_right_up_to_its_horizon_and_then_fails(key, n, rows):
    model = jf.zoo.cat_map(tilt=1.0)
    ys = jf.simulate(model, 30, key=key, t0=-1)[1]
    exact = jf.filter(jf.FourierFilter(), model, ys, t0=-1, save=SAVE)
    out = jf.filter(jf.LatticeFilter(n), model, ys, t0=-1, save=SAVE, throw=False)
    assert out.status == jf.Status.PAST_HORIZON
    assert_allclose(out.saved[:rows], exact.saved[:rows], atol=1e-8)
    assert_allclose(out.saved[: out.failed_at], exact.saved[: out.failed_at], atol=1e-3)
    finer = jf.filter(jf.FourierFilter(48), model, ys, t0=-1, save=SAVE)
    assert_allclose(exact.saved, finer.saved, atol=1e-12)


def test_the_cat_map_forgets_weakly_while_total_variation_stays(key):
    model, truth = jf.zoo.cat_map(tilt=1.0), jf.zoo.cat_map().prior
    weak = forgetting(
        jf.FourierFilter(), model, truth, 25, t0=-1, key=key, paths=64, window=(4, 24)
    )
    assert list(weak.curves) == ["mean"]
    assert_allclose(weak["mean"].typical_rate.value, 0.882, atol=0.05)
    ratios = weak["mean"].typical[np.array([0, 9, 19])] / np.array([0.27, 1e-4, 1.3e-8])
    assert np.all((ratios > 0.5) & (ratios < 2))
    strong = forgetting(jf.LatticeFilter(384), model, truth, 8, t0=-1, key=key, paths=16)
    assert np.all(strong["tv"].mean[4:] > 0.2)
    assert_allclose(strong["hilbert"].mean, 4, atol=1e-9)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("method", "build", "distance", "last", "rate", "tolerance"),
    [
        (jf.FourierFilter(), lambda tilt: jf.zoo.cat_map(0.5, tilt), "mean", 17, 1.436, 0.05),
        (jf.FourierFilter(), lambda tilt: jf.zoo.cat_map(8.0, tilt), "mean", 24, 0.961, 0.05),
        (jf.FourierFilter(), lambda tilt: jf.zoo.doubling_map(2.0, tilt), "tv", 24, 0.690, 0.05),
        (jf.FourierFilter(), lambda tilt: jf.zoo.doubling_map(8.0, tilt), "tv", 24, 0.694, 0.05),
        (jf.ChebyshevFilter(), lambda tilt: jf.zoo.solenoid(tilt=tilt), "mean", 24, 0.83, 0.08),
    ],
)
def test_known_rates(key, method, build, distance, last, rate, tolerance):
    options = {"t0": -1, "key": key, "paths": 64, "window": (4, last)}
    found = forgetting(method, build(1.0), build(0.0).prior, 25, **options)
    assert_allclose(found[distance].typical_rate.value, rate, atol=tolerance)


@pytest.mark.heavy
def test_the_solenoids_points_agree_with_its_nodes_and_keep_their_distance(key):
    model = jf.zoo.solenoid(tilt=1.0)
    ys = jf.simulate(model, 10, t0=-1, key=key)[1]
    nodes, points = (
        jf.filter(method, model, ys, t0=-1, save=SAVE).saved
        for method in (jf.ChebyshevFilter(), jf.LatticeFilter(8193))
    )
    assert_allclose(nodes, points, atol=1e-5)
    found = forgetting(
        jf.LatticeFilter(), model, jf.zoo.solenoid().prior, 7, t0=-1, key=key, paths=4
    )
    assert np.all(found["tv"].mean > 0.1)


def test_orbits_are_exact_and_never_collapse(key):
    for model, matrix in [(jf.zoo.cat_map(), CAT), (jf.zoo.doubling_map(), np.array([[2]]))]:
        xs, ys = map(np.asarray, jf.simulate(model, 3000, key=key))
        assert_allclose(np.exp(1j * xs[1:]), np.exp(1j * xs[:-1] @ matrix.T), atol=1e-10)
        assert stats.kstest(xs[::10, 0], stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 0.001
        noise = np.angle(np.exp(1j * (ys - xs))).ravel()
        assert stats.kstest(noise, stats.vonmises(2).cdf).pvalue > 0.001


def test_a_particle_filter_runs_the_same_model(key):
    model = jf.zoo.solenoid(tilt=1.0)
    ys = series(jf.zoo.solenoid, key)
    out = jf.filter(jf.ParticleFilter(100_000), model, ys, key=key, save=SAVE)
    assert_allclose(out.saved, by_orbits(jf.zoo.solenoid, ys)[0], atol=0.02)


@pytest.mark.parametrize("matrix", [2, CAT, [[2, 1], [0, -3]], [[2, 0], [0, 2]]])
def test_a_torus_transfer_operator_is_adjoint_to_the_map(matrix):
    dynamics = jf.TorusMap(matrix)
    axis = np.linspace(-np.pi, np.pi, 64, endpoint=False)
    xs = np.stack(np.meshgrid(*[axis] * dynamics.size), -1).reshape(-1, dynamics.size)

    def density(x):
        return jnp.exp(jnp.cos(x[0]) + jnp.sin(x.sum()))

    def f(xs):
        return np.cos(xs[:, -1] + 1) + np.sin(xs[:, 0] - xs[:, -1]) + np.sin(xs[:, 0])

    pushed = jax.vmap(transfer_operator(dynamics, density))(xs)
    pulled = f(xs @ np.atleast_2d(matrix).T)
    assert_allclose(pushed @ f(xs), jax.vmap(density)(xs) @ pulled, atol=1e-9)


def test_the_solenoids_transfer_operator():
    pushed = transfer_operator(jf.Solenoid(), lambda x: 1 + x[1])
    assert_allclose(pushed([2.0, 0.5 * np.cos(1) + 0.1, 0.5 * np.sin(1)]), 1.4 / (2 * 0.25**2))
    assert pushed([2.0, 0.0, 0.0]) == 0


def test_refusals():
    with pytest.raises(TypeError, match="invertible"):
        jf.filter(jf.LatticeFilter(), jf.zoo.doubling_map(), [0.1])
    with pytest.raises(TypeError, match="ChebyshevFilter"):
        jf.filter(jf.FourierFilter(), jf.zoo.solenoid(), [[0.1, 0.1]])
    cat = jf.zoo.cat_map()
    for matrix, words in [
        ([[1, 50], [0, -1]], "hyperbolic"),
        ([[41, -31], [50, -38]], "364 or more"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            jf.filter(
                jf.FourierFilter(),
                jf.Model(cat.prior, jf.TorusMap(matrix), cat.observation),
                [[0.1, 0.1]],
            )
    with pytest.raises(ValueError, match="integers"):
        jf.TorusMap([[1.5]])
    with pytest.raises(jf.FilterError, match="INVALID_SOLENOID"):
        jf.filter(jf.ChebyshevFilter(), jf.zoo.solenoid(0.2, 0.3), [[0.1, 0.1]])
    with pytest.raises(jf.FilterError, match="PAST_HORIZON"):
        jf.filter(jf.FourierFilter(), jf.zoo.doubling_map(2000.0), [0.1, 0.2])
    wide = jf.Model(jf.Gaussian([0.0] * 3, 1.0), jf.Solenoid(), jf.zoo.solenoid().observation)
    with pytest.raises(jf.FilterError, match="PRIOR_OFF_NODES"):
        jf.filter(jf.ChebyshevFilter(), wide, [[0.1, 0.1]])
