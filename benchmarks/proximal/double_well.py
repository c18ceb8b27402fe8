"""The time that a grid and a particle filter each take to reach a mean error of 0.002."""

from functools import partial

import jax
import numpy as np

import jaxfilter as jf

from ..tables import header, ms, row, timed

TARGET, PATHS, TS = 2e-3, 8, 0.01 * np.arange(1, 201)


def run(rng):
    header("Sensor", "Grid error", "ms", "Particles", "Error", "ms", "Ratio")
    for name, squared, noise, centre in [("x", False, 0.25, 0.0), ("x²", True, 0.1, 0.2)]:
        compare(name, jf.zoo.double_well(1, 0.5**0.5, 1, noise, centre, 0.25, squared=squared), rng)


def compare(name, model, rng):
    keys = jax.random.split(jax.random.key(rng.integers(2**31)), PATHS)
    paths = [jf.simulate(model, ts=TS, key=key)[1] for key in keys]
    # The exact filter of the same samples, each read at the end of its gap.
    sensor = model.observation.observation
    at_ends = jf.NonlinearObservation(
        lambda x, t, u: sensor.expected(x, jf.Row(0.0)), sensor.cov / 0.01
    )
    sampled, fine = jf.Model(model.prior, model.dynamics, at_ends), jf.GridFilter(801, (-3, 3))
    exact = np.array([jf.filter(fine, sampled, ys / 0.01, ts=TS, t0=0).mean for ys in paths])

    def means(method, k):
        return jf.filter(method, model, paths[k], ts=TS, key=keys[k]).mean

    def error(method):
        return np.sqrt(np.mean((np.array([means(method, k) for k in range(PATHS)]) - exact) ** 2))

    grid, n = jf.ProximalGrid(bounds=(-3, 3)), 10_000
    if not error(grid) < TARGET:
        raise SystemExit(f"The grid misses the target, at {error(grid):.2g}.")
    while (missed := error(jf.ParticleFilter(n))) > TARGET:
        n = int(round(1.05 * n * (missed / TARGET) ** 2, -3))
    ours, theirs = timed(*(partial(means, method, 0) for method in (grid, jf.ParticleFilter(n))))
    cells = f"{error(grid):.1e}", ms(ours), f"{n:,}", f"{missed:.1e}", ms(theirs)
    row(name, *cells, f"{theirs / ours:.0f}×")
