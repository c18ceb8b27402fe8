"""Observability, rate bounds, distances and Birkhoff's coefficient."""

import chains
import jax
import numpy as np
import pytest
from chains import B4, C4, FORK, SPLIT, T2, T3, TWIN, chain, random_chain
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import trapezoid
from scipy.linalg import null_space
from scipy.stats import entropy, norm

import jaxfilter as jf
from jaxfilter import metrics, stability

SEEDS = st.integers(0, 2**32 - 1)


def properties(model):
    tests = stability.is_observable, stability.is_ergodic, stability.is_detectable
    return stability.controllable_subspace(model).dimension, *(test(model) for test in tests)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (T2, (2, True, True, True)),
        (T3, (3, True, True, True)),
        (C4, (2, False, True, True)),
        (B4, (4, True, False, True)),
        (TWIN, (2, False, False, False)),
        (FORK, (1, False, False, False)),
        (SPLIT, (1, False, True, True)),
        (chain(chains.BLOCKS, [1, 1, -1, -1]), (2, False, False, True)),
    ],
)
def test_properties_of_known_chains_in_any_units_and_precision(model, expected):
    assert properties(model) == expected
    rates, h = model.dynamics.rate_matrix, model.observation.observation.fn.levels
    assert properties(jf.zoo.hidden_markov(1e-12 * rates, 1e9 * h + 3e9, model.prior)) == expected
    assert properties(jax.tree.map(lambda x: x.astype(np.float32), model)) == expected


def test_forty_static_levels_are_observable():
    found = stability.controllable_subspace(chain(np.zeros((40, 40)), np.arange(40)))
    assert_allclose(found.basis @ found.basis.T, np.eye(40), atol=1e-12)
    assert found.margin > 0.01


@given(SEEDS)
def test_a_sensor_of_lumped_states_sees_only_the_lumps(seed):
    rng = np.random.default_rng(seed)
    rates = np.kron(rng.exponential(size=(3, 3)), np.eye(2))
    rates += np.kron(np.eye(3), rng.exponential(size=(2, 2)))
    order, h = rng.permutation(6), np.repeat(rng.normal(size=3), 2)
    found = stability.controllable_subspace(chain(rates[order][:, order], h[order]))
    lumps = np.repeat(np.eye(3), 2, axis=1)[:, order]
    assert_allclose(found.basis.T @ found.basis, lumps.T @ lumps / 2, atol=1e-7)


@pytest.mark.parametrize(
    ("drift", "sensor", "expected"),
    [
        ([[0, 1], [0, 0]], [[1, 0]], (2, True, False, True)),
        ([[0, 1], [0, 0]], [[0, 1]], (1, False, False, False)),
        ([[-1, 0], [0, 2]], [[0, 1]], (1, False, False, True)),
        ([[-1, 0], [0, -2]], [[0, 0]], (0, False, True, True)),
    ],
)
def test_properties_of_linear_models(drift, sensor, expected):
    observation = jf.Increments(jf.LinearObservation(sensor, 1.0))
    model = jf.Model(jf.Gaussian([0.0, 0.0], 1.0), jf.LinearSDE(drift, 1.0), observation)
    assert properties(model) == expected


def test_rate_bounds():
    assert_allclose(
        stability.rate_bounds(T3), [0.374166, 0.304348, 1, 0.748331, 1.496663], atol=1e-6
    )
    assert_allclose(stability.rate_bounds(SPLIT)[:3], [0, 1 / 3, 0], atol=1e-12)


@given(SEEDS)
def test_the_invariant_law_is_the_left_null_vector(seed):
    model = random_chain(np.random.default_rng(seed), 4)
    vector = null_space(np.asarray(model.dynamics.rate_matrix).T)[:, 0]
    assert_allclose(stability.invariant_law(model).probs, vector / vector.sum(), rtol=1e-9)


def test_the_invariant_law_keeps_its_digits_across_time_scales():
    model = chain([[0, 1e9, 0], [1e9, 0, 1e-9], [0, 1e-3, 0]], [0, 0, 0])
    assert_allclose(stability.invariant_law(model).probs, np.array([1, 1, 1e-6]) / (2 + 1e-6))
    assert_allclose(stability.invariant_law(FORK).probs, [0, 0.5, 0.5], atol=1e-15)


@pytest.mark.parametrize(
    ("rates", "prior", "words"),
    [
        ([[-1, 1], [-2, 2]], [0.5, 0.5], r"rate_matrix\[1, 0\] is -2"),
        ([[-1, 1], [2, 0]], [0.5, 0.5], r"rate_matrix\[1, 1\] must be -2"),
        ([[-1, np.nan], [2, -2]], [0.5, 0.5], r"rate_matrix\[0, 1\] is nan"),
        ([[-1, 1], [2, -2]], [1.5, -0.5], r"prior\[1\] is -0.5"),
        ([[-1, 1], [2, -2]], [0.5, 0.6], r"prior\[:\] sums to 1.1"),
    ],
)
def test_an_invalid_entry_is_named(key, rates, prior, words):
    model = jf.zoo.hidden_markov(rates, [0.0, 1.0], prior)
    for call in [
        lambda: stability.poincare_constant(model, key=key),
        lambda: stability.is_detectable(model),
        lambda: stability.rate_bounds(model),
        lambda: stability.markov_poincare_constant(model),
        lambda: stability.forgetting(jf.Wonham(), model, [0.5, 0.5], 4, key=key, paths=2),
        lambda: jf.filter(jf.Wonham(), model, [0.1]),
    ]:
        with pytest.raises(jf.FilterError, match=words):
            call()


@given(SEEDS)
def test_distances_agree_with_scipy_and_keep_their_order(seed):
    rng = np.random.default_rng(seed)
    p, q = rng.dirichlet(np.full(5, 0.5), 2)
    chi2, kl, tv, hilbert = (
        getattr(metrics, name)(p, q)
        for name in ("chi_squared", "kl_divergence", "total_variation", "hilbert_distance")
    )
    assert_allclose(
        [kl, chi2, hilbert], [entropy(p, q), np.sum(p**2 / q) - 1, np.ptp(np.log(p / q))]
    )
    assert 2 * tv**2 <= kl <= np.log1p(chi2)
    assert tv <= np.tanh(hilbert / 4)
    f = rng.normal(size=5)
    assert_allclose(metrics.l2_distance(p, q, f), (p @ f - q @ f) ** 2)


def test_distances_at_the_edges():
    p, q = [0.5, 0.5, 0.0], [1.0, 0.0, 0.0]
    assert metrics.chi_squared(p, q) == metrics.kl_divergence(p, q) == np.inf
    assert_allclose([metrics.chi_squared(q, p), metrics.kl_divergence(q, p)], [1, np.log(2)])
    assert (metrics.hilbert_distance(q, p), metrics.hilbert_distance(p, p)) == (np.inf, 0)
    near = np.array([0.5 + 2.0**-40, 0.5 - 2.0**-40, 0])
    assert_allclose(metrics.kl_divergence(near, p), 2 * 2.0**-80, rtol=1e-9)


def test_gaussian_distances_agree_with_quadrature():
    p, q, xs = jf.Gaussian(0.3, 1.2), jf.Gaussian(-0.4, 0.9), np.linspace(-25, 25, 5001)
    a, b = norm.pdf(xs, 0.3, 1.2**0.5), norm.pdf(xs, -0.4, 0.9**0.5)
    assert_allclose(metrics.chi_squared(p, q), trapezoid(a**2 / b, xs) - 1)
    assert_allclose(metrics.kl_divergence(p, q), trapezoid(a * np.log(a / b), xs))
    assert metrics.chi_squared(jf.Gaussian(0.0, 2.5), q) == np.inf


def test_birkhoffs_coefficient_is_a_sharp_bound():
    matrix = np.array([[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.25, 0.25, 0.5]])
    found = stability.birkhoff_contraction(matrix)
    assert_allclose(found, [np.log(12), 0.551982], atol=1e-6)
    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.full(3, 0.2), 100_000) + 1e-12
    q = p * np.exp(0.01 * rng.normal(size=p.shape))
    ratios = metrics.hilbert_distance(p @ matrix, q @ matrix) / metrics.hilbert_distance(p, q)
    assert 0.999 * found.coefficient < ratios.max() <= found.coefficient
    assert_allclose(stability.birkhoff_contraction(matrix * [1, 5, 0.1]), found)
    assert stability.birkhoff_contraction(np.eye(3)[::-1]) == (np.inf, 1)
    with pytest.raises(ValueError, match=r"matrix\[0, 1\] is -1"):
        stability.birkhoff_contraction([[1, -1], [1, 1]])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("unit", [1e-8, 1.0, 1e8])
def test_linear_structure_depends_on_neither_units_nor_prior(dtype, unit):
    for drift, sensor, expected in [
        ([[0, 1], [0, 0]], [[1, 1]], (2, True, False, True)),
        ([[1, 0], [0, 2]], [[1, 1]], (2, True, False, True)),
        ([[-1, 1], [0, -1]], [[0, 1]], (1, False, True, True)),
        ([[-1e3, 0], [0, -1e-3]], [[1, 0]], (1, False, True, True)),
        ([[-0.1, 0.1], [0.1, -0.1]], [[1, -1]], (1, False, False, False)),
    ]:
        units = np.array([1, unit])
        model = jf.Model(
            jf.Gaussian([0.0, 0.0], [1e-6, 1e6]),
            jf.LinearSDE(units[:, None] * np.array(drift) / units, 1.0),
            jf.Increments(jf.LinearObservation(sensor / units, 1.0)),
        )
        assert properties(jax.tree.map(lambda x: x.astype(dtype), model)) == expected


def test_gaussians_far_apart_in_float32(float32):
    kl = metrics.kl_divergence(jf.Gaussian(0.0, 1e-8), jf.Gaussian(0.0, 1.0))
    assert_allclose(kl, (np.log(1e8) - 1) / 2, rtol=1e-6)
