"""Figures. Each function returns a Matplotlib `Figure` and touches no global state."""

from .control import comparison, convergence, rollout, transient
from .estimates import estimate
from .filters import accuracy, density, dispersion
from .sweeps import sweep

__all__ = [
    "accuracy",
    "comparison",
    "convergence",
    "density",
    "dispersion",
    "estimate",
    "rollout",
    "sweep",
    "transient",
]
