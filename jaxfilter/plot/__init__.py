"""Figures. Each function returns a Matplotlib `Figure` and touches no global state."""

from .control import comparison, convergence, rollout, transient
from .estimates import estimate
from .sweeps import sweep

__all__ = ["comparison", "convergence", "estimate", "rollout", "sweep", "transient"]
