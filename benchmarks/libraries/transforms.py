"""The same `jit`, `grad` and `vmap` around each JAX library's Kalman filter."""

import jax
import jax.numpy as jnp


def in_parallel(row):
    """Whether a peer should take its parallel scan, which wins on one series on an accelerator."""
    return jax.default_backend() != "cpu" and not row.batch


def kalman_call(row, data, run):
    """`run(F, Q, H, R, ys)` returns the log-likelihood, and each row's mean and variances."""
    arguments = [jnp.asarray(a) for a in (data.F, data.Q, data.H, data.R, data.ys)]
    if row.gradient:
        differentiate = jax.jit(jax.value_and_grad(lambda *a: run(*a)[0], argnums=(0, 1, 2, 3)))

        def value_and_gradient():
            value, (dF, dQ, dH, dR) = jax.device_get(differentiate(*arguments))
            return value, dF, dQ + dQ.T, dH, dR + dR.T

        return value_and_gradient
    compiled = jax.jit(jax.vmap(run) if row.batch else run)
    return lambda: compiled(*arguments)
