"""jaxfilter, through its public call with default settings. Single runs get no outer `jit`."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfilter as jf

from ..rows import LORENZ, VOLATILITY, mean_rmse
from .transforms import kalman_call


def _matrix_from_input(t, u):
    return u


def kalman(row, data):
    def build(F, Q, H, R):
        observation = jf.LinearObservation(_matrix_from_input if row.varying else H, R)
        return jf.Model(jf.Gaussian(np.zeros(row.size), 1.0), jf.LinearDynamics(F, Q), observation)

    def run(F, Q, H, R, ys):
        out = jf.filter(jf.Kalman(), build(F, Q, H, R), ys)
        return out.log_likelihood, out.mean, out.var

    if row.gradient or row.batch:
        return kalman_call(row, data, run)
    model, inputs = build(data.F, data.Q, data.H, data.R), data.H if row.varying else None

    def call():
        out = jf.filter(jf.Kalman(), model, data.ys, inputs=inputs)
        return out.log_likelihood, out.mean, out.var

    return call


def particle(row, data):
    model = jf.zoo.stochastic_volatility(**vars(VOLATILITY))
    method, key = jf.ParticleFilter(row.members, threshold=row.threshold), jax.random.key(0)

    def run(key):
        out = jf.filter(method, model, data.ys, key=key)
        return out.log_likelihood, out.mean, out.var

    if not row.batch:
        return lambda: run(key)[0]
    keys, batched = jax.random.split(key, row.batch), jax.jit(jax.vmap(run))
    return lambda: jnp.mean(batched(keys)[0])


def ensemble(row, data):
    model = jf.zoo.lorenz96(row.size, LORENZ.forcing, LORENZ.step)
    method, key = jf.EnKF(row.members, inflation=LORENZ.inflation), jax.random.key(0)
    return lambda: mean_rmse(jf.filter(method, model, data.ys, t0=-1, key=key).mean, data)
