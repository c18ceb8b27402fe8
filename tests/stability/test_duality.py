"""The dual control problem, the backward map and the decay of its variance."""

import chains
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chains import T3, TRUTH, assert_within_error, chain
from numpy.testing import assert_allclose

import jaxfilter as jf
from jaxfilter import stability

F = np.array([1.0, -1.0, 0.0])


@pytest.mark.parametrize("control", [0.3, lambda t: 0.8 - 2 * t])
def test_the_cost_is_the_mean_square_error(key, control):
    found, ts = stability.dual_cost(T3, F, control), np.arange(1, 201) / 200
    us = control(ts - 1 / 400) if callable(control) else control

    def error(key):
        xs, ys = jf.simulate(T3, ts, key=key)
        return (jnp.asarray(F)[xs[-1]] - found.offset + jnp.sum(us * ys[:, 0])) ** 2

    errors = jax.jit(jax.vmap(error))(jax.random.split(key, 20_000))
    assert_within_error(stability.Estimate(errors.mean(), errors.std() / 20_000**0.5), found.cost)
    if not callable(control):
        assert_allclose(found.cost, 0.767366, atol=1e-5)


def test_the_feedback_law():
    probs, y, v = np.array([0.2, 0.3, 0.5]), np.array([1.0, 4.0, -2.0]), np.array([0.5, 0.1, 0.2])
    covariance = np.cov([-1, 0, 2], y, aweights=probs, bias=True)[0, 1]
    assert_allclose(stability.dual_feedback(T3, probs, y, v), [-covariance - probs @ v])


def test_optimality_holds_to_first_order():
    def terminal(increments):
        return F * jnp.cos(increments.sum())

    found = [stability.solve_dual(T3, terminal, 0.25, depth=depth) for depth in (4, 8)]
    gaps = [1 - (each.variance + each.energy) / each.error for each in found]
    assert_allclose(gaps[0] / gaps[1], 2, rtol=0.1)
    assert [len(u) for u in found[0].controls] == [1, 2, 4, 8]
    with pytest.raises(jf.FilterError, match="TREE_TOO_SHALLOW"):
        stability.solve_dual(T3, terminal, 1.0, depth=4)


@pytest.mark.heavy
def test_the_constant_from_its_definition():
    depths = np.array([6, 9, 12])
    values, shares = [], []
    for depth in depths.tolist():
        value, terminal = stability.tree_poincare_constant(T3, 0.25, depth=depth)
        solved = stability.solve_dual(T3, terminal, 0.25, depth=depth)
        assert_allclose(np.log1p(solved.energy / solved.variance) / 0.25, value)
        values.append(value)
        shares.append((solved.variance + solved.energy) / solved.error)
    assert_allclose(shares, [0.963, 0.976, 0.982], atol=0.002)
    assert_allclose(values, [3.5826, 3.6408, 3.6695], atol=1e-3)
    assert_allclose(np.polyfit(1 / depths, values, 2)[-1], 3.754, atol=0.01)


def test_the_backward_map(key):
    found = stability.backward_map(T3, TRUTH, 0.5, key=key, paths=2**18)
    assert_within_error(found.y0, [0.96548, 0.95210, 1.15816], 0.00015)
    figures = found.variance.value, found.chi2.value, found.jensen_bound.value, found.key_estimate
    assert_allclose(figures, [0.00629, 0.0784, 0.0716, 0.0798], rtol=0.01)
    assert_allclose(T3.prior.probs @ found.y0.value, 1, atol=1e-13)
    assert_allclose(np.array(TRUTH) @ found.y0.value - 1, found.chi2.value, atol=1e-13)

    # V is the response of Y to an increment, which tilts both filters.
    def y0(z):
        laws = np.array([T3.prior.probs, TRUTH]) * np.exp(np.array([-1, 0, 2]) * z)
        prior, truth = laws / laws.sum(1, keepdims=True)
        model = chain(chains.TRIPLE, [-1, 0, 2], prior)
        return stability.backward_map(model, truth, 0.5, key=key, paths=2**18).y0.value

    assert_allclose(found.v0.value[:, 0], (y0(1e-5) - y0(-1e-5)) / 2e-5, atol=1e-8)


def test_a_true_prior_outside_the_support_is_named(key):
    with pytest.raises(jf.FilterError, match=r"prior\[2\] is 0"):
        stability.backward_map(chain(chains.TRIPLE, [0, 1, 2], [0.5, 0.5, 0]), TRUTH, key=key)
    with pytest.raises(jf.FilterError, match=r"true_prior\[0\] is -0.2"):
        stability.backward_map(T3, [-0.2, 0.6, 0.6], key=key)


@pytest.mark.heavy
def test_the_dissipation_equation(key):
    found = stability.dissipation(T3, TRUTH, 0.5, key=key, paths=2048)
    assert_within_error(found.loss, 0.0653, 0.0002)
    assert_within_error(found.dissipated, found.loss.value, found.loss.standard_error)
    assert_within_error(found.by_jumps, 0.0483, 0.0006)
    assert_within_error(found.by_observations, 0.0163, 0.0006)
    assert found.dissipated.standard_error < 0.001


@pytest.mark.heavy
def test_the_variance_decay_bounds(key):
    found = stability.variance_decay(T3, TRUTH, 0.25, 2, key=key)
    assert_within_error(found.variance_bound, 0.0123, 0.0003)
    assert_within_error(found.variance, 0.00629)
    assert_allclose(found.chi2_bound, np.exp(-0.5 * 3.619) * 1.013333 / 0.4, rtol=0.01)
    assert found.chi2.value < found.chi2_bound
    with pytest.raises(jf.FilterError, match="RARE_PATHS"):
        stability.variance_decay(
            chain(chains.PAIR, [10, 0]), [0.9, 0.1], key=key, paths=64, inner=4
        )


@pytest.mark.heavy
def test_the_backward_map_keeps_its_digits_in_float32(key):
    def figures(model, horizon, dtype):
        found = stability.backward_map(
            jax.tree.map(lambda x: x.astype(dtype), model),
            TRUTH,
            horizon,
            key=key,
            steps=256,
            paths=256,
        )
        return found.chi2.value, found.variance.value

    blind = chain(chains.TRIPLE, [0, 0, 0], [0.5, 0.3, 0.2])
    rare = chain([[0, 1, 0], [1, 0, 0], [0, 0, 0]], [0, 0, 0], [0.5, 0.5, 1e-20])
    for model, horizon in [(blind, 9.0), (rare, 1.0)]:
        assert_allclose(
            figures(model, horizon, np.float32), figures(model, horizon, float), rtol=1e-3
        )


@pytest.mark.heavy
def test_dissipation_under_fast_jumps(key):
    found = stability.dissipation(
        chain([[0, 10], [10, 0]], [0, 0]), [0.9, 0.1], key=key, paths=4, inner=4
    )
    assert_allclose([found.dissipated.value, found.loss.value], 0.64 * np.exp(-40), rtol=1e-3)
