"""Filtering methods."""

from .base import AbstractFilter, Info
from .density import GridFilter, ProjectionFilter, SpectralFilter
from .ensemble import EnKF, EnsembleKalmanBucy, PerturbedForm, SquareRootForm, TransportForm
from .finite import Wonham
from .gaussian import (
    AssumedDensityFilter,
    Benes,
    ExtendedKalmanBucy,
    FittedBenes,
    Kalman,
    KalmanBucy,
)
from .particle import (
    AbstractGain,
    BranchingFilter,
    ConstantGain,
    DiffusionMapGain,
    FeedbackParticleFilter,
    GalerkinGain,
    MoranFilter,
    ParticleFilter,
    RobustParticleFilter,
)

__all__ = [
    "AbstractFilter",
    "AbstractGain",
    "AssumedDensityFilter",
    "Benes",
    "BranchingFilter",
    "ConstantGain",
    "DiffusionMapGain",
    "EnKF",
    "EnsembleKalmanBucy",
    "ExtendedKalmanBucy",
    "FeedbackParticleFilter",
    "FittedBenes",
    "GalerkinGain",
    "GridFilter",
    "Info",
    "Kalman",
    "KalmanBucy",
    "MoranFilter",
    "ParticleFilter",
    "PerturbedForm",
    "ProjectionFilter",
    "RobustParticleFilter",
    "SpectralFilter",
    "SquareRootForm",
    "TransportForm",
    "Wonham",
]
