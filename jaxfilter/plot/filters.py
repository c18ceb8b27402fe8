"""A filter's density through time, and filters compared."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..distributions import Gaussian, GridDensity, Particles, TiltedGaussian, Trajectories
from ..inference import Result

_Drawable = Gaussian | GridDensity | Particles | TiltedGaussian | Trajectories
_LEVELS, _DRAWS = 200, 4000


def density(result: Result, *, ts: Any = None, truth: Any = None, component: int = 0) -> Figure:
    """The density of one component as a picture over time, with its mean.

    Args:
        result: The result of `filter` with `Save(beliefs=True)`. Particles are drawn smoothed.
        ts: The time of each saved row.
        truth: The true states at those rows.
        component: Which component to show.
    """
    if not isinstance(result.beliefs, _Drawable):
        raise TypeError(
            "`density` needs a result with a vector state, run with save=jf.Save(beliefs=True). "
            "For a finite chain, use jf.plot.estimate."
        )
    mean, spread = np.asarray(result.mean), np.sqrt(np.asarray(result.var))
    ts = np.arange(len(mean)) if ts is None else np.asarray(ts)
    for name, values in [("ts", ts), ("truth", truth)]:
        if values is not None and len(values) != len(mean):
            raise ValueError(f"`{name}` has {len(values)} rows, but `result` saved {len(mean)}.")
    if not 0 <= component < mean.shape[1]:
        raise ValueError(f"`component` must be below {mean.shape[1]}; got {component}.")
    mean, spread = mean[:, component], spread[:, component]
    shown = np.isfinite(mean + spread)
    if not shown.any():
        raise ValueError("No row of `result` has a finite mean and variance to draw.")
    low, high = (mean - 3.5 * spread)[shown].min(), (mean + 3.5 * spread)[shown].max()
    levels = np.linspace(low, high, _LEVELS)
    beliefs = jax.tree.map(np.asarray, result.beliefs)
    heights = np.full((_LEVELS, len(ts)), np.nan)
    for k in np.flatnonzero(shown):
        heights[:, k] = _heights(jax.tree.map(lambda x, k=k: x[k], beliefs), component, levels)

    figure = Figure(figsize=(9, 4), layout="constrained")
    panel = figure.subplots()
    top = np.nanquantile(heights, 0.998)
    image = panel.pcolormesh(ts, levels, heights, shading="nearest", cmap="Blues", vmin=0, vmax=top)
    panel.plot(ts, mean, color="black", linewidth=1, label="filtered mean")
    if truth is not None:
        states = np.asarray(truth).reshape(len(ts), -1)[:, component]
        panel.plot(ts, states, color="C1", linewidth=1, label="truth")
    panel.set(xlabel="time", ylabel=f"x[{component}]")
    figure.colorbar(image, label="density")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def dispersion(belief: Trajectories, labels: Sequence[str] = ()) -> Figure:
    """Each pair of up to four components of one belief of `Liouville`, coloured by the density."""
    if not isinstance(belief, Trajectories) or belief.points.ndim != 2:
        raise TypeError("`dispersion` needs one belief of Liouville, such as `result.state.carry`.")
    order = np.argsort(belief.log_density)
    points, logs = np.asarray(belief.points)[order], np.asarray(belief.log_density)[order]
    names = [*labels, *(f"x[{k}]" for k in range(len(labels), belief.size))][: belief.size]
    pairs = list(itertools.combinations(range(min(belief.size, 4)), 2)) or [(0, -1)]
    points, names = np.column_stack([points, logs]), [*names, "log density"]
    figure = Figure(figsize=(1 + 3.8 * len(pairs), 4), layout="constrained")
    panels = figure.subplots(1, len(pairs), squeeze=False)[0]
    for panel, (i, j) in zip(panels, pairs, strict=True):
        panel.scatter(points[:, i], points[:, j], c=logs, s=6, linewidths=0)
        panel.set_xlabel(names[i], parse_math=False)
        panel.set_ylabel(names[j], parse_math=False)
    figure.colorbar(panels[0].collections[0], ax=list(panels), label="log density")
    return figure


def _heights(belief: Any, component: int, levels: np.ndarray) -> np.ndarray:
    if isinstance(belief, GridDensity):
        line = belief.marginal(component)
        return np.interp(levels, line.axes[0], line.density, left=0, right=0)
    if isinstance(belief, Gaussian):
        belief, width = Particles(belief.mean[None]), float(belief.var[component]) ** 0.5
    else:
        if isinstance(belief, TiltedGaussian):
            belief = Particles(_sample(belief))
        width = 0.6 * float(belief.var[component] ** 0.5 * np.sum(belief.weights**2) ** 0.2)
    step = levels[1] - levels[0]
    edges = np.append(levels - step / 2, levels[-1] + step / 2)
    masses, _ = np.histogram(belief.points[:, component], edges, weights=np.asarray(belief.weights))
    kernel = np.exp(-(((levels[:, None] - levels) / max(width, step / 2)) ** 2) / 2)
    return kernel @ masses / (kernel[_LEVELS // 2].sum() * step)


@jax.jit
def _sample(belief: TiltedGaussian) -> jax.Array:
    return belief.sample(jax.random.key(0), _DRAWS)


def accuracy(table: xr.Dataset, against: str = "seconds") -> Figure:
    """The errors of the mean and the variance against time spent, from `jf.compare_filters`.

    Each point is the median over the runs that succeeded, and a line joins a label's settings.
    With `against="n"`, the errors are drawn against each setting's size.
    """
    if against not in ("seconds", "n"):
        raise ValueError(f'`against` must be "seconds" or "n"; got {against!r}.')
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True)
    styles = zip(itertools.cycle(range(10)), itertools.cycle("osD^vP*"))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        medians = table[["seconds", "mean_error", "var_error"]].median("repeat")
    for index, (label, (colour, marker)) in enumerate(
        zip(table["filter"].values, styles, strict=False)
    ):
        line = medians.isel(filter=index)
        xs = 1e3 * line["seconds"] if against == "seconds" else table["n"][index]
        for panel, name in zip(panels, ("mean_error", "var_error"), strict=True):
            errors = line[name].where(line[name] > 0)
            panel.plot(xs, errors, color=f"C{colour}", marker=marker, label=label)
    titles = "RMS error of the mean, in standard deviations", "RMS relative error of the variance"
    for panel, title in zip(panels, titles, strict=True):
        panel.set(
            xlabel="milliseconds" if against == "seconds" else "size",
            ylabel=title,
            xscale="log",
            yscale="log",
        )
        panel.grid(alpha=0.3)
    labels = [str(label) for label in table["filter"].values]
    legend = figure.legend(panels[0].lines, labels, loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
