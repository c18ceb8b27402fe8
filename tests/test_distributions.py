import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import assert_mean_near, noise_data
from scipy import stats

import jaxfilter as jf
from jaxfilter.numerics import linalg
from jaxfilter.numerics.random import coarse_normal, draw_words
from jaxfilter.numerics.trees import compiled

GRID = np.linspace(-7, 9, 401)
LAWS = {
    "dense": (lambda: jf.Gaussian([1, 2], [[2, 1], [1, 3]]), [1, 2], [[2, 1], [1, 3]]),
    "singular": (lambda: jf.Gaussian([0, 0], [[1, 2], [2, 4]]), [0, 0], [[1, 2], [2, 4]]),
    "large": (lambda: jf.Gaussian(1.0, np.arange(12.0)), np.ones(12), np.diag(np.arange(12.0))),
    "particles": (lambda: jf.Particles([0, 4], np.log([3, 1])), [1], [[3]]),
    "categorical": (lambda: jf.Categorical([0.25, 0.5, 0.25]), [1], [[0.5]]),
    "grid": (lambda: jf.GridDensity(GRID, np.exp(-((GRID - 1) ** 2) / 2)), [1], [[1]]),
}


@pytest.mark.parametrize("name", LAWS)
def test_moments_expectations_and_samples(key, name):
    make, mean, cov = LAWS[name]
    law, second = make(), np.outer(mean, mean) + cov
    assert_allclose(law.mean, mean)
    assert_allclose(law.cov, cov)
    assert_allclose(law.var, np.diag(cov))
    assert_allclose(law.expect(lambda x: jnp.outer(x, x)), second, atol=1e-10)
    draws = np.reshape(law.sample(key, 20_000), (20_000, -1))
    assert_mean_near(draws[:, :, None] * draws[:, None, :], second)


def test_gaussian_density_and_quadrature():
    law = jf.Gaussian([1, 2], [[2, 1], [1, 3]])
    assert_allclose(
        law.log_prob([0, 1]), stats.multivariate_normal(law.mean, law.cov).logpdf([0, 1])
    )
    assert_allclose(law.expect(lambda x: jnp.exp(x[0])), np.exp(2))


def test_an_ensemble_divides_by_n_minus_one_and_averages_angles_on_the_circle():
    points = noise_data(0, 5, 2)
    assert_allclose(jf.Particles(points).cov, np.cov(points.T))
    across = jf.Particles([np.pi - 0.1, -np.pi + 0.3], angles=(0,))
    assert_allclose([across.mean[0], across.var[0]], [-np.pi + 0.1, 0.08])


@given(st.integers(0, 10**6), st.sampled_from([2, 5, 12]), st.integers(1, 12))
def test_roots_reproduce_a_covariance_of_any_rank_and_units(seed, size, rank):
    units = 10.0 ** np.random.default_rng(seed).integers(-8, 8, size)
    factor = units[:, None] * noise_data(seed, size, 12) * (np.arange(12) < rank)
    cov = factor @ factor.T
    scale = np.sqrt(np.outer(np.diag(cov), np.diag(cov)))
    for root in (_psd_root(cov), _triangularise(factor)[0]):
        assert_allclose(root @ root.T / scale, cov / scale, atol=1e-12)


_psd_root, _triangularise = compiled(linalg.psd_root), compiled(linalg.triangularise)


@pytest.mark.parametrize("size", [1, 6, 7, 33, 101])
def test_triangular_inverse_at_each_size_range(size):
    lower = np.tril(noise_data(0, size, size)) / size + np.eye(size)
    assert_allclose(compiled(linalg.invert_lower)(lower), np.linalg.inv(lower), atol=1e-12)


def test_coarse_normal_draws_are_normal_and_uncorrelated(key):
    (words,) = draw_words(key, 1, (3, 66_667))
    draws = np.asarray(coarse_normal(words, (3, 66_667), float)).ravel()
    assert stats.kstest(draws, "norm").pvalue > 0.01
    assert abs(draws.var() - 1) < 4 * np.sqrt(2 / draws.size)
    assert abs(draws[1:] @ draws[:-1]) < 4 * np.sqrt(draws.size)


@pytest.mark.parametrize(("n", "d"), [(4_000_037, 2), (300_001, 20)])
def test_moments_of_a_vast_cloud_in_float32(float32, n, d):
    points = 3 + np.random.default_rng(0).standard_normal((n, d), np.float32)
    law, exact = jf.Particles(points), points.astype(float)
    for mean in (law.mean, law.expect(lambda x: x)):
        assert_allclose(mean, exact.mean(axis=0), rtol=2e-5)
    assert_allclose(law.var, exact.var(axis=0), atol=2e-5)
    assert_allclose(law.cov, np.cov(exact.T, bias=True), atol=2e-5)
    assert_allclose(linalg.cross(points, points), exact.T @ exact, rtol=2e-5)
