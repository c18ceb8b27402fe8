"""Differentiable filtering in JAX: one model, every filter."""

import importlib
from typing import TYPE_CHECKING, Any

from . import control, datasets, metrics, stability, zoo
from .distributions import (
    Categorical,
    Cubature,
    Gaussian,
    GridDensity,
    LogCosh,
    Particles,
    TiltedGaussian,
    Trajectories,
)
from .filters import (
    AbstractFilter,
    AbstractGain,
    AssumedDensityFilter,
    Benes,
    BranchingFilter,
    ChebyshevFilter,
    ConstantGain,
    DiffusionMapGain,
    EnKF,
    EnsembleKalmanBucy,
    ExtendedKalmanBucy,
    FeedbackParticleFilter,
    FittedBenes,
    FourierFilter,
    GalerkinGain,
    GridFilter,
    Info,
    Kalman,
    KalmanBucy,
    LatticeFilter,
    Liouville,
    MoranFilter,
    ParticleFilter,
    PerturbedForm,
    ProjectionFilter,
    ProximalCloud,
    ProximalGaussian,
    ProximalGrid,
    ProximalWonham,
    RobustParticleFilter,
    SpectralFilter,
    SquareRootForm,
    TransportForm,
    Wonham,
    proximal,
)
from .inference import (
    Genealogy,
    Result,
    Save,
    State,
    feynman_kac,
    filter,
    genealogy,
    log_likelihood_ratio,
    propagate,
    simulate,
)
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
    Solenoid,
    TorusMap,
    carre_du_champ,
    external,
    generator,
)
from .numerics import resampling
from .numerics.status import FilterError, Status

if TYPE_CHECKING:
    from . import plot
    from .experiments.comparisons import compare_controllers
    from .experiments.filter_comparisons import compare_filters
    from .experiments.summaries import summarize
    from .experiments.sweeps import sweep

__version__ = "0.1.0"

__all__ = [
    "SDE",
    "AbstractFilter",
    "AbstractGain",
    "AssumedDensityFilter",
    "Benes",
    "BranchingFilter",
    "Categorical",
    "ChebyshevFilter",
    "ConstantGain",
    "Cubature",
    "DiffusionMapGain",
    "EnKF",
    "EnsembleKalmanBucy",
    "ExtendedKalmanBucy",
    "FeedbackParticleFilter",
    "FilterError",
    "FittedBenes",
    "FourierFilter",
    "GalerkinGain",
    "Gaussian",
    "Genealogy",
    "GridDensity",
    "GridFilter",
    "Increments",
    "Info",
    "JumpProcess",
    "Kalman",
    "KalmanBucy",
    "LatticeFilter",
    "Likelihood",
    "LinearDynamics",
    "LinearObservation",
    "LinearSDE",
    "Liouville",
    "LogCosh",
    "MarkovChain",
    "Model",
    "MoranFilter",
    "NonlinearDynamics",
    "NonlinearObservation",
    "ParticleFilter",
    "Particles",
    "PerturbedForm",
    "ProjectionFilter",
    "ProximalCloud",
    "ProximalGaussian",
    "ProximalGrid",
    "ProximalWonham",
    "Result",
    "RobustParticleFilter",
    "Row",
    "SampledDynamics",
    "Save",
    "Solenoid",
    "SpectralFilter",
    "SquareRootForm",
    "State",
    "Status",
    "TiltedGaussian",
    "TorusMap",
    "Trajectories",
    "TransportForm",
    "Wonham",
    "carre_du_champ",
    "compare_controllers",
    "compare_filters",
    "control",
    "datasets",
    "external",
    "feynman_kac",
    "filter",
    "genealogy",
    "generator",
    "log_likelihood_ratio",
    "metrics",
    "plot",
    "propagate",
    "proximal",
    "resampling",
    "simulate",
    "stability",
    "summarize",
    "sweep",
    "zoo",
]

_LAZY = {
    "compare_controllers": ".experiments.comparisons",
    "compare_filters": ".experiments.filter_comparisons",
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
