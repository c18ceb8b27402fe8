"""Install the peers, run each row side by side, check the answers and print a table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from .rows import ROWS, difference

ROOT = Path(__file__).parent.parent
# The JAX peers share this interpreter, and so its JAX. The others get their own, by a list of
# installs. particles pins a NumPy that has no wheel for this Python, and runs on the current one.
SHARED = ["dynamax", "cuthbert", "numba>=0.64", "statsmodels"]
SEPARATE = {
    "particles": [["numba", "scipy", "joblib", "scikit-learn"], ["--no-deps", "particles==0.4"]],
    "dapper": [["dapper"]],
}


def interpreter(library):
    if library not in SEPARATE:
        return sys.executable
    folder = ROOT / f".venv-{library}"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for requirements in SEPARATE[library]:
            install(folder / "bin" / "python", requirements)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def install(python, requirements):
    print("Installing", *requirements, file=sys.stderr)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)


def measure(library, name, seed):
    command = [interpreter(library), "-m", "benchmarks.measure", library, name, str(seed)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library} failed on {name}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def measure_in_turns(name, seed, rounds):
    """Each library's best round. Taking turns spreads a busy machine's noise over them all."""
    libraries = ("jaxfilter", *ROWS[name].peers)
    turns = [
        {library: measure(library, name, seed) for library in libraries} for _ in range(rounds)
    ]

    def best(library):
        times = {
            key: min(turn[library][key] for turn in turns) for key in ("seconds", "first_call")
        }
        return turns[0][library] | times

    return {library: best(library) for library in libraries}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"prefixes of: {', '.join(ROWS)}")
    parser.add_argument("--seed", type=int, default=0, help="for the models and the data")
    parser.add_argument("--rounds", type=int, default=3, help="processes per library and row")
    parser.add_argument("--no-install", action="store_true", help="the JAX peers are installed")
    parser.add_argument("--philox", action="store_true", help="give cuthbert Philox keys")
    options = parser.parse_args()
    if options.philox:
        os.environ["PEER_GENERATOR"] = "philox4x32"
    names = [name for name in ROWS if name.startswith(tuple(options.rows) or "")]
    if not names:
        parser.error("no row matches")
    if not options.no_install:
        install(sys.executable, SHARED)

    print(
        "| Row | jaxfilter, ms | Peers, ms | Ratio | First call, s | Peak memory, MB | Difference |"
    )
    print("|---|--:|---|--:|---|---|--:|")
    ratios, versions, disagreements = [], {}, []
    for name in names:
        row = ROWS[name]
        runs = measure_in_turns(name, options.seed, options.rounds)
        versions |= {library: run["version"] for library, run in runs.items()}
        ours = runs.pop("jaxfilter")
        ratios.append(min(run["seconds"] for run in runs.values()) / ours["seconds"])
        worst = np.max([difference(ours["answer"], run["answer"]) for run in runs.values()])
        if not worst <= row.agreement:
            disagreements.append(name)
        cells = [
            row.title,
            f"{1e3 * ours['seconds']:,.1f}",
            ", ".join(f"{library} {1e3 * run['seconds']:,.1f}" for library, run in runs.items()),
            f"{ratios[-1]:.1f}×",
            f"{ours['first_call']:.2f} / {runs['cuthbert']['first_call']:.2f}",
            f"{ours['peak_mb']:,.0f} / {runs['cuthbert']['peak_mb']:,.0f}",
            f"{worst:.0e}",
        ]
        print("|", " | ".join(cells), "|", flush=True)
    print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.1f}×.")
    print("The ratio is against the fastest peer. Pairs are jaxfilter / cuthbert.")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in versions.items()))
    if disagreements:
        sys.exit(f"The answers disagree on: {', '.join(disagreements)}")


if __name__ == "__main__":
    main()
