"""The experiment that compares several filters on one series."""

import inspect

import numpy as np
import xarray as xr

from .. import plot
from ..filters import AbstractFilter
from ..inference import Save, filter
from ..numerics.status import Status
from .builders import build, find
from .config import Config, Named
from .filter_comparisons import compare_filters
from .jobs import Outcome, SeriesJob

_PICTURE_COLUMNS = 400


class FilterComparisonJob(SeriesJob):
    def __init__(self, config: Config) -> None:
        assert config.methods and config.comparison and config.comparison.reference
        super().__init__(config, [config.comparison.reference, *config.methods.values()])
        self.repeats = config.comparison.repeats
        self.reference = build(config.comparison.reference, "filter")
        self.methods = {label: _ladder(section) for label, section in config.methods.items()}

    def run(self) -> Outcome:
        (ys, ts, inputs), reference, model = self.data, self.reference, self.model
        given = {"ts": ts, "t0": self.config.t0, "inputs": inputs, "key": self.key}
        table = compare_filters(
            self.methods,
            model,
            ys,
            reference=reference,
            repeats=self.repeats,
            progress=True,
            **given,
        )
        arrays = self._series(filter(reference, model, ys, **given))
        figures = {"comparison": plot.accuracy(table)}
        if table.sizes["setting"] > 2:
            figures["convergence"] = plot.accuracy(table, against="n")
        if model.states is None:
            every = -(-len(ys) // _PICTURE_COLUMNS)
            result = filter(reference, model, ys, **given, save=Save(beliefs=True, every=every))
            truth = None if self.truth is None else self.truth[::every]
            figures["density"] = plot.density(
                result, ts=arrays["time"].values[::every], truth=truth
            )
        return Outcome({}, arrays.merge(table), figures, _describe(table))


def _ladder(section: Named) -> list[AbstractFilter]:
    """The section's method, once for each of its `sizes`."""
    arguments = dict(section.arguments)
    if (sizes := arguments.pop("sizes", None)) is None:
        return [build(section, "filter")]
    takes = inspect.signature(find(section, "filter")).parameters
    name = "substeps" if "substeps" in takes and "n" not in takes else "n"
    if not (isinstance(sizes, list) and sizes) or name in arguments:
        raise ValueError(
            f"`sizes` of {section.name} must be a list of values, in place of `{name}`."
        )
    return [build(Named(name=section.name, **arguments), "filter", {name: n}) for n in sizes]


def _describe(table: xr.Dataset) -> str:
    runs = table.to_dataframe().query("status >= 0")
    groups = runs.assign(ms=1e3 * runs["seconds"]).groupby(["filter", "setting"], sort=False)
    frame = groups[["n", "mean_error", "var_error", "log_likelihood_error", "ms"]].median()
    frame["n"] = ["" if np.isnan(n) else f"{n:,.0f}" for n in frame["n"]]
    frame["failed"] = groups["status"].agg(
        lambda codes: f"{(codes > 0).sum()} {Status(codes.max()).name}" if codes.any() else ""
    )
    text = (
        frame.droplevel("setting")
        .rename_axis(None)
        .to_string(float_format="{:.3g}".format, na_rep="-")
    )
    return f"{text}\n\nMedians over those of {table.sizes['repeat']} runs that succeeded."
