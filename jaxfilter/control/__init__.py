"""Optimal control, by filtering and by the Riccati equation."""

from .dual_enkf import DualEnKF
from .problem import Problem
from .riccati import Riccati
from .solution import AbstractController, Policy, Solution, solve

__all__ = ["AbstractController", "DualEnKF", "Policy", "Problem", "Riccati", "Solution", "solve"]
