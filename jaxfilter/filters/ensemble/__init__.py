"""Ensemble Kalman filters."""

from .enkf import EnKF

__all__ = ["EnKF"]
