"""Time the control methods against their baselines, side by side, and print the tables."""

import argparse
import math

import jax
import numpy as np
from scipy import linalg

from jaxfilter import control

from ..tables import header, ms, row, timed
from . import published, two_point
from .systems import LIMIT_SECONDS, SYSTEMS, TARGETS


def solver(method, system, key=None):
    problem = control.Problem.linear(system.A, system.B, 1.0, 1.0)
    return lambda: control.solve(method, problem, key=key)


def time_to_targets(systems, rng):
    header(
        "System", "Error", "Residual, ms", "Calls", "Two-point, ms", "Ratio", "NumPy, ms", "Ratio"
    )
    notes = []
    for system in systems:
        for target in TARGETS:
            descent = two_point.time_to(system, target)
            tols = 0.1 / np.sqrt(2) ** np.arange(30)
            calls = (solver(control.ResidualDualEnKF(tol=tol), system) for tol in tols)
            call = next(call for call in calls if system.error(call().gain) <= target)
            (ours,), numpy = timed(call), published.time_to(system, target, rng)
            cells = [cell for effort in (descent, numpy) for cell in against(effort, ours)]
            row(system.title, f"{target:.0%}", ms(ours), f"{call().simulator_calls:,}", *cells)
            notes.append(
                f"{system.title}, {target:.0%}: two-point {descent.settings}, {descent.calls:,.0f} "
                f"calls; NumPy {numpy.settings}, {numpy.calls:,.0f} calls"
            )
    print("", *notes, sep="\n")


def against(effort, ours):
    if math.isinf(effort.seconds):
        return f"Not reached: {effort.error:.1%}", f"> {LIMIT_SECONDS / ours:,.0f}×"
    return ms(effort.seconds), f"{effort.seconds / ours:,.0f}×"


def defaults(systems, rng):
    methods = [control.ResidualDualEnKF(), control.IdentifyThenSolve(), control.Riccati()]
    header("System", *(f"{type(method).__name__}: ms, calls, error" for method in methods))
    for system in systems:
        calls = [solver(method, system) for method in methods]
        cells = [
            f"{ms(seconds)}; {call().simulator_calls:,}; {system.error(call().gain):.0e}"
            for call, seconds in zip(calls, timed(*calls, seconds=0.5), strict=True)
        ]
        row(system.title, *cells)


def step_for_step(systems, rng):
    header("System", "N", "DualEnKF, ms", "NumPy, ms", "Ratio", "Gain errors")
    for system in systems:
        for n in (1000, 10_000):
            steps = 500 if n * len(system.A) <= 200_000 else 150
            method = control.DualEnKF(n, 0.02, 0.02 * steps)
            ours = solver(method, system, jax.random.key(0))

            def theirs(system=system, n=n, steps=steps):
                return published.dual_enkf(system, n, 0.02, steps, rng)

            fast, slow = timed(ours, theirs, seconds=0.5)
            errors = f"{system.error(ours().gain):.1%}, {system.error(theirs()):.1%}"
            title = f"{system.title}, {steps} steps"
            row(title, f"{n:,}", ms(fast), ms(slow), f"{slow / fast:.1f}×", errors)


def riccati_batches(systems, rng):
    header("1,000 equations, d=10, m=3", "jaxfilter, ms", "SciPy, ms", "Ratio", "Difference")
    A, B = rng.normal(size=(1000, 10, 10)) / np.sqrt(10), rng.normal(size=(1000, 10, 3))
    for title, peer in [
        ("Continuous", linalg.solve_continuous_are),
        ("Discrete", linalg.solve_discrete_are),
    ]:

        @jax.jit
        @jax.vmap
        def ours(a, b, discrete=title == "Discrete"):
            problem = control.Problem.linear(a, b, 1.0, 1.0, discrete=discrete)
            return control.solve(control.Riccati(), problem).value_matrix

        def theirs(peer=peer):
            return np.array([peer(a, b, np.eye(10), np.eye(3)) for a, b in zip(A, B, strict=True)])

        fast, slow = timed(lambda ours=ours: ours(A, B), theirs)
        found, expected = ours(A, B), theirs()
        gap = np.max(np.abs(found - expected).max(axis=(1, 2)) / np.abs(expected).max(axis=(1, 2)))
        row(title, ms(fast), ms(slow), f"{slow / fast:.1f}×", f"{gap:.0e}")


TABLES = {
    "targets": time_to_targets,
    "defaults": defaults,
    "steps": step_for_step,
    "riccati": riccati_batches,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--seed", type=int, default=0, help="for the random systems")
    options = parser.parse_args()
    np.seterr(over="ignore", invalid="ignore")
    jax.config.update("jax_enable_x64", True)
    makers = [SYSTEMS[name] for name in options.systems]
    systems = [make(size, np.random.default_rng([options.seed, size])) for make, size in makers]
    for name in options.tables:
        TABLES[name](systems, np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()
