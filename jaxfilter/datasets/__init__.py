"""Small public-domain series."""

from .series import Series, nile

__all__ = ["Series", "nile"]
