"""statsmodels, with its steady-state switch on and no storage beyond the filtered moments."""

import numpy as np
from statsmodels.tsa.statespace import kalman_filter as kf


def kalman(row, data):
    model = kf.KalmanFilter(row.width, row.size)
    model.bind(np.ascontiguousarray(data.ys))
    model["design"] = np.moveaxis(data.H, 0, -1) if row.varying else data.H
    model["transition"], model["selection"] = data.F, np.eye(row.size)
    model["state_cov"], model["obs_cov"] = data.Q, data.R
    model.initialize_known(np.zeros(row.size), np.eye(row.size))
    unused = kf.MEMORY_CONSERVE & ~(kf.MEMORY_NO_FILTERED | kf.MEMORY_NO_LIKELIHOOD)

    def run():
        out = model.filter(conserve_memory=unused)
        return out.llf_obs.sum(), out.filtered_state.T, np.diagonal(out.filtered_state_cov)

    return run
