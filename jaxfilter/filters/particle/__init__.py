"""Particle filters."""

from .bootstrap import ParticleFilter
from .branching import BranchingFilter
from .feedback import FeedbackParticleFilter
from .gains import AbstractGain, ConstantGain, DiffusionMapGain, GalerkinGain
from .liouville import Liouville
from .robust import MoranFilter, RobustParticleFilter

__all__ = [
    "AbstractGain",
    "BranchingFilter",
    "ConstantGain",
    "DiffusionMapGain",
    "FeedbackParticleFilter",
    "GalerkinGain",
    "Liouville",
    "MoranFilter",
    "ParticleFilter",
    "RobustParticleFilter",
]
