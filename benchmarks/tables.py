"""Timing calls side by side, and printing Markdown tables."""

import statistics
import time

import jax
import numpy as np


def timed(*calls, seconds=1.0, rounds=3):
    """Each call's median time in its best round. Taking turns spreads a busy machine's noise."""

    def median(call):
        # Idle BLAS threads spin for a while, and would take a core from the next library.
        time.sleep(0.3)
        times = []
        while len(times) < 3 or sum(times) < seconds / rounds:
            start = time.perf_counter()
            jax.block_until_ready(call())
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return np.min([[median(call) for call in calls] for _ in range(rounds)], axis=0)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles):
    print()
    row(*titles)
    print("|---" + "|--:" * (len(titles) - 1) + "|")


def ms(seconds):
    return f"{1e3 * seconds:,.{2 if seconds < 0.01 else 0}f}"
