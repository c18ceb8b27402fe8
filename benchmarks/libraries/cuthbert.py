"""cuthbert, under `jit`. Outputs that go unused are compiled away, which favours it."""

import os

import cuthbert
import jax
import jax.numpy as jnp
from cuthbert.ensemble_kalman import ensemble_kalman_filter
from cuthbert.gaussian import kalman as kalman_filter
from cuthbert.smc import particle_filter
from cuthbertlib.resampling import adaptive, systematic

from ..rows import LORENZ, VOLATILITY, lorenz_step, mean_rmse
from .transforms import in_parallel, kalman_call

GENERATOR = os.environ.get("PEER_GENERATOR")


def kalman(row, data):
    d, m = row.size, row.width

    def run(F, Q, H, R, ys):
        root_q, root_r = jnp.linalg.cholesky(Q), jnp.linalg.cholesky(R)

        def dynamics(k):
            # cuthbert puts a transition before the first row, so that one is made the identity.
            return jnp.where(k > 0, F, jnp.eye(d)), jnp.zeros(d), jnp.where(k > 0, root_q, 0)

        def observation(k):
            return H[k] if row.varying else H, jnp.zeros(m), root_r, ys[k]

        method = kalman_filter.build_filter(jnp.zeros(d), jnp.eye(d), dynamics, observation)
        rows, start = jnp.arange(row.length), method.init_prepare()
        out = cuthbert.filter(method, rows, start, parallel=in_parallel(row))
        return out.log_normalizing_constant[-1], out.mean[1:], jnp.sum(out.chol_cov[1:] ** 2, -1)

    return kalman_call(row, data, run)


def particle(row, data):
    v = VOLATILITY

    def start(key):
        return v.mean + v.scale / (1 - v.persistence**2) ** 0.5 * jax.random.normal(key)

    def move(key, x, y):
        return v.mean + v.persistence * (x - v.mean) + v.scale * jax.random.normal(key)

    def weigh(previous, x, y):
        return -(x + y**2 * jnp.exp(-x) + jnp.log(2 * jnp.pi)) / 2

    resampling = systematic.resampling
    if row.threshold < 1:
        resampling = adaptive.ess_decorator(resampling, row.threshold)
    method = particle_filter.build_filter(start, move, weigh, row.members, resampling)

    def run(key, ys):
        first, rest = jax.random.split(key)
        out = cuthbert.filter(method, ys, method.init_prepare(key=first), key=rest)
        return out.log_normalizing_constant[-1]

    ys, key = jnp.asarray(data.ys), jax.random.key(0, impl=GENERATOR)
    if not row.batch:
        single = jax.jit(run)
        return lambda: single(key, ys)
    # On CPU, one run at a time is over three times faster than `vmap`.
    together = None if jax.default_backend() == "cpu" else row.batch

    @jax.jit
    def mapped(keys, ys):
        return jax.lax.map(lambda key: run(key, ys), keys, batch_size=together).mean()

    keys = jax.random.split(key, row.batch)
    return lambda: mapped(keys, ys)


def ensemble(row, data):
    subspace = row.members <= row.size
    noise_root = jnp.ones(row.size) if subspace else jnp.eye(row.size)
    method = ensemble_kalman_filter.build_filter(
        lambda key: data.start + 0.001**0.5 * jax.random.normal(key, (row.size,)),
        lambda y: lambda x, key: lorenz_step(x, jnp),
        lambda y: (lambda x: x, noise_root, y),
        row.members,
        inflation=LORENZ.inflation - 1,
        ensemble_subspace=subspace,
    )

    @jax.jit
    def run(key, ys):
        first, rest = jax.random.split(key)
        out = cuthbert.filter(method, ys, method.init_prepare(key=first), key=rest)
        return out.ensemble[1:].mean(axis=1)

    ys, key = jnp.asarray(data.ys), jax.random.key(0, impl=GENERATOR)
    return lambda: mean_rmse(run(key, ys), data)
