"""Figures. Each function returns a Matplotlib `Figure` and touches no global state."""

from .control import convergence
from .estimates import estimate
from .sweeps import sweep

__all__ = ["convergence", "estimate", "sweep"]
