"""Particle filters."""

from .bootstrap import ParticleFilter
from .branching import BranchingFilter
from .feedback import FeedbackParticleFilter
from .gains import AbstractGain, ConstantGain, DiffusionMapGain, GalerkinGain
from .robust import MoranFilter, RobustParticleFilter

__all__ = [
    "AbstractGain",
    "BranchingFilter",
    "ConstantGain",
    "DiffusionMapGain",
    "FeedbackParticleFilter",
    "GalerkinGain",
    "MoranFilter",
    "ParticleFilter",
    "RobustParticleFilter",
]
