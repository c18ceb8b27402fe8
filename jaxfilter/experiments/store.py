"""Writing an experiment's results, without losing those of a different one."""

import hashlib
import inspect
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from .config import Config

FORMAT_VERSION = 1
RESULTS = "results.nc"
_SCORES = ["log_likelihood", "rmse", "gain_error", "rollout_cost", "final_distance"]
_FIGURES = ["estimate", "convergence", "transient", "rollout", "comparison", "density"]
_FIGURES += ["dispersion", "forgetting", "sensor_design"]
_FIGURES += [f"sweep_{score}" for score in _SCORES]


def fingerprint(config: Config, data: Iterable[Any], makers: Iterable[Any]) -> str:
    """A digest of what decides the results: the settings, the data and the named functions."""
    digest = hashlib.sha256(config.model_dump_json().encode())
    for values in data:
        digest.update(b"" if values is None else np.asarray(values).tobytes())
    for maker in makers:
        source = getattr(inspect.getmodule(maker), "__file__", None)
        digest.update(b"" if source is None else Path(source).read_bytes())
    return digest.hexdigest()


def choose_folder(out: Path | None, name: str, identity: str, overwrite: bool) -> Path:
    """A folder that is free, or holds an earlier run of the same experiment."""
    if out is None:
        numbered = (Path("results") / f"{name}-{n}" for n in itertools.count(2))
        folders = itertools.chain([Path("results") / name], numbered)
        out = next(folder for folder in folders if overwrite or _is_available(folder, identity))
    elif not (overwrite or _is_available(out, identity)):
        raise ValueError(
            f"{out} holds the results or figures of another experiment. Choose another --out, or "
            "pass --overwrite."
        )
    return out


def write_results(results: xr.Dataset, folder: Path) -> Path:
    """Replace the file in one step, so that an interruption cannot leave half of one."""
    partial = folder / f"{RESULTS}.partial"
    results.assign_attrs(format_version=FORMAT_VERSION).to_netcdf(partial, engine="h5netcdf")
    return partial.replace(folder / RESULTS)


def figure_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.png"


def old_figures(folder: Path) -> list[Path]:
    return [path for name in _FIGURES if (path := figure_path(folder, name)).exists()]


def _is_available(folder: Path, identity: str) -> bool:
    if not (folder / RESULTS).exists():
        return not old_figures(folder)
    try:
        with xr.open_dataset(folder / RESULTS, engine="h5netcdf") as stored:
            return stored.attrs.get("fingerprint") == identity
    except (OSError, ValueError):
        return False
