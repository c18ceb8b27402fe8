"""Ensemble filters."""

from .bucy import EnsembleKalmanBucy, PerturbedForm, SquareRootForm, TransportForm
from .enkf import EnKF

__all__ = ["EnKF", "EnsembleKalmanBucy", "PerturbedForm", "SquareRootForm", "TransportForm"]
