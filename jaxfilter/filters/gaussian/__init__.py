"""Filters whose belief is a Gaussian, or a known function times one."""

from .assumed import AssumedDensityFilter
from .exact import Benes, KalmanBucy
from .fitted import FittedBenes
from .kalman import Kalman
from .moments import ExtendedKalmanBucy

__all__ = [
    "AssumedDensityFilter",
    "Benes",
    "ExtendedKalmanBucy",
    "FittedBenes",
    "Kalman",
    "KalmanBucy",
]
