"""Priors and beliefs."""

from .base import AbstractDistribution, Draw
from .gaussian import Gaussian
from .weighted import Categorical, GridDensity, Particles

__all__ = ["AbstractDistribution", "Categorical", "Draw", "Gaussian", "GridDensity", "Particles"]
