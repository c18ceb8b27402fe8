"""Running a method over data, and simulating data."""

from .filtering import filter
from .ratio import log_likelihood_ratio
from .results import Result, Save, State
from .simulation import simulate

__all__ = ["Result", "Save", "State", "filter", "log_likelihood_ratio", "simulate"]
