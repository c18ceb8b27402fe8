"""The experiments on a control problem: one method against the optimum, or several compared."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from .. import control, plot
from ..metrics import relative_error
from .builders import build, find
from .comparisons import MEASURES, compare_controllers, gain_errors, reference_solution
from .config import Comparison, Config
from .jobs import Changes, Outcome


class ControlJob:
    data = ()

    def __init__(self, config: Config) -> None:
        assert config.problem is not None and config.method is not None
        self.config, self.sections = config, (config.problem, config.method)
        self.makers = [find(config.problem, "problem"), find(config.method, "controller")]
        self.problem = build(config.problem, "problem")
        self.system, self.method = self.problem, build(config.method, "controller")

    def run(self) -> Outcome:
        key = jax.random.key(self.config.seed)
        found = control.solve(self.method, self.problem, key=key)
        self.best = best = reference_solution(self.problem)
        square = ["component", "other_component"]
        arrays = xr.Dataset(
            {
                "gain": (["input", "component"], np.asarray(found.gain)),
                "gains": (["time", "input", "component"], np.asarray(found.gains)),
                "riccati_gain": (["input", "component"], np.asarray(best.gain)),
                "value_matrix": (square, np.asarray(found.value_matrix)),
                "value_matrices": (["time", *square], np.asarray(found.value_matrices)),
                "gain_errors": ("step", np.asarray(gain_errors(found, best))),
                "calls": ("step", np.asarray(found.history["simulator_calls"])),
            },
            {"time": np.asarray(found.times)},
        )
        scores: dict[str, Any] = self._scores(self.problem, found, best, key)
        scores["simulator_calls"] = found.simulator_calls
        figures = {"convergence": plot.convergence(found, best)} if found.simulator_calls else {}
        if self.problem.horizon is not None:
            limit = reference_solution(_without_horizon(self.problem), throw=False)
            figures["transient"] = plot.transient(found, best, limit)
        if self.config.rollout is not None:
            ours, theirs = (self._rollout(self.problem, policy, key) for policy in (found, best))
            scores["riccati_rollout_cost"] = theirs.cost
            arrays.coords["rollout_time"] = np.asarray(ours.times)
            arrays["rollout_states"] = ["rollout_time", "component"], np.asarray(ours.states)
            arrays["rollout_inputs"] = ["rollout_time", "input"], np.asarray(ours.inputs)
            figures["rollout"] = plot.rollout({"method": ours, "Riccati": theirs})
        return Outcome(scores, arrays, figures)

    def trial(self, key: PRNGKeyArray, changes: Changes) -> dict[str, Array]:
        problem = build(self.sections[0], "problem", changes["problem"])
        method = build(self.sections[1], "controller", changes["method"])
        best = reference_solution(problem) if changes["problem"] else self.best
        return self._scores(problem, control.solve(method, problem, key=key), best, key)

    def _scores(
        self, problem: control.Problem, found: control.Solution, best: control.Solution, key: Any
    ) -> dict[str, Array]:
        scores = {"gain_error": relative_error(found.gain, best.gain)}
        if self.config.rollout is not None:
            path = self._rollout(problem, found, key)
            scores["rollout_cost"] = path.cost
            scores["final_distance"] = jnp.linalg.norm(path.states[-1] - problem.equilibrium[0])
        return scores

    def _rollout(self, problem: control.Problem, policy: Any, key: Any) -> control.Trajectory:
        plan = self.config.rollout
        assert plan is not None
        return control.rollout(problem, policy, plan.start, plan.duration, dt=plan.dt, key=key)


class ComparisonJob:
    data = ()

    def __init__(self, config: Config) -> None:
        assert config.problem is not None and config.methods is not None
        self.config, sections = config, config.methods
        self.makers = [find(config.problem, "problem")]
        self.makers += [find(section, "controller") for section in sections.values()]
        self.problem = build(config.problem, "problem")
        self.methods = {label: build(section, "controller") for label, section in sections.items()}

    def run(self) -> Outcome:
        plan, key = self.config.comparison or Comparison(), jax.random.key(self.config.seed)
        table = compare_controllers(
            self.methods,
            self.problem,
            repeats=plan.repeats,
            targets=plan.targets,
            key=key,
            progress=True,
        )
        note = (
            f"Medians of {plan.repeats} runs; a run that failed or fell short counts as endless.\n"
            "* reads A and B, or derivatives."
        )
        report = "\n\n".join([*(_efforts(table, measure) for measure in MEASURES), note])
        return Outcome({}, table, {"comparison": plot.comparison(table)}, report)


def _efforts(table: xr.Dataset, measure: str) -> str:
    labels = np.char.add(table["controller"].values, np.where(table["model_free"], "", " *"))
    columns: dict[tuple[str, str], Any] = {
        ("", "failed"): (table["status"] != 0).sum("repeat").values
    }
    for index, target in enumerate(table["target"].values):
        calls, seconds = (
            table[f"{kind}_to_{measure}"].values[..., index] for kind in ("calls", "seconds")
        )
        title = f"{measure.replace('_', ' ')} {100 * target:g}%"
        columns[title, "reached"] = np.isfinite(calls).sum(axis=1)
        for unit, values, form in [("calls", calls, "{:,.0f}"), ("ms", 1e3 * seconds, "{:,.2f}")]:
            medians = np.quantile(values, 0.5, axis=1, method="higher")
            columns[title, unit] = [form.format(x) if np.isfinite(x) else "-" for x in medians]
    return pd.DataFrame(columns, labels).to_string()


def _without_horizon(problem: control.Problem) -> control.Problem:
    risk = 0 if problem.risk is None else problem.risk
    options = {"equilibrium": problem.equilibrium, "diffusion": problem.diffusion, "risk": risk}
    return control.Problem(problem.dynamics, problem.Q, problem.R, **options)
