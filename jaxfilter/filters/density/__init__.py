"""Filters that hold the whole density."""

from .grid import GridFilter
from .projection import ProjectionFilter
from .spectral import SpectralFilter

__all__ = ["GridFilter", "ProjectionFilter", "SpectralFilter"]
