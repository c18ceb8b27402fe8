"""Comparing filters on one series: error against a reference, and time spent."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from tqdm import tqdm

from ..filters import AbstractFilter
from ..inference import Result, filter
from ..models import Model
from ..numerics.angles import wrap
from ..numerics.random import as_key
from ..numerics.trees import as_count

MEASURES = ("mean_error", "var_error", "log_likelihood_error", "seconds")


def compare_filters(
    methods: Mapping[str, AbstractFilter | Sequence[AbstractFilter]],
    model: Model,
    ys: Any,
    *,
    reference: AbstractFilter,
    key: Any,
    repeats: int = 5,
    ts: Any = None,
    t0: Any = None,
    inputs: Any = None,
    progress: bool = False,
) -> xr.Dataset:
    """Run each method `repeats` times on the same data, and measure it against `reference`.

    A label may hold a list of methods, such as one filter at several sizes.

    Returns:
        Along `filter`, `setting` and `repeat`: `mean_error`, the RMS error of the means in units
        of the reference's standard deviation; `var_error`, the RMS relative error of the variances;
        `log_likelihood_error`; `seconds` for one call, without compilation; and `status`. The
        errors of a failed run are NaN, and a setting that a label lacks has status -1. `n` holds
        each setting's members or nodes per axis, if it was given any; or its `substeps`, for a
        method that has neither.
    """
    if not isinstance(methods, Mapping) or not methods:
        raise TypeError("`methods` must be a dict from labels to filters, or to lists of them.")
    ladders = [list(m) if isinstance(m, Sequence) else [m] for m in methods.values()]
    keys = list(jax.random.split(as_key(key), as_count(repeats, "repeats") + 1))
    data = {"ys": ys, "ts": ts, "t0": t0, "inputs": inputs}
    best = filter(reference, model, **data, key=keys.pop())

    shape = len(ladders), max(map(len, ladders)), repeats
    figures, sizes = np.full((len(MEASURES), *shape), np.nan), np.full(shape[:2], np.nan)
    statuses = np.full(shape, -1)
    runs = [(i, j, m) for i, ladder in enumerate(ladders) for j, m in enumerate(ladder)]
    for i, j, method in tqdm(runs, unit="filter", disable=not progress):
        sizes[i, j] = np.max(getattr(method, "n", getattr(method, "substeps", None)) or np.nan)
        jax.block_until_ready(filter(method, model, **data, key=keys[0], throw=False))
        for k, run_key in enumerate(keys):
            start = time.perf_counter()
            out = jax.block_until_ready(filter(method, model, **data, key=run_key, throw=False))
            seconds = time.perf_counter() - start
            figures[:, i, j, k] = *_errors(out, best, model.dynamics.angles), seconds
            statuses[i, j, k] = out.status

    dims = "filter", "setting", "repeat"
    variables: dict[str, Any] = {name: (dims, figures[k]) for k, name in enumerate(MEASURES)}
    variables |= {"status": (dims, statuses), "n": (dims[:2], sizes)}
    return xr.Dataset(variables, {"filter": [str(label) for label in methods]})


def _errors(out: Result, best: Result, angles: tuple[int, ...]) -> tuple[float, float, float]:
    """Entries that the reference knows exactly, or not at all, give no scale and are left out."""
    var = np.asarray(best.var)
    usable = (var > 0) & np.isfinite(var)
    shifts = np.asarray(wrap(out.mean - best.mean, angles))[usable] ** 2 / var[usable]
    ratios = np.asarray(out.var)[usable] / var[usable] - 1
    gap = abs(float(out.log_likelihood) - float(best.log_likelihood))
    return np.sqrt(shifts.mean()), np.sqrt((ratios**2).mean()), gap
