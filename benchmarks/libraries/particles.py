"""particles, which works only in float64."""

import numpy as np
import particles
from particles import state_space_models

from ..rows import VOLATILITY


def particle(row, data):
    v = VOLATILITY
    model = state_space_models.StochVol(mu=v.mean, rho=v.persistence, sigma=v.scale)
    bootstrap = state_space_models.Bootstrap(ssm=model, data=data.ys)
    np.random.seed(0)  # noqa: NPY002

    def run():
        smc = particles.SMC(
            bootstrap, N=row.members, resampling="systematic", ESSrmin=row.threshold
        )
        smc.run()
        return smc.logLt

    return lambda: np.mean([run() for _ in range(row.batch or 1)])
