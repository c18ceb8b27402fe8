"""Poincaré constants and rates of filters that need no sampling."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..models import Model
from ..numerics.linalg import (
    diagonal,
    epsilon,
    identity_like,
    invert_gram,
    matmul,
    safe_sqrt,
    small_cholesky,
)
from ..numerics.status import Status, poison
from ..numerics.trees import as_float, cast, compiled, float_type, known_integer
from .arguments import check, horizon_status
from .chain import Chain, constant_status, read_chain, valid_chain
from .gaussian import linear_gaussian
from .laws import nodes_within
from .quotients import (
    complement,
    extreme_eigenvalue,
    ratio,
)

__all__ = ["instantaneous", "linear_gaussian", "two_state_rate", "two_static_states", "unobserved"]

_NODES, _REACH = 801, 10.0


def unobserved(model: Model, tau: Any = 1.0) -> Float[Array, ""]:
    """The constant of a chain with its sensor switched off: -log(maximal correlation²) / τ.

    Example:
        >>> model = jf.zoo.hidden_markov([[-1.0, 1.0], [1.0, -1.0]], [0.0, 0.0], [0.5, 0.5])
        >>> print(f"{jf.stability.closed_forms.unobserved(model):.3f}")
        4.000
    """
    chain = read_chain(model, "unobserved", sensor=False)
    value, status = _unobserved(chain, as_float(tau, "tau", scalar=True))
    check(status, model)
    return value


@compiled
def _unobserved(chain: Chain, tau: Array) -> tuple[Array, Array]:
    tau = tau.astype(chain.prior.dtype)
    status, size = constant_status(chain, tau), len(chain.prior)
    # The transition is squared in its action on sums of zero, so that no long horizon cancels.
    halvings = jnp.ceil(jnp.log2(jnp.maximum(lax.stop_gradient(chain.fastest * tau), 1)))
    halvings = jnp.nan_to_num(jnp.minimum(halvings, 64)).astype(jnp.int32)

    def centred(matrix: Array) -> Array:
        return matrix - matrix.mean(0, keepdims=True)

    def square(index: Array, matrix: Array) -> Array:
        squared = matmul(matrix, matrix)
        return jnp.where(index < halvings, squared - squared.mean(1, keepdims=True), matrix)

    short = centred(chain.transition(tau * jnp.ldexp(jnp.ones_like(tau), -halvings)))
    moving = lax.fori_loop(0, 64, square, short)
    final = matmul(chain.prior[None], chain.transition(tau))
    directions = complement(chain.prior) * safe_sqrt(chain.prior)[None]
    roots = ratio(matmul(directions, moving), safe_sqrt(final).reshape(1, size))
    scale = lax.stop_gradient(jnp.abs(roots).max())
    kept = extreme_eigenvalue(matmul(roots / scale, roots.T / scale), -1)[0]
    value = -(jnp.log(kept) + 2 * jnp.log(scale)) / tau
    status = jnp.where((status == 0) & ~jnp.isfinite(value), Status.UNDERFLOW, status)
    return poison(value, status != 0), status


def instantaneous(model: Model) -> Float[Array, ""]:
    """The limit of the constant as τ → 0: the least of [ρ(Γg) + |cov(h, g)|²] / var(g).

    Every entry of the prior must be positive.
    """
    chain = read_chain(model, "instantaneous")
    status = constant_status(chain, jnp.ones(()))
    check(status, model)
    if known_integer(empty := jnp.any(chain.prior == 0)):
        index = int(jnp.argmin(chain.prior))
        raise ValueError(f"`instantaneous` needs a positive prior, but prior[{index}] is 0.")
    return poison(_instantaneous(chain), (status != 0) | empty)


@compiled
def _instantaneous(chain: Chain) -> Array:
    sensed = matmul(complement(chain.prior), jnp.sqrt(chain.prior)[:, None] * chain.centred_levels)
    form = chain.energy(chain.prior) + matmul(sensed, sensed.T)
    # A rare state has a huge entry, which an eigensolver would spread but a Cholesky factor keeps.
    least = lax.stop_gradient(diagonal(form).min())
    shift = jnp.where(least > 0, least, 1)
    inverse = invert_gram(small_cholesky(form + shift * identity_like(form)))
    return jnp.maximum(1 / extreme_eigenvalue(inverse, -1)[0] - shift, 0)


def two_static_states(level: Any, tau: Any = 1.0) -> Float[Array, ""]:
    """The constant of two equally likely states that never jump, with h = ±`level`.

    exp(-τc) = 1 - E tanh(s + √s ξ), where s = level² τ and ξ is standard normal.
    """
    arguments = as_float(level, "level", scalar=True), as_float(tau, "tau", scalar=True)
    level, tau = cast(arguments, float_type(arguments))
    status = horizon_status(tau)
    check(status, None)
    return poison(_two_static_states(level, tau), status != 0)


@compiled
def _two_static_states(level: Array, tau: Array) -> Array:
    # The expectation equals exp(-s / 2) E sech(√s ξ), whose nodes follow the narrower factor.
    root = jnp.abs(level) * jnp.sqrt(tau)
    shrink = lax.stop_gradient(jnp.minimum(1, 4 / root))
    nodes = shrink * jnp.asarray(np.linspace(-_REACH, _REACH, _NODES), tau.dtype)
    weights = shrink * 2 * _REACH / (_NODES - 1) * jax.scipy.stats.norm.pdf(nodes)
    return (root**2 / 2 - jnp.log(jnp.sum(weights / jnp.cosh(root * nodes)))) / tau


def two_state_rate(model: Model) -> Float[Array, ""]:
    """The almost-sure rate of a chain of two states, by quadrature over the filter's log-odds.

    Both jump rates must be positive.
    """
    chain = valid_chain(model, "two_state_rate")
    if len(chain.prior) != 2 or known_integer(jnp.any(jnp.diag(chain.rates) == 0)):
        raise ValueError("`two_state_rate` needs two states, and a positive rate each way.")
    return _two_state_rate(chain)


@compiled
def _two_state_rate(chain: Chain) -> Array:
    a, b = chain.rates[0, 1], chain.rates[1, 0]
    contrast = jnp.sum((chain.levels[0] - chain.levels[1]) ** 2) + epsilon(a) * (a + b)

    def logs_on(a: Array, b: Array, contrast: Array, v: Array) -> Array:
        """The stationary density of the log-odds, at `v` from their resting point log(b / a)."""
        well, u = b * (jnp.expm1(v) - v) + a * (jnp.expm1(-v) + v), v + jnp.log(b / a)
        return 2 * jnp.logaddexp(u / 2, -u / 2) - 2 * well / contrast

    fixed = lax.stop_gradient((a, b, contrast))
    depths = 100 * fixed[2] / jnp.stack(fixed[:2])
    reaches = jnp.log1p(depths + jnp.sqrt(2 * depths))
    v = nodes_within(partial(logs_on, *fixed), jnp.stack([-reaches[0], reaches[1]]))
    return jnp.sum(jax.nn.softmax(logs_on(a, b, contrast, v)) * (b * jnp.exp(v) + a * jnp.exp(-v)))
