"""Filters whose belief is Gaussian."""

from .kalman import Kalman

__all__ = ["Kalman"]
