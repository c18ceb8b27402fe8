"""Ready models and control problems. Their parameters are leaves, so new values never recompile."""

from .chaotic import lorenz96
from .diffusions import benes, double_well
from .markov import hidden_markov
from .regulators import cart_pole, companion, mass_spring_chain
from .series import constant_velocity, local_level, stochastic_volatility

__all__ = [
    "benes",
    "cart_pole",
    "companion",
    "constant_velocity",
    "double_well",
    "hidden_markov",
    "local_level",
    "lorenz96",
    "mass_spring_chain",
    "stochastic_volatility",
]
