"""Running the experiment that a config describes."""

import importlib.metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import plot
from ..models.external import External
from . import store
from .config import Config, Sweep
from .control_jobs import ComparisonJob, ControlJob
from .filter_comparison_job import FilterComparisonJob
from .jobs import FilterJob
from .propagation_job import PropagationJob
from .stability_jobs import ForgettingJob, SensorDesignJob
from .summaries import summarize
from .sweeps import sweep


def run_experiment(config: Config, name: str, out: Path | None, overwrite: bool) -> None:
    """Run it once and then as a sweep, print the tables, and write the results and figures."""
    if config.propagate:
        job = PropagationJob(config)
    elif config.forgetting:
        job = ForgettingJob(config)
    elif config.sensor_design:
        job = SensorDesignJob(config)
    elif config.model:
        job = (FilterComparisonJob if config.methods else FilterJob)(config)
    else:
        job = (ComparisonJob if config.methods else ControlJob)(config)
    identity = store.fingerprint(config, job.data, job.makers)
    folder = store.choose_folder(out, name, identity, overwrite)

    title = config.title or name
    scores, results, figures, report = job.run()
    # Before the sweep, so that a folder which cannot be made costs little.
    folder.mkdir(parents=True, exist_ok=True)
    print(f"\n{title}\n\n{report}", end="\n" if report else "")
    for label, score in scores.items():
        results[label] = np.asarray(score)
        shown = f"{score:,}" if isinstance(score, int) else f"{score:.6f}"
        print(f"  {label:<20}{shown:>16}", flush=True)
    if config.sweep is not None and isinstance(job, FilterJob | ControlJob):
        table = _run_sweep(job, config.sweep, config.seed)
        results = results.merge(table.rename({name: f"sweep_{name}" for name in table.data_vars}))
        for label in map(str, table.data_vars):
            print(f"\n{label}, repeats = {config.sweep.repeats:,}\n\n{_describe(table, label)}")
            figures[f"sweep_{label}"] = plot.sweep(table, label)

    results.attrs = {
        "title": title,
        "config": config.model_dump_json(exclude_none=True),
        "fingerprint": identity,
        **{f"{part}_version": importlib.metadata.version(part) for part in ("jaxfilter", "jax")},
    }
    written = [store.write_results(results, folder)]
    for path in store.old_figures(folder):
        path.unlink()
    for label, figure in figures.items():
        figure.suptitle(title, parse_math=False)
        written.append(store.figure_path(folder, label))
        figure.savefig(written[-1], dpi=130)
    print("\nWrote", *written, sep="\n  ")


def _run_sweep(job: FilterJob | ControlJob, plan: Sweep, seed: int) -> xr.Dataset:
    parts = {"model": plan.model, "problem": plan.problem, "method": plan.method}
    axes = {f"{part}_{name}": (part, name) for part, values in parts.items() for name in values}

    def trial(key: Any, **point: Any) -> dict[str, Any]:
        changes: dict[str, dict[str, Any]] = {part: {} for part in parts}
        for axis, (part, name) in axes.items():
            changes[part][name] = point[axis]
        return job.trial(key, changes)

    if unknown := set(plan.static) - {name for _, name in axes.values()}:
        raise ValueError(f"sweep.static names {sorted(unknown)}, which the sweep does not vary.")
    # A NumPy simulator cannot close over a batched parameter.
    held = ("model", "problem") if _holds_external(job.system) else ()
    return sweep(
        trial,
        {axis: parts[part][name] for axis, (part, name) in axes.items()},
        repeats=plan.repeats,
        key=jax.random.key(seed),
        static=[axis for axis, (part, name) in axes.items() if name in plan.static or part in held],
        progress=True,
    )


def _holds_external(system: Any) -> bool:
    parts = jax.tree.leaves(system, is_leaf=lambda part: isinstance(part, External))
    return any(isinstance(part, External) for part in parts)


def _describe(table: xr.Dataset, name: str) -> str:
    if table.sizes["repeat"] == 1:
        frame = table[name].to_series().reset_index().drop(columns="repeat")
        return frame.to_string(index=False, float_format="{:.9g}".format)
    summary = summarize(table)[name]
    frame = summary.expand_dims(row=[0]).to_series().unstack("statistic")
    frame = frame[summary["statistic"].values].reset_index().drop(columns="row")
    return frame.astype({"failures": int}).to_string(index=False, float_format="{:.6g}".format)
