"""Comparing control methods on equal terms: one simulator, one precision, one machine."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from .. import control
from ..control.problem import require_problem
from ..metrics import relative_error
from .sweeps import sweep

_CHECKPOINTS = 64
_TIMING_SECONDS = 0.3
MEASURES = ("gain_error", "cost_error")


def compare_controllers(
    methods: Mapping[str, control.AbstractController],
    problem: control.Problem,
    *,
    repeats: int = 10,
    key: Any,
    targets: Sequence[float] = (0.05, 0.01),
    progress: bool = False,
) -> xr.Dataset:
    """Run each method `repeats` times in one sweep, and measure its errors against its effort.

    The errors are relative, in the gain and in `jf.control.cost`, against the Riccati solution.
    Times are those of one compiled `solve`: a fixed part, and the rest shared out by calls, or by
    steps if it makes none.

    Returns:
        Along `controller` and `repeat`: `status`; with `checkpoint`, the curves `calls`, `seconds`,
        `gain_error` and `cost_error`; with `target`, `calls_to_gain_error`, `seconds_to_gain_error`
        and the same for the cost, which are infinite if the run failed or never got there.
        `model_free` marks the methods that read no matrices or derivatives.
    """
    require_problem(problem)
    if not isinstance(methods, Mapping) or not methods:
        raise TypeError("`methods` must be a dict from labels to control methods.")
    if problem.horizon is not None:
        raise ValueError("A comparison follows progress to one gain, so it takes no `horizon`.")
    levels = np.atleast_1d(np.asarray(targets, float))
    if not (levels.size and np.all(levels > 0)):
        raise ValueError(f"`targets` must be positive errors; got {targets}.")
    for label, method in methods.items():
        if problem.is_external and not getattr(method, "model_free", True):
            raise ValueError(f"{label!r} needs derivatives, which a NumPy simulator does not have.")
    best = reference_solution(problem)
    least = control.cost(problem, best)

    def trial(key: PRNGKeyArray, controller: control.AbstractController) -> dict[str, Array]:
        found = control.solve(controller, problem, key=key)
        gains, calls = found.history["gain"], found.history["simulator_calls"]
        steps = jnp.arange(1, len(gains) + 1, dtype=calls.dtype)
        curves = {
            "calls": calls,
            "seconds": jnp.where(calls[-1] > 0, calls / calls[-1], steps / len(gains)),
            "gain_error": gain_errors(found, best),
            "cost_error": jax.vmap(lambda gain: control.cost(problem, gain))(gains) / least - 1,
        }
        kept = np.rint(np.geomspace(1, len(gains), _CHECKPOINTS)).astype(int) - 1
        outputs = {"status": found.status} | {name: curve[kept] for name, curve in curves.items()}
        for measure in MEASURES:
            reached = (curves[measure][None, :] <= levels[:, None]) & (found.status == 0)
            for effort in ("calls", "seconds"):
                spent = jnp.where(reached, curves[effort][None, :], jnp.inf)
                outputs[f"{effort}_to_{measure}"] = spent.min(axis=1)
        return outputs

    swept = sweep(trial, {"controller": methods}, repeats=repeats, key=key, progress=progress)
    whole = np.array([_time(method, problem, key) for method in methods.values()])[:, None, None]
    # Every solve has a fixed cost, for its dispatch and checks, of about one direct solve.
    fixed = np.minimum(whole, _time(_reference_method(problem), problem, key))
    table = xr.Dataset(
        coords={"controller": swept["controller"], "repeat": swept["repeat"], "target": levels}
    )
    for name, values in swept.items():
        dims = ["controller", "repeat", "target" if "_to_" in str(name) else "checkpoint"]
        data = values.values
        if str(name).startswith("seconds"):
            data = np.where(np.isinf(data), data, fixed + (whole - fixed) * np.minimum(data, 1))
        table[name] = dims[: values.ndim], data
    table["model_free"] = "controller", [method.model_free for method in methods.values()]
    return table


def reference_solution(problem: control.Problem, throw: bool = True) -> control.Solution:
    """The optimum of the linearised problem, by differences if the simulator has no derivatives."""
    return control.solve(_reference_method(problem), problem, throw=throw)


def gain_errors(found: control.Solution, best: control.Solution) -> Array:
    return jax.vmap(relative_error, (0, None))(found.history["gain"], best.gain)


def _reference_method(problem: control.Problem) -> control.AbstractController:
    return control.IdentifyThenSolve() if problem.is_external else control.Riccati()


def _time(method: control.AbstractController, problem: control.Problem, key: Any) -> float:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(control.solve(method, problem, key=key, throw=False))
        return time.perf_counter() - start

    once()
    times = [once()]
    while sum(times) < _TIMING_SECONDS:
        times.append(once())
    return statistics.median(times)
