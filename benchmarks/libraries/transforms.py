"""The same `jit`, `grad` and `vmap` around each JAX library's Kalman filter."""

import jax
import jax.numpy as jnp
import numpy as np


def kalman_call(row, data, run):
    """`run(F, Q, H, R, ys)` returns the log-likelihood and the filtered moments."""
    arguments = [jnp.asarray(a) for a in (data.F, data.Q, data.H, data.R, data.ys)]
    if row.gradient:
        differentiate = jax.jit(jax.value_and_grad(lambda *a: run(*a)[0], argnums=(0, 1, 2, 3)))

        def value_and_gradient():
            value, (dF, dQ, dH, dR) = jax.device_get(differentiate(*arguments))
            return np.concatenate([[value], *(g.ravel() for g in (dF, dQ + dQ.T, dH, dR + dR.T))])

        return value_and_gradient
    compiled = jax.jit(jax.vmap(run) if row.batch else run)
    return lambda: jax.block_until_ready(compiled(*arguments))[0]
