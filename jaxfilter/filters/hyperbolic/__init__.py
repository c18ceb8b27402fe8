"""Exact filters of hyperbolic maps."""

from .chebyshev import ChebyshevFilter
from .fourier import FourierFilter
from .lattice import LatticeFilter

__all__ = ["ChebyshevFilter", "FourierFilter", "LatticeFilter"]
