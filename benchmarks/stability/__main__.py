"""Print the tables of filter stability."""

import argparse
import time
from functools import partial

import jax
import numpy as np

import jaxfilter as jf

from ..measure import peak_bytes
from ..tables import header, ms, row, timed
from . import baselines

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0, help="Picks the models.")
rng = np.random.default_rng(parser.parse_args().seed)
jax.config.update("jax_enable_x64", True)
key, STEPS, PATHS = jax.random.key(0), 32, 4096


def random_chain(size):
    rates = rng.uniform(0.2, 1.8, (size, size)) / size
    return (
        rates - np.diag(rates.sum(1)),
        rng.uniform(-1.5, 1.5, size),
        rng.dirichlet(np.full(size, 8)),
    )


def constant(model, steps=STEPS):
    return jf.stability.poincare_constant(model, key=key, paths=PATHS, steps=steps).value


def agree(ours, theirs, tolerance):
    if not np.allclose(ours, theirs, rtol=0, atol=tolerance):
        raise SystemExit(f"The answers differ: {ours} against {theirs}.")


def compare(label, ours, *theirs):
    own, *others = timed(ours, *theirs)
    row(label, ms(own), *(cell for other in others for cell in (ms(other), f"{other / own:.1f}×")))


def largest():
    model = jf.zoo.hidden_markov(*random_chain(50))
    seconds = timed(partial(jax.jit(jax.value_and_grad(constant)), model), rounds=1)[0]
    print(f"50 states, with the gradient: {seconds:.1f} s, peak {peak_bytes() / 1e6:,.0f} MB")


def constants():
    header(
        "Poincaré constant", "jaxfilter, ms", "Plain NumPy, ms", "Ratio", "Tuned NumPy, ms", "Ratio"
    )
    versions = baselines.plain_constant, baselines.tuned_constant
    both = jax.jit(jax.value_and_grad(constant))
    for size in (3, 10, 50):
        arrays = random_chain(size)
        model = jf.zoo.hidden_markov(*arrays)
        found = jf.stability.poincare_constant(model, key=key, steps=STEPS)
        runs = [partial(version, *arrays, STEPS, PATHS) for version in versions]
        agree(found.value, [run() for run in runs], 6 * found.standard_error)
        compare(f"{size} states", partial(constant, model, None), *runs)
        if size == 3:
            runs = [partial(baselines.with_differences, v, *arrays, STEPS, PATHS) for v in versions]
            slopes = both(model)[1].dynamics.rate_matrix[~np.eye(size, dtype=bool)]
            agree(slopes, runs[1]()[1][: len(slopes)], 0.1)
            compare("3 states, with the gradient", partial(both, model), *runs)
            compare("The same without `jit`", partial(jax.value_and_grad(constant), model), *runs)


def others():
    header("Task", "jaxfilter, ms", "NumPy, ms", "Ratio")
    arrays, truth, ts = random_chain(3), np.array([0.1, 0.1, 0.8]), 0.01 * np.arange(1, 401)
    model = jf.zoo.hidden_markov(*arrays)
    ours = partial(jf.stability.forgetting, jf.Wonham(), model, truth, ts, key=key, paths=4000)
    theirs = partial(baselines.forgetting_curves, *arrays, truth, 400, 0.01, 4000)
    curve = ours()["tv"]
    agree(curve.mean[99], theirs()[99, 2], 6 * curve.standard_error[99])
    compare("Decay curves: 4,000 paths of 400 rows", ours, theirs)

    model = jf.zoo.cat_map()
    ys = np.asarray(jf.simulate(model, 200, key=key)[1])
    ours = partial(jf.filter, jf.FourierFilter(), model, ys)
    theirs = partial(baselines.cat_map_likelihood, ys, 2.0, 32)
    agree(ours().log_likelihood, theirs(), 1e-8)
    compare("`FourierFilter`: 200 rows of the cat map", ours, theirs)


def sweep():
    rates, h, prior = random_chain(3)

    def trial(key, rate, gain):
        return {"c": constant(jf.zoo.hidden_markov(rate * rates, gain * h, prior))}

    start = time.perf_counter()
    grid = {"rate": np.linspace(0.1, 2, 40), "gain": np.linspace(0.1, 1, 25)}
    table = jf.sweep(trial, grid, key=key, timed=True)
    assert table["c"].notnull().all()
    total, running = time.perf_counter() - start, float(table["seconds"].sum())
    print(f"\n1,000 models in one sweep: {running:.1f} s, and {total - running:.1f} s to compile")


for part in (largest, constants, others, sweep):
    part()
