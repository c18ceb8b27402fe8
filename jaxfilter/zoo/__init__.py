"""Ready models and control problems. Their parameters are leaves, so new values never recompile."""

from .chaotic import lorenz96
from .diffusions import benes, double_well, oscillator
from .entry import mars_entry
from .hyperbolic import cat_map, doubling_map, solenoid
from .markov import hidden_markov
from .regulators import cart_pole, companion, mass_spring_chain
from .series import constant_velocity, local_level, stochastic_volatility

__all__ = [
    "benes",
    "cart_pole",
    "cat_map",
    "companion",
    "constant_velocity",
    "double_well",
    "doubling_map",
    "hidden_markov",
    "local_level",
    "lorenz96",
    "mars_entry",
    "mass_spring_chain",
    "oscillator",
    "solenoid",
    "stochastic_volatility",
]
