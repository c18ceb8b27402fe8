"""Running a method over data, and simulating data."""

from .feynman_kac import feynman_kac
from .filtering import filter
from .genealogy import Genealogy, genealogy
from .propagation import propagate
from .ratio import log_likelihood_ratio
from .results import Result, Save, State
from .simulation import simulate

__all__ = [
    "Genealogy",
    "Result",
    "Save",
    "State",
    "feynman_kac",
    "filter",
    "genealogy",
    "log_likelihood_ratio",
    "propagate",
    "simulate",
]
