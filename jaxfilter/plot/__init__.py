"""Figures. Each function returns a Matplotlib `Figure` and touches no global state."""

from .control import comparison, convergence, rollout, transient
from .estimates import estimate
from .filters import accuracy, density, dispersion
from .stability import forgetting, sensor_design
from .sweeps import sweep

__all__ = [
    "accuracy",
    "comparison",
    "convergence",
    "density",
    "dispersion",
    "estimate",
    "forgetting",
    "rollout",
    "sensor_design",
    "sweep",
    "transient",
]
