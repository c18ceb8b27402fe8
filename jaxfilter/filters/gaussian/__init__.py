"""Filters whose belief is a Gaussian, or a known function times one."""

from .exact import Benes, KalmanBucy
from .kalman import Kalman
from .moments import AssumedDensityFilter, ExtendedKalmanBucy, FittedBenes

__all__ = [
    "AssumedDensityFilter",
    "Benes",
    "ExtendedKalmanBucy",
    "FittedBenes",
    "Kalman",
    "KalmanBucy",
]
