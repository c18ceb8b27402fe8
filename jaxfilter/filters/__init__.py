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
from .hyperbolic import ChebyshevFilter, FourierFilter, LatticeFilter
from .particle import (
    AbstractGain,
    BranchingFilter,
    ConstantGain,
    DiffusionMapGain,
    FeedbackParticleFilter,
    GalerkinGain,
    Liouville,
    MoranFilter,
    ParticleFilter,
    RobustParticleFilter,
)
from .proximal import ProximalCloud, ProximalGaussian, ProximalGrid, ProximalWonham

__all__ = [
    "AbstractFilter",
    "AbstractGain",
    "AssumedDensityFilter",
    "Benes",
    "BranchingFilter",
    "ChebyshevFilter",
    "ConstantGain",
    "DiffusionMapGain",
    "EnKF",
    "EnsembleKalmanBucy",
    "ExtendedKalmanBucy",
    "FeedbackParticleFilter",
    "FittedBenes",
    "FourierFilter",
    "GalerkinGain",
    "GridFilter",
    "Info",
    "Kalman",
    "KalmanBucy",
    "LatticeFilter",
    "Liouville",
    "MoranFilter",
    "ParticleFilter",
    "PerturbedForm",
    "ProjectionFilter",
    "ProximalCloud",
    "ProximalGaussian",
    "ProximalGrid",
    "ProximalWonham",
    "RobustParticleFilter",
    "SpectralFilter",
    "SquareRootForm",
    "TransportForm",
    "Wonham",
]
