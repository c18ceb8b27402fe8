"""A filter's estimate through time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..inference import Result

_DEFAULT_PANELS = 4


def estimate(
    result: Result,
    *,
    ts: Any = None,
    ys: Any = None,
    truth: Any = None,
    components: Sequence[int] | None = None,
    labels: Sequence[str] | None = None,
) -> Figure:
    """The filtered mean of each component, with a band of ±1.96 standard deviations.

    For a finite chain, it is the probability of each state.

    Args:
        result: The result of `filter`.
        ts: The time of each saved row.
        ys: Observations to draw. Column i goes with component i.
        truth: The true states.
        components: Which components get a panel; by default the first four.
        labels: The names of the leading components.
    """
    mean, spread = np.asarray(result.mean), 1.96 * np.sqrt(np.asarray(result.var))
    ts = np.arange(len(mean)) if ts is None else np.asarray(ts)
    for name, values in [("ts", ts), ("ys", ys), ("truth", truth)]:
        if values is not None and len(values) != len(mean):
            raise ValueError(f"`{name}` has {len(values)} rows, but `result` saved {len(mean)}.")
    if result.probs is not None:
        return _probabilities(np.asarray(result.probs), ts, truth)
    ys, truth = (None if v is None else np.asarray(v).reshape(len(mean), -1) for v in (ys, truth))
    shown = range(min(mean.shape[1], _DEFAULT_PANELS)) if components is None else components
    figure = Figure(figsize=(9, 2.4 + 1.6 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for panel, i in zip(panels, shown, strict=True):
        if ys is not None and i < ys.shape[1]:
            size = 4 if len(ts) <= 300 else 1.5
            panel.plot(ts, ys[:, i], ".", color="0.5", markersize=size, label="observed")
        if truth is not None:
            panel.plot(ts, truth[:, i], color="C1", linewidth=1, label="truth")
        low, high = mean[:, i] - spread[:, i], mean[:, i] + spread[:, i]
        panel.fill_between(ts, low, high, color="C0", alpha=0.25, linewidth=0, label="95% band")
        panel.plot(ts, mean[:, i], color="C0", linewidth=1.2, label="filtered mean")
        panel.set_ylabel(labels[i] if labels and i < len(labels) else f"x[{i}]", parse_math=False)
    panels[-1].set_xlabel("time")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


def _probabilities(probs: np.ndarray, ts: np.ndarray, truth: Any) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    panel, states = figure.subplots(), np.arange(probs.shape[1])
    mesh = panel.pcolormesh(ts, states, probs.T, shading="nearest", cmap="Blues", vmin=0, vmax=1)
    if truth is not None:
        panel.step(ts, np.ravel(truth), where="mid", color="C1", linewidth=1, label="truth")
        figure.legend(loc="outside lower center", frameon=False)
    panel.set(xlabel="time", ylabel="state")
    panel.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(mesh, label="probability")
    return figure
