"""What an experiment returns, and the experiment that filters a series."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray
from matplotlib.figure import Figure

from .. import plot
from ..inference import Result, filter, simulate
from ..metrics import rmse
from ..models import Increments, LinearObservation, Model
from .builders import build, find
from .config import Config, Named
from .tables import Observations, read_table

Changes = dict[str, dict[str, Any]]


class Outcome(NamedTuple):
    """One run with the config's own settings."""

    scores: dict[str, Any]
    arrays: xr.Dataset
    figures: dict[str, Figure]
    report: str = ""


class SeriesJob:
    """A model with its data, read or simulated."""

    def __init__(self, config: Config, methods: Iterable[Named]) -> None:
        assert config.model is not None
        self.config, self.key = config, jax.random.key(config.seed)
        self.makers = [find(config.model, "model"), *(find(m, "filter") for m in methods)]
        self.model: Model = build(config.model, "model")
        if config.propagate is not None:
            plan = config.propagate
            ts = (
                None if plan.step is None else (config.t0 or 0) + plan.step * np.arange(plan.length)
            )
            self.truth, self.data = None, Observations(np.empty((plan.length, 0)), ts)
        elif config.data is None:
            self.truth, self.data = self._simulate(self.model, self.key)
        else:
            self.truth, self.data = None, read_table(config.data, not self.model.uses_gaps)

    def _simulate(self, model: Model, key: PRNGKeyArray) -> tuple[Any, Observations]:
        plan, ts = self.config.simulate, None
        assert plan is not None
        if plan.step is not None:
            ts = plan.step * (np.arange(plan.length) + isinstance(model.observation, Increments))
        xs, ys = simulate(model, plan.length, ts=ts, t0=self.config.t0, key=key)
        return xs.reshape(len(xs), -1), Observations(ys, ts)  # pyright: ignore[reportArgumentType]

    def _series(self, result: Result) -> xr.Dataset:
        ys, ts, inputs = self.data
        names = self.config.data.columns if self.config.data else None
        arrays = xr.Dataset(
            {
                "observations": (["time", "observed"], np.asarray(ys)),
                "mean": (["time", "component"], np.asarray(result.mean)),
                "var": (["time", "component"], np.asarray(result.var)),
                "log_likelihoods": ("time", np.asarray(result.log_likelihoods)),
            },
            {"time": np.arange(len(ys)) if ts is None else ts}
            | ({"observed": names} if names else {}),
        )
        extras = {"truth": (self.truth, "component"), "probs": (result.probs, "state")}
        extras |= {"inputs": (inputs, "input")}
        extras |= {name: (values, f"{name}_dim_0") for name, values in result.diagnostics.items()}
        for name, (values, dim) in extras.items():
            if values is not None:
                dims = ["time", dim, *(f"{name}_dim_{k}" for k in range(1, values.ndim - 1))]
                arrays[name] = dims[: values.ndim], np.asarray(values)
        return arrays


class FilterJob(SeriesJob):
    def __init__(self, config: Config) -> None:
        assert config.model is not None and config.method is not None
        super().__init__(config, [config.method])
        self.sections = config.model, config.method
        self.system, self.method = self.model, build(config.method, "filter")

    def run(self) -> Outcome:
        result = self._filter(self.method, self.model, self.data, self.key, progress=True)
        ys, ts, _ = self.data
        names = self.config.data.columns if self.config.data else None
        shown = ys if _observes_state(self.model) else None
        figure = plot.estimate(
            result, ts=ts, ys=shown, truth=self.truth, labels=names if shown is not None else None
        )
        if self.config.data and self.config.data.time:
            figure.axes[0 if result.probs is not None else -1].set_xlabel(
                self.config.data.time, parse_math=False
            )
        return Outcome(self._scores(result, self.truth), self._series(result), {"estimate": figure})

    def trial(self, key: PRNGKeyArray, changes: Changes) -> dict[str, Array]:
        model = build(self.sections[0], "model", changes["model"])
        method = build(self.sections[1], "filter", changes["method"])
        fresh = self.config.sweep is not None and self.config.sweep.fresh_data
        truth, data = self._simulate(model, key) if fresh else (self.truth, self.data)
        return self._scores(self._filter(method, model, data, key), truth)

    def _filter(
        self, method: Any, model: Model, data: Observations, key: Any, progress: bool = False
    ) -> Result:
        ys, ts, inputs = data
        t0 = self.config.t0
        return filter(method, model, ys, ts=ts, t0=t0, inputs=inputs, key=key, progress=progress)

    def _scores(self, result: Result, truth: Any) -> dict[str, Array]:
        scores = {"log_likelihood": result.log_likelihood}
        if self.config.simulate is not None:
            errors = rmse(result.mean, truth, angles=self.model.dynamics.angles)
            scores["rmse"] = errors[self.config.simulate.burn_in :].mean()
        return scores


def _observes_state(model: Model) -> bool:
    """Whether the observations are the leading components of the state, plus noise."""
    observation = model.observation
    if not isinstance(observation, LinearObservation) or callable(observation.matrix):
        return False
    matrix = np.asarray(observation.matrix)
    plain = observation.offset is None and observation.input_matrix is None
    return plain and bool(np.all(matrix == (np.eye(*matrix.shape) if matrix.ndim == 2 else 1)))
