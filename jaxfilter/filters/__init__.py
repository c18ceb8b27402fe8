"""Filtering methods."""

from .base import AbstractFilter, Info
from .ensemble import EnKF
from .gaussian import Kalman
from .particle import ParticleFilter

__all__ = ["AbstractFilter", "EnKF", "Info", "Kalman", "ParticleFilter"]
