"""The filter's Poincaré constant, against closed forms, its definition and other algorithms."""

import chains
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chains import B4, C4, FORK, SPLIT, T2, T3, TWIN, assert_within_error, chain, random_chain
from numpy.testing import assert_allclose
from oracles import assert_lowers
from scipy.linalg import expm

import jaxfilter as jf
from jaxfilter import stability
from jaxfilter.stability import closed_forms, poincare_constant
from jaxfilter.stability.chain import read_chain
from jaxfilter.stability.paths import Stepper
from jaxfilter.stability.quotients import complement
from jaxfilter.stability.sampler import Sampler

BLIND_T3 = chain(chains.TRIPLE, [0, 0, 0], [0.5, 0.3, 0.2])
STATIC = chain(np.zeros((2, 2)), [1, -1])


@pytest.fixture(autouse=True)
def _strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.mark.parametrize(
    ("model", "tau", "reference", "error"),
    [
        (T2, 1.0, 7.32256, 0),
        (T3, 0.25, 3.758, 0.002),
        (T3, 0.5, 3.619, 0.002),
        (T3, 1.0, 3.517, 0.001),
        (C4, 1.0, 1.8579, 0.0005),
        (B4, 1.0, 0.3466, 0.001),
        (chain(chains.BLOCKS, [1, 0, 1, 0], [0.4, 0.1, 0.1, 0.4]), 1.0, 0.0137, 0.0001),
        (STATIC, 1.0, 0.799398, 0),
    ],
)
def test_known_constants(key, model, tau, reference, error):
    assert_within_error(poincare_constant(model, tau, key=key, paths=2**16), reference, error)


@pytest.mark.parametrize(
    ("model", "tau", "reference", "tolerance"),
    [
        (BLIND_T3, 1.0, 3.1241627255, 1e-9),
        (chain(chains.CYCLE, [0] * 4), 1.0, 2, 1e-9),
        (FORK, 1.0, 0.359304, 1e-6),
        (SPLIT, 0.01, 0.054211, 1e-6),
    ],
)
def test_without_a_sensor_it_is_exact(key, model, tau, reference, tolerance):
    assert_allclose(poincare_constant(model, tau, key=key).value, reference, 0, tolerance)
    assert_allclose(closed_forms.unobserved(model, tau), reference, 0, tolerance)


def test_other_closed_forms(key):
    assert poincare_constant(TWIN, key=key).value < 1e-10
    assert_allclose(closed_forms.instantaneous(T3), 4.004039, atol=1e-6)
    assert_within_error(poincare_constant(T3, 1e-4, key=key), 4.004039)
    assert_allclose(closed_forms.two_static_states(1.0), 0.799398, atol=1e-6)
    assert_allclose(closed_forms.two_state_rate(T2), 4.21895, atol=1e-4)
    assert_allclose(closed_forms.two_state_rate(chain(chains.PAIR, [0, 0])), 3)


def test_long_horizons_keep_their_digits(key):
    model = chain([[0, 1], [1, 0]], [0, 0])
    assert_allclose(closed_forms.unobserved(model, 100.0), 4)
    assert_allclose(poincare_constant(model, 100.0, key=key, paths=4).value, 4)
    single = jax.tree.map(lambda x: x.astype(np.float32), model)
    found = poincare_constant(single, 12.0, key=key, paths=4)
    assert found.value.dtype == np.float32
    assert_allclose(found.value, 4, rtol=1e-5)
    with pytest.raises(jf.FilterError, match="UNDERFLOW"):
        poincare_constant(single, 24.0, key=key, paths=4)


def test_standard_errors_are_honest(key):
    keys = jax.random.split(key, 100)
    found = jax.vmap(lambda key: poincare_constant(T3, key=key, steps=32))(keys)
    assert_allclose(found.standard_error.mean(), found.value.std(), rtol=0.25)
    assert_allclose(found.standard_error.mean(), 0.008, rtol=0.3)
    assert_allclose(poincare_constant(T3, 0.25, key=key).standard_error, 0.009, rtol=0.3)
    # Without resampling it is 0.012.
    assert poincare_constant(T3, 8.0, key=key).standard_error < 0.012


@pytest.mark.heavy
@pytest.mark.parametrize(("steps", "reference"), [(4, 7.256), (8, 7.303), (16, 7.318)])
def test_the_bias_is_of_second_order(key, steps, reference):
    arrays = read_chain(T2, "test")
    sampler = Sampler(Stepper(arrays, jnp.ones(()), steps), arrays.prior, key, 2**19)
    (kept,), error, *_ = jax.jit(Sampler.spectrum)(sampler)
    assert abs(-np.log(kept) - reference) < 4 * np.hypot(error / kept, 0.002)


@pytest.mark.parametrize("level", [2.5, pytest.param(10.0, marks=pytest.mark.heavy)])
def test_a_sharp_sensor_gets_enough_steps_and_its_rare_paths(key, level):
    found = poincare_constant(chain(np.zeros((2, 2)), [level, -level]), key=key)
    assert int(found.steps) > 13 * level**2
    assert found.weight_spread <= 0.3
    assert_within_error(found, closed_forms.two_static_states(level))
    assert found.standard_error < 0.03 * found.value


def by_feynman_kac(contrast, a=1.0, b=2.0):
    """Of two states from a uniform prior, by finite differences in the filter's log-odds u."""
    u, h = np.linspace(-8, 8, 801, retstep=True)
    drift = b - a + b * np.exp(-u) - a * np.exp(u) + contrast**2 * np.tanh(u / 2) / 2
    up, down = np.eye(801, k=1), np.eye(801, k=-1)
    operator = contrast**2 * (up + down - 2 * np.eye(801)) / (2 * h**2)
    operator += drift[:, None] * (up - down) / (2 * h) - 2 * np.diag(a * np.exp(u) + b * np.exp(-u))
    return -np.log(expm(operator)[400] @ np.cosh(u / 2) ** -2)


@pytest.mark.heavy
def test_a_sharp_sensor_on_a_chain_that_jumps(key):
    assert_allclose(by_feynman_kac(2.0), 7.32256, atol=1e-3)
    assert_within_error(
        poincare_constant(chain(chains.PAIR, [10, 0]), key=key), by_feynman_kac(10.0)
    )
    slope = jax.grad(
        lambda h: (
            poincare_constant(
                jf.zoo.hidden_markov(T2.dynamics.rate_matrix, jnp.array([h, 0.0]), T2.prior),
                key=key,
                paths=2**14,
            ).value
        )
    )
    assert_allclose(slope(10.0), by_feynman_kac(10.5) - by_feynman_kac(9.5), rtol=0.1)


@pytest.mark.parametrize(
    ("level", "rare"), [(5, 1e-6), pytest.param(10, 1e-20, marks=pytest.mark.heavy)]
)
def test_a_tiny_prior_entry_is_not_missed(key, level, rare):
    # For two static states, exp(-τc) = E[p₁ p₂] / (ρ₁ ρ₂), an integral over the sum of the data.
    zs = np.linspace(-15, 25, 40_001)
    densities = np.exp(-((zs - np.array([[0.0], [level]])) ** 2) / 2) / np.sqrt(2 * np.pi)
    kept = np.trapezoid(densities.prod(0) / (np.array([1 - rare, rare]) @ densities), zs)
    model = chain(np.zeros((2, 2)), [0, level], [1 - rare, rare])
    found = poincare_constant(model, key=key, paths=2**14)
    assert_within_error(found, -np.log(kept))
    assert found.standard_error < 0.05


def test_the_instantaneous_constant_with_a_tiny_entry(float32):
    values = [
        closed_forms.instantaneous(chain(chains.TRIPLE, [-1, 0, 2], [e, 0.6, 0.4]))
        for e in (1e-7, 1e-20)
    ]
    # The rare state's value is then free, and two states remain.
    least = (0.6 * 0.7 + 0.4 * 0.2 + 1 / (1 / (0.6 * 0.3) + 1 / (0.4 * 0.6))) / 0.24 + 4 * 0.24
    assert_allclose(values, least, rtol=1e-5)


def test_it_is_the_hessian_of_the_filters_divergence(key):
    """Through `jf.filter` on simulated jumps, which shares no code with the sampler."""
    ts, prior = np.arange(1, 101) / 100, T3.prior.probs
    found = poincare_constant(T3, key=key, paths=2**16)

    def kept(key):
        ys = jf.simulate(T3, ts, key=key)[1]
        f = stability.terminal_function(T3, found.extremal, ys, ts=ts)[-1]
        return jnp.sum(jf.filter(jf.Wonham(), T3, ys, ts=ts).probs[-1] * f**2)

    values = jax.jit(jax.vmap(kept))(jax.random.split(key, 4000))
    assert abs(values.mean() - np.exp(-found.value)) < 4 * values.std() / 4000**0.5
    assert_allclose([prior @ found.extremal, prior @ found.extremal**2], [0, 1], atol=1e-12)


def test_the_kl_hessian_equals_the_information_on_shared_paths(key):
    arrays = read_chain(T3, "test")
    sampler = Sampler(Stepper(arrays, jnp.ones(()), 32), arrays.prior, key, 256)

    def reduce(paths):
        divergences = jf.metrics.kl_divergence(paths.probs[:, 2].T, paths.own.T)
        return sampler.weighted(paths, divergences)

    def divergence(v):
        other = arrays.prior + jnp.sqrt(arrays.prior) * v
        sample = sampler.run(
            complement(arrays.prior) * jnp.sqrt(arrays.prior)[None], reduce, other / other.sum()
        )
        return sample.mean(sample.sums).value

    hessian = jax.jit(jax.jacfwd(jax.jacfwd(divergence)))(jnp.zeros(3))
    assert_allclose(
        np.linalg.eigvalsh(hessian)[-1], jax.jit(Sampler.spectrum)(sampler).shares[0], 0, 1e-10
    )


def t3_at(theta):
    """With the rate from state 0 to 1, the three levels, and a shift of the prior."""
    rates = jnp.array(chains.TRIPLE).at[0, 1].set(theta[0])
    prior = jnp.array([0.5, 0.3, 0.2]) + theta[4] * jnp.array([1.0, 0.0, -1.0])
    return jf.zoo.hidden_markov(rates - jnp.diag(rates.sum(1)), theta[1:4], prior)


THETA = np.array([1.0, -1.0, 0.0, 2.0, 0.0, 1.0])


def test_gradients(key):
    def value(theta, key):
        return poincare_constant(t3_at(theta), theta[5], key=key, steps=32).value

    slope, keys = jax.jit(jax.grad(value)), jax.random.split(key, 40)
    slopes = np.array([slope(THETA, key)[:5] for key in keys])
    mean = stability.Estimate(slopes.mean(0), slopes.std(0) / 40**0.5)
    assert_within_error(mean, [1.116, -0.030, -0.225, 0.256, 0.991], [0.002] * 4 + [0.005])
    assert np.all(slopes.std(0) < 2 * np.array([0.012] * 4 + [0.038]))

    value = jax.jit(value)
    differences = [(value(THETA + h, key) - value(THETA - h, key)) / 2e-5 for h in 1e-5 * np.eye(6)]
    assert_allclose(slope(THETA, key), differences, atol=1e-6)
    with pytest.raises(TypeError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(value), THETA, key)


@pytest.mark.heavy
def test_traced_models_choose_the_same_steps(key):
    def value(theta):
        return poincare_constant(t3_at(theta), theta[5], key=key, paths=256).value

    thetas = np.array([THETA, THETA * [6, 1, 1, 1, 1, 1]])
    eager = [jax.value_and_grad(value)(theta) for theta in thetas]
    for traced, expected in zip(
        jax.jit(jax.vmap(jax.value_and_grad(value)))(thetas), zip(*eager, strict=True), strict=True
    ):
        assert_allclose(traced, np.array(expected), rtol=1e-9)
    assert_lowers(jax.grad(value), THETA)


def test_failures_stay_within_their_batch_member(key):
    thetas = np.array([THETA] * 5)
    thetas[[1, 2, 3, 4], [0, 0, 3, 5]] = -1, 50, 30, 0
    found = jax.vmap(
        lambda theta: poincare_constant(t3_at(theta), theta[5], key=key, paths=64, steps=32)
    )(thetas)
    names = [jf.Status(int(code)).name for code in found.status]
    assert names == ["OK", "INVALID_PROBABILITIES", *["TOO_FEW_STEPS"] * 2, "INVALID_HORIZON"]
    assert np.isfinite(found.value).tolist() == [True, False, False, False, False]


def test_refusals(key):
    with pytest.raises(jf.FilterError, match="POINT_MASS"):
        poincare_constant(chain(chains.PAIR, [2, 0], [1, 0]), key=key)
    with pytest.raises(jf.FilterError, match="TOO_FEW_STEPS"):
        poincare_constant(chain(chains.PAIR, [2e4, 0]), key=key)
    varying = jf.Increments(jf.NonlinearObservation(lambda x, t, u: t * jnp.float64(x), 1.0))
    with pytest.raises(TypeError, match="vary in time"):
        poincare_constant(jf.Model(T2.prior, T2.dynamics, varying), key=key)
    with pytest.raises(TypeError, match="JumpProcess"):
        poincare_constant(jf.zoo.double_well(), key=key)


def test_a_state_without_prior_mass_and_several_correlated_sensors(key):
    model = chain(chains.TRIPLE, [0, 0, 0], [0.6, 0.4, 0])
    transition = expm(chains.generator(chains.TRIPLE))
    scaled = np.sqrt([[0.6], [0.4], [0]]) * transition / np.sqrt([0.6, 0.4, 0] @ transition)
    found = poincare_constant(model, key=key)
    assert_allclose(found.spectrum, [-2 * np.log(np.linalg.svdvals(scaled)[1]), np.inf])

    # Two copies of T3's sensor, whose noises add up to unit information.
    levels, cov = jnp.array([-1.0, 0.0, 2.0]), [[1.5, 0.5], [0.5, 1.5]]
    both = jf.NonlinearObservation(lambda x, t, u: jnp.full(2, levels[x]), cov)
    model = jf.Model(T3.prior, T3.dynamics, jf.Increments(both))
    assert_within_error(poincare_constant(model, key=key, paths=2**15), 3.517, 0.001)


@pytest.mark.heavy
def test_the_bounds_hold_on_random_models(key):
    rng, ts = np.random.default_rng(0), np.arange(1, 2001) / 50
    for _ in range(40):
        model = random_chain(rng, 3)
        bounds, constant = stability.rate_bounds(model), poincare_constant(model, key=key)
        rate = stability.almost_sure_rate(jf.Wonham(), model, ts, key=key, paths=16)
        assert constant.value + 4 * constant.standard_error >= bounds.poincare
        assert rate.value + 4 * rate.standard_error >= max(bounds.almost_sure, bounds.b3)


@pytest.mark.heavy
def test_direct_minimisation_meets_the_eigenvalue(key):
    constant = poincare_constant(T3, key=key, paths=2**15).value
    found = stability.minimise_poincare_quotient(T3, key=key, paths=2**15)
    assert 0 <= found.value - constant < 0.005
    fixed = stability.minimise_poincare_quotient(T3, key=key, paths=2**15, deterministic=True)
    assert_allclose(fixed.value, 3.64, atol=0.03)
