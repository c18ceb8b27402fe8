"""A control method's progress, and its closed loop."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..control import Solution, Trajectory

_MOST_ENTRIES = 100
_MOST_STATES = 8


def convergence(solution: Solution, reference: Solution) -> Figure:
    """The relative error of the gain after each step, against the simulator calls so far.

    A method that makes no calls is drawn against its steps.
    """
    calls = np.asarray(solution.history["simulator_calls"])
    errors = _distances(solution.history["gain"], reference.gain)
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.subplots()
    panel.semilogy(calls if calls.any() else np.arange(len(calls)), errors, ".-", markevery=[-1])
    panel.set(xlabel="simulator calls" if calls.any() else "step")
    panel.set(ylabel="relative error of the gain")
    panel.grid(alpha=0.3, which="both")
    return figure


def transient(solution: Solution, reference: Solution, limit: Solution | None = None) -> Figure:
    """The entries of P over a finite horizon, beside a reference's.

    Given the infinite horizon's solution as `limit`, a second panel shows their distance from it.
    """
    settles = limit is not None and int(limit.status) == 0
    figure = Figure(figsize=(11 if settles else 7, 4), layout="constrained")
    panels = figure.subplots(1, 1 + settles, squeeze=False)[0]
    rows, columns = (part[:_MOST_ENTRIES] for part in np.triu_indices(len(solution.value_matrix)))
    for found, label, style in [(solution, "method", "C0-"), (reference, "reference", "k--")]:
        to_go, values = found.times[-1] - found.times, np.asarray(found.value_matrices)
        panels[0].plot(to_go, values[:, rows, columns], style, linewidth=0.8)[0].set_label(label)
        if limit is not None and settles:
            panels[1].semilogy(to_go, _distances(values, limit.value_matrix), style)
    for panel, label in zip(
        panels, ["entries of P", "relative distance from the limit"], strict=False
    ):
        panel.set(xlabel="time to go", ylabel=label)
        panel.grid(alpha=0.3)
    panels[0].legend(frameon=False)
    return figure


def rollout(trajectories: Trajectory | Mapping[str, Trajectory]) -> Figure:
    """The first eight states, and the inputs, of one closed loop or of several by label."""
    paths = trajectories if isinstance(trajectories, Mapping) else {"": trajectories}
    shown = min(next(iter(paths.values())).states.shape[-1], _MOST_STATES)
    figure = Figure(figsize=(8, 1.5 * shown + 2), layout="constrained")
    panels = figure.subplots(shown + 1, sharex=True)
    for index, (label, path) in enumerate(paths.items()):
        style = f"C{index % 10}{'--' if index else '-'}"
        for component, panel in enumerate(panels[:-1]):
            panel.plot(path.times, path.states[:, component], style, label=_plain(label))
            panel.set(ylabel=f"x[{component}]")
        panels[-1].plot(path.times, path.inputs, style)
    panels[-1].set(xlabel="time", ylabel="u")
    if len(paths) > 1:
        panels[0].legend(frameon=False)
    return figure


def comparison(table: xr.Dataset) -> Figure:
    """The result of `jf.compare_controllers`: medians and 80% bands, against calls and time.

    Dashed methods read A and B or derivatives, and those that make no calls show only against time.
    """
    figure = Figure(figsize=(12, 8), layout="constrained")
    panels = figure.subplots(2, 2, sharex="col", sharey="row")
    floors = {"gain_error": 1e-5, "cost_error": 1e-9}
    for index, label in enumerate(table["controller"].values):
        runs = table.isel(controller=index)
        failures, colour = int((runs["status"] != 0).sum()), f"C{index % 10}"
        name = _plain(label) + f" ({failures} of {runs.sizes['repeat']} failed)" * bool(failures)
        for row, (measure, floor) in zip(panels, floors.items(), strict=True):
            errors = np.maximum(
                np.nan_to_num(runs[measure].values, nan=np.inf, posinf=np.inf), floor
            )
            low, median, high = np.quantile(errors, [0.1, 0.5, 0.9], axis=0, method="nearest")
            for panel, effort in zip(row, ["calls", "seconds"], strict=True):
                spent = np.median(runs[effort].values, axis=0)
                if spent.any():
                    style = ".-" if runs["model_free"] else ".--"
                    panel.loglog(spent, median, style, color=colour, label=name, markevery=[-1])
                    panel.fill_between(spent, low, high, color=colour, alpha=0.2, linewidth=0)
                panel.set(
                    xlabel=effort,
                    ylabel=f"relative {measure.replace('_', ' ')}, floored at {floor:g}",
                )
                panel.grid(True, alpha=0.3)
                panel.label_outer()
    figure.legend(
        *panels[0, 1].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        frameon=False,
    )
    return figure


def _distances(matrices: object, reference: object) -> np.ndarray:
    reference = np.asarray(reference)
    return np.linalg.norm(np.asarray(matrices) - reference, axis=(1, 2)) / np.linalg.norm(reference)


def _plain(label: object) -> str:
    """A user's label, kept from being read as mathematics or hidden for a leading underscore."""
    return " " + str(label).replace("$", r"\$")
