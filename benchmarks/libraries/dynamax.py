"""dynamax."""

import jax.numpy as jnp
from dynamax.linear_gaussian_ssm import parallel_lgssm_filter
from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

from .transforms import in_parallel, kalman_call


def kalman(row, data):
    method = parallel_lgssm_filter if in_parallel(row) else lgssm_filter

    def run(F, Q, H, R, ys):
        out = method(make_lgssm_params(jnp.zeros(row.size), jnp.eye(row.size), F, Q, H, R), ys)
        variances = jnp.diagonal(out.filtered_covariances, axis1=1, axis2=2)
        return out.marginal_loglik, out.filtered_means, variances

    return kalman_call(row, data, run)
