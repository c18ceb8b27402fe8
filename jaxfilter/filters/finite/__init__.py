"""Exact filters for finite chains."""

from .wonham import Wonham

__all__ = ["Wonham"]
