"""Weighted, branching, robust and Moran particles, and Feynman-Kac flows."""

import diffusions
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diffusions import B1, line, path, repeated, rms
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import assert_mean_near, random_walk

import jaxfilter as jf
from jaxfilter.numerics.resampling import RandomPopulation, mean_field, multinomial, tree

WEIGHTS = np.array([0.05, 0.35, 0.12, 0.28, 0.2])
KEYS = jax.random.split(jax.random.key(3), 20_000)


def offspring(select, length):
    return np.asarray(jax.jit(jax.vmap(lambda key: jnp.bincount(select(key), length=length)))(KEYS))


def test_the_tree_has_the_least_variance_and_no_positive_correlation():
    counts, fractions = offspring(lambda key: tree(key, np.log(WEIGHTS), 7), 5), 7 * WEIGHTS % 1
    assert (counts.sum(axis=1) == 7).all()
    assert_mean_near(counts, 7 * WEIGHTS)
    assert_allclose(counts.var(axis=0), fractions * (1 - fractions), atol=0.01)
    assert np.triu(np.cov(counts.T), 1).max() < 0.005


@given(st.integers(0, 10**6), st.sampled_from([np.float32, np.float64]))
def test_the_tree_rounds_each_share_up_or_down(seed, dtype):
    rng = np.random.default_rng(seed)
    weights = rng.exponential(size=300) ** rng.integers(0, 5) * (rng.random(300) < 0.8)
    with np.errstate(divide="ignore"):
        ancestors = jax.jit(tree)(jax.random.key(seed), np.log(weights).astype(dtype))
    counts = np.bincount(ancestors, minlength=300)
    assert np.abs(counts - 300 * weights / weights.sum()).max() < 1 + 1e-4
    assert not counts[weights == 0].any()


@pytest.mark.parametrize("scheme", [multinomial, mean_field])
def test_random_schemes_are_unbiased_and_skip_empty_particles(scheme):
    weights = np.tile(np.append(WEIGHTS, 0), 20) / 20
    counts = offspring(lambda key: scheme(key, jnp.log(weights)), 120)
    assert_mean_near(counts, 120 * weights)
    assert not counts[:, 5::6].any()


def test_mean_field_selection_leaves_equal_weights_alone(key):
    assert mean_field(key, np.zeros(50)).tolist() == list(range(50))


@pytest.mark.parametrize("scheme", [RandomPopulation(), jf.resampling.Moran()])
def test_populations_keep_each_weight_on_average(scheme):
    log_weights = jnp.log(jnp.zeros(scheme.slots(5)).at[:5].set(3 * WEIGHTS))

    def masses(key):
        ancestors, levels, _ = scheme.select(key, log_weights, 5)
        return jnp.zeros(5).at[ancestors].add(jnp.exp(levels))

    assert_mean_near(jax.jit(jax.vmap(masses))(KEYS), 3 * WEIGHTS)


@pytest.mark.parametrize(
    ("method", "known"),
    [
        (jf.BranchingFilter(1000, threshold=0, genealogy=True), [0.046, 0.018]),
        (jf.BranchingFilter(1000, multinomial, 1, True), [0.234, 0.120]),
        (jf.BranchingFilter(1000, mean_field, 1, True), [0.068, 0.035]),
        (jf.BranchingFilter(1000, tree, 1, True), [0.058, 0.026]),
        (jf.BranchingFilter(1000, RandomPopulation(), 1, True), [0.061, 0.027]),
        (jf.RobustParticleFilter(1000, threshold=0, window=9, genealogy=True), [0.047, 0.018]),
        (jf.MoranFilter(1000, window=9, genealogy=True), [0.066, 0.035]),
    ],
    ids=["weights", "multinomial", "mean field", "tree", "random", "robust", "Moran"],
)
def test_errors_of_the_filter_the_smoother_and_the_likelihood(method, known):
    def run(key):
        out = jf.filter(method, line(), **path(50), key=key)
        return out.mean[-1, 0], jf.genealogy(out).origin.mean[0], jf.log_likelihood_ratio(out)

    mean, origin, ratio = np.asarray(jax.lax.map(run, KEYS[:80]))
    assert rms(mean - B1[0]) < 1.5 * known[0]
    assert rms(origin - 0.164610593) < 1.5 * known[1]
    ratio = np.exp(ratio - B1[2])
    assert abs(ratio.mean() - 1) < 4 * ratio.std() / 80**0.5


def test_traced_paths_estimate_the_smoother_at_every_row(key):
    method = jf.ParticleFilter(200_000, threshold=1, genealogy=True)
    traced = jf.genealogy(jf.filter(method, random_walk(), [1.0, np.nan, 2.0], key=key))
    assert_allclose(traced.paths.mean[:, 0], [5 / 7, 8 / 7, 11 / 7], atol=0.015)
    assert_allclose(traced.paths.var[1], 6 / 7, atol=0.015)
    assert (traced.paths.points[0] == traced.origin.points).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("window", [None, 9.0])
def test_the_robust_equation_with_a_sensor_that_changes_in_time(window):
    method = jf.RobustParticleFilter(50_000, window=window)
    found = repeated(method, diffusions.changing_sensor(), 200, 30)[:, ::2]
    # Without ∂h/∂t the figures are 0.005 and 0.015 away.
    assert_mean_near(found, diffusions.CHANGING_SENSOR, bias=5e-4)
    assert found.std(axis=0).max() / 30**0.5 < 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("maker", [jf.BranchingFilter, jf.RobustParticleFilter, jf.MoranFilter])
def test_the_error_falls_as_the_root_of_n_uniformly_in_time(maker, key):
    model, ts = jf.zoo.double_well(dt=0.02), 0.02 * np.arange(1, 2001)
    # The data repeat, so that each quarter after the first is equally hard.
    ys = np.tile(jf.simulate(model, ts=ts[:500], key=key)[1], (4, 1))
    exact = jf.filter(jf.GridFilter(401, (-4, 4)), model, ys, ts=ts).mean

    def errors(n):
        means = jax.lax.map(
            lambda key: jf.filter(maker(n), model, ys, ts=ts, key=key).mean, KEYS[:48]
        )
        return rms((means - exact).reshape(48, 4, 500).transpose(0, 2, 1).reshape(-1, 4))

    few, many = errors(200), errors(3200)
    assert_allclose(np.log(few / many) / np.log(16), 0.5, atol=0.1)
    assert many[-1] < 1.2 * many[1]


def test_overflow_and_extinction_have_a_status():
    def statuses(n, capacity):
        method = jf.BranchingFilter(n, RandomPopulation(capacity), threshold=1)
        model = jf.zoo.benes(noise_variance=0.01, dt=1.0)
        return set(
            jax.vmap(lambda key: jf.filter(method, model, **path(200), key=key).status)(
                KEYS[:50]
            ).tolist()
        )

    assert statuses(100, 100) == {jf.Status.POPULATION_OVERFLOW}
    assert statuses(1, 50) == {jf.Status.OK}
    dying = jax.vmap(lambda key: RandomPopulation(9).select(key, jnp.zeros(9), 1).status)(KEYS[:50])
    assert set(dying.tolist()) == {jf.Status.OK, jf.Status.EXTINCT}


def _rates(x, t, u):
    return jnp.array([1.5, -1.0])[x]


def test_three_moran_particles_have_an_unbiased_normalising_constant():
    def mass(method, n, key=None):
        chain = jf.Categorical([1.0, 0.0]), jf.JumpProcess([[-1.0, 1.0], [2.0, -2.0]])
        out = jf.feynman_kac(method, *chain, _rates, np.arange(1, n + 1) / n, key=key)
        return jnp.exp(out.log_likelihood)

    exact = 3.0169578779
    assert (4 * mass(jf.Wonham(), 800) - mass(jf.Wonham(), 400)) / 3 == pytest.approx(
        exact, abs=1e-9
    )
    masses = jax.vmap(lambda key: mass(jf.MoranFilter(3), 50, key))(KEYS)
    # Barring jumps onto oneself would give 3.137.
    assert_mean_near(masses, exact)
    assert masses.std() / len(KEYS) ** 0.5 < 0.01


def test_a_discrete_flow_with_killing_counts_positive_walks():
    def survival(key):
        def positive(x, t, u):
            return jnp.where(x[0] > 0, 0.0, -jnp.inf)

        walk = jf.Gaussian(0, 1), jf.LinearDynamics(1, 1)
        method = jf.BranchingFilter(100, mean_field, threshold=1)
        return jnp.exp(jf.feynman_kac(method, *walk, positive, 5, key=key).log_likelihood)

    # Sparre Andersen's theorem.
    assert_mean_near(jax.vmap(survival)(KEYS[:2000]), 252 / 4**5)


def test_a_method_that_cannot_follow_a_potential_is_refused(key):
    with pytest.raises(TypeError, match="Use BranchingFilter"):
        jf.feynman_kac(
            jf.ParticleFilter(9), jf.Gaussian(0, 1), jf.LinearSDE(0, 1), _rates, 3, key=key
        )
