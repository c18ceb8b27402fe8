"""The generator and the carré du champ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diffusions import PLANE, linear
from numpy.testing import assert_allclose

import jaxfilter as jf

X = np.array([0.3, -1.2])
RATES = np.array([[-1, 0.7, 0.3], [0.2, -0.6, 0.4], [1, 0.5, -1.5]])


def test_a_diffusion_moves_its_second_moments_by_lyapunov():
    spread = np.outer(PLANE.F @ X, X)
    assert_allclose(
        jf.generator(linear(), lambda x: jnp.outer(x, x))(X), spread + spread.T + PLANE.Q
    )


def test_time_input_and_noise_that_depends_on_the_state():
    dynamics = jf.SDE(lambda x, t, u: t * u * x, lambda x, t, u: x, dt=1.0)
    assert jf.generator(dynamics, lambda x: x[0] ** 3, 2.0, 0.5)(2.0) == pytest.approx(48)


def test_chains():
    values = jnp.array([1.0, -2.0, 5.0])
    for dynamics, matrix in [
        (jf.JumpProcess(RATES), RATES),
        (jf.MarkovChain(np.eye(3) + RATES / 2), RATES / 2),
    ]:
        assert_allclose(
            jax.vmap(jf.generator(dynamics, lambda i: values[i]))(jnp.arange(3)), matrix @ values
        )


@pytest.mark.parametrize(
    ("dynamics", "x"),
    [
        (jf.SDE(lambda x, t, u: jnp.sin(x), lambda x, t, u: jnp.outer(x, x) + 1, dt=1.0), X),
        (jf.LinearDynamics(PLANE.F, PLANE.Q), X),
        (jf.NonlinearDynamics(lambda x, t, u: x**2, 0.1), X),
        (jf.JumpProcess(RATES), 1),
    ],
)
def test_the_carre_du_champ_is_what_the_product_rule_misses(dynamics, x):
    def f(x):
        return jnp.sum(jnp.sin(x * 1.0))

    def g(x):
        return jnp.prod(x + 1.0)

    lf, lg, both = (jf.generator(dynamics, h)(x) for h in (f, g, lambda x: f(x) * g(x)))
    assert_allclose(jf.carre_du_champ(dynamics, f, g)(x), both - f(x) * lg - g(x) * lf)


def test_a_sampler_has_no_generator():
    with pytest.raises(TypeError, match="not only a sampler"):
        jf.generator(jf.SampledDynamics(lambda key, x, t, u: x), jnp.sum)
