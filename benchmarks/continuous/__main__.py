"""Time each continuous-time filter beside its NumPy version, and print the table."""

import argparse
import statistics
import time

import jax
import numpy as np

import jaxfilter as jf

from ..tables import header, row, timed
from .cases import cases


def compare(case):
    system, key = case.system(), jax.random.key(0)
    model, ts = system.model(), system.ts

    def ours():
        return jf.filter(case.method, model, system.ys, ts=ts, key=key)

    def theirs():
        return np.array(list(case.baseline(system)))

    start = time.perf_counter()
    out = jax.block_until_ready(ours())
    first = time.perf_counter() - start
    # Two runs of a small particle filter can differ by more than the limit, so take a mean.
    means, variances = np.mean([theirs() for _ in range(3)], axis=0).transpose(1, 0, 2)
    errors = (out.mean - means) / np.sqrt(variances), out.var / variances - 1
    difference = np.sqrt(np.mean(np.square(errors), axis=(1, 2))).max()
    if not difference < case.tolerance:
        raise SystemExit(f"{case.name}, {case.size}: the answers differ by {difference:.2g}.")
    mine, plain = 1e6 * timed(ours, theirs, seconds=0.6, rounds=2) / len(ts)
    cells = f"{len(ts):,}", f"{mine:,.1f}", f"{plain:,.1f}", f"{plain / mine:.1f}×", f"{first:.1f}"
    row(case.name, case.size, *cells)
    return plain / mine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Run only the methods whose names hold these.")
    parser.add_argument("--seed", type=int, default=0, help="Picks the systems and the data.")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    header("Method", "Size", "Rows", "µs a row", "NumPy", "Ratio", "First call, s")
    every = cases(np.random.default_rng(options.seed))
    chosen = [case for case in every if any(name in case.name for name in options.names or [""])]
    print(f"\nGeometric mean: {statistics.geometric_mean(map(compare, chosen)):.1f}×")


if __name__ == "__main__":
    main()
