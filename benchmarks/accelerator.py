"""Time each row beside the JAX peers on the default device, check the answers and print a table."""

import argparse
import importlib

import jax

from . import tables
from .rows import LARGE_ROWS, ROWS, difference, make_data

EVERY_ROW = ROWS | LARGE_ROWS
PEERS = ("dynamax", "cuthbert")


def prepare(row, seed):
    """Each library's compiled call, and the largest difference of a peer's answer from ours."""
    data, calls = make_data(row, seed), {}
    for library in ("jaxfilter", *(peer for peer in PEERS if peer in row.peers)):
        module = importlib.import_module(f"benchmarks.libraries.{library}")
        calls[library] = getattr(module, row.kind)(row, data)
    ours, *theirs = (jax.device_get(jax.tree.leaves(call())) for call in calls.values())
    return calls, [difference(ours, answer) for answer in theirs]


def report(row, calls, differences):
    times = dict(zip(calls, tables.timed(*calls.values(), seconds=0.4, rounds=2), strict=True))
    ours, worst = times.pop("jaxfilter"), max(differences)
    peers = [tables.ms(times[peer]) if peer in times else "" for peer in PEERS]
    ratio = f"{min(times.values()) / ours:.2g}×"
    tables.row(row.title, tables.ms(ours), *peers, ratio, f"{worst:.0e}")
    return all(found <= row.agreement for found in differences)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"prefixes of: {', '.join(EVERY_ROW)}")
    parser.add_argument("--seed", type=int, default=0, help="for the models and the data")
    options = parser.parse_args()
    # The peers leave float32 products at the device's reduced precision, and jaxfilter does not.
    jax.config.update("jax_default_matmul_precision", "highest")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    tables.header("Row", "jaxfilter, ms", *(f"{peer}, ms" for peer in PEERS), "Ratio", "Difference")
    disagreements = []
    for name, row in EVERY_ROW.items():
        if name.startswith(tuple(options.rows) or ""):
            with jax.enable_x64(row.float64):
                if not report(row, *prepare(row, options.seed)):
                    disagreements.append(name)
    if disagreements:
        raise SystemExit(f"The answers disagree on: {', '.join(disagreements)}")


if __name__ == "__main__":
    main()
