"""Time one library on one row, in a process of its own, and print the figures as JSON."""

import importlib
import importlib.metadata
import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from .rows import ROWS, make_data

_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 2.0, 5, 200


def peak_bytes():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that counter starts from the peak of the parent process.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def measure(library, name, seed):
    row = ROWS[name]
    os.environ["JAX_ENABLE_X64"] = str(int(row.float64))
    module = importlib.import_module(f"benchmarks.libraries.{library}")
    call = getattr(module, row.kind)(row, make_data(row, seed))

    def timed():
        start = time.perf_counter()
        answer = call()
        answer = [np.asarray(part) for part in (answer if isinstance(answer, tuple) else [answer])]
        return time.perf_counter() - start, answer

    first, answer = timed()
    times = []
    while len(times) < _FEWEST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
        times.append(timed()[0])
    return {
        "seconds": statistics.median(times),
        "first_call": first,
        "peak_mb": peak_bytes() / 1e6,
        "answer": [part.ravel().tolist() for part in answer],
        "version": importlib.metadata.version(library),
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
