"""Priors and beliefs."""

from .base import AbstractDistribution, Draw
from .gaussian import Gaussian
from .grid import GridDensity
from .tilted import LogCosh, TiltedGaussian
from .weighted import Categorical, Cubature, Particles, Trajectories

__all__ = [
    "AbstractDistribution",
    "Categorical",
    "Cubature",
    "Draw",
    "Gaussian",
    "GridDensity",
    "LogCosh",
    "Particles",
    "TiltedGaussian",
    "Trajectories",
]
