"""The experiments that measure forgetting, and that design a sensor."""

from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from .. import plot, stability
from ..models import Increments, JumpProcess, Model
from ..numerics.trees import compiled
from ..stability.nested import bound_factor
from .builders import build, find
from .config import Config, ForgettingCase
from .jobs import Outcome

_HORIZONS, _BOUND_PATHS = 8, 1024
_BOUNDS = {
    "chi2_bound": "bound on mean χ² from the Poincaré constant",
    "chi2_rate_bound": "bound on mean χ² from the jump rates alone",
    "tv_slope": "slowest slope that typical total variation can keep",
}


class ForgettingJob:
    def __init__(self, config: Config) -> None:
        assert config.model and config.method and config.forgetting
        self.config, self.cases, self.data = config, config.forgetting, ()
        self.model, self.method = config.model, config.method
        methods = (case.method or self.method for case in self.cases.values())
        self.makers = [find(self.model, "model"), *(find(m, "filter") for m in methods)]

    def run(self) -> Outcome:
        key, found, lines, facts = jax.random.key(self.config.seed), {}, {}, {}
        tables: list[xr.Dataset] = []
        for label, case in self.cases.items():
            model = build(self.model, "model", case.model)
            truth = build(self.model, "model", case.model | case.truth).prior
            found[label] = self._measure(case, model, truth, key)
            table = _tabulate(found[label])
            if isinstance(model.dynamics, JumpProcess) and isinstance(
                model.observation, Increments
            ):
                facts[label] = _facts(model)
                bounds = _bounds(model, truth.probs, found[label], self.config.t0 or 0, key)
                table = table.assign(facts[label] | {k: ("row", v) for k, v in bounds.items()})
                lines[label] = {
                    _BOUNDS[name]: (table["time"].values[np.isfinite(v)], v[np.isfinite(v)])
                    for name, v in bounds.items()
                    if np.isfinite(v).any()
                }
            tables.append(table)
        cases = xr.DataArray(list(found), dims="case", name="case")
        arrays = xr.concat(tables, cases, join="outer", data_vars="all", coords="minimal")
        shown = ["chi2", "tv"] if len(facts) == len(found) else ["mean", "tv"]
        figure = plot.forgetting(found, shown, lines)
        return Outcome({}, arrays, {"forgetting": figure}, _describe(arrays, facts))

    def _measure(self, case: ForgettingCase, model: Model, truth: Any, key: Any) -> Any:
        ts, start = None, self.config.t0
        if case.step is not None:
            leads = start is not None or model.observation.accrues
            ts = (start or 0) + case.step * (np.arange(case.length) + leads)
        method = build(case.method or self.method, "filter")
        options = {"ts": ts, "t0": start, "paths": case.paths, "window": case.window}
        return stability.forgetting(method, model, truth, case.length, key=key, **options)


def _tabulate(found: stability.Forgetting) -> xr.Dataset:
    def stacked(read: Any) -> np.ndarray:
        return np.array([read(curve) for curve in found.curves.values()])

    curves = {
        "mean_distance": stacked(lambda curve: curve.mean),
        "standard_error": stacked(lambda curve: curve.standard_error),
        "typical_distance": stacked(lambda curve: curve.typical),
    }
    table = xr.Dataset(
        {name: (["distance", "row"], values) for name, values in curves.items()},
        {"distance": list(found.curves), "row": np.arange(len(found.ts))},
    )
    for name in ("rate", "typical_rate"):
        values, errors = stacked(lambda curve, name=name: getattr(curve, name)).T
        table[name], table[f"{name}_error"] = ("distance", values), ("distance", errors)
    return table.assign(time=("row", np.asarray(found.ts)))


def _facts(model: Model) -> dict[str, Any]:
    bounds = stability.rate_bounds(model)
    return {
        "observable": int(stability.is_observable(model)),
        "ergodic": int(stability.is_ergodic(model)),
        "detectable": int(stability.is_detectable(model)),
        "almost_sure_bound": float(bounds.almost_sure),
        "poincare_bound": float(bounds.poincare),
    }


def _bounds(model: Model, truth: Any, found: Any, start: float, key: Any) -> dict[str, np.ndarray]:
    """At each row, or NaN where a bound is not computed or says nothing."""
    elapsed, rates = np.asarray(found.ts) - start, stability.rate_bounds(model)
    factor = float(bound_factor(truth, model.prior.probs))  # pyright: ignore[reportAttributeAccessIssue]
    rows = np.linspace(0, len(elapsed) - 1, _HORIZONS).round().astype(int)
    bounds = {name: np.full(len(elapsed), np.nan) for name in _BOUNDS}
    if np.isfinite(factor):
        constants = np.asarray(_constants(model, elapsed[rows], key))
        bounds["chi2_bound"][rows] = factor * np.exp(-elapsed[rows] * constants)
        if rates.poincare > 0:
            bounds["chi2_rate_bound"] = factor * np.exp(-elapsed * float(rates.poincare))
    if rates.almost_sure > 0:
        first = float(found["tv"].typical[0])
        bounds["tv_slope"] = first * np.exp(-(elapsed - elapsed[0]) * float(rates.almost_sure))
    return bounds


@compiled
def _constants(model: Model, horizons: Any, key: Any) -> Any:
    def constant(tau: Any) -> Any:
        return stability.poincare_constant(model, tau, key=key, paths=_BOUND_PATHS).value

    return jax.lax.map(constant, horizons)


def _describe(arrays: xr.Dataset, facts: dict[str, dict[str, Any]]) -> str:
    rates = arrays[["rate", "rate_error", "typical_rate", "typical_rate_error"]]
    frames = [rates.to_dataframe(["case", "distance"]).dropna(how="all")]
    if facts:
        frame = pd.DataFrame.from_dict(facts, orient="index")
        frames.append(frame.astype(dict.fromkeys(["observable", "ergodic", "detectable"], bool)))
    return "\n\n".join(f.to_string(float_format="{:.3f}".format, na_rep="-") for f in frames)


class SensorDesignJob:
    def __init__(self, config: Config) -> None:
        assert config.model and config.sensor_design
        self.plan, self.key, self.data = config.sensor_design, jax.random.key(config.seed), ()
        self.makers, self.model = [find(config.model, "model")], build(config.model, "model")

    def run(self) -> Outcome:
        found = stability.design_sensor(self.model, key=self.key, **self.plan.model_dump())
        arrays = xr.Dataset(
            {
                "h": (["iteration", "state", "sensor"], np.asarray(found.history)),
                "constant": ("iteration", np.asarray(found.values)),
                "standard_error": ("iteration", np.asarray(found.standard_errors)),
            }
        )
        levels = {"start": np.ravel(found.history[0]), "result": np.ravel(found.h)}
        report = pd.DataFrame(levels).rename_axis("h").to_string(float_format="{:.3f}".format)
        scores = {"first_constant": found.values[0], "last_constant": found.values[-1]}
        return Outcome(scores, arrays, {"sensor_design": plot.sensor_design(found)}, report + "\n")
