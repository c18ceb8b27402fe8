"""The outcome of a sweep."""

import itertools
import warnings

import numpy as np
import xarray as xr
from matplotlib.figure import Figure


def sweep(table: xr.Dataset, name: str, along: str | None = None) -> Figure:
    """One output against one axis: its median and 90% range, and its standard deviation.

    Each combination of the other axes gets a line. Without any axis, the figure is a histogram.
    Trials that failed are left out.

    Args:
        table: The result of `jf.sweep`.
        name: The output to show.
        along: The axis to put across; by default the first.
    """
    values = table[name].astype(float)
    values = values.where(np.isfinite(values))
    axes = [str(dim) for dim in values.dims if dim != "repeat"]
    figure = Figure(figsize=(10, 4), layout="constrained")
    if not axes:
        panel = figure.subplots()
        panel.hist(values.dropna("repeat"), bins="sqrt")
        panel.set(xlabel=name, ylabel="trials")
        return figure

    along = along or axes[0]
    others, xs = [axis for axis in axes if axis != along], values[along].values
    numeric = xs.dtype.kind in "iuf"
    if numeric:
        values, xs = values.sortby(along), np.sort(xs)
    centre, spread = figure.subplots(1, 2)
    for point in itertools.product(*(values[axis].values for axis in others)):
        line = values.sel(dict(zip(others, point, strict=True))).transpose(along, "repeat").values
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            low, median, high = np.nanquantile(line, [0.05, 0.5, 0.95], axis=1)
            std = np.nanstd(line, axis=1, ddof=1)
        label = ", ".join(f"{axis} = {value}" for axis, value in zip(others, point, strict=True))
        (drawn,) = centre.plot(xs, median, "o-", label=label)
        centre.fill_between(xs, low, high, color=drawn.get_color(), alpha=0.2, linewidth=0)
        spread.plot(xs, std, "o-", color=drawn.get_color())
    for panel, title in [(centre, "median and 90% range"), (spread, "standard deviation")]:
        panel.set(xlabel=along, ylabel=name, title=title)
        if numeric and _spans_decades(xs):
            panel.set_xscale("log")
        heights = np.concatenate([np.asarray(line.get_ydata()) for line in panel.lines])
        if _spans_decades(heights):
            panel.set_yscale("log")
        panel.grid(alpha=0.3, which="both")
    if values.sizes["repeat"] == 1:
        spread.remove()
        centre.set(title="", subplotspec=figure.add_gridspec()[0])
    if others:
        centre.legend(frameon=False)
    return figure


def _spans_decades(values: np.ndarray) -> bool:
    values = values[np.isfinite(values)]
    return bool(values.size and values.min() > 0 and values.max() >= 5 * values.min())
