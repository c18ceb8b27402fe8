"""Forgetting against its bounds, and the design of a sensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..stability import Forgetting, SensorDesign

_NAMES = {
    "chi2": "χ²",
    "kl": "KL",
    "tv": "total variation",
    "hilbert": "Hilbert distance",
    "l2": "L² distance",
    "mean": "distance of means",
}
_COLUMNS = 3


def forgetting(
    found: Forgetting | Mapping[str, Forgetting],
    distances: Any = None,
    bounds: Mapping[str, Mapping[str, tuple[Any, Any]]] | None = None,
) -> Figure:
    """Decay curves on a log scale: means with a band of two standard errors, and geometric means.

    Args:
        found: A result of `jf.stability.forgetting`, or a dict of them, with a panel for each.
        distances: The names of those to draw, where a result has them; by default all.
        bounds: For a panel's label, a dict from names to the times and values of further lines.
    """
    cases = found if isinstance(found, Mapping) else {"": found}
    wanted = list(_NAMES) if distances is None else np.atleast_1d(distances).tolist()
    if not cases or not all(isinstance(case, Forgetting) for case in cases.values()):
        raise TypeError("`found` must come from jf.stability.forgetting, or be a dict of such.")
    if unknown := set(wanted) - set(_NAMES):
        raise ValueError(
            f"There is no distance {unknown.pop()!r}. Choose from {', '.join(_NAMES)}."
        )
    columns, rows = min(len(cases), _COLUMNS), -(-len(cases) // _COLUMNS)
    figure = Figure(figsize=(2.5 + 3.8 * columns, 1.2 + 3.2 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    for panel in panels[len(cases) :]:
        panel.remove()
    styles: dict[str, Any] = {}
    for panel, (label, case) in zip(panels, cases.items(), strict=False):
        ts = np.asarray(case.ts)
        for name in (name for name in wanted if name in case.curves):
            curve, colour = case[name], f"C{list(_NAMES).index(name)}"
            mean, reach = np.asarray(curve.mean), 2 * np.asarray(curve.standard_error)
            panel.plot(ts, mean, color=colour, label=f"{_NAMES[name]}, mean")
            panel.plot(ts, curve.typical, ":", color=colour, label=f"{_NAMES[name]}, typical")
            low = np.maximum(mean - reach, mean / 10)
            panel.fill_between(ts, low, mean + reach, color=colour, alpha=0.2, linewidth=0)
        for name, line in (bounds or {}).get(label, {}).items():
            dashes = styles.setdefault(name, [(5, 2), (8, 2, 1, 2), (2, 2)][len(styles) % 3])
            panel.plot(*line, color="black", linewidth=1, dashes=dashes, label=name)
        panel.set(xlabel="time", ylabel="distance between the filters", yscale="log")
        low, high = panel.get_ylim()
        panel.set_ylim(min(low, high / 100), high)
        panel.set_title(label, parse_math=False)
        panel.grid(alpha=0.3)
    lines = {str(line.get_label()): line for panel in figure.axes for line in panel.lines}
    figure.legend(
        lines.values(), list(lines), loc="outside lower center", ncols=columns + 1, frameon=False
    )
    return figure


def sensor_design(found: SensorDesign) -> Figure:
    """The Poincaré constant and the sensor's levels through `jf.stability.design_sensor`."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    climb, levels = figure.subplots(1, 2, sharex=True)
    values, reach = np.asarray(found.values), 2 * np.asarray(found.standard_errors)
    climb.plot(values)
    climb.fill_between(np.arange(len(values)), values - reach, values + reach, alpha=0.2)
    history = np.asarray(found.history)
    for state, sensor in np.ndindex(history.shape[1:]):
        label = f"state {state}" + f", sensor {sensor}" * (history.shape[2] > 1)
        levels.plot(history[:, state, sensor], label=label)
    climb.set(xlabel="iteration", ylabel="Poincaré constant, per unit of time")
    levels.set(xlabel="iteration", ylabel="h, for unit noise")
    if len(levels.lines) <= 10:
        figure.legend(loc="outside right center", frameon=False)
    for panel in (climb, levels):
        panel.grid(alpha=0.3)
    return figure
