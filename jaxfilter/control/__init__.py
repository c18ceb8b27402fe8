"""Optimal control: by filtering, by the Riccati equation and by policy gradients."""

from .closed_loop import Trajectory, rollout
from .costs import cost
from .dual_enkf import DualEnKF
from .gradients import (
    AbstractGradient,
    Autodiff,
    ExactGradient,
    GaussNewton,
    NaturalGradient,
    OnePoint,
    TwoPoint,
)
from .policies import Policy
from .policy_gradient import PolicyGradient
from .problem import Problem
from .residual import ResidualDualEnKF
from .riccati import IdentifyThenSolve, Riccati
from .schemes import AbstractScheme, Independent, Orthogonal, Split
from .solution import AbstractController, Solution, hamiltonian_policy, solve

__all__ = [
    "AbstractController",
    "AbstractGradient",
    "AbstractScheme",
    "Autodiff",
    "DualEnKF",
    "ExactGradient",
    "GaussNewton",
    "IdentifyThenSolve",
    "Independent",
    "NaturalGradient",
    "OnePoint",
    "Orthogonal",
    "Policy",
    "PolicyGradient",
    "Problem",
    "ResidualDualEnKF",
    "Riccati",
    "Solution",
    "Split",
    "Trajectory",
    "TwoPoint",
    "cost",
    "hamiltonian_policy",
    "rollout",
    "solve",
]
