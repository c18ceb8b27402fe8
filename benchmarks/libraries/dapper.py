"""DAPPER's forecast and analysis, without the statistics that take most of its usual time."""

import numpy as np
from dapper.da_methods.ensemble import EnKF_analysis, post_process
from dapper.mods import Lorenz96
from dapper.tools.randvars import GaussRV
from dapper.tools.seeding import set_seed

from ..rows import LORENZ, mean_rmse


def ensemble(row, data):
    prior, noise = GaussRV(mu=data.start, C=0.001), GaussRV(C=1.0, M=row.size)

    def run():
        set_seed(1)
        members, means = prior.sample(row.members), []
        for y in data.ys:
            members = Lorenz96.step(members, 0.0, LORENZ.step)
            members = EnKF_analysis(members, members, noise, y, "PertObs")
            members = post_process(members, LORENZ.inflation, False)
            means.append(members.mean(axis=0))
        return mean_rmse(np.array(means), data)

    return run
