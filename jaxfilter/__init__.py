"""Differentiable filtering in JAX: one model, every filter."""

import importlib
from typing import TYPE_CHECKING, Any

from . import control, datasets, metrics, zoo
from .distributions import Categorical, Gaussian, GridDensity, Particles
from .filters import AbstractFilter, EnKF, Info, Kalman, ParticleFilter
from .inference import Result, Save, State, filter, log_likelihood_ratio, simulate
from .models import (
    SDE,
    Increments,
    JumpProcess,
    Likelihood,
    LinearDynamics,
    LinearObservation,
    LinearSDE,
    MarkovChain,
    Model,
    NonlinearDynamics,
    NonlinearObservation,
    Row,
    SampledDynamics,
    external,
)
from .numerics import resampling
from .numerics.status import FilterError, Status

if TYPE_CHECKING:
    from . import plot
    from .experiments.comparisons import compare_controllers
    from .experiments.summaries import summarize
    from .experiments.sweeps import sweep

__version__ = "0.1.0"

__all__ = [
    "SDE",
    "AbstractFilter",
    "Categorical",
    "EnKF",
    "FilterError",
    "Gaussian",
    "GridDensity",
    "Increments",
    "Info",
    "JumpProcess",
    "Kalman",
    "Likelihood",
    "LinearDynamics",
    "LinearObservation",
    "LinearSDE",
    "MarkovChain",
    "Model",
    "NonlinearDynamics",
    "NonlinearObservation",
    "ParticleFilter",
    "Particles",
    "Result",
    "Row",
    "SampledDynamics",
    "Save",
    "State",
    "Status",
    "compare_controllers",
    "control",
    "datasets",
    "external",
    "filter",
    "log_likelihood_ratio",
    "metrics",
    "plot",
    "resampling",
    "simulate",
    "summarize",
    "sweep",
    "zoo",
]

_LAZY = {
    "compare_controllers": ".experiments.comparisons",
    "summarize": ".experiments.summaries",
    "sweep": ".experiments.sweeps",
}


def __getattr__(name: str) -> Any:
    # These pull in xarray or matplotlib, which a filter does not need.
    if name == "plot":
        return importlib.import_module(".plot", __name__)
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
