"""Models: a prior, dynamics and an observation."""

from .chains import JumpProcess, MarkovChain
from .dynamics import AbstractDynamics, NonlinearDynamics, SampledDynamics
from .external import external
from .generators import carre_du_champ, generator
from .linear import LinearDynamics, LinearSDE
from .maps import Solenoid, TorusMap
from .model import Model
from .observations import (
    AbstractObservation,
    Increments,
    Likelihood,
    LinearObservation,
    NonlinearObservation,
)
from .row import Row
from .sde import SDE

__all__ = [
    "SDE",
    "AbstractDynamics",
    "AbstractObservation",
    "Increments",
    "JumpProcess",
    "Likelihood",
    "LinearDynamics",
    "LinearObservation",
    "LinearSDE",
    "MarkovChain",
    "Model",
    "NonlinearDynamics",
    "NonlinearObservation",
    "Row",
    "SampledDynamics",
    "Solenoid",
    "TorusMap",
    "carre_du_champ",
    "external",
    "generator",
]
