"""The fast kernels give what the library's own functions give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtri

from jaxfilter.numerics import random
from jaxfilter.numerics.linalg import clipped_root, eliminate
from jaxfilter.numerics.loops import repeat
from jaxfilter.numerics.unrolling import unrolled


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_uniform_draws_are_those_of_jax(dtype, key):
    assert_array_equal(random.uniform(key, (7, 9), dtype), jax.random.uniform(key, (7, 9), dtype))


@pytest.mark.parametrize(("dtype", "error"), [(jnp.float32, 6e-7), (jnp.float64, 1e-10)])
def test_normal_draws_are_the_quantiles_of_the_uniform_ones(dtype, error, key):
    levels = np.float64(jax.random.uniform(key, (10**5,), dtype)) + np.finfo(dtype).eps / 2
    draws = jax.jit(lambda key: random.normal(key, (10**5,), dtype))(key)
    assert draws.dtype == dtype
    assert_allclose(draws, ndtri(levels), rtol=error)


def test_the_single_precision_quantile_holds_in_the_far_tail():
    masses = 1 - np.arange(1, 2000, 2) * 2.0**-23
    found = random._central_quantile(jnp.asarray(masses, jnp.float32))
    assert_allclose(found, -ndtri((1 - masses) / 2), rtol=6e-7)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, x: a @ x + jnp.tanh(x @ x),
        lambda a, x: (x @ a.T) * x.sum() + a.sum(0).sum(),
        lambda a, x: jnp.einsum("ij,kj,j->ik", a, a, x).sum(-1),
        lambda a, x: jnp.stack([a, 2 * a]) @ x @ jnp.ones((2, 4)),
        lambda a, x: jnp.arange(3) @ jnp.arange(3) + x[:0].sum() + a[:, :0] @ x[:0],
        lambda a, x: jax.lax.cond(x[0] > 0, lambda: jax.nn.relu(a @ x), lambda: x[:2]),
        lambda a, x: np.arange(6.0).reshape(2, 3) @ x * jnp.linalg.norm(x),
        lambda a, x: jnp.asarray(1.5),
    ],
)
def test_unrolling_keeps_values_and_derivatives(fn):
    rng = np.random.default_rng(0)
    a, xs = rng.normal(size=(2, 3)), rng.normal(size=(5, 3))

    def outputs(fn):
        return jax.jit(jax.vmap(lambda x: (fn(jnp.asarray(a), x), jax.jacrev(fn, (0, 1))(a, x))))(
            xs
        )

    found = outputs(lambda a, x: unrolled(lambda: fn(a, x)))
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-13), found, outputs(fn))


def test_a_differentiated_batch_skips_the_steps_that_no_member_takes():
    taken = []

    def power(x, count):
        def step(index, value):
            jax.debug.callback(lambda index: taken.append(int(index)), index)
            return value * x

        return repeat(step, count, 4096, jnp.ones(()))

    slopes = jax.vmap(jax.grad(power))(jnp.array([2.0, 3.0]), jnp.array([3, 2], jnp.int32))
    jax.effects_barrier()
    assert_allclose(slopes, [12, 6])
    assert set(taken) == {0, 1, 2}


@pytest.mark.parametrize("size", [3, 7, 33])
def test_elimination_and_its_slope_at_each_size(size):
    rng = np.random.default_rng(size)
    matrices, turns = rng.normal(size=(2, 40, size, size))
    right = rng.normal(size=(size, 2))

    @jax.jit
    @jax.vmap
    def both(matrix, turn):
        return jax.jvp(lambda matrix: eliminate(matrix, right), (matrix,), (turn,))

    (solutions, logs), (slopes, log_slopes) = both(matrices, turns)
    signs, expected = np.linalg.slogdet(matrices)
    assert_allclose(logs, np.where(signs > 0, expected, np.nan), atol=1e-10)
    assert_allclose(solutions, np.linalg.solve(matrices, right), rtol=1e-8)
    relative = np.linalg.solve(matrices, turns)
    assert_allclose(slopes, -relative @ np.asarray(solutions), rtol=1e-7)
    assert_allclose(log_slopes[signs > 0], np.trace(relative, 0, 1, 2)[signs > 0], rtol=1e-7)


@pytest.mark.parametrize("rank", [7, 4])
def test_a_clipped_root_at_any_rank(rank):
    factor = np.random.default_rng(rank).normal(size=(7, rank))
    root = np.asarray(jax.jit(clipped_root)(factor @ factor.T))
    assert_allclose(root @ root.T, factor @ factor.T, atol=1e-7)
    assert not np.triu(root, 1).any()
