"""Filter stability: whether a filter forgets a wrong prior, how fast, and with which sensor."""

from . import closed_forms
from .backward import BackwardMap, backward_map
from .classical import MarkovConstant, markov_poincare_constant
from .curves import Decay
from .direct import DirectConstant, minimise_poincare_quotient
from .dual import OpenLoop, dual_cost, dual_feedback
from .estimates import Estimate
from .exponents import Exponents, almost_sure_rate, lyapunov_exponents
from .forgetting import Forgetting, forgetting
from .gaussian import GaussianConstant
from .laws import invariant_law
from .nested import Dissipation, VarianceDecay, dissipation, variance_decay
from .poincare import FilterConstant, poincare_constant, terminal_function
from .rayleigh import Galerkin, NeuralRayleigh
from .sensors import SensorDesign, design_sensor
from .structure import (
    RateBounds,
    Subspace,
    controllable_subspace,
    is_detectable,
    is_ergodic,
    is_observable,
    rate_bounds,
)
from .transfer import Contraction, birkhoff_contraction, transfer_operator
from .tree import DualSolution, TreeConstant, solve_dual, tree_poincare_constant
from .volumes import FiniteVolume

__all__ = [
    "BackwardMap",
    "Contraction",
    "Decay",
    "DirectConstant",
    "Dissipation",
    "DualSolution",
    "Estimate",
    "Exponents",
    "FilterConstant",
    "FiniteVolume",
    "Forgetting",
    "Galerkin",
    "GaussianConstant",
    "MarkovConstant",
    "NeuralRayleigh",
    "OpenLoop",
    "RateBounds",
    "SensorDesign",
    "Subspace",
    "TreeConstant",
    "VarianceDecay",
    "almost_sure_rate",
    "backward_map",
    "birkhoff_contraction",
    "closed_forms",
    "controllable_subspace",
    "design_sensor",
    "dissipation",
    "dual_cost",
    "dual_feedback",
    "forgetting",
    "invariant_law",
    "is_detectable",
    "is_ergodic",
    "is_observable",
    "lyapunov_exponents",
    "markov_poincare_constant",
    "minimise_poincare_quotient",
    "poincare_constant",
    "rate_bounds",
    "solve_dual",
    "terminal_function",
    "transfer_operator",
    "tree_poincare_constant",
    "variance_decay",
]
